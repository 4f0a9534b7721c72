"""NumPy arrays, through the buffer protocol, which also carries ml_dtypes' bfloat16."""

import functools

import numpy as np

from softdot._codes import FLOATS, not_a_float
from softdot._eager import Eager
from softdot._framework import Array, DType, Shape


@functools.cache
def code_of(dtype: DType) -> int:
    if dtype.name not in FLOATS or not dtype.isnative:
        raise not_a_float(dtype)
    return FLOATS[dtype.name]


class NumPy(Eager):
    name = "NumPy"

    def as_bytes(self, x: Array) -> Array:
        return x.view(np.uint8)

    def code(self, dtype: DType) -> int:
        return code_of(dtype)

    def dtype(self, given: DType) -> DType:
        return np.dtype(given)

    def export(self, x: Array) -> object:
        if hasattr(x, "mask"):
            raise TypeError("an array is a masked array, whose mask would be ignored")
        return x

    def stream(self, x: Array) -> int:
        return 0

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Array:
        return np.empty_like(x, dtype, subok=False)


framework = NumPy()
