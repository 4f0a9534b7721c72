"""The numbers that softdot.h and native/request.h give to types, options and operations."""

from typing import Literal, TypeVar

# Each operation's options, and its arrays.
SOFTMAX = 0  # axis, log, flags; x, bias, mask, y
BACKWARD = 1  # the same; y, dy, mask, dx
STATS = 2  # the same; x, bias, mask, max, sum
FINISH = 3  # the same; x, bias, mask, max, sum, y
BACKWARD_STATS = 4  # the same; y, dy, mask, sum
BACKWARD_FINISH = 5  # the same; y, dy, mask, sum, dx
QUANTIZE = 6  # rounding, k, 0; x, data, scales
DEQUANTIZE = 7  # 0, k, 0; data, scales, x
SCALED_DOT = 8  # precision, k of a, k of b; a, its scales, b, its scales, c

# The flags.
CAUSAL = 1
EMPTY_ROWS = {"nan": 0, "zero": 2}
REPRODUCIBLE = 4

EmptyRows = Literal["nan", "zero"]
Format = Literal["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8"]
Rounding = Literal["floor", "rceil"]
Precision = Literal["exact", "fast"]

FLOATS = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
FORMATS = {"e4m3": 5, "e5m2": 6, "e3m2": 7, "e2m3": 8, "e2m1": 9, "int8": 10}
E8M0 = 11
BOOL = 12
ROUNDINGS = {"floor": 0, "rceil": 1}
PRECISIONS = {"exact": 0, "fast": 1}

# What PyTorch, JAX and ml_dtypes call the types whose bytes are a format's, or a scale's.
BYTE_TYPES = {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float4_e2m1fn_x2": "e2m1",
    "int8": "int8",
    "float8_e8m0fnu": "e8m0",
}

BITS = {5: 8, 6: 8, 7: 6, 8: 6, 9: 4, 10: 8}
BLOCK = 32

T = TypeVar("T")


def choose(argument: str, value: str, choices: dict[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[value]


def flags_of(causal: bool, empty_rows: EmptyRows, reproducible: bool) -> int:
    flags = 0 if empty_rows == "nan" else choose("empty_rows", empty_rows, EMPTY_ROWS)
    return flags | (CAUSAL if causal else 0) | (REPRODUCIBLE if reproducible else 0)


def not_a_mask(dtype: object) -> TypeError:
    return TypeError(f"mask has dtype {dtype}, but must be bool; pass an additive mask as bias")


def not_a_float(dtype: object) -> TypeError:
    return TypeError(f"a dtype is {dtype}, but must be one of {', '.join(FLOATS)}")
