"""A record's derivatives, as PyTorch's autograd calls them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from softdot._frameworks.base import Framework
from softdot._frameworks.torch_checks import check_inputs
from softdot._record import Arrays, Named, Op, Options, as_gradient, as_tangent, named, ordered


class Softdot(torch.autograd.function._SingleLevelFunction):
    """Attaches a gradient to outputs that are already computed, as are any tangents.

    Like PyTorch's own operators, and unlike an autograd.Function, it serves one level of torch.func
    and leaves the levels below to the dispatcher.
    """

    apply: ClassVar[Callable[..., Arrays]]

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Arrays:
        ctx.call, saved, results, tangents = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if tangents:
            ctx.tangents = tangents
        outputs: Arrays = results
        return outputs

    @staticmethod
    def jvp(ctx: Any, *unused: Any) -> Arrays:
        tangents: Arrays = ctx.tangents
        del ctx.tangents
        return tangents

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Arrays:
        xp, op, options, inputs, kinds, names = ctx.call
        saved, given = named(names, ctx.saved_tensors), named(op.outputs, gradients)
        found = op.rules.gradient(xp, saved, given, options, kinds) if given else {}
        wanted = [name if name in kinds and name in found else None for name in inputs]
        return None, *[name and as_gradient(xp, found[name], kinds[name]) for name in wanted]


def attach(
    xp: Framework,
    op: Op,
    arrays: Arrays,
    options: Options,
    results: Arrays,
    inputs: Named,
    tangents: Arrays = (),
) -> Arrays:
    """`inputs` are those of `arrays` that require a gradient, and any that have a tangent."""
    kinds = {name: (x.shape, x.dtype) for name, x in inputs.items() if x.requires_grad}
    saved = op.saved(arrays, results, options, kinds)
    call = xp, op, options, tuple(inputs), kinds, tuple(saved)
    return Softdot.apply((call, saved.values(), results, tangents), *inputs.values())


def refuse(op: Op, name: str) -> RuntimeError:
    return RuntimeError(
        f"{op.refusal(name)}, but that tensor requires one; detach it or use torch.no_grad()"
    )


def tracked(op: Op, arrays: Arrays) -> Named:
    """The inputs that require a gradient. Raises if the operation has none for one of them."""
    inputs = {}
    for name, x in zip(op.inputs, arrays, strict=True):
        if x is not None and x.requires_grad:
            if name not in op.differentiable:
                raise refuse(op, name)
            inputs[name] = x
    return inputs


def tangents_of(arrays: Arrays) -> Arrays:
    # A compiled torch.func.jvp enters its level without telling forward_ad.
    if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
        return (None,) * len(arrays)
    return tuple(None if x is None else forward_ad.unpack_dual(x, level=0).tangent for x in arrays)


def is_float(y: Any) -> bool:
    return y is not None and y.is_floating_point()


def differentiate(
    xp: Framework, op: Op, arrays: Arrays, options: Options, run: Callable[[Arrays], Arrays]
) -> Arrays:
    """The call with derivatives in both modes. `run` makes it without any."""
    moving = named(op.inputs, tangents_of(arrays))
    wanted = tracked(op, arrays) if torch.is_grad_enabled() else {}
    if not moving and not wanted:
        return run(arrays)
    for name in moving.keys() - op.differentiable:
        raise refuse(op, name)
    if op.formula:
        check_inputs(op, arrays, options)
        found = op.formula(xp, named(op.inputs, arrays), options)
        return ordered(op.outputs, found)
    assert op.rules
    primals = tuple(
        forward_ad.unpack_dual(x, level=0).primal if name in moving else x
        for name, x in zip(op.inputs, arrays, strict=True)
    )

    def run_and_attach(values: Arrays, tangents: Arrays = ()) -> Arrays:
        inputs = {n: x for n, x in named(op.inputs, values).items() if n in wanted or n in moving}
        results = run(primals)
        with torch._functorch.utils.enable_single_level_autograd_function():
            return attach(xp, op, values, options, results, inputs, tangents)

    results = run_and_attach(primals) if wanted else run(primals)
    if not moving:
        return results
    found = op.rules.tangent(xp, op.saved(primals, results, options, moving), moving, options)
    tangents: Arrays = tuple(
        as_tangent(xp, found[name], y).contiguous() if is_float(y) else None
        for name, y in zip(op.outputs, results, strict=True)
    )
    # With both modes at once, the tangents' gradient goes through `results`. The gradient's own
    # tangent needs saved tensors that have tangents, which takes a second call.
    if wanted:
        return run_and_attach(arrays, tangents)
    pairs = zip(results, tangents, strict=True)
    return tuple(y if t is None else torch._make_dual(y, t, 0) for y, t in pairs)
