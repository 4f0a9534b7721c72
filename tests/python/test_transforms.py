"""Every record under every transform of PyTorch and JAX, against the framework's own arithmetic.

A transform takes a function and its arguments, and returns arrays. Those marked `derivative` must
raise for a record that has none.
"""

import functools
import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from arrays import Jax, Torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from records import USES, world_of
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from softdot._record import OPS

TRANSFORMS = {}


def transform(derivative):
    def register(function):
        TRANSFORMS[function.__name__] = function, derivative
        return function

    return register


def loss_of(f):
    """Not linear, so that even a product has second derivatives of every kind."""

    def loss(*args):
        y = f(*args)
        return (y * y * y / 16 + y * y).sum()

    return loss


def every(args):
    return tuple(range(len(args)))


def directions(args):
    return tuple(x * x - 1 for x in args)


def twice(x, stack):
    return stack([x, 0.5 * x], -1)


# ---- PyTorch ----


def leaves(args):
    return [x.detach().requires_grad_() for x in args]


@transform(True)
def torch_backward(f, args):
    args = leaves(args)
    return torch.autograd.grad(loss_of(f)(*args), args)


@transform(True)
def torch_backward_for_the_last_alone(f, args):
    return torch_backward(functools.partial(f, *args[:-1]), args[-1:])


@transform(True)
def torch_double_backward(f, args):
    args = leaves(args)
    first = torch.autograd.grad(loss_of(f)(*args), args, create_graph=True)
    return torch.autograd.grad(first, args, [x.detach() for x in directions(args)])


@transform(True)
def torch_forward_mode(f, args):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*map(forward_ad.make_dual, args, directions(args))))


@transform(True)
def torch_both_modes_at_once(f, args):
    with forward_ad.dual_level():
        inputs = leaves(args)
        duals = list(map(forward_ad.make_dual, inputs, directions(args)))
        loss = loss_of(f)(*duals)
        gradients = torch.autograd.grad(loss, duals, retain_graph=True)
        of_tangent = torch.autograd.grad(forward_ad.unpack_dual(loss).tangent, inputs)
        return [forward_ad.unpack_dual(g) for g in gradients], of_tangent


def checkpointed(f):
    return functools.partial(checkpoint, f, use_reentrant=False)


@transform(True)
def torch_checkpoint(f, args):
    """PyTorch's checkpoint itself has no forward mode."""
    return [mode(checkpointed(f), args) for mode in (torch_backward, torch_double_backward)]


@transform(True)
def torch_reentrant_checkpoint(f, args):
    args = leaves(args)
    checkpoint(loss_of(f), *args, use_reentrant=True).backward()
    return [x.grad for x in args]


@transform(True)
def torch_func_grad(f, args):
    return torch.func.grad(loss_of(f), every(args))(*args)


@transform(True)
def torch_func_jvp(f, args):
    return torch.func.jvp(f, tuple(args), directions(args))


def along_directions(f, args):
    """The loss as a function of one step for each argument."""
    pairs = list(zip(args, directions(args), strict=True))
    return lambda steps: loss_of(f)(*(x + steps[i] * d for i, (x, d) in enumerate(pairs)))


@transform(True)
def torch_func_hessians(f, args):
    orders = torch.func.jacfwd, torch.func.jacrev
    loss, steps = along_directions(f, args), args[0].new_zeros(len(args))
    return [outer(inner(loss))(steps) for outer in orders for inner in orders]


def mapped_in_turn(vmap, stack, f, args):
    """Over each argument alone, and over all."""
    choices = [[i == j for j in every(args)] for i in every(args)] + [[True] * len(args)]
    return [
        vmap(f, tuple(x.ndim if on else None for x, on in zip(args, chosen, strict=True)))(
            *(twice(x, stack) if on else x for x, on in zip(args, chosen, strict=True))
        )
        for chosen in choices
    ]


def torch_mapped(f, args):
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        return mapped_in_turn(torch.vmap, torch.stack, f, args)
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


