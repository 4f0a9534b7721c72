"""The router, grouped products and the expert layer as users call them."""

import math

import numpy as np
import pytest
import torch
from arrays import BF16, Torch

import softdot


def test_the_router(kind):
    x = np.array([[1, 2, 3, 4], [0, 0, 0, 0], [math.nan] * 4], np.float32)
    weights, indices = map(kind.back, softdot.top_k_softmax(kind.to(x), 2, renormalize=False))
    assert indices.tolist() == [[3, 2], [0, 1], [0, 1]]
    exact = [[0.6439143, 0.2368828], [0.25, 0.25], [math.nan] * 2]
    np.testing.assert_allclose(weights, exact, rtol=1e-6)


@pytest.mark.parametrize("k", [-1, 5, 257])
def test_k_is_checked(k):
    with pytest.raises(ValueError, match=f"k is {k}"):
        softdot.top_k_softmax(np.ones(300 if k > 5 else 4), k)


def test_an_expert_without_rows_is_not_read(device):
    a = torch.tensor([[1.0], [2], [3]], device=device)
    b = torch.tensor([[[10]], [[math.nan]], [[100]]], device=device, requires_grad=True)
    c = softdot.scaled_dot(a, b, offsets=[2, 2, 3])
    assert c.flatten().tolist() == [10, 20, 300]
    assert torch.autograd.grad(c.sum(), b)[0].flatten().tolist() == [3, 0, 3]


def test_grouped_weights(kind, rng):
    a, b = (rng.normal(size=s).astype(np.float32) for s in ((20, 96), (3, 10, 96)))
    q, offsets = softdot.quantize(kind.to(b), "mxfp4"), np.array([4, 4, 15], np.int32)
    c = kind.back(softdot.scaled_dot(kind.to(a), q, offsets=kind.to(offsets)))
    values = kind.back(q.dequantize())
    exact = np.concatenate([a[:4] @ values[0].T, a[4:15] @ values[2].T, np.zeros((5, 10))])
    np.testing.assert_allclose(c, exact, rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match=r"must be \[G, N, K\], which is \[2, 10, 96\]"):
        softdot.scaled_dot(kind.to(a), q, offsets=[1, 2])


def test_a_row_ignores_its_batch(kind):
    rows = np.tile(np.array([2**24, *[1] * 62, -(2**24)], np.float32), (9, 1))
    ones = softdot.quantize(kind.to(np.ones((1, 64), np.float32)), "mxfp4")
    alone, together = (
        kind.back(softdot.scaled_dot(kind.to(a), ones, reproducible=True)) for a in (rows[:1], rows)
    )
    assert (alone == together).all()


def layer(rng, to, dtype=np.float32):
    gate_up, down = (rng.normal(0, 0.2, s).astype(np.float32) for s in ((5, 64, 96), (5, 96, 32)))
    x, scores = rng.normal(size=(70, 96)).astype(dtype), rng.normal(size=(70, 5)).astype(np.float32)
    weights, indices = softdot.top_k_softmax(to(scores), 2)
    return to(x), indices, weights, *(softdot.quantize(to(w), "mxfp4") for w in (gate_up, down))


def test_the_layer(kind, rng):
    x, indices, weights, gate_up, down = layer(rng, kind.to)
    y = kind.back(softdot.experts(x, indices, weights, gate_up, down, activation="SwiGLU"))
    chosen = kind.back(indices)
    first, second = (kind.back(q.dequantize()).astype(np.float64)[chosen] for q in (gate_up, down))
    gate, up = np.split(np.einsum("th,tjnh->tjn", kind.back(x), first), 2, -1)
    exact = np.einsum(
        "tj,tji,tjhi->th", kind.back(weights), gate / (1 + np.exp(-gate)) * up, second
    )
    np.testing.assert_allclose(y, exact, rtol=0, atol=1e-5 * abs(exact).max())


def test_an_index_of_minus_one_does_not_wrap_round(device, rng):
    x, _, _, gate_up, down = layer(rng, Torch(device).to)
    both = softdot.experts(x[0], [1, -1], [0.5, math.nan], gate_up, down, reproducible=True)
    assert torch.equal(both, softdot.experts(x[0], [1], [0.5], gate_up, down, reproducible=True))
    assert both.any()


def test_a_reproducible_token_ignores_the_others(device, rng):
    x, indices, weights, gate_up, down = layer(rng, Torch(device).to, BF16)
    whole = softdot.experts(x, indices, weights, gate_up, down, reproducible=True)
    for own in slice(0, 0), slice(3, 4), slice(10, 30):
        part = softdot.experts(x[own], indices[own], weights[own], gate_up, down, reproducible=True)
        assert torch.equal(part, whole[own])


def test_a_graph_replays_with_other_routing(gpu, rng):
    x, indices, weights, gate_up, down = layer(rng, Torch("cuda").to)
    softdot.experts(x, indices, weights, gate_up, down)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = softdot.experts(x, indices, weights, gate_up, down)
    indices.copy_(indices.flip(0) // 2)
    graph.replay()
    assert torch.equal(y, softdot.experts(x, indices, weights, gate_up, down))


def test_bad_shapes_are_named(rng):
    x, indices, weights, gate_up, down = layer(rng, np.asarray)
    with pytest.raises(ValueError, match=r"down.elements has shape .* must be \[E, H, I\]"):
        softdot.experts(x, indices, weights, down, gate_up)
    with pytest.raises(ValueError, match="weights has shape"):
        softdot.experts(x, indices, weights[:, :1], gate_up, down)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        softdot.experts(x, indices, weights, gate_up, down, activation="relu")
