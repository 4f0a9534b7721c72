"""JAX arrays, through XLA's foreign function interface; native/xla.c is the other side."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from softdot import _native
from softdot._codes import BACKWARD, DEQUANTIZE, E8M0, QUANTIZE, SCALED_DOT, SOFTMAX
from softdot._framework import (
    Array,
    DType,
    Framework,
    Operand,
    Pair,
    product_shape,
    quantized_shapes,
)
from softdot._numpy import code_of
from softdot._tensor import MXTensor

TARGET = "softdot"

# An array, the ShapeDtypeStruct of a result, or None, with its dtype code.
Slot = tuple[Any, int]


def floats(x: Any) -> Slot:
    return x, code_of(x.dtype)


def result(shape: Sequence[int], dtype: DType) -> Slot:
    return floats(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(np.dtype(dtype))))


def operand(q: Operand) -> list[Slot]:
    return [(q.data, q.format), (q.scales, E8M0)] if q.format else [floats(q.data), (None, 0)]


def check(operation: int, scale: float, options: Sequence[int], slots: Sequence[Slot]) -> None:
    """Raises while tracing what the call would raise while running."""
    pairs = [part for x, code in slots for part in (None if x is None else x.shape, code)]
    _native.plan(operation, 0, scale, *options, *pairs)


def call(
    operation: int,
    scale: float,
    options: Sequence[int],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
) -> Sequence[Array]:
    """Under vmap the batch becomes a leading axis. A product broadcasts it without a copy."""
    slots = [*inputs, *outputs]
    check(operation, scale, options, slots)
    method = "expand_dims" if operation == SCALED_DOT else "broadcast_all"
    return jax.ffi.ffi_call(TARGET, [x for x, _ in outputs], vmap_method=method)(
        *(x for x, _ in inputs if x is not None),
        integers=np.array([operation, *options, *(code for _, code in slots)], np.int64),
        scale=np.float64(scale),
    )


def from_end(axis: int, x: Array) -> int:
    """An axis that stays the same when vmap adds one in front."""
    axis = operator.index(axis)
    return axis - x.ndim if 0 <= axis < x.ndim else axis


def backward(y: Array, dy: Array, axis: int, scale: float, log: bool) -> Array:
    inputs = [floats(y), floats(dy)]
    return call(BACKWARD, scale, (axis, log, 0), inputs, [result(y.shape, y.dtype)])[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def softmax(x: Array, axis: int, scale: float, log: bool, dtypes: tuple[DType, DType]) -> Array:
    return call(SOFTMAX, scale, (axis, log, 0), [floats(x)], [result(x.shape, dtypes[1])])[0]


def softmax_forward(x: Array, *options: Any) -> tuple[Array, Array]:
    y = softmax(x, *options)
    return y, y


def softmax_gradient(
    axis: int, scale: float, log: bool, dtypes: tuple[DType, DType], y: Array, dy: Array
) -> tuple[Array]:
    return (backward(y, dy, axis, scale, log).astype(dtypes[0]),)


softmax.defvjp(softmax_forward, softmax_gradient)


def refuse(out: Array) -> None:
    if out is not None:
        raise TypeError("out is given, but JAX arrays cannot be written to")


def with_rank(q: Operand, rank: int) -> Operand:
    """Leading axes of 1, so that vmap's new axis lines up in both operands."""
    index = (None,) * (rank - q.data.ndim)
    if not index or q.data.ndim < 2:
        return q
    return q._replace(data=q.data[index], scales=None if q.scales is None else q.scales[index])


class Jax(Framework):
    name = "JAX"

    def is_bytes(self, x: Array) -> bool:
        return bool(x.dtype == np.uint8)

    def softmax(
        self, x: Array, axis: int, scale: float, log: bool, dtype: DType, out: Array
    ) -> Array:
        refuse(out)
        dtypes = (x.dtype, x.dtype if dtype is None else np.dtype(dtype))
        return softmax(x, from_end(axis, x), float(scale), log, dtypes)

    def backward(
        self, y: Array, dy: Array, axis: int, scale: float, log: bool, out: Array
    ) -> Array:
        refuse(out)
        return backward(y, dy, from_end(axis, y), float(scale), log)

    def quantize(self, x: Array, format: int, rounding: int, out: Pair) -> Pair:
        refuse(out[0])
        data, scales = (
            jax.ShapeDtypeStruct(s, np.uint8) for s in quantized_shapes(x.shape, format)
        )
        options = (rounding, x.shape[-1] if x.shape else 1, 0)
        data, scales = call(QUANTIZE, 1.0, options, [floats(x)], [(data, format), (scales, E8M0)])
        return data, scales

    def dequantize(self, q: Operand, dtype: DType, out: Array) -> Array:
        refuse(out)
        x = result(q.shape, np.float32 if dtype is None else dtype)
        return call(DEQUANTIZE, 1.0, (0, q.k, 0), operand(q), [x])[0]

    def scaled_dot(self, a: Operand, b: Operand, precision: int, dtype: DType, out: Array) -> Array:
        refuse(out)
        c = result(product_shape(a.shape, b.shape), np.float32 if dtype is None else dtype)
        inputs = [*operand(with_rank(a, c[0].ndim)), *operand(with_rank(b, c[0].ndim))]
        return call(SCALED_DOT, 1.0, (precision, a.k, b.k), inputs, [c])[0]


def register() -> None:
    handlers = _native.xla_handlers()
    if not handlers:
        raise ImportError("softdot was built without jaxlib's headers, so it cannot serve JAX")
    for platform, handler in handlers.items():
        jax.ffi.register_ffi_target(TARGET, handler, platform=platform)
    jax.tree_util.register_pytree_node(
        MXTensor,
        lambda q: ((q.data, q.scales), (q.format, q.k)),
        lambda static, leaves: MXTensor._unchecked(*leaves, *static),
    )


register()
framework = Jax()
