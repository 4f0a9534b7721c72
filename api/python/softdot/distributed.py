"""Softmax and the loss of rows that are sharded over a torch.distributed group, with autograd.

Every rank of the group makes the same calls, on its own slice of each row. Slices may differ in
length, and be empty. Going forward, a rank sends two numbers a row for a softmax, and seven for a
loss. There is no forward mode and no second derivative.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softdot._frameworks.torch import framework as _xp
from softdot._ops import linear_loss, logits, loss, slices
from softdot._ops.logits import EmptyRows, Options
from softdot._ops.softmax import SOFTMAX, input_gradients
from softdot._record import Arrays, Named, Op, as_gradient, named, ordered

__all__ = [
    "cross_entropy",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "softmax",
]


def _gather(own: Tensor, axis: int, group: Any) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    return torch.cat(parts, axis)


def _rank_in(group: Any) -> int:
    # Outside the group a collective would do nothing, and leave the statistics unwritten.
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not in the group")
    return rank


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
    _rank_in(group)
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


# ---- The loss ----


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, op: Op, o: loss.Options, *arrays: Tensor | None) -> Arrays:
        inputs = named(op.inputs, arrays)
        own = (loss if op is loss.LOSS else linear_loss).STATS.call(_xp, inputs, o)["stats"]
        inputs["stats"] = _gather(own[None], 0, group)
        ctx.save_for_backward(*inputs.values())
        ctx.set_materialize_grads(False)
        needs = zip(op.inputs, ctx.needs_input_grad[3:], strict=True)
        wanted = {n: (inputs[n].shape, inputs[n].dtype) for n, needed in needs if needed}
        for name in wanted.keys() - op.differentiable:
            raise RuntimeError(op.refusal(name))
        ctx.call = group, op, o, wanted, tuple(inputs)
        return ordered(op.outputs, op.call(_xp, inputs, o))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Arrays:
        group, op, o, wanted, names = ctx.call
        saved, given = named(names, ctx.saved_tensors), named(op.outputs, gradients)
        # Each rank finds its share of these, which is rounded only once all are added.
        summed = ["line_scale"] if op is loss.LOSS else ["line_scale", "x"]
        own = o if op is loss.LOSS else o._replace(dtype=torch.float32)
        with torch.no_grad():
            found = op.rules.gradient(_xp, saved, given, own, wanted)
            for name in filter(wanted.__contains__, summed):
                found[name] = found[name].contiguous()
                dist.all_reduce(found[name], group=group)
            found = {name: as_gradient(_xp, found[name], kind) for name, kind in wanted.items()}
        if torch.is_grad_enabled():
            sources = *saved.values(), *given.values()
            found = {name: _FirstOrder.apply(g, *sources) for name, g in found.items()}
        return None, None, None, *ordered(op.inputs, found)


def _run_loss(
    x: Tensor, weight: Any, targets: Tensor, group: Any, first_class: int | None, keywords: Any
) -> Any:
    rank, linear_bias = _rank_in(group), keywords.pop("linear_bias", None)
    given = loss.Settings(**keywords)
    if weight is None:
        x = _xp.take_floats(x, "logits", None, _xp.float64)
        arrays, o, shape = loss.read(_xp, x, "logits", targets, given)
        op, arrays["x"], classes = loss.LOSS, x, x.shape[-1]
    else:
        _, arrays, o, shape = linear_loss.read(x, weight, linear_bias, targets, given)
        op, classes = linear_loss.LOSS, len(weight)
    if first_class is None:
        sizes = _gather(torch.tensor([classes], device=arrays["x"].device), 0, group)
        first_class = int(sizes[:rank].sum())
    if first_class < 0:
        raise ValueError(f"first_class is {first_class}, but must not be negative")
    own = o._replace(first_class=first_class)
    results = named(op.outputs, _Loss.apply(group, op, own, *ordered(op.inputs, arrays)))
    return loss.finish(_xp, results, arrays["targets"], shape, given)


def _keywords(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of the call on whole rows."""
    for name in given.keys() - model.__kwdefaults__:
        raise TypeError(f"{model.__name__}() got an unexpected keyword argument {name!r}")
    return dict(model.__kwdefaults__ | given)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    group: Any = None,
    first_class: int | None = None,
    **options: Any,
) -> Tensor:
    """`softdot.cross_entropy` of whole rows, of which this rank has a slice of the logits.

    Every rank passes the same targets and `scale`, and gets the same loss. The slices lie in the
    order of the ranks. `first_class` says where this one starts, which spares the ranks an exchange
    of their lengths and a wait for the device.
    """
    keywords = _keywords(loss.cross_entropy, options)
    result: Tensor = _run_loss(logits, None, targets, group, first_class, keywords)
    return result


def log_probs(
    logits: Tensor,
    targets: Tensor,
    *,
    group: Any = None,
    first_class: int | None = None,
    **options: Any,
) -> Any:
    """`softdot.log_probs`, with slices as in `cross_entropy`."""
    return _run_loss(logits, None, targets, group, first_class, _keywords(loss.log_probs, options))


def linear_cross_entropy(
    hidden: Tensor,
    weight: Any,
    targets: Tensor,
    *,
    group: Any = None,
    first_class: int | None = None,
    **options: Any,
) -> Tensor:
    """`softdot.linear_cross_entropy`, where this rank has some rows of the weight.

    Every rank passes the same `hidden`, and gets its whole gradient.
    """
    keywords = _keywords(linear_loss.linear_cross_entropy, options)
    result: Tensor = _run_loss(hidden, weight, targets, group, first_class, keywords)
    return result


def linear_log_probs(
    hidden: Tensor,
    weight: Any,
    targets: Tensor,
    *,
    group: Any = None,
    first_class: int | None = None,
    **options: Any,
) -> Any:
    """`softdot.linear_log_probs`, with slices as in `linear_cross_entropy`."""
    keywords = _keywords(linear_loss.linear_log_probs, options)
    return _run_loss(hidden, weight, targets, group, first_class, keywords)
