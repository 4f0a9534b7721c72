"""One problem: check each contender, choose its best variant, and race them."""

import contextlib
import dataclasses
import gc
import math
from typing import Any

import torch
import torch._inductor.config

from . import cpu, gpu
from .data import Dot, Job, Run, Unsupported, make_job
from .suites import Problem
from .timing import race

BACKENDS = {"cpu": cpu, "cuda": gpu}


def check(job: Job, run: Run) -> None:
    job.out.fill_(math.nan if job.out.is_floating_point() else 255)
    error = job.error(run())
    if not error <= job.tolerance:
        raise ArithmeticError(f"wrong result: relative error {error:.2g}")


def fastest(variants: list[Run], device: str) -> Run:
    times = race(variants, device, 3) if len(variants) > 1 else [0.0]
    return variants[times.index(min(times))]


def working_variants(job: Job, variants: list[Run]) -> list[Run]:
    """Raises the last failure if none works. Some tiles of a sweep do not fit the GPU."""
    working: list[Run] = []
    for index, run in enumerate(variants):
        try:
            check(job, run)
            working.append(run)
        except Exception:
            if index == len(variants) - 1 and not working:
                raise
    return working


def measure(problem: Problem, device: str, peers: list[str], repeats: int) -> dict[str, Any]:
    if device == "cuda" and torch.cuda.memory_allocated() > 1 << 30:
        gc.collect()  # compilers keep the last problem's tensors in cycles
    job = make_job(problem, device)
    check(job, job.run)
    ceiling, variants = BACKENDS[device].ceiling(job)
    for run in variants:
        run()
    contenders = {"softdot": job.run, ceiling: fastest(variants, device)}
    failures = {}
    for name in peers:
        try:
            variants = working_variants(job, BACKENDS[device].PEERS[name](job))
            contenders[name] = fastest(variants, device)
        except Unsupported:
            pass
        except ImportError:
            failures[name] = "not installed"
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[-300:]
    checked = [name for name in contenders if name != ceiling and isinstance(job, Dot)]
    errors = {name: float(f"{job.error(contenders[name]()):.2g}") for name in checked}
    seconds = race(list(contenders.values()), device, repeats)
    return dataclasses.asdict(problem) | {
        "bytes": job.bytes,
        "flops": job.flops,
        "kernel": job.kernel(),
        "ceiling": ceiling,
        "seconds": {name: float(f"{s:.5g}") for name, s in zip(contenders, seconds, strict=True)},
        "errors": errors,
        "failures": failures,
    }


def precompile(problem: Problem, peers: list[str]) -> None:
    """Fills the compilers' caches on disk. Whatever fails here is tried again when it is timed."""
    torch._inductor.config.compile_threads = 1
    for name in {"Triton", "torch.compile", "decode+cuBLAS", "Humming"} & set(peers):
        with contextlib.suppress(Exception):
            for run in gpu.PEERS[name](make_job(problem, "cuda")):
                with contextlib.suppress(Exception):
                    run()
    torch.cuda.empty_cache()
