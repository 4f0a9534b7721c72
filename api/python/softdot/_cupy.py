"""CuPy arrays, through DLPack, on the current stream of their device."""

import cupy

from softdot._framework import Array, DType, Shape
from softdot._numpy import NumPy


class CuPy(NumPy):
    name = "CuPy"

    def export(self, x: Array) -> object:
        # Not every CuPy exports bfloat16. Stream -1 asks for no synchronisation.
        with x.device:
            return (x.view(cupy.uint16) if x.itemsize == 2 else x).__dlpack__(stream=-1)

    def stream(self, x: Array) -> int:
        return int(cupy.cuda.get_current_stream(x.device.id).ptr)

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        with beside.device:
            return cupy.empty(shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Array:
        with x.device:
            return cupy.empty_like(x, dtype)


framework = CuPy()
