"""The C library's checks, for tensors that have no memory to run on."""

from collections.abc import Sequence
from typing import Any

import torch

from softdot import _native
from softdot._frameworks.torch_eager import TorchEager, eager
from softdot._record import Array, Arrays, Op, Options


def example(value: Any) -> Any:
    """The value with which a symbol was traced. That of a size that depends on data is None."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def check(op: Op, arrays: Arrays, options: Options) -> None:
    """Raises what the call would, from the shapes and devices of its inputs and outputs."""
    present = [x for x in arrays if x is not None]
    if any(x.device != present[0].device for x in present):
        raise ValueError("the arrays of one call must be on one device")
    shapes = [
        None if x is None else (tuple(map(example, x.shape)), eager.code(x.dtype)) for x in arrays
    ]
    sizes = [example(value) for value in options if isinstance(value, torch.SymInt)]
    if None not in sizes and not any(x and None in x[0] for x in shapes):
        _native.plan(op.binding, tuple(map(example, options)), shapes, 0, 0, None)


class Described:
    """A tensor's shape, dtype and device, without the cost or the trace of a real one."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device):
        self.shape, self.ndim, self.dtype, self.device = tuple(shape), len(shape), dtype, device


class Describer(TorchEager):
    def empty(self, beside: Array, shape: Sequence[int], dtype: torch.dtype) -> Described:
        return Described(shape, dtype, beside.device)

    def empty_like(self, x: Array, dtype: torch.dtype | None) -> Described:
        return Described(x.shape, dtype or x.dtype, x.device)


def check_inputs(op: Op, arrays: Arrays, options: Options) -> None:
    check(op, arrays + op.results(Describer(), arrays, options), options)
