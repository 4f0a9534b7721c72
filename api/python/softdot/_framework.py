"""What the package needs of an array library, and the shapes that results have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from softdot._codes import BLOCK_BYTES, GGUF, NVFP4, SWIZZLED, dtypes_of

Array = Any
DType = Any
Shape = tuple[int, ...]
Pair = tuple[Array, Array]
# Data, scales and tensor scale. Each of the last two may be None.
Parts = tuple[Array, Array, Array]
# Of a softmax: axis, scale, log and the flags of _codes.py. A plain tuple is the fastest to make.
Options = tuple[int, float, bool, int]


class Operand(NamedTuple):
    """Quantised bytes with their scales, or an array of floats, whose format is 0."""

    data: Array
    scales: Array | None
    tensor_scale: Array | None
    format: int
    k: int

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], self.k) if self.format else tuple(self.data.shape)


def stats_shape(shape: Sequence[int], axis: int) -> Shape:
    """For a bad axis the shape stays, and the C library says what is wrong."""
    return tuple(1 if axis in (d, d - len(shape)) else n for d, n in enumerate(shape))


def quantized_shapes(shape: Sequence[int], format: int) -> tuple[Shape, Shape | None]:
    """Of the data and the scales. For a bad shape the C library says what is wrong."""
    *rows, k = shape or (1,)
    dtype = dtypes_of(format)[0]
    if dtype == GGUF:
        return (*rows, (k + 31) // 32 * BLOCK_BYTES[dtype]), None
    data = (*rows, (k * BLOCK_BYTES[dtype] + 31) // 32)
    columns = (k + 15) // 16 if dtype == NVFP4 else (k + 31) // 32
    if format & SWIZZLED and rows:
        return data, (*rows[:-1], (rows[-1] + 127) // 128, (columns + 3) // 4 * 512)
    return data, (*rows, columns)


def measures(format: int, tensor_scale: Array) -> bool:
    """Whether quantising has to find a tensor scale."""
    return tensor_scale is None and dtypes_of(format)[0] == NVFP4


def product_shape(a: Shape, b: Shape) -> Shape:
    """Gives some shape for any operands, so that the C library can say what is wrong with them."""
    rank = max(len(a), len(b), 2)
    a, b = (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b
    return (*(y if x == 1 else x for x, y in zip(a[:-2], b[:-2], strict=True)), a[-2], b[-2])


class Framework(ABC):
    """The operations on one library's arrays. A dtype of None means the default."""

    name: str

    @abstractmethod
    def as_bytes(self, x: Array) -> Array:
        """The bytes of an array of a one-byte type, as uint8."""

    @abstractmethod
    def scalar(self, beside: Array, value: float) -> Array:
        """A float32 array without axes."""

    @abstractmethod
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
        """Finishes a slice if there are `stats`, the maxima and the sums."""

    @abstractmethod
    def backward(
        self, y: Array, dy: Array, mask: Array, stats: Sequence[Array], options: Options, out: Array
    ) -> Array:
        """Finishes a slice if there are `stats`, the sums alone."""

    @abstractmethod
    def stats(self, x: Array, bias: Array, mask: Array, options: Options) -> Pair: ...

    @abstractmethod
    def backward_stats(self, y: Array, dy: Array, options: Options) -> Array: ...

    @abstractmethod
    def quantize(
        self, x: Array, tensor_scale: Array, format: int, rounding: int, out: Parts
    ) -> Parts:
        """Only a tensor scale that it finds is part of `out` and of the result."""

    @abstractmethod
    def dequantize(self, q: Operand, dtype: DType, out: Array) -> Array: ...

    @abstractmethod
    def scaled_dot(
        self, a: Operand, b: Operand, precision: int, dtype: DType, out: Array
    ) -> Array: ...
