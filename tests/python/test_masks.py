"""Bias, masks, empty rows and the reproducible mode."""

import functools

import jax
import numpy as np
import pytest
import torch
from arrays import BF16, Jax, Torch
from reference import check_backward, check_softmax, logits

import softdot

FUNCTIONS = {False: softdot.softmax, True: softdot.log_softmax}


def attention(rng, dtype, bias_shape=(3, 1, 40)):
    """Scores, their gradient, a bias, and a mask that leaves every query its first key."""
    x, dy = rng.normal(0, 3, (2, 2, 3, 9, 40)).astype(dtype)
    mask = (rng.random((2, 1, 1, 40)) < 0.7) | (np.arange(40) == 0)
    return x, dy, rng.normal(size=bias_shape).astype(dtype), mask


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, np.float64])
@pytest.mark.parametrize("log", [False, True])
def test_everything_at_once(kind, rng, dtype, log):
    x, dy, bias, mask = attention(rng, dtype)
    to, back = kind.to, kind.back
    y = FUNCTIONS[log](to(x), scale=0.125, bias=to(bias), mask=to(mask), causal=True)
    z = logits(x, 0.125, bias, mask, True)
    check_softmax(back(y), z, log=log)
    dx = softdot.softmax_backward(y, to(dy), scale=0.125, log=log, mask=to(mask), causal=True)
    check_backward(back(dx), back(y), dy, -1, 0.125, log, z > -np.inf)


def test_empty_rows_and_scalars(kind):
    x, nothing = kind.to(np.ones((2, 4), np.float32)), kind.to(np.array(False))
    assert np.isnan(kind.back(softdot.softmax(x, mask=nothing))).all()
    assert (kind.back(softdot.softmax(x, mask=nothing, empty_rows="zero")) == 0).all()
    assert (kind.back(softdot.log_softmax(x, mask=nothing, empty_rows="zero")) == -np.inf).all()


