import functools
import operator
from typing import Any, Generic, TypeVar

from softdot._codes import BITS, BYTE_TYPES, FORMATS, Format, choose
from softdot._dispatch import check_same, framework_for, framework_of
from softdot._framework import Array, Framework, Operand, quantized_shapes

ArrayT = TypeVar("ArrayT")


def bytes_of(framework: Framework, array: Array, name: str, holds: str) -> Array:
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype != "uint8" and BYTE_TYPES.get(dtype) != holds:
        others = "".join(f" or {own}" for own, held in BYTE_TYPES.items() if held == holds)
        raise TypeError(f"{name} has dtype {array.dtype}, but must be uint8{others}")
    if array.ndim == 0:
        raise ValueError(f"{name} has no axes, but must have at least one")
    return array if dtype == "uint8" else framework.as_bytes(array)


class MXTensor(Generic[ArrayT]):
    """A block-scaled tensor [..., rows, K]: each 32 elements along K share a power of two.

    data:   uint8 [..., rows, ceil(K * bits / 8)], with 4- and 6-bit elements packed low bits first
    scales: uint8 [..., rows, ceil(K / 32)]; byte s means 2**(s - 127), and 255 means NaN
    k:      K, if it is less than the bytes of a row could hold

    The arrays are kept, not copied, and may have any strides. They may also have the format's own
    dtype, such as float8_e4m3fn or float4_e2m1fn_x2, and float8_e8m0fnu.
    Under JAX this is a pytree.
    """

    __slots__ = ("_data", "_format", "_k", "_scales")
    _data: Any
    _scales: Any
    _format: Format
    _k: int

    def __init__(self, data: ArrayT, scales: ArrayT, format: Format, *, k: int | None = None):
        self._format = format
        code = choose("format", format, FORMATS)
        framework = framework_of(data, "data")
        check_same(framework, scales, "scales")
        self._data = bytes_of(framework, data, "data", format)
        self._scales = bytes_of(framework, scales, "scales", "e8m0")
        self._k = self._data.shape[-1] * 8 // BITS[code] if k is None else operator.index(k)
        if self._k < 0:
            raise ValueError(f"k is {k}, but must not be negative")
        needed = quantized_shapes(self.shape, code)
        for name, array, shape in (
            ("data", self._data, needed[0]),
            ("scales", self._scales, needed[1]),
        ):
            if tuple(array.shape) != shape:
                raise ValueError(
                    f"{name} has shape {tuple(array.shape)},"
                    f" but {format} of shape {self.shape} needs {shape}"
                )

    @staticmethod
    def _unchecked(data: Any, scales: Any, format: Format, k: int) -> "MXTensor[Any]":
        q: MXTensor[Any] = object.__new__(MXTensor)
        q._data, q._scales, q._format, q._k = data, scales, format, k
        return q

    @property
    def data(self) -> ArrayT:
        data: ArrayT = self._data
        return data

    @property
    def scales(self) -> ArrayT:
        scales: ArrayT = self._scales
        return scales

    @property
    def format(self) -> Format:
        return self._format

    @property
    def k(self) -> int:
        return self._k

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return (*self._data.shape[:-1], self._k)

    def _operand(self) -> Operand:
        return Operand(self._data, self._scales, FORMATS[self._format], self._k)

    def dequantize(self, dtype: object = None, *, out: ArrayT | None = None) -> ArrayT:
        """The values: exact as float32 (the default), rounded as float16 or bfloat16."""
        framework = framework_for(self._data, "data", out)
        values: ArrayT = framework.dequantize(self._operand(), dtype, out)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles then depend on the public constructor alone.
        return functools.partial(MXTensor, k=self._k), (self._data, self._scales, self._format)

    def __repr__(self) -> str:
        return f"MXTensor({self._format}, shape={self.shape}, {type(self._data).__name__})"


MXTensor.__module__ = "softdot"