@transform(False)
def torch_vmap(f, args):
    return torch_mapped(f, args)


@transform(True)
def torch_vmap_of_grad(f, args):
    return torch_mapped(lambda *args: torch_func_grad(f, args), args)


@transform(True)
def torch_backward_of_vmap(f, args):
    return torch_backward(torch.vmap(f, -1), [twice(x, torch.stack) for x in args])


def compiled(f, **options):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager", **options)


@transform(False)
def torch_compile(f, args):
    return compiled(f, dynamic=True)(*args)


@transform(True)
def torch_compile_backward(f, args):
    return torch_backward(compiled(f), args)


@transform(True)
def torch_compile_of_func(f, args):
    return compiled(lambda *args: (torch_func_grad(f, args), torch_func_jvp(f, args)))(*args)


def exported(f, args):
    class Module(torch.nn.Module):
        def forward(self, *args):
            return f(*args)

    stored = io.BytesIO()
    torch.export.save(torch.export.export(Module(), tuple(args), strict=False), stored)
    stored.seek(0)
    return torch.export.load(stored).module()


@transform(False)
def torch_export(f, args):
    return exported(f, directions(args))(*args)


@transform(True)
def torch_export_derivatives(f, args):
    return [mode(exported(f, args), args) for mode in (torch_backward, torch_func_jvp)]


@transform(False)
def torch_make_fx(f, args):
    return [
        make_fx(lambda args: f(*args), pre_dispatch=pre)(directions(args))(tuple(args))
        for pre in (False, True)
    ]


@transform(True)
def torch_autocast(f, args):
    """Autocast would round the operands of PyTorch's own product, so only ours runs under it."""
    with torch.autocast(args[0].device.type, enabled=f.is_ours):
        return torch_backward(f, args)


# ---- JAX ----


@transform(False)
def jax_jit(f, args):
    return f(*args), jax.jit(f)(*args)


def gradient_of(f, args):
    return jax.grad(loss_of(f), every(args))


@transform(True)
def jax_grad(f, args):
    return gradient_of(f, args)(*args), gradient_of(jax.jit(f), args)(*args)


@transform(True)
def jax_grad_for_the_last_alone(f, args):
    return jax.jit(jax.grad(loss_of(f), len(args) - 1))(*args)


@transform(True)
def jax_jvp(f, args):
    return jax.jit(lambda *args: jax.jvp(f, args, directions(args)))(*args)


@transform(True)
def jax_hessians(f, args):
    orders = jax.jacfwd, jax.jacrev

    def hessians(*args):
        loss, steps = along_directions(f, args), jnp.zeros(len(args), args[0].dtype)
        return [outer(inner(loss))(steps) for outer in orders for inner in orders]

    return jax.jit(hessians)(*args)


@transform(True)
def jax_remat(f, args):
    return jax.jit(gradient_of(jax.checkpoint(f), args))(*args)


@transform(False)
def jax_vmap(f, args):
    return jax.jit(lambda *args: mapped_in_turn(jax.vmap, jnp.stack, f, args))(*args)


@transform(True)
def jax_vmap_of_grad(f, args):
    gradient = gradient_of(jax.jit(f), args)
    return jax.jit(lambda *args: mapped_in_turn(jax.vmap, jnp.stack, gradient, args))(*args)


@transform(True)
def jax_transpose_of_mapped_tangents(f, args):
    def push(*tangents):
        return jax.vmap(lambda *t: jax.jvp(f, args, t)[1], -1)(*tangents)

    tangents = [twice(x, jnp.stack) for x in directions(args)]
    return jax.jit(lambda: jax.linear_transpose(push, *tangents)(push(*tangents)))()


