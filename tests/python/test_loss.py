"""The loss as users call it. tests/loss checks each element of every option against its bound."""

import math

import jax
import numpy as np
import pytest
import torch
from arrays import BF16, Torch
from torch.nn import functional

import softdot

LN3 = math.log(3)


def gradients(loss, *leaves):
    return [g.cpu().numpy() for g in torch.autograd.grad(loss, leaves)]


def leaf(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float64])
@pytest.mark.parametrize("reduction", ["mean", "Sum", "none"])
def test_cross_entropy(kind, rng, dtype, reduction):
    x, targets = rng.normal(0, 3, (3, 5, 301)).astype(dtype), rng.integers(0, 301, (3, 5))
    targets[1, 2] = -100
    options = {"reduction": reduction, "label_smoothing": 0.1}
    loss = softdot.cross_entropy(kind.to(x), kind.to(targets.astype(np.int16)), **options)
    exact = functional.cross_entropy(
        torch.from_numpy(x.astype(np.float64)).mT,
        torch.from_numpy(targets),
        **options | {"reduction": reduction.lower()},
    )
    found = kind.back(loss[None])[0]
    assert found.dtype == (dtype if dtype == np.float64 else np.float32)
    np.testing.assert_allclose(found, exact, rtol=1e-14 if dtype == np.float64 else 1e-6)


