"""Products in other formats, layouts and modes, as steps for gpu_steps."""

import math
import random
from typing import Any

import torch
from torch import Tensor

import softdot

from .data import DTYPES, Operand, decoded
from .step import BF16, SAMPLED, Problem, Step
from .suites import GPU

LAYOUTS: dict[str, dict[str, Any]] = {
    "mxfp4": {"format": "mxfp4"},
    "mxfp8": {"format": "mxfp8"},
    "e2m3": {"format": "e2m3"},
    "mxint8": {"format": "mxint8"},
    "nvfp4": {"format": "nvfp4"},
    "fp8": {"format": "fp8"},
    "fp8-rows": {"format": "fp8", "block": (1, None)},
    "gguf": {"format": "mxfp4", "layout": "gguf"},
    "swizzled": {"format": "mxfp4", "swizzled": True},
    "nvfp4-swizzled": {"format": "nvfp4", "swizzled": True},
}


def weights(name: str, n: int, k: int) -> softdot.MXTensor[Tensor]:
    return softdot.quantize(torch.randn(n, k, dtype=BF16), **LAYOUTS[name])


def exact(a: Tensor, b: softdot.MXTensor[Tensor]) -> Tensor:
    return (a[:SAMPLED].float() @ b.dequantize(torch.float32).T).double()


def variety(kind: str, plain: str, m: int, n: int, k: int) -> Step:
    """bf16 times other weights, or in the reproducible mode, beside the plain product."""
    n, k = n // 16 * 16, k // 128 * 128 if k % 32 else k
    a, out = torch.randn(m, k, dtype=BF16), torch.empty(m, n, dtype=BF16)
    usual, reproducible = weights(plain, n, k), kind == "reproducible"
    b = usual if reproducible else weights(kind, n, k)
    return Step(
        lambda: softdot.scaled_dot(a, b, reproducible=reproducible, out=out),
        exact(a, b),
        {plain: lambda: lambda: softdot.scaled_dot(a, usual, out=out)},
        {},
    )


def large(left: str, right: str, m: int, n: int, k: int) -> Step:
    """Beside cuBLAS in bf16, with an f32 result."""
    n, k = n // 16 * 16, k // 128 * 128

    def operand(name: str, rows: int) -> Operand:
        return (
            torch.randn(rows, k, dtype=DTYPES[name]) if name in DTYPES else weights(name, rows, k)
        )

    a, b, out = operand(left, m), operand(right, n), torch.empty(m, n)
    x, y = decoded(a, BF16), decoded(b, BF16)
    return Step(
        lambda: softdot.scaled_dot(a, b, out=out),
        (x[:SAMPLED].float() @ y.float().T).double(),
        {"cuBLAS": lambda: lambda: torch.mm(x, y.T, out_dtype=out.dtype)},
        {},
    )


def cliff(dtype: str, name: str, m: int, n: int, k: int) -> Step:
    """The ceiling decodes the weights to the narrowest type that holds both operands exactly."""
    a, b = torch.randn(m, k // 32 * 32, dtype=DTYPES[dtype]), weights(name, n, k // 32 * 32)
    narrow = {"bf16": "fp8" not in name or name == "mxfp8", "f16": "nvfp4" in name}.get(dtype)
    values = torch.empty(b.shape, dtype=a.dtype if narrow else torch.float32)
    out = torch.empty(m, n, dtype=a.dtype)

    def in_two_steps() -> Tensor:
        return (a.to(values.dtype) @ b.dequantize(out=values).T).to(a.dtype)

    return Step(
        lambda: softdot.scaled_dot(a, b, out=out),
        exact(a, b),
        {"decode and cuBLAS": lambda: in_two_steps},
        {},
    )


def cliffs() -> list[Problem]:
    """The same in every run. Three in four N are multiples of 16."""
    rng = random.Random(1)

    def between(least: int, most: int, grain: int = 1) -> int:
        return round(least * math.pow(most / least, rng.random())) // grain * grain

    return [
        (
            cliff,
            (rng.choice(("bf16", "bf16", "f16", "f32")), rng.choice(list(LAYOUTS))),
            (between(1, 4096), between(512, 16384, 16 if i % 4 else 1), between(512, 16384, 32)),
        )
        for i in range(200)
    ]


SUITES: dict[str, list[Problem]] = {
    kind: [(variety, (kind, plain), layer.shape) for layer in GPU["layers"]]
    for kind, plain in (("nvfp4", "mxfp4"), ("fp8", "mxfp8"), ("reproducible", "mxfp4"))
}
SUITES["large"] = [
    *((large, ("f16", b), (4096, 4096, 4096)) for b in ("f16", "nvfp4", "mxfp4")),
    (large, ("f32", "mxfp4"), (4096, 4096, 4096)),
    *((large, ("mxfp8", "mxfp8"), shape) for shape in ((8192, 8192, 8192), (6000, 7168, 5120))),
]
SUITES["cliffs"] = cliffs()
