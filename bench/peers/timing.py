"""Medians of interleaved repeats."""

import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import softdot

from .data import Run

FLUSH_BYTES = 256 << 20


def gpu_samples(runs: list[Run]) -> list[float]:
    """Each run between two events, after a flush of L2."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = []
    for run in runs:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(4_000_000)  # so that the host, however slow, queues the run in time
        flush.zero_()
        start.record()
        run()
        stop.record()
        events.append((start, stop))
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) * 1e-3 for start, stop in events]


def wait_for_quiet() -> None:
    """Until the last library's threads have stopped spinning, for two seconds at most."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


def burst(run: Run) -> Iterator[float]:
    wait_for_quiet()
    run()
    end = time.perf_counter() + 0.03
    while (start := time.perf_counter()) < end:
        run()
        yield time.perf_counter() - start


def cpu_samples(runs: list[Run]) -> list[float]:
    return [statistics.median(burst(run)) for run in runs]


def race(runs: list[Run], device: str, repeats: int) -> list[float]:
    """Seconds for each run. One that is very slow stops after three repeats.

    Each round has a random order. On an H100 every fourth sample takes 1 µs longer, and a fixed
    order would give most of those to one run.
    """
    rng = random.Random(len(runs))
    sample = gpu_samples if device == "cuda" else cpu_samples
    slow = 2e-3 if device == "cuda" else 1.0
    times = [[seconds] for seconds in sample(runs)]
    for repeat in range(1, repeats):
        active = [i for i, own in enumerate(times) if repeat < 3 or own[-1] < slow]
        rng.shuffle(active)
        for i, seconds in zip(active, sample([runs[i] for i in active]), strict=True):
            times[i].append(seconds)
    return [statistics.median(own) for own in times]


def host_seconds() -> dict[str, float]:
    """What a small eager call on a GPU tensor costs the host."""
    x, calls = torch.randn(4, 64, device="cuda"), 200
    tracked, tokens = x.clone().requires_grad_(), x.bfloat16()
    weights = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16)
    quantized = softdot.quantize(weights, "mxfp4")
    functions: dict[str, Callable[[], object]] = {
        "softdot.softmax": lambda: softdot.softmax(x, -1),
        "torch.softmax": lambda: torch.softmax(x, -1),
        "softdot.softmax with autograd": lambda: softdot.softmax(tracked, -1),
        "torch.softmax with autograd": lambda: torch.softmax(tracked, -1),
        "softdot.scaled_dot": lambda: softdot.scaled_dot(tokens, quantized),
        "torch.nn.functional.linear": lambda: torch.nn.functional.linear(tokens, weights),
    }
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(51):
        for name, function in functions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(own) for name, own in times.items()}
