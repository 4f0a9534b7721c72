import functools
import math
import numbers
import operator
from typing import Any, Generic, TypeVar

from softdot._codes import (
    BLOCK_BYTES,
    BYTE_TYPES,
    FORMATS,
    GGUF,
    SWIZZLED,
    Format,
    Layout,
    choose,
    dtypes_of,
    format_code,
)
from softdot._dispatch import check_same, framework_for, framework_of
from softdot._framework import Array, Framework, Operand, Parts, Shape, measures, quantized_shapes

ArrayT = TypeVar("ArrayT")


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def bytes_of(framework: Framework, array: Array, name: str, holds: int) -> Array:
    check_same(framework, array, name)
    dtype, own = dtype_name(array), BYTE_TYPES.get(holds)
    if dtype not in ("uint8", own):
        others = f" or {own}" if own else ""
        raise TypeError(f"{name} has dtype {array.dtype}, but must be uint8{others}")
    if array.ndim == 0:
        raise ValueError(f"{name} has no axes, but must have at least one")
    return array if dtype == "uint8" else framework.as_bytes(array)


def layout_of(data: Array, format: Format) -> Layout:
    layouts = choose("format", format, FORMATS)
    unpacked = layouts.get("unpacked", layouts["packed"])
    own = unpacked != layouts["packed"] and dtype_name(data) == BYTE_TYPES[unpacked]
    return "unpacked" if own else "packed"


def as_tiles(scales: Array, shape: Shape) -> Array:
    """Libraries give a matrix's swizzled scales many shapes, all over the same run of bytes."""
    batch = shape[:-2]
    fits = tuple(scales.shape[: len(batch)]) == batch and math.prod(scales.shape) == math.prod(
        shape
    )
    return scales.reshape(shape) if fits else scales


def tensor_scale_of(framework: Framework, given: Any, format: Format, beside: Array) -> Array:
    """A checked tensor scale for an operand whose batch axes are those of `beside`."""
    if given is None:
        return None
    if format != "nvfp4":
        raise ValueError(f"tensor_scale is given, but the format is {format}; only nvfp4 has one")
    if isinstance(given, numbers.Real):
        return framework.scalar(beside, float(given))
    check_same(framework, given, "tensor_scale")
    if dtype_name(given) != "float32":
        raise TypeError(f"tensor_scale has dtype {given.dtype}, but must be float32")
    shape, full = tuple(given.shape), (*beside.shape[:-2], 1, 1)
    pairs = zip(reversed(shape), reversed(full), strict=False)
    if len(shape) > beside.ndim or any(own not in (1, other) for own, other in pairs):
        raise ValueError(
            f"tensor_scale has shape {shape}, but must broadcast to {full[-beside.ndim :]}"
        )
    return given


