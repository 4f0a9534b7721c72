"""Softmax of rows that are sharded over a torch.distributed group, with autograd.

Every rank of the group makes the same calls, on its own slice of each row. Slices may differ in
length, and be empty. A rank sends two numbers a row going forward, and one going backward. The
gradient of a `scale` that is a tensor takes one more.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softdot._frameworks.torch import framework as _xp
from softdot._ops import logits, slices
from softdot._ops.logits import EmptyRows, Options
from softdot._ops.softmax import SOFTMAX, input_gradients
from softdot._record import Arrays, Named, as_gradient, named, ordered

__all__ = ["log_softmax", "softmax"]


def _gather(own: Tensor, axis: int, group: Any) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    return torch.cat(parts, axis)


class _FirstOrder(torch.autograd.Function):
    """Makes a gradient depend on what it came from, so that differentiating it raises."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("softdot.distributed has no second derivative")


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, o: Options, *arrays: Tensor | None) -> Tensor:
        inputs = named(SOFTMAX.inputs, arrays)
        own = torch.stack(list(slices.STATS.call(_xp, inputs, o).values()))
        inputs["max"], inputs["sum"] = _gather(own, o.axis, group)
        results = slices.FINISH.call(_xp, inputs, o)
        needs = zip(SOFTMAX.inputs, ctx.needs_input_grad[2:], strict=True)
        wanted = {n: (inputs[n].shape, inputs[n].dtype) for n, needed in needs if needed}
        saved = SOFTMAX.saved(arrays, ordered(SOFTMAX.outputs, results), o, wanted)
        ctx.save_for_backward(*saved.values())
        ctx.call = group, o, wanted, tuple(saved)
        y: Tensor = results["y"]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Arrays:
        group, o, wanted, names = ctx.call
        arrays = named(names, ctx.saved_tensors) | {"dy": dy}

        def finish(inputs: Named, options: Options) -> Named:
            return slices.BACKWARD_FINISH.call(_xp, inputs, options)

        with torch.no_grad():
            sums = _gather(slices.BACKWARD_STATS.call(_xp, arrays, o)["sum"], o.axis, group)
            found = input_gradients(_xp, finish, arrays | {"sum": sums}, o, wanted)
            if "line_scale" in found:  # so far, only this slice's share
                dist.all_reduce(found["line_scale"], group=group)
            found = {name: as_gradient(_xp, found[name], kind) for name, kind in wanted.items()}
        if torch.is_grad_enabled():
            found = {name: _FirstOrder.apply(g, *arrays.values()) for name, g in found.items()}
        return None, None, *ordered(SOFTMAX.inputs, found)


def _run(
    x: Tensor,
    axis: int,
    dim: int | None,
    group: Any,
    scale: float | Tensor,
    softcap: float | None,
    bias: Tensor | None,
    mask: Tensor | None,
    sink: float | Tensor | None,
    empty_rows: EmptyRows,
    log: bool,
    dtype: object,
) -> Tensor:
    # Outside the group a collective would do nothing, and leave the statistics unwritten.
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not in the group")
    x = _xp.take_floats(x, "x", None, _xp.float64)
    number, line_scale = logits.read_scale(_xp, scale, x, False)
    own = _xp.dtype(dtype) if dtype is not None else _xp.wide(x.dtype) if _xp.autocasts(x) else None
    o = logits.read_options(x, axis, dim, number, softcap, False, None, empty_rows, False, log, own)
    options = logits.read_bias(_xp, bias, x), logits.read_mask(_xp, mask, x), line_scale
    y: Tensor = _Softmax.apply(group, o, x, *options, logits.read_sink(_xp, sink, x))
    return y


def softmax(
    x: Tensor,
    axis: int = -1,
    *,
    dim: int | None = None,
    group: Any = None,
    scale: float | Tensor = logits.ONE,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    sink: float | Tensor | None = None,
    empty_rows: EmptyRows = "nan",
    dtype: object = None,
) -> Tensor:
    """This rank's slice of `softdot.softmax` over whole rows. None means the default group.

    Every rank passes the same `scale` and `sink`, and gets their whole gradients.
    """
    return _run(x, axis, dim, group, scale, softcap, bias, mask, sink, empty_rows, False, dtype)


def log_softmax(
    x: Tensor,
    axis: int = -1,
    *,
    dim: int | None = None,
    group: Any = None,
    scale: float | Tensor = logits.ONE,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    sink: float | Tensor | None = None,
    empty_rows: EmptyRows = "nan",
    dtype: object = None,
) -> Tensor:
    """The logarithm of `softmax`, with the same arguments."""
    return _run(x, axis, dim, group, scale, softcap, bias, mask, sink, empty_rows, True, dtype)