def test_several_targets_with_entropy_and_a_temperature_for_each_row(kind, rng):
    x, targets = rng.normal(0, 3, (4, 70)).astype(np.float32), rng.integers(0, 70, (4, 3))
    scale = np.array([1, 0.5, 2, 0.25], np.float32)
    found = softdot.log_probs(kind.to(x), kind.to(targets), scale=kind.to(scale), entropy=True)
    logs = torch.from_numpy(x * scale[:, None]).double().log_softmax(-1)
    exact = logs.gather(-1, torch.from_numpy(targets))
    np.testing.assert_allclose(kind.back(found.log_probs), exact, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(kind.back(found.entropy), -(logs.exp() * logs).sum(-1), atol=4e-6)


def test_one_row_and_lists():
    assert softdot.cross_entropy([0, LN3], 1) == pytest.approx(math.log(4 / 3))
    assert softdot.log_probs([0, LN3], [0, 1]).tolist() == pytest.approx(np.log([0.25, 0.75]))


def test_every_target_is_ignored(device):
    x = leaf([[1, 2, math.nan]], device)
    assert softdot.cross_entropy(x, [-100], reduction="sum") == 0
    mean = softdot.cross_entropy(x, [-100])
    assert mean.isnan()
    assert not gradients(mean, x)[0].any()


def test_the_logits_are_not_overwritten(device):
    x = leaf([[0, LN3]], device)
    loss = softdot.cross_entropy(x, [0]) + softdot.cross_entropy(x, [1])
    assert loss.item() == pytest.approx(1.6739764)
    np.testing.assert_allclose(gradients(loss, x)[0], [[-0.5, 0.5]], rtol=1e-6)


def test_entropy_with_a_class_of_no_weight(device):
    x = leaf([0, LN3, -math.inf], device)
    entropy = softdot.log_probs(x, 0, entropy=True).entropy
    assert entropy.item() == pytest.approx(0.5623351)
    np.testing.assert_allclose(gradients(entropy, x)[0], [0.2059898, -0.2059898, 0], rtol=2e-6)


def test_upstream_gradients_for_each_row(device):
    hidden, weight = leaf([[1], [1], [2]], device), leaf([[0], [LN3]], device)
    losses = softdot.linear_cross_entropy(hidden, weight, [-100, 0, 1], reduction="none")
    assert losses.tolist() == pytest.approx([0, 1.3862944, 0.1053605], rel=1e-6)
    total = losses @ losses.new_tensor([0, 1, 0.5])
    np.testing.assert_allclose(gradients(total, weight)[0], [[-0.65], [0.65]], rtol=1e-6)


def test_a_target_out_of_range_spoils_its_row_alone(device):
    x = leaf([[1, 2], [3, 4], [5, 6]], device)
    losses = softdot.cross_entropy(x, [2, 1, -1], reduction="none")
    assert losses.isnan().tolist() == [True, False, True]
    assert np.isnan(gradients(losses.sum(), x)[0]).all(-1).tolist() == [True, False, True]


@pytest.mark.parametrize("linear", [False, True])
def test_autograd_saves_no_probabilities(device, linear):
    x, weight = torch.ones(8, 16, device=device, requires_grad=True), torch.ones(999, 16).to(device)
    x = x if linear else x @ weight.T
    inputs, saved = (x, weight) if linear else (x,), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        call = softdot.linear_log_probs if linear else softdot.log_probs
        call(*inputs, [1] * 8, entropy=True)
    own = [t.nbytes for t in saved if not any(t.data_ptr() == y.data_ptr() for y in inputs)]
    assert 0 < sum(own) <= 8 * 64


@pytest.mark.parametrize("format", [None, "mxfp4", "nvfp4"])
def test_linear_is_the_loss_of_the_product(kind, rng, format):
    hidden, weight = (rng.normal(size=(n, 64)).astype(np.float32) for n in (9, 2100))
    bias, targets = rng.normal(size=2100).astype(np.float32), rng.integers(0, 2100, 9)
    own = softdot.quantize(kind.to(weight), format) if format else kind.to(weight)
    logits = softdot.scaled_dot(kind.to(hidden), own, bias=kind.to(bias))
    options = {"scale": 0.25, "softcap": 30, "reduction": "none", "z_loss": 1e-4}
    found = softdot.linear_cross_entropy(
        kind.to(hidden), own, kind.to(targets), linear_bias=kind.to(bias), **options
    )
    exact = softdot.cross_entropy(logits, kind.to(targets), **options)
    np.testing.assert_allclose(kind.back(found), kind.back(exact), rtol=2e-6)


def test_a_reproducible_row_ignores_its_batch(device, rng):
    to = Torch(device).to
    hidden, weight = (to(rng.normal(size=(n, 96)).astype(BF16)) for n in (70, 2100))
    targets = to(rng.integers(0, 2100, 70))
    whole = softdot.linear_log_probs(hidden, weight, targets, reproducible=True)
    for rows in slice(0, 1), slice(5, 8), slice(20, 70):
        part = softdot.linear_log_probs(hidden[rows], weight, targets[rows], reproducible=True)
        assert torch.equal(part, whole[rows])


def test_linear_has_no_gradient_for_the_bias_of_logits():
    bias = torch.zeros(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for bias"):
        softdot.linear_cross_entropy(torch.ones(2, 4), torch.ones(3, 4), [0, 1], bias=bias)


def test_jax_needs_no_float64():
    with jax.enable_x64(False) if hasattr(jax, "enable_x64") else jax.experimental.disable_x64():
        hidden = jax.device_put(np.ones((2, 1), np.float32), jax.devices("cpu")[0])
        weight = np.array([[0], [LN3]], np.float32)
        loss = jax.grad(lambda h: softdot.linear_cross_entropy(h, weight, np.array([0, 1])))
        np.testing.assert_allclose(loss(hidden), [[0.375 * LN3], [-0.125 * LN3]], rtol=1e-6)


@pytest.mark.parametrize(
    ("targets", "options", "error", "words"),
    [
        ([0.0, 1.0], {}, TypeError, "targets must hold integers"),
        (np.ones((2, 3)), {}, TypeError, "targets has dtype float64"),
        ([0, 1, 2], {}, ValueError, r"targets has shape \[3, 1\]"),
        (0, {}, ValueError, r"targets has shape \(\)"),
        ([0, 1], {"reduction": "average"}, ValueError, "reduction is 'average'"),
        ([0, 1], {"label_smoothing": 2}, ValueError, "label_smoothing is 2"),
        ([0, 1], {"z_loss": -1}, ValueError, "z_loss is -1"),
        ([0, 1], {"scale": 0}, ValueError, "scale is 0"),
    ],
)
def test_bad_arguments(targets, options, error, words):
    with pytest.raises(error, match=words):
        softdot.cross_entropy(np.ones((2, 3)), targets, **options)
