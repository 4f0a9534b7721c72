"""PyTorch tensors as plain memory, through DLPack, on the current stream of their device."""

from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from softdot._formats import ARRAY_TYPES, FLOATS, Shape
from softdot._frameworks.base import DType, not_a_float
from softdot._frameworks.eager import Eager, Exported, Place
from softdot._record import Array

CODES = {getattr(torch, name): code for name, code in ARRAY_TYPES.items()}
to_dlpack, is_any_autocast_enabled = torch._C._to_dlpack, torch._C._is_any_autocast_enabled


def scratch(device: int, size: int) -> Exported:
    return to_dlpack(torch.empty(size, dtype=torch.uint8, device=device)), ARRAY_TYPES["uint8"]


class TorchEager(Eager):
    name = "PyTorch"
    array = torch.Tensor
    math = torch
    float32, float64, uint8, bool_ = torch.float32, torch.float64, torch.uint8, torch.bool
    int32 = torch.int32
    floats = tuple(getattr(torch, name) for name in FLOATS)

    def export(self, x: Array) -> Exported:
        return to_dlpack(x), self.code(x.dtype), x.untyped_storage().nbytes(), x.storage_offset()

    def aligned(self, x: Array) -> Array:
        return x.clone() if x.data_ptr() % x.element_size() else x

    def place(self, x: Array) -> Place:
        if x.is_cuda:
            # torch.cuda.current_stream would take longer than all the rest of a small call.
            return torch._C._cuda_getCurrentRawStream(x.get_device()), 0, scratch
        return 0, torch.get_num_threads(), None

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        return beside.new_empty(size=shape, dtype=dtype)  # by name, it is parsed faster

    def empty_like(self, x: Array, dtype: DType) -> Array:
        return torch.empty_like(x) if dtype is None else torch.empty_like(x, dtype=dtype)

    def code(self, dtype: DType) -> int:
        if dtype not in CODES:
            raise not_a_float(dtype)
        return CODES[dtype]

    def own_dtype(self, given: Any) -> DType:
        if isinstance(given, torch.dtype):
            return given
        return getattr(torch, given if isinstance(given, str) else np.dtype(given).name, None)

    def index_dtype(self) -> DType:
        return torch.int64

    def autocasts(self, x: Array) -> bool:
        return bool(x.is_cuda) and torch.is_autocast_enabled()

    def is_eager(self) -> bool:
        return not (is_dynamo_compiling() or is_any_autocast_enabled())

    def constant(self, beside: Array, value: Any, dtype: DType) -> Array:
        device = beside.device if isinstance(beside, torch.Tensor) else None
        if isinstance(value, (list, tuple)):
            return torch.tensor(value, dtype=dtype, device=device)
        # torch.full would make a compiler's symbol a constant again.
        if self.varies(value):
            return torch.ones((), dtype=dtype, device=device) * value
        return torch.full(
            (), float(value) if dtype.is_floating_point else int(value), dtype=dtype, device=device
        )

    def follow(self, x: Array, beside: Array) -> Array:
        return x.to(beside.device) if x.ndim == 0 and x.is_cpu else x

    def varies(self, number: float) -> bool:
        if is_dynamo_compiling():
            return bool(torch.ops.softdot.empty_unless_symbol(number).shape[0])
        return self.is_symbol(number)

    def is_symbol(self, x: object) -> bool:
        return isinstance(x, (torch.SymFloat, torch.SymInt))

    def is_mapping(self) -> bool:
        return torch._C._are_functorch_transforms_active()

    def is_tracked(self, x: Array) -> bool:
        return bool(x.requires_grad) and torch.is_grad_enabled()

    def detach(self, x: Array) -> Array:
        return x.detach()

    def arange(self, beside: Array, count: int) -> Array:
        return torch.arange(count, device=beside.device)

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else x.to(dtype)

    def to_front(self, x: Array, axis: int) -> Array:
        return x.movedim(axis, 0)  # vmap has no rule for its alias moveaxis

    def move(self, x: Array, device: Any, non_blocking: bool) -> Array:
        name = device.lower() if isinstance(device, str) else device
        return x.to(torch.device(name), non_blocking=non_blocking)


eager = TorchEager()
