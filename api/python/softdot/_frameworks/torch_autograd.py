"""A record's derivatives, as PyTorch's autograd calls them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from softdot._frameworks.base import Framework
from softdot._frameworks.torch_checks import check_inputs
from softdot._record import Arrays, Kind, Op, Options, as_gradient, as_tangent, named, ordered


class Softdot(torch.autograd.function._SingleLevelFunction):
    """Attaches a gradient to outputs that are already computed, as are any tangents.

    Like PyTorch's own operators, and unlike an autograd.Function, it serves one level of torch.func
    and leaves the levels below to the dispatcher.
    """

    apply: ClassVar[Callable[..., Arrays]]

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Framework, Op, Options, Arrays, Arrays], *arrays: Any
    ) -> Arrays:
        xp, op, options, results, ctx.tangents = call
        wanted = {
            name: (x.shape, x.dtype)
            for name, x in zip(op.inputs, arrays, strict=True)
            if x is not None and x.requires_grad
        }
        saved = op.saved(arrays, results, options, wanted)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        ctx.call = xp, op, options, wanted, tuple(saved)
        return results

    @staticmethod
    def jvp(ctx: Any, *unused: Any) -> Arrays:
        tangents: Arrays = ctx.tangents
        del ctx.tangents
        return tangents

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Arrays:
        xp, op, options, wanted, names = ctx.call
        given, kinds = named(op.outputs, gradients), {n: Kind(*k) for n, k in wanted.items()}
        saved = named(names, ctx.saved_tensors)
        found = op.rules.gradient(xp, saved, given, options, kinds) if given else {}
        fitted = {n: as_gradient(xp, found[n], kind) for n, kind in kinds.items() if n in found}
        return None, *ordered(op.inputs, fitted)


def check_differentiable(op: Op, names: Any) -> None:
    for name in names:
        if name not in op.differentiable:
            raise RuntimeError(
                f"{op.refusal(name)}, but that tensor requires one;"
                " detach it or use torch.no_grad()"
            )


def tracked(op: Op, arrays: Arrays) -> list[str]:
    """The inputs that need a gradient."""
    if not torch.is_grad_enabled():
        return []
    return [n for n, x in zip(op.inputs, arrays, strict=True) if x is not None and x.requires_grad]


def tangents_of(arrays: Arrays) -> Arrays:
    # A compiled torch.func.jvp enters its level without telling forward_ad.
    if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
        return (None,) * len(arrays)
    return tuple(None if x is None else forward_ad.unpack_dual(x, level=0).tangent for x in arrays)


def differentiate(
    xp: Framework, op: Op, arrays: Arrays, options: Options, run: Callable[[Arrays], Arrays]
) -> Arrays:
    """The call with derivatives in both modes. `run` makes it without any."""
    moving, wanted = named(op.inputs, tangents_of(arrays)), tracked(op, arrays)
    if not moving and not wanted:
        return run(arrays)
    check_differentiable(op, [*moving, *wanted])
    if op.formula:
        check_inputs(op, arrays, options)
        found = op.formula(xp, named(op.inputs, arrays), options)
        return ordered(op.outputs, found)
    assert op.rules
    primals = tuple(
        forward_ad.unpack_dual(x, level=0).primal if name in moving else x
        for name, x in zip(op.inputs, arrays, strict=True)
    )

    def attach(inputs: Arrays, tangents: Arrays) -> Arrays:
        with torch._functorch.utils.enable_single_level_autograd_function():
            results: Arrays = Softdot.apply((xp, op, options, run(primals), tangents), *inputs)
        return results

    results = attach(primals, ()) if wanted else run(primals)
    if not moving:
        return results
    found = op.rules.tangent(xp, op.saved(primals, results, options, moving), moving, options)
    tangents: Arrays = tuple(
        None if y is None else as_tangent(xp, found[name], y).contiguous()
        for name, y in zip(op.outputs, results, strict=True)
    )
    # With both modes at once, the tangents' gradient goes through `results`. The gradient's own
    # tangent needs saved tensors that have tangents, which takes a second call.
    if wanted:
        return attach(arrays, tangents)
    pairs = zip(results, tangents, strict=True)
    return tuple(None if y is None else torch._make_dual(y, t, 0) for y, t in pairs)
