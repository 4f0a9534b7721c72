"""PyTorch tensors. A call goes through its custom operator whenever PyTorch has to see it, and
otherwise straight to the library, which costs a fraction of the host time."""

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from softdot import _torch_ops as ops
from softdot._framework import (
    Array,
    DType,
    Framework,
    Operand,
    Options,
    Pair,
    Parts,
    measures,
    quantized_shapes,
)
from softdot._torch_eager import eager

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_unobserved(*tensors: Array) -> bool:
    """Whether the tensors are plain memory, with no tracer, transform or autograd at work."""
    if (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in PLAIN
            or (x.requires_grad and torch.is_grad_enabled())
            or x.is_meta
            or x.is_neg()
        ):
            return False
    return True


def check_gradients(call: str, differentiable: bool, *tensors: Array) -> None:
    for x in tensors:
        if x is None:
            continue
        if not differentiable and x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"softdot.{call} has no gradient, but a tensor requires one;"
                " detach it or use torch.no_grad()"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(f"softdot.{call} has no forward-mode gradient")


def result_dtype(dtype: DType, out: Array, default: torch.dtype) -> DType:
    if out is not None:
        eager.check_out(out, dtype)
        return out.dtype
    return default if dtype is None else eager.dtype(dtype)


def deliver(result: Array, out: Array) -> Array:
    """An operator's result, in `out` if there is one."""
    if out is None:
        return result
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out is {tuple(out.shape)} on {out.device},"
            f" but the result is {tuple(result.shape)} on {result.device}"
        )
    return out.copy_(result)


def written(result: Array, out: Array) -> Array:
    """A direct call's result. Autograd must learn that `out` changed, in case it saved it."""
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


class Torch(Framework):
    name = eager.name

    def as_bytes(self, x: Array) -> Array:
        return eager.as_bytes(x)

    def scalar(self, beside: Array, value: float) -> Array:
        return eager.scalar(beside, value)

    def softmax(
        self,
        x: Array,
        bias: Array,
        mask: Array,
        stats: Sequence[Array],
        options: Options,
        dtype: DType,
        out: Array,
    ) -> Array:
        if isinstance(options[1], torch.Tensor):
            check_gradients("softmax's scale", False, options[1])
        if is_unobserved(x, bias, mask, out, *stats):
            return written(eager.softmax(x, bias, mask, stats, options, dtype, out), out)
        call = "sharded.finish" if stats else "softmax" if out is None else "softmax with out="
        check_gradients(call, call == "softmax", x, bias, out, *stats)
        own = result_dtype(dtype, out, x.dtype)
        return deliver(ops.softmax(x, bias, mask, *(stats or (None, None)), *options, own), out)

    def backward(
        self, y: Array, dy: Array, mask: Array, stats: Sequence[Array], options: Options, out: Array
    ) -> Array:
        if is_unobserved(y, dy, mask, out, *stats):
            return written(eager.backward(y, dy, mask, stats, options, out), out)
        check_gradients(
            "sharded.backward_finish" if stats else "softmax_backward", False, y, dy, out, *stats
        )
        own = result_dtype(None, out, y.dtype)
        return deliver(
            ops.softmax_backward(y, dy, mask, None, *(stats or (None,)), *options, own), out
        )

    def stats(self, x: Array, bias: Array, mask: Array, options: Options) -> Pair:
        if is_unobserved(x, bias, mask):
            return eager.stats(x, bias, mask, options)
        check_gradients("sharded.stats", False, x, bias)
        max, sum = ops.softmax_stats(x, bias, mask, *options)
        return max, sum

    def backward_stats(self, y: Array, dy: Array, options: Options) -> Array:
        if is_unobserved(y, dy):
            return eager.backward_stats(y, dy, options)
        check_gradients("sharded.backward_stats", False, y, dy)
        return ops.softmax_backward_stats(y, dy, *options)

    def quantize(
        self, x: Array, tensor_scale: Array, format: int, rounding: int, out: Parts
    ) -> Parts:
        if is_unobserved(x, tensor_scale, *out):
            data, scales, found = eager.quantize(x, tensor_scale, format, rounding, out)
            return written(data, out[0]), written(scales, out[1]), written(found, out[2])
        check_gradients("quantize", False, x, tensor_scale)
        data, scales, found = ops.quantize(x, tensor_scale, format, rounding)
        if out[2] is not None:
            found = found.reshape(out[2].shape)
        return (
            deliver(data, out[0]),
            None if quantized_shapes(x.shape, format)[1] is None else deliver(scales, out[1]),
            deliver(found, out[2]) if measures(format, tensor_scale) else None,
        )

    def dequantize(self, q: Operand, dtype: DType, out: Array) -> Array:
        if is_unobserved(*q[:3], out):
            return written(eager.dequantize(q, dtype, out), out)
        check_gradients("dequantize", False, q.tensor_scale, out)
        return deliver(ops.dequantize(*q, result_dtype(dtype, out, torch.float32)), out)

    def scaled_dot(self, a: Operand, b: Operand, precision: int, dtype: DType, out: Array) -> Array:
        if is_unobserved(*a[:3], *b[:3], out):
            return written(eager.scaled_dot(a, b, precision, dtype, out), out)
        check_gradients("scaled_dot", False, *a[:3], *b[:3], out)
        own = result_dtype(dtype, out, torch.float32)
        return deliver(ops.scaled_dot(*a, *b, precision, own), out)


framework = Torch()
