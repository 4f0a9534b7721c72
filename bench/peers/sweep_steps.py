"""The sweep's random steps of a model, beside what a PyTorch user would write.

As in sweep_core, PyTorch gets weights that are already decoded to float32.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softdot

from .data import relative_error
from .model_steps import loop_over_experts
from .sweep_core import FLOATS, FORMATS, Call, any_layout, between, laid_out, operand

ROUNDED = 1e-2  # the tolerance of a result in 16 bits


def logits(rng: random.Random, fewest: int = 2) -> tuple[Tensor, str]:
    count = between(rng, 2**14, 2**22)
    classes = between(rng, fewest, min(count, 2**18))
    shape, name = (max(count // classes, 1), classes), rng.choice(list(FLOATS))
    layout = any_layout(rng, "strided")
    return laid_out(3 * torch.randn(shape, dtype=FLOATS[name]), layout), f"{name} {shape} {layout}"


def on_floats(text: str, x: Tensor, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Call:
    """Two functions of x. PyTorch's, on float64, also gives the right answer."""
    return Call(
        text,
        lambda: ours(x),
        lambda: theirs(x),
        lambda: relative_error(ours(x), theirs(x.double())),
        1e-5 if ours(x).dtype == torch.float32 else ROUNDED,
    )


def gradient_of(function: Callable[[Tensor], Tensor], upstream: Any = None) -> Callable[..., Any]:
    def run(x: Tensor) -> Tensor:
        y = function(leaf := x.detach().requires_grad_())
        return torch.autograd.grad(y, leaf, None if upstream is None else upstream.to(y.dtype))[0]

    return run


def logsumexp_call(rng: random.Random) -> Call:
    (x, text), axis = logits(rng), rng.choice([0, 1, 1])
    return on_floats(
        f"logsumexp {text} over {axis}",
        x,
        lambda x: softdot.logsumexp(x, axis),
        lambda x: torch.logsumexp(x, axis),
    )


def loss_call(rng: random.Random) -> Call:
    x, text = logits(rng)
    targets = torch.randint(x.shape[1], x.shape[:1])
    kind = rng.choice(["log_probs", "loss", "loss and gradient", "loss and gradient"])
    if kind == "log_probs":
        return on_floats(
            f"{kind} {text}",
            x,
            lambda x: softdot.log_probs(x, targets),
            lambda x: x.log_softmax(1).gather(1, targets[:, None])[:, 0],
        )
    smoothing = rng.choice([0.0, 0.0, 0.1])

    def ours(x: Tensor) -> Tensor:
        return softdot.cross_entropy(x, targets, label_smoothing=smoothing, reduction="sum")

    def theirs(x: Tensor) -> Tensor:
        return functional.cross_entropy(x, targets, label_smoothing=smoothing, reduction="sum")

    pair = (ours, theirs) if kind == "loss" else (gradient_of(ours), gradient_of(theirs))
    return on_floats(f"{kind} {text} smoothing {smoothing}", x, *pair)


