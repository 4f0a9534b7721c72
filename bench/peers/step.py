"""What gpu_steps and model_steps share: their problems, and how a user chooses them."""

import argparse
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .data import Run
from .suites import near

BF16 = torch.bfloat16
FILTERS = (0, 1.0), (0, 0.9), (50, 0.9)  # top-k and top-p
SAMPLED = 64  # rows of a result that are checked


class Step(NamedTuple):
    """Each entry makes a contender. Peers that are not installed are left out."""

    ours: Run
    exact: Tensor | None  # the first rows of the result
    ceilings: dict[str, Callable[[], Run]]
    peers: dict[str, Callable[[], Run]]


# A function, its arguments that stay, and its sizes.
Problem = tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]


def name_of(problem: Problem) -> str:
    function, kept, sizes = problem
    words = " ".join(str(word).removeprefix("torch.") for word in (function.__name__, *kept))
    return f"{words} {'x'.join(map(str, sizes))}"


def parse(parser: argparse.ArgumentParser, suites: dict[str, list[Problem]]) -> argparse.Namespace:
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; default all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--neighbours", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    for name in set(args.suites) - set(suites):
        parser.error(f"there is no suite {name}")
    return args


def chosen(suites: dict[str, list[Problem]], args: argparse.Namespace) -> Iterator[Problem]:
    """Seeds PyTorch, and yields each problem that was asked for, followed by its neighbours."""
    rng = random.Random(args.seed)
    torch.manual_seed(args.seed)
    for function, kept, sizes in (p for name in args.suites or suites for p in suites[name]):
        yield function, kept, sizes
        for _ in range(args.neighbours):
            yield function, kept, tuple(near(n, rng) for n in sizes)
