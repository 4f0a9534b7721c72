"""The sampler as users call it, and its distribution. tests/select checks its very bits."""

import math

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch._dynamo.testing import CompileCounter

import softdot

DRAWS = 40000


def kept_by_float64(x, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    x = x.astype(np.float64)
    weights = np.exp((x - x.max()) / temperature)
    kept = x >= np.sort(x)[-top_k]
    heavier = np.array([weights[kept & (x > v)].sum() for v in x])
    return kept & ((heavier < top_p * weights[kept].sum()) | (top_p == 1)) & (weights >= min_p)


def surprise(counts, expected):
    """Chi-squared as a normal deviate, by the cube root of Wilson and Hilferty."""
    freedom = counts.size - 1
    assert expected.min() >= 5
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    return (ratio ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


def draws(kind, x, count=DRAWS, **options):
    rows = kind.to(np.tile(x.astype(np.float32), (count, 1)))
    return kind.back(softdot.sample(rows, **{"seed": 11} | options).tokens)


ROWS = {
    "flat": np.zeros(100),
    "peaked": np.array([5, 1, 0, -1, 2, 0.5]),
    "tied": np.repeat([2.0, 1.0, 0.0], 20),
}


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 25, "top_p": 0.93}])
@pytest.mark.parametrize("row", ROWS)
def test_tokens_follow_the_weights(kind, row, options):
    x = ROWS[row]
    kept = kept_by_float64(x, **options | {"top_k": min(options.get("top_k", 0), len(x))})
    weights = np.exp(x / options.get("temperature", 1))[kept]
    counts = np.bincount(draws(kind, x, **options), minlength=len(x))
    assert not counts[~kept].any()
    assert surprise(counts[kept], DRAWS * weights / weights.sum()) < 4.5


@pytest.mark.parametrize("row", ROWS)
def test_that_check_sees_a_planted_bias(row):
    x = ROWS[row]
    biased = x + 0.15 * (np.arange(len(x)) % 2)
    tokens = softdot.sample(np.broadcast_to(biased.astype(np.float32), (2 * DRAWS, len(x))), 11)[0]
    assert surprise(np.bincount(tokens), 2 * DRAWS * np.exp(x) / np.exp(x).sum()) > 4.5


def test_the_far_tail_has_its_share():
    """Each class of the tail is below the resolution of float32 beside the first."""
    x = np.full(2**17, -17.5, np.float32)
    x[0], count = 0, 6000
    share = (len(x) - 1) * math.exp(-17.5)
    tokens = softdot.sample(np.broadcast_to(x, (count, len(x))), 3).tokens
    counts = np.bincount(np.sign(tokens) + (tokens > len(x) // 2))
    assert surprise(counts, count * np.array([1, share / 2, share / 2]) / (1 + share)) < 4.5
    assert counts[1:].all()


@pytest.mark.parametrize("between", ["seed", "step", "row"])
def test_neighbours_are_independent(between):
    options = {"seed": np.full(DRAWS, 5)} | {between: np.arange(DRAWS)} if between != "row" else {}
    tokens = softdot.sample(np.zeros((DRAWS, 8), np.float32), **{"seed": 5} | options).tokens
    pairs = np.bincount(8 * tokens[0::2] + tokens[1::2])
    assert surprise(pairs, np.full(64, DRAWS / 128)) < 4.5


def test_kept_sets_are_those_of_float64(kind, rng):
    x = rng.normal(0, 3, (60, 900)).astype(np.float32)
    settings = {
        "temperature": rng.uniform(0.3, 2, 60).astype(np.float32),
        "top_k": rng.choice([0, 1, 40, 700], 60),
        "top_p": rng.choice([1, 0.3, 0.9, 0.99], 60).astype(np.float32),
        "min_p": rng.choice([0, 0.001, 0.1], 60).astype(np.float32),
    }
    found = softdot.sample(kind.to(x), 1, **{n: kind.to(v) for n, v in settings.items()})
    tokens, log_probs, cutoff = map(kind.back, found)
    for i, row in enumerate(x):
        own = {name: values[i].item() for name, values in settings.items()}
        kept = kept_by_float64(row, **own)
        np.testing.assert_array_equal(row >= cutoff[i], kept)
        z = row.astype(np.float64) / own["temperature"]
        assert log_probs[i] == pytest.approx(z[tokens[i]] - np.logaddexp.reduce(z[kept]), abs=2e-6)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"top_p": 0.74}, {0, 3}), ({"top_p": 0.76}, {0, 1, 2, 3}), ({"top_k": 3}, {0, 1, 2, 3})],
)
def test_ties_at_the_cut(kind, options, kept):
    assert set(draws(kind, np.log([0.25, 0.125, 0.125, 0.5]), 500, **options)) == kept


