import functools

import jax
import numpy as np
import pytest
from arrays import BF16, SMALL_SHAPES, Jax
from reference import check_backward, check_product, check_softmax, decode, encode

import softdot


@pytest.fixture
def on(device):
    return Jax(device)


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_jit_and_grad(on, rng, shape):
    x, dy = rng.normal(0, 3, (2, *shape)).astype(np.float32)
    y = on.back(jax.jit(softdot.softmax)(on.to(x)))
    dx = jax.jit(jax.grad(lambda x, dy: (softdot.softmax(x) * dy).sum()))(on.to(x), on.to(dy))
    check_softmax(y, x)
    check_backward(on.back(dx), y, dy)


def test_the_call_is_compiled_in(on):
    text = jax.jit(softdot.softmax).lower(on.to(np.zeros((4, 64), np.float32))).as_text()
    assert "custom_call @softdot" in text
    assert "callback" not in text


@pytest.mark.parametrize("batch_axis", [0, 2])
def test_vmap_of_a_widening_gradient(on, rng, batch_axis):
    x, dy = rng.normal(0, 3, (2, 6, 20, 5)).astype(BF16)

    def forward_and_back(x, dy):
        function = functools.partial(softdot.log_softmax, axis=0, scale=0.5, dtype=np.float32)
        y, pullback = jax.vjp(function, x)
        return y, *pullback(dy.astype(np.float32))

    y, dx = jax.jit(jax.vmap(forward_and_back, batch_axis, batch_axis))(on.to(x), on.to(dy))
    axis = 1 if batch_axis == 0 else 0
    assert dx.dtype == BF16
    check_softmax(on.back(y), x, axis, 0.5, True)
    check_backward(on.back(dx), on.back(y), dy, axis, 0.5, True)


def test_jacobian(on, rng):
    x = on.to(rng.normal(size=7))
    np.testing.assert_allclose(jax.jacrev(softdot.softmax)(x), jax.jacrev(jax.nn.softmax)(x), 1e-12)


def test_mx_tensors_cross_jit_and_vmap(on, rng):
    x, w = rng.normal(size=(4, 3, 70)).astype(np.float32), rng.normal(size=(2, 9, 70)).astype(BF16)
    values = decode(*encode(w, "e2m3"), "e2m3")
    q = jax.jit(jax.vmap(lambda w: softdot.quantize(w, "e2m3")))(on.to(w))
    np.testing.assert_array_equal(on.back(jax.jit(lambda q: q.dequantize())(q)), values)
    c = jax.jit(jax.vmap(softdot.scaled_dot, (0, None)))(on.to(x), q)
    check_product(on.back(c), x[:, None], values)
