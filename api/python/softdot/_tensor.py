"""MXTensor: quantised bytes with their scales, as one weight."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from softdot import _formats, _indexing
from softdot._formats import BLOCK_BYTES, BYTE_TYPES, FORMATS, FP8, GGUF, SCALE_TYPES, Layout, Shape
from softdot._frameworks import framework_for, framework_of
from softdot._frameworks.base import Framework
from softdot._native import SWIZZLED
from softdot._ops.conversion import DEQUANTIZE, Options
from softdot._record import Array, Arrays

ArrayT = TypeVar("ArrayT")
PARTS = "data", "scales", "tensor_scale"


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def bytes_of(xp: Framework, array: Array, name: str, holds: int) -> Array:
    dtype, own = dtype_name(xp.own(array, name)), BYTE_TYPES.get(holds)
    if dtype not in ("uint8", own):
        others = f" or {own}" if own else ""
        raise TypeError(f"{name} has dtype {array.dtype}, but must be uint8{others}")
    if array.ndim == 0:
        raise ValueError(f"{name} has no axes, but must have at least one")
    return array if dtype == "uint8" else xp.as_bytes(array)


def layout_of(data: Array, format: str) -> str:
    layouts = FORMATS[format]
    unpacked = layouts.get("unpacked", layouts["packed"])
    own = unpacked != layouts["packed"] and dtype_name(data) == BYTE_TYPES[unpacked]
    return "unpacked" if own else "packed"


def as_rows(data: Array, scales: Array, code: int) -> Array:
    """gpt-oss gives each block's bytes an axis of their own."""
    block_bytes = BLOCK_BYTES[_formats.dtype_of(code)] // _formats.scale_count(code, 32)
    if scales is None or code & SWIZZLED or tuple(data.shape) != (*scales.shape, block_bytes):
        return data
    return data.reshape(*data.shape[:-2], data.shape[-2] * block_bytes)


def as_tiles(scales: Array, shape: Shape) -> Array:
    """Libraries give a matrix's swizzled scales many shapes, all over the same run of bytes."""
    batch = shape[:-2]
    fits = tuple(scales.shape[: len(batch)]) == batch and math.prod(scales.shape) == math.prod(
        shape
    )
    return scales.reshape(shape) if fits and tuple(scales.shape) != shape else scales


def read_fp8_scales(xp: Framework, given: Any, data: Array, block: Any) -> tuple[Array, Any]:
    """Gives them the data's rank. One for each row, or for a whole matrix, shows its own block."""
    scales = xp.take(given, "scales", data, xp.float32)
    if dtype_name(scales) in ("uint8", "float8_e8m0fnu"):
        scales = xp.as_bytes(scales)
    elif scales.dtype not in xp.floats or scales.dtype == xp.float64:
        raise TypeError(
            f"scales has dtype {scales.dtype}, but must be float32, 16-bit floats or E8M0"
        )
    if math.prod(scales.shape) == 1 and scales.ndim < data.ndim:
        one = scales.reshape((1,) * data.ndim)
        scales = xp.math.broadcast_to(one, (*data.shape[:-2], *one.shape[-2:]))
    for lacking in 1, 2:
        if tuple(scales.shape) == tuple(data.shape[:-lacking]):
            scales = scales[(..., *[None] * min(lacking, data.ndim))]
    if block is None and scales.shape[-1] != 1:
        raise ValueError(
            f"scales are floats of shape {tuple(scales.shape)}, so block must say which elements"
            " share each, such as block=(128, 128)"
        )
    return scales, block or (1 if (1, *scales.shape)[-2] > 1 else None, None)


def read_tensor_scale(xp: Framework, given: Any, format: str, beside: Array) -> Array:
    """For an operand whose batch axes are those of `beside`. It has one element or all the axes."""
    if given is None:
        return None
    if format != "nvfp4":
        raise ValueError(f"tensor_scale is given, but the format is {format}; only nvfp4 has one")
    array = xp.follow(xp.take(given, "tensor_scale", beside, xp.float32), beside)
    if array.dtype != xp.float32:
        raise TypeError(f"tensor_scale has dtype {array.dtype}, but must be float32")
    shape, full = tuple(array.shape), (*beside.shape[:-1], 1)
    if len(shape) > beside.ndim or any(shape[d] not in (1, full[d]) for d in range(-len(shape), 0)):
        raise ValueError(f"tensor_scale has shape {shape}, but must broadcast to {full}")
    missing = beside.ndim - len(shape)
    return array[(None,) * missing] if missing and math.prod(shape) != 1 else array


