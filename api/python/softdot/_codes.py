"""The numbers that softdot.h and native/request.h give to types, options and operations."""

from typing import Literal, NamedTuple, TypeVar

from . import _native

# Each operation's options, and its arrays.
SOFTMAX = 0  # axis, log, flags; x, bias, mask, y
BACKWARD = 1  # the same; y, dy, mask, dx
STATS = 2  # the same; x, bias, mask, max, sum
FINISH = 3  # the same; x, bias, mask, max, sum, y
BACKWARD_STATS = 4  # the same; y, dy, mask, sum
BACKWARD_FINISH = 5  # the same; y, dy, mask, sum, dx
# An operand is three arrays: data, scales and tensor scale.
QUANTIZE = 6  # rounding, k, 0; x, a tensor scale to keep, the operand
DEQUANTIZE = 7  # 0, k, 0; the operand, x
SCALED_DOT = 8  # precision, k of a, k of b; a, b, c

# The flags of a softmax.
CAUSAL = 1
EMPTY_ROWS = {"nan": 0, "zero": 2}
REPRODUCIBLE = 4

# Part of an operand's format, and of the first option; there, b's is one bit higher.
SWIZZLED = 0x100

EmptyRows = Literal["nan", "zero"]
Format = Literal["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8", "nvfp4"]
Layout = Literal["packed", "unpacked", "gguf"]
Rounding = Literal["floor", "rceil"]
Precision = Literal["exact", "fast"]


class DType(NamedTuple):
    name: str
    code: int
    kind: str
    element: int  # the type whose codes it holds
    scale: int  # the type of its array of scales, or 0
    block_bytes: int  # that 32 elements take


DTYPES = {row[1]: DType(*row) for row in _native.dtypes()}
CODES = {t.name: t.code for t in DTYPES.values()}
F32, E4M3, E8M0, BOOL, GGUF, NVFP4 = (
    CODES[name] for name in ("f32", "e4m3", "e8m0", "bool", "e2m1_gguf", "nvfp4")
)


def _layouts(format: DType) -> dict[str, int]:
    others = {t.kind: t.code for t in DTYPES.values() if t.element == format.code}
    layouts = {"packed": format.code, "unpacked": others.get("UNPACKED", format.code)}
    return layouts | ({"gguf": others["GGUF"]} if "GGUF" in others else {})


FLOATS = {t.name.replace("f", "float"): t.code for t in DTYPES.values() if t.kind == "FLOAT"}
# The dtype of each of a format's layouts.
FORMATS = {t.name: _layouts(t) for t in DTYPES.values() if t.kind == "MX"}
FORMATS["nvfp4"] = {"packed": NVFP4}
ROUNDINGS = {"floor": 0, "rceil": 1}
PRECISIONS = {"exact": 0, "fast": 1}

# What PyTorch, JAX and ml_dtypes call the types whose bytes are those of a dtype.
BYTE_TYPES = {
    CODES["e4m3"]: "float8_e4m3fn",
    CODES["e5m2"]: "float8_e5m2",
    CODES["e2m1"]: "float4_e2m1fn_x2",
    CODES["int8"]: "int8",
    CODES["e8m0"]: "float8_e8m0fnu",
    CODES["e3m2_unpacked"]: "float6_e3m2fn",
    CODES["e2m3_unpacked"]: "float6_e2m3fn",
    CODES["e2m1_unpacked"]: "float4_e2m1fn",
    CODES["nvfp4"]: "float4_e2m1fn_x2",
}

BLOCK_BYTES = {t.code: t.block_bytes for t in DTYPES.values()}
SCALE_TYPES = {t.code: t.scale for t in DTYPES.values()}

T = TypeVar("T")


def choose(argument: str, value: str, choices: dict[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[value]


def format_code(format: Format, layout: Layout, swizzled: bool) -> int:
    dtype = choose(f"for {format}, layout", layout, choose("format", format, FORMATS))
    if swizzled and dtype == GGUF:
        raise ValueError("swizzled is set, but gguf blocks hold their own scales")
    return dtype | (SWIZZLED if swizzled else 0)


def dtypes_of(format: int) -> tuple[int, int]:
    """Of an operand's data and scales. GGUF has no array of scales, so their dtype is 0."""
    dtype = format & ~SWIZZLED
    return dtype, SCALE_TYPES[dtype]


def first_option(choice: int, first: int, second: int = 0) -> int:
    """From a rounding or precision, and the operands' formats."""
    return choice | (first & SWIZZLED) | (second & SWIZZLED) << 1


def flags_of(causal: bool, empty_rows: EmptyRows, reproducible: bool) -> int:
    flags = 0 if empty_rows == "nan" else choose("empty_rows", empty_rows, EMPTY_ROWS)
    return flags | (CAUSAL if causal else 0) | (REPRODUCIBLE if reproducible else 0)


def not_a_mask(dtype: object) -> TypeError:
    return TypeError(f"mask has dtype {dtype}, but must be bool; pass an additive mask as bias")


def not_a_float(dtype: object) -> TypeError:
    return TypeError(f"a dtype is {dtype}, but must be one of {', '.join(FLOATS)}")
