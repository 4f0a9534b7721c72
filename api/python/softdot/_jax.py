"""JAX arrays, through XLA's foreign function interface; native/xla.c is the other side."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdot import _native
from softdot._codes import (
    BACKWARD,
    BACKWARD_FINISH,
    BACKWARD_STATS,
    BOOL,
    DEQUANTIZE,
    F32,
    FINISH,
    QUANTIZE,
    SCALED_DOT,
    SOFTMAX,
    STATS,
    dtypes_of,
    first_option,
    not_a_mask,
)
from softdot._framework import (
    Array,
    DType,
    Framework,
    Operand,
    Options,
    Pair,
    Parts,
    measures,
    product_shape,
    quantized_shapes,
    stats_shape,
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


def optional(x: Any, dtype: int) -> Slot:
    return x, 0 if x is None else dtype


def with_rank(x: Array, rank: int) -> Array:
    """Leading axes of 1, so that vmap's new axis lines up with that of the other arrays."""
    return x if x is None or x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def operand(q: Operand, rank: int = 0) -> list[Slot]:
    """A bad rank of 1 stays, for the C library to refuse."""
    rank = max(rank, q.data.ndim) if q.data.ndim > 1 else q.data.ndim
    data, scales, tensor_scale = (with_rank(x, rank) for x in q[:3])
    if not q.format:
        return [floats(data), (None, 0), (None, 0)]
    dtypes = dtypes_of(q.format)
    return [(data, dtypes[0]), optional(scales, dtypes[1]), optional(tensor_scale, F32)]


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
    return jax.ffi.ffi_call(TARGET, [x for x, _ in outputs if x is not None], vmap_method=method)(
        *(x for x, _ in inputs if x is not None),
        integers=np.array([operation, *options, *(code for _, code in slots)], np.int64),
        scale=np.float64(scale),
    )


def launch(
    operation: int,
    options: Options,
    first: Array,
    second: Array,
    mask: Array,
    stats: Sequence[Array],
    outputs: Sequence[Slot],
) -> Sequence[Array]:
    """Any softmax operation. `second` is the bias, which may be None, or dy."""
    axis, scale, log, flags = options
    if mask is not None and mask.dtype != np.bool_:
        raise not_a_mask(mask.dtype)
    forward = operation in (SOFTMAX, STATS, FINISH)
    inputs = [
        floats(first),
        (None, 0)
        if second is None
        else floats(with_rank(second, first.ndim) if forward else second),
        optional(with_rank(mask, first.ndim), BOOL),
        *map(floats, stats),
    ]
    return call(operation, scale, (axis, log, flags), inputs, outputs)


def static(options: Options, x: Array) -> Options:
    """Hashable, and with an axis that stays the same when vmap adds one in front."""
    axis = operator.index(options[0])
    return axis - x.ndim if 0 <= axis < x.ndim else axis, float(options[1]), *options[2:]


def stat(x: Array, options: Options) -> Slot:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise TypeError("the statistics of a slice are float64, so JAX needs jax_enable_x64")
    return result(stats_shape(x.shape, options[0]), np.float64)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def softmax(
    x: Array, bias: Array, mask: Array, options: Options, dtypes: tuple[DType, DType]
) -> Array:
    return launch(SOFTMAX, options, x, bias, mask, (), [result(x.shape, dtypes[1])])[0]


def softmax_forward(x: Array, bias: Array, mask: Array, *settings: Any) -> tuple[Array, Any]:
    y = softmax(x, bias, mask, *settings)
    return y, (y, bias, mask)


def softmax_gradient(
    options: Options, dtypes: tuple[DType, DType], saved: Any, dy: Array
) -> tuple[Array, Array, None]:
    (y, bias, mask), (axis, _, log, flags) = saved, options
    (dx,) = launch(BACKWARD, options, y, dy, mask, (), [result(y.shape, y.dtype)])
    if bias is None:
        return dx.astype(dtypes[0]), None, None
    # The bias's gradient is a sum, so its terms are not rounded to 16 bits first.
    wide = result(y.shape, jnp.promote_types(y.dtype, np.float32))
    (dz,) = launch(BACKWARD, (axis, 1.0, log, flags), y, dy, mask, (), [wide])
    shape = (1,) * (y.ndim - bias.ndim) + bias.shape
    summed = dz.sum([d for d, extent in enumerate(shape) if extent == 1]).reshape(bias.shape)
    return dx.astype(dtypes[0]), summed.astype(bias.dtype), None