class MXTensor(Generic[ArrayT]):
    """A block-scaled tensor [..., rows, K]: each 32 elements along K share a power of two.

    data:     uint8 [..., rows, bytes], or [..., rows, K / 32, bytes] as in gpt-oss. The layouts:
              "packed", the default: 4- and 6-bit elements are packed low bits first;
              "unpacked": each has a byte, as in torchao's FP6 and in ml_dtypes;
              "gguf": GGUF's MXFP4 blocks, which include their scales, so `scales` is None.
    scales:   uint8 [..., rows, ceil(K / 32)]; byte s means 2**(s - 127), and 255 means NaN
    format:   "e2m1" or "mxfp4", "e4m3" or "mxfp8", "e5m2", "e3m2", "e2m3", "int8" or "nvfp4"
    k:        K, if it is less than the bytes of a row could hold
    swizzled: the scales of each matrix are cuBLASLt's tiles, in any shape after the batch axes

    In the format "nvfp4", each 16 elements share an E4M3 scale, and all are multiplied by
    `tensor_scale`: a number, or float32 that broadcasts to [..., rows, 1].

    FP8 checkpoints are "e4m3" with `block`, the rows and columns that share a scale: such as
    (128, 128), (1, 128), or (1, K) for a scale in each row. The scales may then be floats.

    The arrays are kept, not copied, and may have any strides. They may also have the format's own
    dtype, such as float8_e4m3fn or float4_e2m1fn_x2, and float8_e8m0fnu.

    It can be indexed on every axis but the last, and is a pytree in PyTorch and JAX.
    """

    __slots__ = ("_code", "_format", "_k", "_layout", "_owns_tensor_scale", "_parts")
    _parts: Arrays  # as PARTS names them
    _format: str
    _layout: Any
    _code: int
    _k: int
    _owns_tensor_scale: bool  # quantize made that array, and so may write it again

    def __init__(
        self,
        data: ArrayT,
        scales: ArrayT | None,
        format: str,
        *,
        k: int | None = None,
        layout: Layout | None = None,
        swizzled: bool = False,
        tensor_scale: ArrayT | float | None = None,
        block: Sequence[int | None] | None = None,
    ):
        framework_of(data, "data")
        xp, name = framework_for(data, scales, tensor_scale), _formats.format_name(format)
        own_layout = layout_of(data, name) if layout is None else layout
        code = _formats.format_code(name, own_layout, swizzled)
        dtype = _formats.dtype_of(code)
        if dtype == GGUF and scales is not None:
            raise ValueError("scales are given, but gguf blocks hold their own")
        floats = isinstance(scales, float) or getattr(scales, "dtype", None) in xp.floats
        if block is not None or (floats and name == "e4m3"):
            elements = bytes_of(xp, data, "data", FP8)
            scale_bytes, block = read_fp8_scales(xp, scales, elements, block)
            code = _formats.block_code(name, swizzled, block, tuple(elements.shape))
        else:
            scale_bytes = (
                None if dtype == GGUF else bytes_of(xp, scales, "scales", SCALE_TYPES[dtype])
            )
            elements = as_rows(bytes_of(xp, data, "data", dtype), scale_bytes, code)
        length = elements.shape[-1] * 32 // BLOCK_BYTES[dtype] if k is None else operator.index(k)
        if length < 0:
            raise ValueError(f"k is {k}, but must not be negative")
        if swizzled and elements.ndim < 2:
            raise ValueError("data has one axis, but swizzled scales need [..., rows, bytes]")
        if dtype == GGUF and length % 32:
            raise ValueError(
                f"data has rows of {length} elements, but gguf has blocks of 32 in 17 bytes"
            )
        shape = (*elements.shape[:-1], length)
        needed = _formats.quantized_shapes(shape, code)
        if swizzled and needed[1] is not None:
            scale_bytes = as_tiles(scale_bytes, needed[1])
        for part, array, own in ("data", elements, needed[0]), ("scales", scale_bytes, needed[1]):
            if array is not None and tuple(array.shape) != own:
                raise ValueError(
                    f"{part} has shape {tuple(array.shape)},"
                    f" but {name} of shape {shape} needs {own}"
                )
        self._parts = elements, scale_bytes, read_tensor_scale(xp, tensor_scale, name, elements)
        self._format, self._layout = name, _formats.spelled(own_layout)
        self._code, self._k, self._owns_tensor_scale = code, length, False

    @staticmethod
    def _from_parts(
        parts: Arrays, format: str, layout: str, code: int, k: int, owns_tensor_scale: bool = False
    ) -> "MXTensor[Any]":
        q: MXTensor[Any] = object.__new__(MXTensor)
        q._parts, q._format, q._layout, q._code, q._k = parts, format, layout, code, k
        q._owns_tensor_scale = owns_tensor_scale
        return q

    @property
    def _form(self) -> tuple[str, str, int, int]:
        """What `_from_parts` needs beside the arrays."""
        return self._format, self._layout, self._code, self._k

    def _aligned_parts(self) -> Arrays:
        """vmap puts its axes in front of a single tensor scale, where they must meet the data's."""
        data, scales, own = self._parts
        if own is None or own.ndim in (0, data.ndim) or math.prod(own.shape) == 1:
            return self._parts
        return data, scales, own[(..., *[None] * (data.ndim - own.ndim))]

    # ---- What it is ----

    @property
    def data(self) -> ArrayT:
        data: ArrayT = self._parts[0]
        return data

    @property
    def scales(self) -> ArrayT:
        """In the layout "gguf", each block's first byte."""
        data, own, _ = self._parts
        scales: ArrayT = data[..., :: BLOCK_BYTES[GGUF]] if own is None else own
        return scales

    @property
    def tensor_scale(self) -> ArrayT | None:
        own: ArrayT | None = self._aligned_parts()[2]
        return own

    @property
    def format(self) -> str:
        """The name of its elements, such as "e2m1", whichever name it was made with."""
        return self._format

    @property
    def layout(self) -> Layout:
        layout: Layout = self._layout
        return layout

    @property
    def swizzled(self) -> bool:
        return bool(self._code & SWIZZLED)

    @property
    def block(self) -> tuple[int | None, int | None] | None:
        """Of FP8 with such blocks, where None is a whole axis. For other formats it is None."""
        rows, columns = _formats.block_of(self._code)
        return (rows or None, columns or None) if _formats.dtype_of(self._code) == FP8 else None

    @property
    def k(self) -> int:
        return self._k

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return (*self._parts[0].shape[:-1], self._k)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        """As the framework of its arrays names it."""
        return getattr(self._parts[0], "device", "cpu")

    @property
    def nbytes(self) -> int:
        return sum(int(x.nbytes) for x in self._parts if x is not None)

    def __repr__(self) -> str:
        storage = ("" if self.layout == "packed" else f", {self.layout}") + (
            ", swizzled" if self.swizzled else ""
        )
        storage += f", block={self.block}" if self.block else ""
        return f"MXTensor({self.format}{storage}, shape={self.shape}, {type(self.data).__name__})"

    # ---- What it does ----

    def dequantize(self, dtype: object = None, *, out: ArrayT | None = None) -> ArrayT:
        """The values, as float32 (the default, in which MX values are exact) or 16 bits."""
        xp = framework_for(*self._parts)
        own = xp.float32 if dtype is None and out is None else xp.result_dtype(dtype, out)
        o = Options(self._code, self._k, dtype=own)
        given = None if out is None else (out,)
        values: ArrayT = xp.call(DEQUANTIZE, self._aligned_parts(), o, given)[0]
        return values

    def to(self, device: Any, *, non_blocking: bool = False) -> "MXTensor[ArrayT]":
        """The same tensor on a device: a name such as "cuda:0", or its framework's own object."""
        xp = framework_for(*self._parts)
        parts = [None if x is None else xp.move(x, device, non_blocking) for x in self._parts]
        return self._from_parts(tuple(parts), *self._form)

    def __getitem__(self, index: Any) -> "MXTensor[ArrayT]":
        """As for an array: slices share its memory, and an array of indices gathers."""
        xp = framework_for(*self._parts, *(index if isinstance(index, tuple) else (index,)))
        own = tuple(
            x if x is None else xp.take(x, "data", None, None) for x in self._aligned_parts()
        )
        parts, code = _indexing.pick(xp, own, self._code, self._k, index)
        return self._from_parts(parts, self._format, self._layout, code, self._k)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        # JAX clamps an index that is out of range, so indexing alone would never end.
        return (self[i] for i in range(len(self)))

    # ---- In a pickle ----

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, so that a pickle depends on nothing private."""
        names = "format", "k", "layout", "swizzled", *["block"] * bool(self.block)
        arrays = dict(zip(PARTS, self._aligned_parts(), strict=True))
        return arrays | {name: getattr(self, name) for name in names}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        MXTensor.__init__(self, **arguments)
