"""Random CPU calls of every operation, type and layout, beside PyTorch on the same threads.

Run it as `python -m bench.peers.sweep`. Its purpose is to find cliffs, so it lists the worst calls.
"""

import argparse
import random
import statistics
import time

import torch

from . import sweep_core as core
from . import sweep_steps as steps
from .sweep_core import Call

# How often each kind of call is drawn.
SHARES = {
    core.softmax_call: 6,
    core.dot_call: 6,
    core.conversion_call: 3,
    steps.loss_call: 2,
    steps.logsumexp_call: 1,
    steps.top_k_call: 1,
    steps.sample_call: 1,
    steps.dot_gradient_call: 1,
    steps.linear_loss_call: 1,
    steps.grouped_call: 1,
    steps.experts_call: 1,
}


def seconds(call: Call, repeats: int) -> list[float]:
    """Ours and theirs: the medians of interleaved runs."""
    times: list[list[float]] = [[], []]
    for _ in range(repeats + 1):
        for own, function in zip(times, (call.ours, call.theirs), strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--worst", type=int, default=10, help="how many calls to list")
    args = parser.parse_args()
    rng, rows = random.Random(args.seed), []
    torch.manual_seed(args.seed)
    for _ in range(args.calls):
        call = rng.choices(list(SHARES), list(SHARES.values()))[0](rng)
        if not call.error() <= call.tolerance:
            raise SystemExit(f"{call.text} is wrong, by {call.error():.3g}")
        ours, theirs = seconds(call, args.repeats)
        rows.append((theirs / ours, ours, call.text))
    print(
        f"seed {args.seed}, {torch.get_num_threads()} threads: PyTorch's time over ours, and ours"
    )
    for ratio, ours, text in sorted(rows)[: args.worst]:
        print(f"{ratio:5.2f} {ours * 1e6:9.0f} µs  {text}")
    ratios = [row[0] for row in rows]
    print(
        f"median {statistics.median(ratios):.2f}; of {len(ratios)} calls,"
        f" {sum(r < 1 for r in ratios)} are under 1 and {sum(r < 0.7 for r in ratios)} under 0.7"
    )


if __name__ == "__main__":
    main()