def top_k_call(rng: random.Random) -> Call:
    x, text = logits(rng, 8)
    k = between(rng, 1, min(x.shape[1] // 2, 32))
    return on_floats(
        f"top {k} of {text}",
        x,
        lambda x: softdot.top_k_softmax(x, k).weights,
        lambda x: x.topk(k).values.softmax(1),
    )


def sample_call(rng: random.Random) -> Call:
    x, text = logits(rng, 64)
    top_k, top_p = rng.choice([0, between(rng, 2, 64)]), rng.choice([1.0, 0.9])

    def theirs() -> Tensor:
        values, order = (
            x.topk(top_k) if top_k else x.sort(descending=True) if top_p < 1 else (x, None)
        )
        p = values.softmax(1, dtype=torch.float32)
        drawn = torch.multinomial(p * (p.cumsum(1) - p < top_p) if top_p < 1 else p, 1)
        return drawn if order is None else order.gather(1, drawn)

    def error() -> float:
        """Of the tokens' log-probabilities among the classes that softdot says it kept."""
        tokens, log_probs, cutoff = softdot.sample(x, 1, top_k=top_k, top_p=top_p)
        kept = x.double().masked_fill(x < cutoff[:, None], -torch.inf).log_softmax(1)
        return float((log_probs - kept.gather(1, tokens[:, None])[:, 0]).abs().max())

    return Call(
        f"sample {text} top-k {top_k} top-p {top_p}",
        lambda: softdot.sample(x, 1, top_k=top_k, top_p=top_p),
        theirs,
        error,
    )


def layer_sizes(rng: random.Random, matrices: int = 1) -> tuple[int, int, int]:
    """Rows, N and K."""
    while True:
        m, n, k = between(rng, 1, 2048), between(rng, 8, 8192), between(rng, 16, 4096)
        if 2**19 <= m * n * k <= 2**28 and matrices * n * k <= 2**23:
            return m, n, k


def weights(rng: random.Random, *shape: int) -> tuple[Any, Tensor, str]:
    name = rng.choice([*FLOATS, *FORMATS])
    return *operand(shape, name, "dense"), f"{name} {shape}"


def dot_gradient_call(rng: random.Random) -> Call:
    m, n, k = layer_sizes(rng)
    (w, decoded, text), upstream = weights(rng, n, k), torch.randn(m, n)
    return on_floats(
        f"dot and gradient f32 {m, k} x {text}",
        torch.randn(m, k),
        gradient_of(lambda x: softdot.scaled_dot(x, w), upstream),
        gradient_of(lambda x: x @ decoded.to(x.dtype).T, upstream),
    )


def linear_loss_call(rng: random.Random) -> Call:
    m, n, k = layer_sizes(rng)
    (w, decoded, text), targets = weights(rng, n, k), torch.randint(n, (m,))

    def ours(x: Tensor) -> Tensor:
        return softdot.linear_cross_entropy(x, w, targets)

    def theirs(x: Tensor) -> Tensor:
        return functional.cross_entropy(x @ decoded.to(x.dtype).T, targets)

    both = rng.random() < 0.5
    return on_floats(
        f"linear loss{' and gradient' * both} f32 {m, k} x {text}",
        torch.randn(m, k) / k**0.5,
        *((gradient_of(ours), gradient_of(theirs)) if both else (ours, theirs)),
    )


def grouped_call(rng: random.Random) -> Call:
    groups = between(rng, 2, 128)
    m, n, k = layer_sizes(rng, groups)
    w, decoded, text = weights(rng, groups, n, k)
    sizes = torch.randint(groups, (m,)).bincount(minlength=groups)
    offsets, counts = sizes.cumsum(0), sizes.tolist()
    return on_floats(
        f"grouped dot f32 {m, k} x {text}",
        torch.randn(m, k),
        lambda x: softdot.scaled_dot(x, w, offsets=offsets),
        lambda x: torch.cat(
            [rows @ decoded[g].to(x.dtype).T for g, rows in enumerate(x.split(counts)) if len(rows)]
        ),
    )


def experts_call(rng: random.Random) -> Call:
    count = between(rng, 4, 64)
    rows, inner, hidden = layer_sizes(rng, 2 * count)
    top, name = between(rng, 1, 4), rng.choice([*FLOATS, *FORMATS])
    gate_up, first = operand((count, 2 * inner, hidden), name, "dense")
    down, second = operand((count, hidden, inner), name, "dense")
    shares, indices = softdot.top_k_softmax(torch.randn(max(rows // top, 1), count), top)
    return on_floats(
        f"{top} of {count} {name} experts {inner, hidden} for {len(indices)} tokens",
        torch.randn(len(indices), hidden) / hidden**0.5,
        lambda x: softdot.experts(x, indices, shares, gate_up, down),
        lambda x: loop_over_experts(x, shares, indices, first, second),
    )
