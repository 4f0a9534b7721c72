"""What gpu_steps measures."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .data import Run

BF16 = torch.bfloat16
SAMPLED = 64  # rows of a result that are checked


class Step(NamedTuple):
    """Each entry makes a contender. Peers that are not installed are left out."""

    ours: Run
    exact: Tensor | None  # the first rows of the result
    ceilings: dict[str, Callable[[], Run]]
    peers: dict[str, Callable[[], Run]]


# A function, its arguments that stay, and its sizes.
Problem = tuple[Callable[..., Step], tuple[Any, ...], tuple[int, ...]]