def mesh_of(axis_type):
    return jax.make_mesh(
        (2, 2), ("batch", "rows"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )


def shard_mapped(f, args):
    specs = tuple(P("batch") if x.ndim > 1 else P() for x in args)
    return jax.shard_map(f, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P("batch"))


@transform(False)
def jax_mesh_shard_map(f, args):
    return jax.jit(shard_mapped(f, args))(*args)


@transform(True)
def jax_mesh_shard_map_derivatives(f, args):
    """The gradient is taken outside, and inside, where a replicated argument's must be summed."""
    mapped, specs = shard_mapped(f, args), tuple(P("batch") if x.ndim > 1 else P() for x in args)
    inside = jax.shard_map(
        jax.grad(lambda *args: jax.lax.psum(loss_of(f)(*args), "batch"), every(args)),
        mesh=mesh_of(AxisType.Auto),
        in_specs=specs,
        out_specs=specs,
    )
    return jax.jit(gradient_of(mapped, args))(*args), jax.jit(inside)(*args), jax_jvp(mapped, args)


def on_meshes(function, args):
    """With the batch and the rows cut. No line is, so nothing may be gathered."""
    results = []
    for axis_type in AxisType.Auto, AxisType.Explicit:
        mesh = mesh_of(axis_type)
        specs = [
            P("batch", *[None] * (x.ndim - 3), "rows" if x.shape[-2] == 6 else None)
            if x.ndim > 1
            else P()
            for x in args
        ]
        placed = [
            jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)
        ]
        with jax.set_mesh(mesh):
            program = jax.jit(function).lower(*placed).compile()
            assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
            results.append(program(*placed))
    return results


@transform(False)
def jax_mesh_sharded(f, args):
    results = on_meshes(f, args) if f.is_ours else [f(*args)] * 2
    assert not f.is_ours or all(y.addressable_shards[0].data.size == y.size // 4 for y in results)
    return results


@transform(True)
def jax_mesh_sharded_derivatives(f, args):
    def both(*args):
        return gradient_of(f, args)(*args), jax.jvp(f, args, directions(args))

    return on_meshes(both, args) if f.is_ours else [jax.jit(both)(*args)] * 2


# ---- The tests ----


def bound(function, world, is_ours):
    def f(*args):
        return function(world, *args)

    f.is_ours = is_ours
    return f


def as_numpy(results):
    arrays = jax.tree.leaves(results)
    return [
        x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x) for x in arrays
    ]


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("use", USES)
def test_transform(device, rng, use, name):
    (apply, derivative), use = TRANSFORMS[name], USES[use]
    if name.startswith("jax_mesh"):
        if device != "cpu":
            pytest.skip("a mesh needs several devices")
        if "sharded" in name and not use.cut:
            pytest.skip("its rows cannot be cut")
        Jax(device).to(np.zeros(1))
        math, to = jnp, np.asarray
    else:
        math, to = (jnp, Jax(device).to) if name.startswith("jax") else (torch, Torch(device).to)
    world = world_of(math, to)
    args = tuple(to(rng.normal(size=shape).astype(np.float32)) for shape in use.shapes)
    args = tuple(map(jnp.asarray, args)) if math is jnp else args
    if derivative and not use.differentiable:
        with pytest.raises(Exception, match="has no gradient"):
            apply(bound(use.ours, world, True), args)
        return
    with jax.default_matmul_precision("highest"):
        ours = as_numpy(apply(bound(use.ours, world, True), args))
        theirs = as_numpy(apply(bound(use.theirs, world, False), args))
    assert ours
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert abs(expected).max() > 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * abs(expected).max())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "softdot":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("use", USES)
def test_a_use_calls_its_records_which_pass_opcheck(device, rng, use):
    use, to = USES[use], Torch(device).to
    args = [to(rng.normal(size=shape).astype(np.float32)) for shape in use.shapes]
    f = bound(use.ours, world_of(torch, to), True)
    with Recorder() as recorder:
        f(*args)
        if use.differentiable:
            torch_backward(f, args)
    assert {operator._opname for operator, _ in recorder.calls} == set(use.records.split())
    for operator, args in recorder.calls:
        plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(operator, plain, test_utils=("test_schema", "test_faketensor"))


def test_every_record_has_a_use():
    assert {op.name for op in OPS} == {
        name for use in USES.values() for name in use.records.split()
    }
