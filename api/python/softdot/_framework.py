"""What the package needs of an array library, and the shapes that results have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from softdot._codes import BITS, BLOCK

Array = Any
DType = Any
Shape = tuple[int, ...]
Pair = tuple[Array, Array]
# Of a softmax: axis, scale, log and the flags of _codes.py. A plain tuple is the fastest to make.
Options = tuple[int, float, bool, int]


class Operand(NamedTuple):
    """MX bytes with their scales, or an array of floats, whose format is 0."""

    data: Array
    scales: Array | None
    format: int
    k: int

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], self.k) if self.format else tuple(self.data.shape)


def stats_shape(shape: Sequence[int], axis: int) -> Shape:
    """For a bad axis the shape stays, and the C library says what is wrong."""
    return tuple(1 if axis in (d, d - len(shape)) else n for d, n in enumerate(shape))


def quantized_shapes(shape: Sequence[int], format: int) -> tuple[Shape, Shape]:
    """Of the data and the scales."""
    *rows, k = shape or (1,)  # the C library refuses rank 0 in its own words
    return (*rows, (k * BITS[format] + 7) // 8), (*rows, (k + BLOCK - 1) // BLOCK)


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
    def quantize(self, x: Array, format: int, rounding: int, out: Pair) -> Pair: ...

    @abstractmethod
    def dequantize(self, q: Operand, dtype: DType, out: Array) -> Array: ...

    @abstractmethod
    def scaled_dot(
        self, a: Operand, b: Operand, precision: int, dtype: DType, out: Array
    ) -> Array: ...
