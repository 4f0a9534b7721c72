"""Ordinary training code in PyTorch and JAX, with figures that were worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from arrays import Jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import softdot
from softdot import _native
from softdot._frameworks.numpy import framework as numpy_driver
from softdot._ops import softmax as softmax_op
from softdot._ops.logits import Options

INF = float("inf")


def test_a_learnable_temperature(device):
    s = torch.nn.Parameter(torch.tensor(0.5))
    softdot.softmax(torch.arange(3.0, device=device), scale=s)[0].backward()
    assert s.grad.item() == pytest.approx(-0.2460, abs=5e-5)
    x = Jax(device).to(np.arange(3, dtype=np.float32))
    for wide in False, True:
        jax.config.update("jax_enable_x64", wide)
        ds = jax.grad(lambda s: softdot.softmax(x, scale=s)[0])(0.5)
        assert float(ds) == pytest.approx(-0.2460, abs=5e-5)


def test_a_soft_cap_is_a_number():
    with pytest.raises(TypeError, match="softcap is a Parameter, but must be a number"):
        softdot.softmax(torch.ones(3), softcap=torch.nn.Parameter(torch.tensor(2.0)))


def test_checkpointing(device):
    x = torch.arange(3.0, device=device, requires_grad=True)
    checkpoint(softdot.softmax, x, use_reentrant=False)[0].backward()
    assert x.grad.tolist() == pytest.approx([0.0819, -0.0220, -0.0599], abs=5e-5)


def test_tracing_before_dispatch_sees_the_call():
    graph = make_fx(lambda x: softdot.softmax(x), pre_dispatch=True)(torch.zeros(2))
    assert graph(torch.tensor([0.0, np.log(3)], dtype=torch.float32)).tolist() == pytest.approx(
        [0.25, 0.75]
    )


def test_shape_rules_refuse_what_the_library_does():
    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    with pytest.raises(ValueError, match="one device"):
        softdot.softmax(torch.ones(3), mask=meta(3, dtype=torch.bool))
    with pytest.raises(ValueError, match="a has K = 32, but b has K = 64"):
        softdot.scaled_dot(meta(2, 32), meta(2, 64))
    with pytest.raises(ValueError, match="axis is -2, but x has rank 1"):
        torch.vmap(lambda row: softdot.softmax(row, -2))(torch.ones(2, 3))
    with pytest.raises(ValueError, match="does not broadcast"):
        jax.vmap(lambda row: softdot.softmax(row, bias=jnp.ones((2, 3))))(jnp.ones((2, 3)))


@pytest.mark.parametrize("size", [0, 4096 * 4])
@pytest.mark.parametrize("start", [0, 2048])
def test_a_storage_that_was_freed(device, size, start):
    freed, live = torch.ones(8192, device=device)[start:][:6000], torch.ones(6000, device=device)
    freed.untyped_storage().resize_(size)
    for arguments in {"x": freed}, {"x": live, "bias": freed}, {"x": live, "out": freed}:
        with pytest.raises((ValueError, RuntimeError), match="storage"):
            softdot.softmax(**arguments)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_scale_is_not_compiled_in(device, backend):
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend(backend), torch.arange(5.0, device=device)
    f = torch.compile(lambda x, s: softdot.softmax(x * 2, scale=s), fullgraph=True, backend=counter)
    for step in range(20):
        scale = 0.1 + step / 7
        torch.testing.assert_close(f(x, scale), torch.softmax(x * 2 * scale, -1))
    assert counter.frame_count <= 2
    with pytest.raises(Exception, match="must be finite and positive"):
        f(x, -1.0)


def test_the_default_scale_stays_a_constant():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    torch.compile(softdot.softmax, fullgraph=True, dynamic=True, backend=counter)(torch.ones(2, 3))
    (call,) = (n for n in counter.graphs[0].graph.nodes if "softdot.softmax" in str(n.target))
    assert call.args[1:5] == (None,) * 4


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_autocast_gives_the_dtype_that_pytorch_does(device, name):
    x = torch.ones(2, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y, theirs = getattr(softdot, name)(x), getattr(torch, name)(x, -1)
    assert y.dtype == theirs.dtype == (torch.float32 if device == "cuda" else torch.bfloat16)
    assert torch.autograd.grad(y[0, 0], x)[0].dtype == x.dtype


@pytest.mark.parametrize("function", [softdot.softmax, softdot.log_softmax, softdot.logsumexp])
@pytest.mark.parametrize("axis", [0, -1])
def test_every_order_of_derivative_in_float64(device, rng, function, axis):
    lines = (1, 4) if axis == 0 else (3, 1)
    values = (
        rng.normal(size=(3, 4)),
        rng.normal(size=4),
        rng.uniform(1, 2, lines),
        rng.normal(size=lines),
    )
    args = [torch.from_numpy(x).to(device).requires_grad_() for x in values]

    def f(x, bias, scale, sink):
        return function(x, axis, bias=bias, scale=scale, sink=sink, softcap=2.0)

    batched = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(f, args, check_forward_ad=True, **batched)
    assert torch.autograd.gradgradcheck(f, args, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("function", [softdot.softmax, softdot.logsumexp])
def test_what_is_masked_or_infinite_spoils_no_derivative(function, softcap):
    """Row 0 has a masked NaN and a -inf, so it acts as [1, 2]. Row 1 is empty."""
    x = torch.tensor([[1, 2, np.nan, -INF], [0, 0, 0, 0]], dtype=torch.float64)
    mask = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0]]).bool()

    def loss(s, x, mask):
        y = function(x, scale=s, mask=mask, softcap=softcap, sink=s, empty_rows="zero")
        return y.flatten()[0] ** 2

    s = torch.tensor(0.7, dtype=torch.float64)
    for order in torch.func.grad, torch.func.jacfwd, torch.func.hessian:
        torch.testing.assert_close(order(loss)(s, x, mask), order(loss)(s, x[:1, :2], None))


def test_only_what_the_gradient_needs_is_kept():
    x = torch.ones(3, 64, requires_grad=True)
    weight, kept = softdot.quantize(torch.ones(5, 64), "mxfp4"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        softdot.softmax(softdot.scaled_dot(x, weight))
    assert kept == [(5, 32), (5, 2), (3, 5)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_step_through_frozen_weights(device, rng, dtype):
    def normal(*shape):
        return torch.from_numpy(rng.normal(size=shape) / shape[-1] ** 0.5).to(device, dtype)

    sizes = [(1500, 96), (96, 1500)]
    frozen = [softdot.quantize(normal(n, k), "mxfp4") for n, k in sizes]
    start = [normal(*shape) for n, k in sizes for shape in [(4, k), (n, 4), (n,)]]
    tokens = 10 * normal(2, 7, 96)

    def gradients(linear, dtype):
        trained, x = [p.to(dtype, copy=True).requires_grad_() for p in start], tokens.to(dtype)
        for i, weight in enumerate(frozen):
            down, up, bias = trained[3 * i : 3 * i + 3]
            x = torch.tanh(linear(x, weight, bias) + x @ down.T @ up.T)
        return torch.autograd.grad(x.double().square().sum(), trained)

    ours = gradients(lambda x, w, bias: softdot.scaled_dot(x, w, bias=bias, dtype=dtype), dtype)
    exact = gradients(lambda x, w, bias: x @ w.dequantize().double().T + bias, torch.float64)
    for actual, expected in zip(ours, exact, strict=True):
        assert actual.dtype == dtype
        # A product's normwise bound, or a few roundings to 16 bits.
        allowed = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        assert (actual - expected).norm() <= allowed * expected.norm()


def test_a_tensor_scale_has_no_gradient():
    q = softdot.quantize(torch.ones(2, 32), "nvfp4")
    q = softdot.MXTensor(q.data, q.scales, "nvfp4", tensor_scale=torch.ones((), requires_grad=True))
    for call in q.dequantize, lambda: softdot.scaled_dot(torch.ones(1, 32), q):
        with pytest.raises(RuntimeError, match=r"has no gradient for ._tensor_scale"):
            call()


def test_a_replicated_weight_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")

    def gradient(x, w):
        def loss(w):
            return jax.lax.psum((softdot.scaled_dot(x, np.eye(2, dtype="f")) @ w).sum(), "rows")

        return jax.grad(loss)(w)[None]

    f = jax.shard_map(gradient, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    for run in f, jax.jit(f):
        dw = run(np.array([[1, 0], [0, 3]], np.float32), np.ones(2, np.float32))
        assert dw.tolist() == [[1, 3], [1, 3]]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_lines_and_weights(rng, axis_type):
    mesh = jax.make_mesh((4,), ("cut",), (axis_type,), devices=jax.devices("cpu")[:4])
    x, w = rng.normal(size=(2, 8, 128)).astype(np.float32)
    q, columns = softdot.quantize(w, "nvfp4"), NamedSharding(mesh, P(None, "cut"))
    np.testing.assert_array_equal(softdot.softmax(jax.device_put(x, columns)), softdot.softmax(x))
    again = softdot.quantize(jax.device_put(w, NamedSharding(mesh, P("cut"))), "nvfp4")
    np.testing.assert_array_equal(again.dequantize(), q.dequantize())

    rows = again.to(NamedSharding(mesh, P("cut")))
    with jax.set_mesh(mesh):
        c, pull = jax.vjp(lambda x: softdot.scaled_dot(x, rows), jnp.asarray(x))
        assert c.sharding.is_equivalent_to(columns, 2)
        expected = x @ q.dequantize().T @ q.dequantize()
        np.testing.assert_allclose(pull(c)[0], expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_scratch_comes_from_the_callers_allocator():
    x, y = np.zeros((2, 3000, 8), np.float32)
    options = Options(0, 1.0, 0.0, False, 0, False, False, False, None, False)
    arrays = [None if a is None else numpy_driver.export(a) for a in (x, *[None] * 4, y, None)]
    lent = []

    def run(allocate):
        _native.run(softmax_op.SOFTMAX.binding, options, arrays, 0, 0, allocate)

    with pytest.raises(ZeroDivisionError):
        run(lambda device, size: 1 / 0)
    assert not y.any()
    run(
        lambda device, size: lent.append(np.full(size, 7, np.uint8)) or numpy_driver.export(lent[0])
    )
    assert len(lent) == 1 and (lent[0] != 7).any()
    np.testing.assert_allclose(y, 1 / 3000, 1e-6)


def test_pytorch_sees_the_scratch_and_no_weight_is_decoded_whole(gpu):
    data = torch.zeros(1 << 16, 1 << 13, dtype=torch.uint8, device="cuda")
    weight = softdot.MXTensor(data, data[:, :512].clone(), "mxfp4")  # 2 GiB in bfloat16
    x = torch.ones(64, 1 << 14, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    c = softdot.scaled_dot(x, weight, dtype=x.dtype)
    dc = torch.ones_like(c)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    c.backward(dc)
    assert 32 << 20 < torch.cuda.max_memory_allocated() - before < 256 << 20