def test_reproducible_bits_ignore_the_batch_and_the_axis(kind, rng):
    x = rng.normal(0, 3, (37, 5000)).astype(np.float32)

    def run(x, axis):
        return kind.back(softdot.softmax(kind.to(x), axis, reproducible=True))

    y = run(x, 1)
    check_softmax(y, x)
    np.testing.assert_array_equal(run(x[5], 0), y[5])
    np.testing.assert_array_equal(run(np.ascontiguousarray(x.T), 0), y.T)


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (ValueError, "does not broadcast", {"bias": np.ones((3, 8), np.float32)}),
        (ValueError, "does not broadcast", {"mask": np.ones((2, 4, 8), bool)}),
        (TypeError, "bias.dtype is f64", {"bias": np.ones(8)}),
        (TypeError, "pass an additive mask as bias", {"mask": np.ones(8, np.float32)}),
        (ValueError, "causal needs the last axis", {"causal": True, "axis": 0}),
        (ValueError, "must be one of nan, zero", {"empty_rows": "skip"}),
    ],
)
def test_bad_arguments(kind, error, words, arguments):
    x = kind.to(np.ones((4, 8), np.float32))
    own = {k: kind.to(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with pytest.raises(error, match=words):
        softdot.softmax(x, **own, out=x if kind.writable else None)
    assert (kind.back(x) == 1).all()


def test_a_mask_of_another_framework():
    with pytest.raises(TypeError, match="mask is a NumPy array"):
        softdot.softmax(torch.ones(3), mask=np.ones(3, bool))


def test_reproducible_bits_are_the_same_on_a_gpu(gpu, rng):
    x = torch.from_numpy(rng.normal(0, 3, (37, 5000))).bfloat16()
    for function in FUNCTIONS.values():
        on_gpu = function(x.cuda(), scale=0.3, reproducible=True, dtype="float32")
        assert torch.equal(on_gpu.cpu(), function(x, scale=0.3, reproducible=True, dtype="float32"))


def torch_gradients(function, x, dy, bias, mask, device="cpu"):
    x, dy, bias, mask = map(Torch(device).to, (x, dy, bias, mask))
    y = function(x.requires_grad_(), bias=bias.requires_grad_(), mask=mask)
    return [Torch(device).back(g) for g in torch.autograd.grad(y, (x, bias), dy)]


def jax_gradients(function, x, dy, bias, mask, device):
    def pull(x, dy, bias, mask):
        return jax.vjp(lambda x, bias: function(x, bias=bias, mask=mask), x, bias)[1](dy)

    return map(np.asarray, jax.jit(pull)(*map(Jax(device).to, (x, dy, bias, mask))))


def unfused(x, bias, mask, log):
    kept = mask & torch.ones(9, 40, dtype=torch.bool).tril(31)
    return (torch.log_softmax if log else torch.softmax)((0.3 * x + bias).where(kept, -np.inf), -1)


@pytest.mark.parametrize("gradients", [torch_gradients, jax_gradients])
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bias_shape", "tolerance"),
    [(np.float64, (3, 1, 40), 1e-13), (np.float32, (2, 3, 9, 40), 1e-5), (BF16, (40,), 2e-2)],
)
def test_gradients(device, rng, gradients, log, dtype, bias_shape, tolerance):
    x, dy, bias, mask = attention(rng, dtype, bias_shape)
    mask[1, ..., :35] = False  # which leaves the first queries nothing
    fused = functools.partial(FUNCTIONS[log], scale=0.3, causal=True)
    wide = [a.astype(np.float64) for a in (x, dy, bias)]
    expected = torch_gradients(functools.partial(unfused, log=log), *wide, mask)
    for actual, exact in zip(gradients(fused, x, dy, bias, mask, device), expected, strict=True):
        assert (actual.dtype, actual.shape) == (dtype, exact.shape)
        np.testing.assert_array_equal(actual[exact == 0].astype(np.float64), 0)
        assert abs(actual.astype(np.float64) - exact).max() <= tolerance * abs(exact).max()


@pytest.mark.parametrize("gradients", [torch_gradients, jax_gradients])
def test_a_row_that_a_bias_empties_has_no_gradient(device, gradients):
    x, dy = np.zeros((2, 2), np.float32), np.float32([[1, 2], [1, 2]])
    bias = np.float32([[-np.inf, -np.inf], [-np.inf, 0]])
    function = functools.partial(softdot.log_softmax, empty_rows="zero")
    for actual in gradients(function, x, dy, bias, np.ones(2, bool), device):
        np.testing.assert_array_equal(actual, [[0, 0], [1, -1]])


@pytest.mark.parametrize("gradients", [torch_gradients, jax_gradients])
def test_a_large_scale_restores_a_gradient_that_underflows(device, gradients):
    x, dy = np.zeros(2, np.float32), np.float32([1e-20, 0])
    function = functools.partial(softdot.softmax, scale=2.0**60)
    dx, _ = gradients(function, x, dy, np.float32([np.log(1e-30), 0]), np.ones(2, bool), device)
    np.testing.assert_allclose(dx, [1.1529215e-32, -1.1529215e-32], rtol=1e-5)


def test_only_x_has_a_gradient(rng):
    x, dy, bias, mask = map(torch.from_numpy, attention(rng, np.float64))
    y = softdot.log_softmax(x.requires_grad_(), scale=0.3, bias=bias, mask=mask, causal=True)
    expected = torch.autograd.grad(unfused(x, bias, mask, True), x, dy)
    torch.testing.assert_close(torch.autograd.grad(y, x, dy), expected, rtol=1e-12, atol=1e-13)


def test_torch_compile(device, rng):
    arrays = *attention(rng, np.float32), device
    fused = functools.partial(softdot.softmax, scale=0.3, causal=True, empty_rows="zero")
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    np.testing.assert_equal(torch_gradients(compiled, *arrays), torch_gradients(fused, *arrays))


def test_jax_vmap_lines_up_a_smaller_bias(rng):
    x, _, bias, mask = attention(rng, np.float32, (2, 40))
    function = jax.vmap(lambda x, b, m: softdot.softmax(x, bias=b, mask=m), (0, 0, None))
    y = function(*map(Jax("cpu").to, (x, bias, mask[0, 0])))
    check_softmax(np.asarray(y), logits(x, 1, bias[:, None, None], mask[0]))
