"""NumPy arrays, through the buffer protocol, which also carries ml_dtypes' bfloat16."""

from typing import Any

import numpy as np

from softdot._formats import ARRAY_TYPES, FLOATS, Shape
from softdot._frameworks.base import DType, not_a_float
from softdot._frameworks.eager import Eager, Exported, Place
from softdot._imports import after_import
from softdot._record import Array

CODES: dict[DType, int] = {}
FLOAT_TYPES: set[DType] = set()


def learn(*names: str) -> None:
    CODES.update({np.dtype(name): ARRAY_TYPES[name] for name in names})
    FLOAT_TYPES.update(np.dtype(name) for name in names if name in FLOATS)


learn(*ARRAY_TYPES.keys() - {"bfloat16"})
after_import("ml_dtypes", lambda: learn("bfloat16"))


class NumPyTypes:
    """For the libraries that use NumPy's dtypes."""

    float32, float64, uint8, bool_ = map(np.dtype, ("float32", "float64", "uint8", "bool"))
    int32 = np.dtype("int32")
    floats = FLOAT_TYPES

    def code(self, dtype: DType) -> int:
        if dtype not in CODES:
            raise not_a_float(dtype)
        return CODES[dtype]

    def own_dtype(self, given: Any) -> DType:
        return np.dtype(given)


class NumPy(NumPyTypes, Eager):
    name = "NumPy"
    array: Any = np.ndarray
    math: Any = np

    def export(self, x: Array) -> Exported:
        if type(x) is not np.ndarray and hasattr(x, "mask"):
            raise TypeError("an array is a masked array, whose mask would be ignored")
        return x, self.code(x.dtype)

    def aligned(self, x: Array) -> Array:
        return x if x.flags.aligned else x.copy("K")

    def place(self, x: Array) -> Place:
        return 0, 0, None

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Array:
        return np.empty_like(x, dtype, "K", False)

    def constant(self, beside: Array, value: object, dtype: DType) -> Array:
        values = np.asarray(value)  # an empty list becomes floats
        return values.astype(dtype, casting="same_kind" if values.size else "unsafe")

    def arange(self, beside: Array, count: int) -> Array:
        return np.arange(count)

    def move(self, x: Array, device: Any, non_blocking: bool) -> Array:
        if str(device).lower() != "cpu":
            raise ValueError(
                f"device is {device!r}, but NumPy arrays are on the CPU;"
                " make the MXTensor from PyTorch, JAX or CuPy arrays"
            )
        return x


framework = NumPy()
framework.register(np.ndarray)
