"""The loss, the sampler, the router and experts, on a CPU, beside what a PyTorch user would write.

Run it as `python -m bench.peers.model_steps`. Each listed problem is followed by random neighbours,
whose sizes are within a quarter of its own.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import softdot

from .data import relative_error
from .step import BF16, FILTERS, Problem, chosen, name_of, parse
from .timing import race


class Pair(NamedTuple):
    peer: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    tolerance: float | None  # of the relative difference; None if the two compute different things


def with_gradients(loss: Callable[..., Tensor], *leaves: Tensor) -> Callable[[], Tensor]:
    for x in leaves:
        x.requires_grad_()
    return lambda: torch.autograd.grad(loss(*leaves), leaves)[0]


def loss(dtype: torch.dtype, rows: int, classes: int) -> Pair:
    x, targets = torch.randn(rows, classes, dtype=dtype), torch.randint(classes, (rows,))
    return Pair(
        "cross_entropy",
        with_gradients(lambda x: softdot.cross_entropy(x, targets), x),
        with_gradients(lambda x: functional.cross_entropy(x, targets), x),
        2e-2,
    )


def linear_loss(dtype: torch.dtype, ignored: float, rows: int, k: int, classes: int) -> Pair:
    hidden, weight = (
        torch.randn(rows, k, dtype=dtype),
        torch.randn(classes, k, dtype=dtype) / k**0.5,
    )
    targets = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    return Pair(
        "linear and cross_entropy",
        with_gradients(lambda h, w: softdot.linear_cross_entropy(h, w, targets), hidden, weight),
        with_gradients(
            lambda h, w: functional.cross_entropy((h @ w.T).float(), targets), hidden, weight
        ),
        2e-2,
    )


def sample(
    dtype: torch.dtype, kind: str, top_k: int, top_p: float, rows: int, classes: int
) -> Pair:
    x = 3 * torch.randn(rows, classes)
    x = {"normal": x, "tied": x.round().clamp(max=4), "equal": 0 * x}[kind].to(dtype)
    return Pair(
        "our softmax",
        lambda: softdot.sample(x, 1, top_k=top_k, top_p=top_p),
        lambda: softdot.softmax(x),
        None,
    )


def router(rows: int, experts: int) -> Pair:
    x = torch.randn(rows, experts)
    return Pair(
        "topk and softmax",
        lambda: softdot.top_k_softmax(x, 8).weights,
        lambda: x.topk(8).values.softmax(-1),
        1e-6,
    )


def loop_over_experts(
    x: Tensor, weights: Tensor, indices: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    y = torch.zeros_like(x)
    for e in indices.unique().tolist():
        rows, places = torch.where(indices == e)
        gate, up = functional.linear(x[rows], gate_up[e].to(x.dtype)).chunk(2, -1)
        own = functional.linear(functional.silu(gate) * up, down[e].to(x.dtype))
        y.index_add_(0, rows, (own * weights[rows, places, None]).to(x.dtype))
    return y


def experts(count: int, top: int, tokens: int, hidden: int, inner: int) -> Pair:
    """The calls take turns at several routings, so that the weights leave the caches."""
    shapes = (2 * inner, hidden), (hidden, inner)
    ours: list[Any] = [
        softdot.quantize(torch.randn(count, *s, dtype=BF16) / s[1] ** 0.5, "mxfp4") for s in shapes
    ]
    gate_up, down = (q.dequantize(BF16) for q in ours)
    x = torch.randn(tokens, hidden, dtype=BF16)
    routings = [softdot.top_k_softmax(torch.randn(tokens, count), top) for _ in range(16)]
    our_turns, their_turns = itertools.cycle(routings), itertools.cycle(routings)

    def layer() -> Tensor:
        weights, indices = next(our_turns)
        y: Tensor = softdot.experts(x, indices, weights, *ours)
        return y

    def loop() -> Tensor:
        weights, indices = next(their_turns)
        return loop_over_experts(x, weights, indices, gate_up, down)

    return Pair("a loop over bf16 experts", layer, loop, 2e-2)


def suites() -> dict[str, list[Problem]]:
    logits = (256, 49152), (4096, 10)
    return {
        "loss": [(loss, (t,), shape) for t in (torch.float32, BF16) for shape in logits],
        "linear_loss": [(linear_loss, (torch.float32, s), (1024, 576, 49152)) for s in (0, 0.75)],
        "sample": [
            *(
                (sample, (torch.float32, "normal", *f), (n, 151936))
                for n in (1, 16)
                for f in FILTERS
            ),
            (sample, (BF16, "normal", 50, 0.9), (1, 151936)),
            *((sample, (torch.float32, kind, 50, 0.9), (1, 151936)) for kind in ("tied", "equal")),
        ],
        "router": [(router, (), (rows, 128)) for rows in (1, 8192)],
        "experts": [(experts, (32, 4), (tokens, 2048, 768)) for tokens in (1, 128)],
    }


def report(problem: Problem, repeats: int) -> None:
    function, kept, sizes = problem
    pair = function(*kept, *sizes)
    name = name_of(problem)
    ours, theirs = pair.ours(), pair.theirs()
    if pair.tolerance is not None:
        difference = relative_error(ours, theirs.double())
        if not difference <= pair.tolerance:
            raise SystemExit(f"{name} differs from its peer by {difference:.3g}")
    own, other = race([pair.ours, pair.theirs], "cpu", repeats)
    print(f"{name:52} {own * 1e6:10.1f} µs {other / own:6.2f}  {pair.peer}", flush=True)


def main() -> None:
    known = suites()
    args = parse(argparse.ArgumentParser(description=__doc__), known)
    print(f"seed {args.seed}: our time, and the peer's over ours")
    for problem in chosen(known, args):
        report(problem, args.repeats)


if __name__ == "__main__":
    main()
