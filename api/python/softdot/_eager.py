"""The operations for libraries whose arrays are memory that can be used at once."""

from abc import abstractmethod
from collections.abc import Sequence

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
    Shape,
    measures,
    product_shape,
    quantized_shapes,
    stats_shape,
)
from softdot._native import run


class Eager(Framework):
    @abstractmethod
    def code(self, dtype: DType) -> int:
        """The code of a float type."""

    @abstractmethod
    def dtype(self, given: DType) -> DType:
        """The library's own dtype for what a user gave, such as "float32"."""

    @abstractmethod
    def export(self, x: Array) -> object:
        """What the native module can read the array from."""

    @abstractmethod
    def stream(self, x: Array) -> int: ...

    @abstractmethod
    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def empty_like(self, x: Array, dtype: DType) -> Array:
        """With x's order of axes in memory, which the fast kernels need."""

    def check_out(self, out: Array, dtype: DType) -> None:
        if dtype is not None and out.dtype != self.dtype(dtype):
            raise TypeError(f"dtype is {dtype}, but out has dtype {out.dtype}")

    def floats(self, x: Array) -> tuple[object, int]:
        code = self.code(x.dtype)
        return self.export(x), code

    def scalar(self, beside: Array, value: float) -> Array:
        x = self.empty(beside, (), self.dtype("float32"))
        x[...] = value
        return x

    def optional(self, x: Array, dtype: int) -> tuple[object, int]:
        return (None, 0) if x is None else (self.export(x), dtype)

    def operand(self, q: Operand) -> tuple[object, ...]:
        if not q.format:
            return *self.floats(q.data), None, 0, None, 0
        data, scales = dtypes_of(q.format)
        return (
            self.export(q.data),
            data,
            *self.optional(q.scales, scales),
            *self.optional(q.tensor_scale, F32),
        )

    def launch(
        self,
        operation: int,
        options: Options,
        first: Array,
        second: Array,
        mask: Array,
        *others: Array,
    ) -> None:
        """Any softmax operation. `second` is the bias, which may be None, or dy."""
        axis, scale, log, flags = options
        if mask is not None and mask.dtype != self.dtype("bool"):
            raise not_a_mask(mask.dtype)
        arrays = [*self.floats(first), *((None, 0) if second is None else self.floats(second))]
        arrays += self.optional(mask, BOOL)
        for x in others:
            arrays += self.floats(x)
        run(operation, self.stream(first), scale, axis, log, flags, *arrays)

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
        code = out_code = self.code(x.dtype)
        if out is None and dtype is None:
            out = self.empty_like(x, None)
        else:
            out = self.empty_like(x, self.dtype(dtype)) if out is None else out
            self.check_out(out, dtype)
            out_code = self.code(out.dtype)
        if bias is not None or mask is not None or stats:
            self.launch(FINISH if stats else SOFTMAX, options, x, bias, mask, *stats, out)
            return out
        # The same for less host time, which is all the time that a small call takes.
        (axis, scale, log, flags), export = options, self.export
        run(
            SOFTMAX,
            self.stream(x),
            scale,
            axis,
            log,
            flags,
            export(x),
            code,
            None,
            0,
            None,
            0,
            export(out),
            out_code,
        )
        return out

    def backward(
        self, y: Array, dy: Array, mask: Array, stats: Sequence[Array], options: Options, out: Array
    ) -> Array:
        out = self.empty_like(y, None) if out is None else out
        self.launch(BACKWARD_FINISH if stats else BACKWARD, options, y, dy, mask, *stats, out)
        return out

    def stats(self, x: Array, bias: Array, mask: Array, options: Options) -> Pair:
        shape, dtype = stats_shape(x.shape, options[0]), self.dtype("float64")
        stats = self.empty(x, shape, dtype), self.empty(x, shape, dtype)
        self.launch(STATS, options, x, bias, mask, *stats)
        return stats

    def backward_stats(self, y: Array, dy: Array, options: Options) -> Array:
        sum = self.empty(y, stats_shape(y.shape, options[0]), self.dtype("float64"))
        self.launch(BACKWARD_STATS, options, y, dy, None, sum)
        return sum

    def quantize(
        self, x: Array, tensor_scale: Array, format: int, rounding: int, out: Parts
    ) -> Parts:
        inputs, k = (
            (*self.floats(x), *self.optional(tensor_scale, F32)),
            x.shape[-1] if x.shape else 1,
        )
        if out[0] is None:
            data, scales = (
                None if shape is None else self.empty(x, shape, self.dtype("uint8"))
                for shape in quantized_shapes(x.shape, format)
            )
            out = data, scales, self.scalar(x, 1) if measures(format, tensor_scale) else None
        q = self.operand(Operand(*out, format, k))
        run(QUANTIZE, self.stream(x), 1.0, first_option(rounding, format), k, 0, *inputs, *q)
        return out

    def dequantize(self, q: Operand, dtype: DType, out: Array) -> Array:
        if out is None:
            out = self.empty(q.data, q.shape, self.dtype("float32" if dtype is None else dtype))
        self.check_out(out, dtype)
        option = first_option(0, q.format)
        run(DEQUANTIZE, self.stream(out), 1.0, option, q.k, 0, *self.operand(q), *self.floats(out))
        return out

    def scaled_dot(self, a: Operand, b: Operand, precision: int, dtype: DType, out: Array) -> Array:
        inputs = (*self.operand(a), *self.operand(b))
        if out is None:
            own = self.dtype("float32" if dtype is None else dtype)
            out = self.empty(a.data, product_shape(a.shape, b.shape), own)
        self.check_out(out, dtype)
        option = first_option(precision, a.format, b.format)
        run(SCALED_DOT, self.stream(out), 1.0, option, a.k, b.k, *inputs, *self.floats(out))
        return out