def test_the_temperature_comes_before_top_p(kind):
    assert not draws(kind, np.array([3, 2, 1]), 500, temperature=0.5, top_p=0.8).any()


def test_each_row_has_its_own_seed(kind, rng):
    x, seeds = np.tile(rng.normal(size=500).astype(np.float32), (9, 1)), rng.integers(0, 2**31, 9)
    tokens = kind.back(softdot.sample(kind.to(x), kind.to(seeds), step=4).tokens)
    assert len(set(tokens)) > 4
    np.testing.assert_array_equal(softdot.sample(x, seeds[::-1], step=[4] * 9).tokens[::-1], tokens)
    assert softdot.sample(kind.to(x[3]), int(seeds[3]), step=4).tokens == tokens[3]


@pytest.mark.parametrize("seed", [0, 2**31 + 5, 2**64 - 3])
def test_every_framework_reads_a_seed_alike(kind, seed):
    x = np.zeros((20, 1000), np.float32)
    exact = softdot.sample(x, np.array(seed, np.uint64), step=np.array(2**40)).tokens
    np.testing.assert_array_equal(kind.back(softdot.sample(kind.to(x), seed, step=2**40)[0]), exact)


def test_settings_change_without_a_new_graph():
    def draw(x, step, temperature, top_k, top_p):
        return softdot.sample(x, 9, step=step, temperature=temperature, top_k=top_k, top_p=top_p)[0]

    x, counter = np.linspace(0, 3, 200, dtype=np.float32).reshape(4, 50), CompileCounter()
    torch.compiler.reset()
    compiled, jitted = torch.compile(draw, fullgraph=True, backend=counter), jax.jit(draw)
    for i in range(2, 12):
        settings = i, 0.5 + i / 16, 3 * i, 1 - i / 64
        np.testing.assert_array_equal(compiled(torch.from_numpy(x), *settings), draw(x, *settings))
        np.testing.assert_array_equal(jitted(x, *settings), draw(x, *settings))
    assert counter.frame_count <= 2
    assert jitted._cache_size() == 1


def test_transforms_keep_the_draws():
    x = np.zeros((2, 4, 1000), np.float32)
    each = np.stack([softdot.sample(rows, 7).tokens for rows in x])

    def draw(rows):
        return softdot.sample(rows, 7).tokens

    np.testing.assert_array_equal(torch.vmap(draw)(torch.from_numpy(x)), each)
    np.testing.assert_array_equal(jax.vmap(draw)(x), each)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    cut = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
    for seed in 7, np.array([[7], [8]], np.int32):
        found = jax.jit(lambda x, seed=seed: softdot.sample(x, seed).tokens)(cut)
        np.testing.assert_array_equal(found, softdot.sample(x, seed).tokens)


def test_a_bad_element_spoils_its_row_alone(kind):
    x = kind.to(np.array([[0, -np.inf]] * 3, np.float32))
    found = softdot.sample(x, 0, top_p=kind.to(np.array([1, 2, 1], np.float32)))
    assert kind.back(found.tokens).tolist() == [0, -1, 0]
    np.testing.assert_array_equal(kind.back(found.log_probs), [0, np.nan, 0])


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", -1, ValueError),
        ("temperature", math.nan, ValueError),
        ("top_k", -2, ValueError),
        ("top_k", 1.5, TypeError),
        ("top_p", 1.5, ValueError),
        ("top_p", [1, 1, 1], ValueError),
        ("min_p", -0.1, ValueError),
        ("seed", 0.5, TypeError),
        ("seed", 2**64, ValueError),
        ("step", np.ones(2), TypeError),
    ],
)
def test_a_bad_setting_is_named(name, value, error):
    with pytest.raises(error, match=name):
        softdot.sample(np.ones((2, 5)), **{"seed": 0, name: value})
