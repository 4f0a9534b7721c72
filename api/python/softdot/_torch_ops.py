"""The custom operators torch.ops.softdot.*, which autograd and torch.compile see.

A rounding or a precision is its number in softdot.h. A format is from _codes.py, or 0 for floats.
`flags` are those of _codes.py, and `max` and `sum` are None unless a slice is being finished.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softdot._framework import Operand, measures, product_shape, quantized_shapes, stats_shape
from softdot._torch_eager import eager

OPTIONS = "int axis, float scale, bool log, int flags"
FINISHING = f"Tensor? mask, Tensor? max, Tensor? sum, {OPTIONS}, ScalarType dtype"


def given(stats: tuple[Tensor | None, ...]) -> list[Tensor]:
    """A list in the schema would be simpler, but vmap has no fallback for one."""
    return [x for x in stats if x is not None]


@torch.library.custom_op(
    "softdot::softmax",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? bias, {FINISHING}) -> Tensor",
)
def softmax(*args: Any) -> Any:
    return eager.softmax(args[0], args[1], args[2], given(args[3:5]), args[5:9], args[9], None)


@softmax.register_fake
def _(*args: Any) -> Any:
    return torch.empty_like(args[0], dtype=args[9])


@torch.library.custom_op(
    "softdot::softmax_backward",
    mutates_args=(),
    schema=f"(Tensor y, Tensor dy, {FINISHING}) -> Tensor",
)
def softmax_backward(*args: Any) -> Any:
    dx = torch.empty_like(args[0], dtype=args[9])
    return eager.backward(args[0], args[1], args[2], given(args[3:5]), args[5:9], dx)


@softmax_backward.register_fake
def _(*args: Any) -> Any:
    return torch.empty_like(args[0], dtype=args[9])


@torch.library.custom_op(
    "softdot::softmax_stats",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? bias, Tensor? mask, {OPTIONS}) -> (Tensor, Tensor)",
)
def softmax_stats(*args: Any) -> Any:
    return eager.stats(args[0], args[1], args[2], args[3:])


def empty_stat(x: Tensor, axis: int) -> Tensor:
    return x.new_empty(stats_shape(x.shape, axis), dtype=torch.float64)


@softmax_stats.register_fake
def _(*args: Any) -> Any:
    return empty_stat(args[0], args[3]), empty_stat(args[0], args[3])


@torch.library.custom_op(
    "softdot::softmax_backward_stats",
    mutates_args=(),
    schema=f"(Tensor y, Tensor dy, {OPTIONS}) -> Tensor",
)
def softmax_backward_stats(*args: Any) -> Any:
    return eager.backward_stats(args[0], args[1], args[2:])


@softmax_backward_stats.register_fake
def _(*args: Any) -> Any:
    return empty_stat(args[0], args[2])


def remember(ctx: Any, x: Tensor, bias: Tensor | None, mask: Tensor | None, y: Tensor) -> None:
    """What input_gradients needs. The first two inputs of `ctx` must be x and the bias."""
    ctx.save_for_backward(y, mask)
    ctx.dtype, ctx.bias = x.dtype, None if bias is None else (bias.shape, bias.dtype)


def input_gradients(
    ctx: Any, scale: float, backward: Callable[[float, torch.dtype], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Of x and the bias. `backward` computes the gradient for a scale, as a dtype."""
    dtype = ctx.saved_tensors[0].dtype
    dx = backward(scale, dtype).to(ctx.dtype)
    if not ctx.needs_input_grad[1]:
        return dx, None
    # The bias's gradient is a sum, so its terms are not rounded to 16 bits first.
    dz = backward(1.0, torch.promote_types(dtype, torch.float32))
    return dx, dz.sum_to_size(ctx.bias[0]).to(ctx.bias[1])


def save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    remember(ctx, inputs[0], inputs[1], inputs[2], output)
    ctx.options = inputs[5:9]


def softmax_gradient(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (y, mask), (axis, scale, log, flags) = ctx.saved_tensors, ctx.options
    gradients = input_gradients(
        ctx,
        scale,
        lambda scale, dtype: softmax_backward(
            y, dy, mask, None, None, axis, scale, log, flags, dtype
        ),
    )
    return *gradients, *[None] * 8


softmax.register_autograd(softmax_gradient, setup_context=save_output)


# An operator cannot return None, so a part that the format lacks is an empty tensor.
@torch.library.custom_op("softdot::quantize", mutates_args=())
def quantize(
    x: Tensor, tensor_scale: Tensor | None, format: int, rounding: int
) -> tuple[Tensor, Tensor, Tensor]:
    data, scales, found = eager.quantize(x, tensor_scale, format, rounding, (None, None, None))
    return (
        data,
        data.new_empty(0) if scales is None else scales,
        x.new_empty(0, dtype=torch.float32) if found is None else found,
    )


@quantize.register_fake
def _(
    x: Tensor, tensor_scale: Tensor | None, format: int, rounding: int
) -> tuple[Tensor, Tensor, Tensor]:
    data, scales = quantized_shapes(x.shape, format)
    return (
        x.new_empty(data, dtype=torch.uint8),
        x.new_empty(0 if scales is None else scales, dtype=torch.uint8),
        x.new_empty(() if measures(format, tensor_scale) else 0, dtype=torch.float32),
    )


def operand(name: str) -> str:
    """The fields of an Operand, in a schema."""
    arrays = f"Tensor {name}, Tensor? {name}_scales, Tensor? {name}_tensor_scale"
    return f"{arrays}, int {name}_format, SymInt {name}_k"


@torch.library.custom_op(
    "softdot::dequantize", mutates_args=(), schema=f"({operand('q')}, ScalarType dtype) -> Tensor"
)
def dequantize(*args: Any) -> Any:
    return eager.dequantize(Operand(*args[:5]), args[5], None)


@dequantize.register_fake
def _(*args: Any) -> Any:
    return args[0].new_empty(Operand(*args[:5]).shape, dtype=args[5])


@torch.library.custom_op(
    "softdot::scaled_dot",
    mutates_args=(),
    schema=f"({operand('a')}, {operand('b')}, int precision, ScalarType dtype) -> Tensor",
)
def scaled_dot(*args: Any) -> Any:
    return eager.scaled_dot(Operand(*args[:5]), Operand(*args[5:10]), args[10], args[11], None)


@scaled_dot.register_fake
def _(*args: Any) -> Any:
    shape = product_shape(Operand(*args[:5]).shape, Operand(*args[5:10]).shape)
    return args[0].new_empty(shape, dtype=args[11])
