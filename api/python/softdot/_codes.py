"""The numbers that softdot.h and native/request.h give to types, options and operations."""

from typing import Literal, TypeVar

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

FLOATS = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
FORMATS = {  # the dtype of each of a format's layouts
    "e4m3": {"packed": 5, "unpacked": 5},
    "e5m2": {"packed": 6, "unpacked": 6},
    "e3m2": {"packed": 7, "unpacked": 13},
    "e2m3": {"packed": 8, "unpacked": 14},
    "e2m1": {"packed": 9, "unpacked": 15, "gguf": 16},
    "int8": {"packed": 10, "unpacked": 10},
    "nvfp4": {"packed": 17},
}
F32 = 1
E4M3 = 5
GGUF = 16
NVFP4 = 17
E8M0 = 11
BOOL = 12
ROUNDINGS = {"floor": 0, "rceil": 1}
PRECISIONS = {"exact": 0, "fast": 1}

# What PyTorch, JAX and ml_dtypes call the types whose bytes are those of a dtype.
BYTE_TYPES = {
    5: "float8_e4m3fn",
    6: "float8_e5m2",
    9: "float4_e2m1fn_x2",
    10: "int8",
    11: "float8_e8m0fnu",
    13: "float6_e3m2fn",
    14: "float6_e2m3fn",
    15: "float4_e2m1fn",
    17: "float4_e2m1fn_x2",
}

# The bytes that 32 elements take.
BLOCK_BYTES = {5: 32, 6: 32, 7: 24, 8: 24, 9: 16, 10: 32, 13: 32, 14: 32, 15: 32, 16: 17, 17: 16}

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
    return dtype, 0 if dtype == GGUF else E4M3 if dtype == NVFP4 else E8M0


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
