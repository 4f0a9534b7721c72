"""CuPy arrays, through DLPack, on the current stream of their device."""

from typing import Any

import cupy

from softdot._formats import Shape
from softdot._frameworks.base import DType
from softdot._frameworks.eager import Exported, Place
from softdot._frameworks.numpy import NumPy
from softdot._record import Array


class CuPy(NumPy):
    name = "CuPy"
    array = cupy.ndarray
    math = cupy

    def export(self, x: Array) -> Exported:
        # Not every CuPy exports bfloat16. Stream -1 asks for no synchronisation.
        with x.device:
            capsule = (x.view(cupy.uint16) if x.itemsize == 2 else x).__dlpack__(stream=-1)
        return capsule, self.code(x.dtype)

    def aligned(self, x: Array) -> Array:
        return x

    def scratch(self, device: int, size: int) -> Exported:
        with cupy.cuda.Device(device):
            return self.export(cupy.empty(size, self.uint8))

    def place(self, x: Array) -> Place:
        return int(cupy.cuda.get_current_stream(x.device.id).ptr), 0, self.scratch

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        with beside.device:
            return cupy.empty(shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Array:
        with x.device:
            return cupy.empty_like(x, dtype)

    def cast(self, x: Array, dtype: DType) -> Array:
        with x.device:
            return super().cast(x, dtype)

    def constant(self, beside: Array, value: object, dtype: DType) -> Array:
        values = super().constant(beside, value, dtype)
        with beside.device if isinstance(beside, cupy.ndarray) else cupy.cuda.Device():
            return cupy.asarray(values) if values.ndim else cupy.full((), values.item(), dtype)

    def arange(self, beside: Array, count: int) -> Array:
        with beside.device:
            return cupy.arange(count)

    def move(self, x: Array, device: Any, non_blocking: bool) -> Array:
        if isinstance(device, str):
            kind, _, index = device.lower().partition(":")
            if kind == "cpu":
                return x.get()
            if kind not in ("cuda", "gpu"):
                raise ValueError(f"device is {device!r}, but must be cpu, cuda or cuda:N")
            device = int(index) if index else None
        with cupy.cuda.Device(device):
            return cupy.asarray(x)


framework = CuPy()
framework.register(cupy.ndarray)
