"""PyTorch tensors as plain memory, through DLPack, on the current stream of their device."""

import torch

from softdot._codes import FLOATS, not_a_float
from softdot._eager import Eager
from softdot._framework import Array, DType, Shape

CODES = {getattr(torch, name): code for name, code in FLOATS.items()}


class TorchEager(Eager):
    name = "PyTorch"

    def as_bytes(self, x: Array) -> Array:
        return x.view(torch.uint8)

    def code(self, dtype: DType) -> int:
        if dtype not in CODES:
            raise not_a_float(dtype)
        return CODES[dtype]

    def dtype(self, given: DType) -> DType:
        dtype = getattr(torch, given, None) if isinstance(given, str) else given
        if not isinstance(dtype, torch.dtype):
            raise not_a_float(given)
        return dtype

    export = staticmethod(torch._C._to_dlpack)  # type: ignore[assignment]

    def stream(self, x: Array) -> int:
        # torch.cuda.current_stream would take longer than all the rest of a small call.
        return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        return beside.new_empty(shape, dtype=dtype)

    def empty_like(self, x: Array, dtype: DType) -> Array:
        return torch.empty_like(x) if dtype is None else torch.empty_like(x, dtype=dtype)


eager = TorchEager()
