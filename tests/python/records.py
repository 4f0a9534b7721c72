"""A use of every record, with the same function in a framework's own arithmetic.

test_transforms.py puts each through every transform. The first axis of each argument with more than
one axis is a batch of 4, and a line is the last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import softdot
from softdot import sharded

SCORES, LINES, KEYS = (4, 6, 10), (4, 6, 1), (10,)
TOKENS = (4, 6, 64)

constants = np.random.default_rng(5)
MASK = constants.random(SCORES[1:]) < 0.8
MASK[:, 4:] |= np.eye(6, dtype=bool)  # each query keeps its own key
WINDOW = np.tri(6, 10, 4, bool) & ~np.tri(6, 10, 1, bool)
WEIGHTS = softdot.quantize(constants.normal(size=(12, 64)).astype(np.float32), "mxfp4")
EXPERTS = softdot.quantize(constants.normal(size=(4, 12, 64)).astype(np.float32), "nvfp4")


class World(NamedTuple):
    """A framework's functions, and the constants as its arrays."""

    math: object
    mask: object
    window: object
    weights: object
    experts: object
    weight_values: object
    expert_values: object


def world_of(math, to):
    def weights(q):
        scale = None if q.tensor_scale is None else to(q.tensor_scale)
        return softdot.MXTensor(to(q.data), to(q.scales), q.format, tensor_scale=scale)

    values = to(WEIGHTS.dequantize()), to(EXPERTS.dequantize())
    return World(math, to(MASK), to(WINDOW), weights(WEIGHTS), weights(EXPERTS), *values)


class Use(NamedTuple):
    records: str  # the names of those that it and its gradient call
    shapes: tuple
    ours: Callable
    theirs: Callable
    differentiable: bool = True


def total(x):
    return x.sum(-1, keepdims=True)


def weights_and_sum(w, x, bias, scale, sink):
    """exp(z), and its sum with the sink, under all options. The cap keeps exp in range."""
    z = 3 * w.math.tanh((1 + scale * scale) * x / 3) + bias
    weights = w.math.where(w.mask & w.window, w.math.exp(z), 0)
    return weights, total(weights) + w.math.exp(sink), z


def options(w, bias, scale, sink):
    masks = {"mask": w.mask, "causal": True, "window": 3}
    return {"scale": 1 + scale * scale, "softcap": 3.0, "bias": bias, "sink": sink, **masks}


def their_softmax(w, x):
    return w.math.exp(x) / total(w.math.exp(x))


def their_options(w, *args):
    weights, sum, _ = weights_and_sum(w, *args)
    return weights / sum


def our_log_options(w, x, *args):
    return w.math.where(w.mask & w.window, softdot.log_softmax(x, **options(w, *args)), 0)


def their_log_options(w, *args):
    _, sum, z = weights_and_sum(w, *args)
    return w.math.where(w.mask & w.window, z - w.math.log(sum), 0)


def our_slices(w, x, dy):
    y = sharded.finish(x, *sharded.stats(x))
    return sharded.backward_finish(y, dy, sharded.backward_stats(y, dy))


def their_gradient(y, dy):
    return y * (dy - total(y * dy))


def round_trip(w, x):
    """Small integers times one power of two come back as they were."""
    return softdot.quantize(w.math.floor(x * 2) / 2 + (x - x), "mxfp8", "rceil").dequantize()


ALL_OPTIONS = SCORES, KEYS, LINES, LINES
USES = {
    "softmax": Use(
        "softmax softmax_backward",
        (SCORES,),
        lambda w, x: softdot.softmax(x, scale=0.5),
        lambda w, x: their_softmax(w, x / 2),
    ),
    "options": Use(
        "softmax softmax_backward",
        ALL_OPTIONS,
        lambda w, x, *args: softdot.softmax(x, **options(w, *args)),
        their_options,
    ),
    "log_options": Use("softmax softmax_backward", ALL_OPTIONS, our_log_options, their_log_options),
    "logsumexp": Use(
        "logsumexp logsumexp_backward softmax",
        ALL_OPTIONS,
        lambda w, x, *args: softdot.logsumexp(x, **options(w, *args)),
        lambda w, *args: w.math.log(weights_and_sum(w, *args)[1])[..., 0],
    ),
    "backward": Use(
        "softmax_backward",
        (SCORES, SCORES),
        lambda w, y, dy: softdot.softmax_backward(y, dy),
        lambda w, y, dy: their_gradient(y, dy),
    ),
    "linear": Use(
        "scaled_dot scaled_dot_backward",
        (TOKENS, (12,)),
        lambda w, a, bias: softdot.scaled_dot(a, w.weights, bias=bias),
        lambda w, a, bias: a @ w.weight_values.mT + bias,
    ),
    "floats": Use(
        "scaled_dot scaled_dot_backward",
        ((4, 1, 6, 64), (4, 2, 8, 64)),
        lambda w, a, b: softdot.scaled_dot(a, b),
        lambda w, a, b: a @ b.mT,
    ),
    "weights_first": Use(
        "scaled_dot scaled_dot_backward",
        ((4, 1, 6, 64),),
        lambda w, b: softdot.scaled_dot(w.experts, b),
        lambda w, b: w.expert_values @ b.mT,
    ),
    "round_trip": Use(
        "quantize dequantize", (TOKENS,), round_trip, lambda w, x: w.math.floor(x * 2) / 2, False
    ),
    "slices": Use(
        "softmax_stats softmax_finish softmax_backward_stats softmax_backward_finish",
        (SCORES, SCORES),
        our_slices,
        lambda w, x, dy: their_gradient(their_softmax(w, x), dy),
        False,
    ),
}