class MXTensor(Generic[ArrayT]):
    """A block-scaled tensor [..., rows, K]: each 32 elements along K share a power of two.

    data:     uint8 [..., rows, bytes], in one of these layouts:
              "packed", the default: 4- and 6-bit elements are packed low bits first;
              "unpacked": each has a byte, as in torchao's FP6 and in ml_dtypes;
              "gguf": GGUF's MXFP4 blocks, which include their scales, so `scales` is None.
    scales:   uint8 [..., rows, ceil(K / 32)]; byte s means 2**(s - 127), and 255 means NaN
    k:        K, if it is less than the bytes of a row could hold
    swizzled: the scales of each matrix are cuBLASLt's tiles, in any shape after the batch axes

    In the format "nvfp4", each 16 elements share an E4M3 scale, and all are multiplied by
    `tensor_scale`: a number, or float32 that broadcasts to [..., 1, 1].

    The arrays are kept, not copied, and may have any strides. They may also have the format's own
    dtype, such as float8_e4m3fn or float4_e2m1fn_x2, and float8_e8m0fnu.
    Under JAX this is a pytree.
    """

    __slots__ = ("_format", "_layout", "_operand")
    _operand: Operand
    _format: Format
    _layout: Layout

    def __init__(
        self,
        data: ArrayT,
        scales: ArrayT | None,
        format: Format,
        *,
        k: int | None = None,
        layout: Layout | None = None,
        swizzled: bool = False,
        tensor_scale: ArrayT | float | None = None,
    ):
        framework = framework_of(data, "data")
        self._format, self._layout = format, layout_of(data, format) if layout is None else layout
        code = format_code(format, self._layout, swizzled)
        data_type, scale_type = dtypes_of(code)
        elements = bytes_of(framework, data, "data", data_type)
        length = (
            elements.shape[-1] * 32 // BLOCK_BYTES[data_type] if k is None else operator.index(k)
        )
        if length < 0:
            raise ValueError(f"k is {k}, but must not be negative")
        if swizzled and elements.ndim < 2:
            raise ValueError("data has one axis, but swizzled scales need [..., rows, bytes]")
        if not scale_type and (scales is not None or length % 32):
            raise ValueError(
                "scales are given, but gguf blocks hold their own"
                if scales is not None
                else f"data has rows of {length} elements, but gguf has blocks of 32 in 17 bytes"
            )
        shape = (*elements.shape[:-1], length)
        needed, scale_bytes = quantized_shapes(shape, code), None
        if needed[1] is not None:
            scale_bytes = bytes_of(framework, scales, "scales", scale_type)
            scale_bytes = as_tiles(scale_bytes, needed[1]) if swizzled else scale_bytes
        for name, array, own in ("data", elements, needed[0]), ("scales", scale_bytes, needed[1]):
            if array is not None and tuple(array.shape) != own:
                raise ValueError(
                    f"{name} has shape {tuple(array.shape)},"
                    f" but {format} of shape {shape} needs {own}"
                )
        factor = tensor_scale_of(framework, tensor_scale, format, elements)
        self._operand = Operand(elements, scale_bytes, factor, code, length)

    @staticmethod
    def _unchecked(operand: Operand, format: Format, layout: Layout) -> "MXTensor[Any]":
        q: MXTensor[Any] = object.__new__(MXTensor)
        q._operand, q._format, q._layout = operand, format, layout
        return q

    @property
    def data(self) -> ArrayT:
        data: ArrayT = self._operand.data
        return data

    @property
    def scales(self) -> ArrayT:
        """In the layout "gguf", each block's first byte."""
        own: Any = self._operand.scales
        scales: ArrayT = self._operand.data[..., :: BLOCK_BYTES[GGUF]] if own is None else own
        return scales

    @property
    def tensor_scale(self) -> ArrayT | None:
        return self._operand.tensor_scale

    @property
    def format(self) -> Format:
        return self._format

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def swizzled(self) -> bool:
        return bool(self._operand.format & SWIZZLED)

    @property
    def k(self) -> int:
        return self._operand.k

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return self._operand.shape

    def dequantize(self, dtype: object = None, *, out: ArrayT | None = None) -> ArrayT:
        """The values, as float32 (the default, in which MX values are exact) or 16 bits."""
        framework = framework_for(self.data, "data", out)
        values: ArrayT = framework.dequantize(self._operand, dtype, out)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles then depend on the public constructor alone.
        make = functools.partial(
            MXTensor,
            k=self.k,
            layout=self.layout,
            swizzled=self.swizzled,
            tensor_scale=self.tensor_scale,
        )
        return make, (self.data, self._operand.scales, self.format)

    def __repr__(self) -> str:
        storage = ("" if self.layout == "packed" else f", {self.layout}") + (
            ", swizzled" if self.swizzled else ""
        )
        return f"MXTensor({self.format}{storage}, shape={self.shape}, {type(self.data).__name__})"


MXTensor.__module__ = "softdot"


def parts_to_write(
    out: MXTensor[Any], format: Format, code: int, shape: Shape, kept: Array
) -> Parts:
    """Of quantize's `out`, which must be what the call would return without it."""
    if out._operand.format != code or out.shape != tuple(shape):
        raise ValueError(
            f"out is {out}, but must be {format} of shape {tuple(shape)},"
            " with the layout and swizzling that the arguments give"
        )
    own = out.tensor_scale
    if kept is not None and kept is not own:
        raise ValueError("with out, tensor_scale must be None or out.tensor_scale")
    if not measures(code, kept):
        return out.data, out._operand.scales, None
    if own is None or math.prod(own.shape) != 1:
        raise ValueError("out.tensor_scale must be one number, for quantize to write")
    return out.data, out.scales, own
