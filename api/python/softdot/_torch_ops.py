"""The custom operators torch.ops.softdot.*, which autograd and torch.compile see.

A format, a rounding or a precision is its number in softdot.h; format 0 is an array of floats.
"""

from typing import Any

import torch
from torch import Tensor

from softdot._framework import Operand, product_shape, quantized_shapes
from softdot._torch_eager import eager


@torch.library.custom_op("softdot::softmax", mutates_args=())
def softmax(x: Tensor, axis: int, scale: float, log: bool, dtype: torch.dtype) -> Tensor:
    y: Tensor = eager.softmax(x, axis, scale, log, dtype, None)
    return y


@softmax.register_fake
def _(x: Tensor, axis: int, scale: float, log: bool, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype)


@torch.library.custom_op("softdot::softmax_backward", mutates_args=())
def softmax_backward(y: Tensor, dy: Tensor, axis: int, scale: float, log: bool) -> Tensor:
    dx: Tensor = eager.backward(y, dy, axis, scale, log, None)
    return dx


@softmax_backward.register_fake
def _(y: Tensor, dy: Tensor, axis: int, scale: float, log: bool) -> Tensor:
    return torch.empty_like(y)


def save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dtype, ctx.options = inputs[0].dtype, inputs[1:4]


def softmax_gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (y,) = ctx.saved_tensors
    return softmax_backward(y, dy, *ctx.options).to(ctx.dtype), None, None, None, None


softmax.register_autograd(softmax_gradient, setup_context=save_output)


@torch.library.custom_op("softdot::quantize", mutates_args=())
def quantize(x: Tensor, format: int, rounding: int) -> tuple[Tensor, Tensor]:
    return eager.quantize(x, format, rounding, (None, None))


@quantize.register_fake
def _(x: Tensor, format: int, rounding: int) -> tuple[Tensor, Tensor]:
    data, scales = quantized_shapes(x.shape, format)
    return x.new_empty(data, dtype=torch.uint8), x.new_empty(scales, dtype=torch.uint8)


@torch.library.custom_op("softdot::dequantize", mutates_args=())
def dequantize(data: Tensor, scales: Tensor, format: int, k: int, dtype: torch.dtype) -> Tensor:
    x: Tensor = eager.dequantize(Operand(data, scales, format, k), dtype, None)
    return x


@dequantize.register_fake
def _(data: Tensor, scales: Tensor, format: int, k: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(Operand(data, scales, format, k).shape, dtype=dtype)


# Each operand is the four fields of an Operand.
@torch.library.custom_op(
    "softdot::scaled_dot",
    mutates_args=(),
    schema="(Tensor a, Tensor? a_scales, int a_format, SymInt a_k,"
    " Tensor b, Tensor? b_scales, int b_format, SymInt b_k,"
    " int precision, ScalarType dtype) -> Tensor",
)
def scaled_dot(*args: Any) -> Any:
    return eager.scaled_dot(Operand(*args[:4]), Operand(*args[4:8]), args[8], args[9], None)


@scaled_dot.register_fake
def _(*args: Any) -> Any:
    shape = product_shape(Operand(*args[:4]).shape, Operand(*args[4:8]).shape)
    return args[0].new_empty(shape, dtype=args[9])