softmax.defvjp(softmax_forward, softmax_gradient)


def refuse(out: Array) -> None:
    if out is not None:
        raise TypeError("out is given, but JAX arrays cannot be written to")


class Jax(Framework):
    name = "JAX"

    def as_bytes(self, x: Array) -> Array:
        if x.dtype.name.startswith(("float4", "float6")):
            raise TypeError(f"data has dtype {x.dtype}, which JAX cannot view as a byte an element")
        return x.view(np.uint8)

    def scalar(self, beside: Array, value: float) -> Array:
        return jnp.asarray(value, np.float32)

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
        refuse(out)
        own, options = x.dtype if dtype is None else np.dtype(dtype), static(options, x)
        if stats:
            return launch(FINISH, options, x, bias, mask, stats, [result(x.shape, own)])[0]
        return softmax(x, bias, mask, options, (x.dtype, own))

    def backward(
        self, y: Array, dy: Array, mask: Array, stats: Sequence[Array], options: Options, out: Array
    ) -> Array:
        refuse(out)
        operation = BACKWARD_FINISH if stats else BACKWARD
        return launch(
            operation, static(options, y), y, dy, mask, stats, [result(y.shape, y.dtype)]
        )[0]

    def stats(self, x: Array, bias: Array, mask: Array, options: Options) -> Pair:
        max, sum = launch(STATS, static(options, x), x, bias, mask, (), [stat(x, options)] * 2)
        return max, sum

    def backward_stats(self, y: Array, dy: Array, options: Options) -> Array:
        return launch(BACKWARD_STATS, static(options, y), y, dy, None, (), [stat(y, options)])[0]

    def quantize(
        self, x: Array, tensor_scale: Array, format: int, rounding: int, out: Parts
    ) -> Parts:
        refuse(out[0])
        finds = measures(format, tensor_scale)
        outputs = [
            optional(None if shape is None else jax.ShapeDtypeStruct(shape, np.uint8), dtype)
            for shape, dtype in zip(
                quantized_shapes(x.shape, format), dtypes_of(format), strict=True
            )
        ]
        outputs.append(result((1,) * x.ndim, np.float32) if finds else (None, 0))
        options = (first_option(rounding, format), x.shape[-1] if x.shape else 1, 0)
        inputs = [floats(x), optional(with_rank(tensor_scale, x.ndim), F32)]
        data, *others = call(QUANTIZE, 1.0, options, inputs, outputs)
        if not finds:
            return data, others[0] if others else None, None
        return data, others[0], others[1].reshape(()) if x.size else self.scalar(x, 1)

    def dequantize(self, q: Operand, dtype: DType, out: Array) -> Array:
        refuse(out)
        x = result(q.shape, np.float32 if dtype is None else dtype)
        return call(DEQUANTIZE, 1.0, (first_option(0, q.format), q.k, 0), operand(q), [x])[0]

    def scaled_dot(self, a: Operand, b: Operand, precision: int, dtype: DType, out: Array) -> Array:
        refuse(out)
        c = result(product_shape(a.shape, b.shape), np.float32 if dtype is None else dtype)
        options = (first_option(precision, a.format, b.format), a.k, b.k)
        return call(
            SCALED_DOT, 1.0, options, [*operand(a, c[0].ndim), *operand(b, c[0].ndim)], [c]
        )[0]


def register() -> None:
    handlers = _native.xla_handlers()
    if not handlers:
        raise ImportError("softdot was built without jaxlib's headers, so it cannot serve JAX")
    for platform, handler in handlers.items():
        jax.ffi.register_ffi_target(TARGET, handler, platform=platform)
    jax.tree_util.register_pytree_node(
        MXTensor,
        lambda q: (q._operand[:3], (q.format, q.layout, *q._operand[3:])),
        lambda fixed, leaves: MXTensor._unchecked(Operand(*leaves, *fixed[2:]), *fixed[:2]),
    )


register()
framework = Jax()
