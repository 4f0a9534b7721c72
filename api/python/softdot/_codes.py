"""The numbers that softdot.h and native/request.h give to types, options and operations."""

from typing import Literal, TypeVar

# Each operation's options, and its arrays.
SOFTMAX = 0  # axis, log, 0; x, y
BACKWARD = 1  # axis, log, 0; y, dy, dx
QUANTIZE = 2  # rounding, k, 0; x, data, scales
DEQUANTIZE = 3  # 0, k, 0; data, scales, x
SCALED_DOT = 4  # precision, k of a, k of b; a, its scales, b, its scales, c

Format = Literal["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8"]
Rounding = Literal["floor", "rceil"]
Precision = Literal["exact", "fast"]

FLOATS = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
FORMATS = {"e4m3": 5, "e5m2": 6, "e3m2": 7, "e2m3": 8, "e2m1": 9, "int8": 10}
E8M0 = 11
ROUNDINGS = {"floor": 0, "rceil": 1}
PRECISIONS = {"exact": 0, "fast": 1}

BITS = {5: 8, 6: 8, 7: 6, 8: 6, 9: 4, 10: 8}
BLOCK = 32

T = TypeVar("T")


def choose(argument: str, value: str, choices: dict[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[value]


def not_a_float(dtype: object) -> TypeError:
    return TypeError(f"a dtype is {dtype}, but must be one of {', '.join(FLOATS)}")
