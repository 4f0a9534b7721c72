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
    cut: bool = True  # its rows may lie on different devices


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


def one_hot(w, scores):
    """Of each row's largest score."""
    return scores >= w.math.amax(scores, -1)[..., None]


def targets_of(w, scores):
    """Some are ignored."""
    return w.math.where(scores[..., 0] > 1, -100, w.math.argmax(scores, -1))


def their_loss(w, z, scores):
    """With smoothing and z-loss."""
    logsumexp = w.math.log(total(w.math.exp(z)))
    picked = total(w.math.where(one_hot(w, scores), z - logsumexp, 0))
    loss = -0.75 * picked - 0.25 * total(z - logsumexp) / z.shape[-1] + 0.125 * logsumexp**2
    return w.math.where(scores[..., 0] > 1, 0, loss[..., 0])


LOSS = {"reduction": "none", "label_smoothing": 0.25, "z_loss": 0.125}


def our_log_probs(w, x, bias, scale):
    options = {"scale": 1 + scale * scale, "softcap": 3.0, "bias": bias, "mask": w.mask}
    targets = w.math.argmax(w.math.where(w.mask, x, -9), -1)
    log_probs, entropy = softdot.log_probs(x, targets, entropy=True, **options)
    return log_probs + 2 * entropy


def their_log_probs(w, x, bias, scale):
    z = 3 * w.math.tanh((1 + scale * scale) * x / 3) + bias
    weights = w.math.where(w.mask, w.math.exp(z), 0)
    logs, picked = z - w.math.log(total(weights)), one_hot(w, w.math.where(w.mask, x, -9))
    return total((w.math.where(picked, 1, 0) - 2 * weights / total(weights)) * logs)[..., 0]


def our_linear_loss(w, hidden, weight, bias):
    targets = targets_of(w, hidden[..., :12])
    return softdot.linear_cross_entropy(
        hidden, matrix_of(w, weight), targets, linear_bias=bias, **LOSS
    )


def matrix_of(w, vector):
    return w.weight_values * vector / 8


def their_router(w, x, renormalize):
    first = one_hot(w, x)
    second = one_hot(w, w.math.where(first, -9, x))
    pair = w.math.stack(
        [total(w.math.where(m, w.math.exp(x), 0))[..., 0] for m in (first, second)], -1
    )
    return pair / total(pair if renormalize else w.math.exp(x))


def layer_of(w, vector):
    """Four experts of six units, and their bias."""
    down = w.expert_values[:, :6].mT * vector[:, None] / 8
    return down, w.expert_values[:, 0] * vector


def our_experts(w, x, scores, vector):
    down, bias = layer_of(w, vector)
    indices = w.math.stack([w.math.argmax(x[..., :4], -1), w.math.argmax(x[..., 4:9], -1)], -1)
    return softdot.experts(x / 8, indices, scores, w.experts, down, down_bias=bias)


def their_experts(w, x, scores, vector):
    down, bias = layer_of(w, vector)
    shares = (
        one_hot(w, x[..., :4]) * scores[..., :1]
        + one_hot(w, x[..., 4:9])[..., :4] * scores[..., 1:]
    )
    both = (x[..., None, None, :] / 8 * w.expert_values).sum(-1)
    gate, up = both[..., :6], both[..., 6:]
    outputs = ((gate / (1 + w.math.exp(-gate)) * up)[..., None, :] * down).sum(-1) + bias
    return (shares[..., None] * outputs).sum(-2)


def our_groups(w, a, vector):
    b, bias = w.expert_values * vector, w.expert_values[..., 0] * vector[:12]
    products = [softdot.scaled_dot(rows, b, bias=bias, offsets=[1, 1, 4, 5]) for rows in a]
    return w.math.stack(products)


def their_groups(w, a, vector):
    b, bias = w.expert_values * vector, w.expert_values[..., 0] * vector[:12]
    rows = [a[:, i] @ b[g].mT + bias[g] for i, g in enumerate([0, 2, 2, 2, 3])]
    return w.math.stack([*rows, 0 * rows[0]], 1)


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
    "loss": Use(
        "loss loss_stats loss_backward",
        (SCORES,),
        lambda w, x: softdot.cross_entropy(x, targets_of(w, x), **LOSS),
        lambda w, x: their_loss(w, x, x),
    ),
    "log_probs": Use(
        "loss loss_stats loss_backward", (SCORES, KEYS, LINES), our_log_probs, their_log_probs
    ),
    "linear_loss": Use(
        "linear_loss linear_loss_stats linear_loss_backward",
        (TOKENS, (64,), (12,)),
        our_linear_loss,
        lambda w, x, v, bias: their_loss(w, x @ matrix_of(w, v).mT + bias, x[..., :12]),
    ),
    "router": Use(
        "top_k_softmax top_k_softmax_backward",
        (SCORES,),
        lambda w, x: (
            softdot.top_k_softmax(x, 2).weights
            + softdot.top_k_softmax(x, 2, renormalize=False, log=True).weights
        ),
        lambda w, x: their_router(w, x, True) + w.math.log(their_router(w, x, False)),
    ),
    "experts": Use(
        "experts experts_backward", (TOKENS, (4, 6, 2), (64,)), our_experts, their_experts
    ),
    "groups": Use(
        "grouped_dot grouped_dot_backward", (TOKENS, (64,)), our_groups, their_groups, cut=False
    ),
    "sample": Use(
        "sample",
        (SCORES,),
        lambda w, x: softdot.sample(x, 7, top_k=1).cutoff,
        lambda w, x: w.math.amax(x, -1),
        False,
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
