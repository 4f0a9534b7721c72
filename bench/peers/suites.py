"""The problems, under the suite names that softdot-bench uses."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Problem:
    op: str  # softmax, backward, dot, quantize or dequantize
    dtype: str
    shape: tuple[int, ...]  # M, N, K for dot
    axis: int = 1
    log: bool = False
    b_dtype: str = ""  # of B, or the MX format of a conversion
    b_transposed: bool = False
    fast: bool = False
    # Of a softmax: causal or mask, each with a scale, or to-f32. Of a dot: quantizing or to-bf16.
    extra: str = ""

    def __str__(self) -> str:
        words = [
            "fast " * self.fast + "log-" * self.log + self.op,
            self.dtype + (", " + self.b_dtype) * bool(self.b_dtype),
            "x".join(map(str, self.shape)),
            "axis 0" * (self.axis == 0),
            "B[K,N]" * self.b_transposed,
            self.extra,
        ]
        return " ".join(word for word in words if word)


def softmaxes(dtype: str, *shapes: tuple[int, int], axis: int = 1) -> list[Problem]:
    return [Problem("softmax", dtype, shape, axis) for shape in shapes]


def lengths(op: str, dtype: str, log: bool = False) -> list[Problem]:
    return [Problem(op, dtype, (min(32768, 2**31 >> p), 2**p), log=log) for p in range(8, 19)]


def dot(a: str, b: str, m: int, n: int, k: int, transposed: bool = False) -> Problem:
    return Problem("dot", a, (m, n, k), b_dtype=b, b_transposed=transposed)


def near(size: int, rng: random.Random, step: int = 1) -> int:
    """A multiple of `step` within about a quarter of the size."""
    return step * max(1, round(size * rng.uniform(0.75, 1.25) / step))


def with_neighbours(*shape: int) -> list[tuple[int, ...]]:
    """And two random shapes near it, which are the same in every run."""
    rng = random.Random(sum(shape))
    return [shape, *(tuple(near(n, rng) for n in shape) for _ in range(2))]


def neighbours(problem: Problem, count: int, seed: int) -> list[Problem]:
    """The peers of products and conversions need whole tiles along all axes but the first."""
    rng = random.Random(f"{seed} {problem}")
    step, (first, *rest) = 64 if problem.b_dtype else 1, problem.shape
    shapes = [(near(first, rng), *(near(n, rng, step) for n in rest)) for _ in range(count)]
    if problem.extra == "causal":  # the peers' mask is square
        shapes = [(*shape[:-1], shape[-2]) for shape in shapes]
    return [replace(problem, shape=shape) for shape in shapes]


def conversions(dtype: str, n: int) -> list[Problem]:
    return [
        Problem(op, dtype, (n, n), b_dtype=format)
        for op in ("quantize", "dequantize")
        for format in ("e4m3", "e2m1")
    ]


def layer(m: int, n: int, k: int) -> Problem:
    """A linear layer with MXFP4 weights, as a server runs it."""
    return Problem("dot", "bf16", (m, n, k), b_dtype="e2m1", extra="to-bf16")


def other_layers() -> list[Problem]:
    """N and K of some models' layers, each with ten batch sizes that are the same in every run."""
    weights = [
        *((6144, 4096), (4096, 14336), (18944, 3584), (3584, 18944), (27648, 5120)),
        *((5120, 8192), (7168, 2048), (11008, 2048), (2560, 9728), (2880, 4096)),
    ]
    rng = random.Random(1)
    return [layer(round(1024 ** rng.random()), n, k) for n, k in weights for _ in range(10)]


GPU = {
    "rows": [
        *lengths("softmax", "bf16"),
        *lengths("softmax", "f16"),
        *lengths("softmax", "f32"),
        *lengths("softmax", "bf16", log=True),
    ],
    "backward": lengths("backward", "bf16") + lengths("backward", "f32"),
    "widths": softmaxes("f32", *((4096, n) for n in range(256, 16129, 256))),
    "small": softmaxes("f32", (4, 64), (16, 512), (32, 1024), (128, 2048), (256, 4096)),
    "odd": softmaxes("bf16", (8192, 50257), (262144, 197), (1048576, 10)),
    "few": softmaxes("bf16", (1, 131072), (16, 151936), (64, 262144)),
    "outer": softmaxes(
        "f32", *((2**p, n) for n in (10, 128, 1024, 4096) for p in range(9, 18)), axis=0
    ),
    "fused": [
        *(Problem("softmax", "bf16", (64, 2048, 2048), 2, extra=e) for e in ("causal", "mask")),
        Problem("softmax", "bf16", (8192, 128256), extra="to-f32"),
    ],
    "dot": [
        dot("e4m3", "e4m3", 512, 1024, 512),
        dot("e4m3", "e4m3", 512, 1024, 512, transposed=True),
        *(dot(a, "e5m2", 512, 1024, 512) for a in ("e5m2", "bf16", "f16")),
        *(dot(a, "e5m2", 512, 1024, 512, transposed=True) for a in ("bf16", "f16")),
        dot("e4m3", "e4m3", 2048, 2048, 2048),
        *(dot(format, format, 8192, 8192, 8192) for format in ("e4m3", "e2m1")),
        *(Problem("dot", f, (8192,) * 3, b_dtype=f, fast=True) for f in ("e4m3", "e2m1")),
        *(dot("bf16", "e2m1", m, 14336, 4096) for m in (4096, 128, 16, 1)),
        dot("bf16", "e2m1", 16, 28672, 8192),
        dot("bf16", "e4m3", 16, 14336, 4096),
        *(dot("bf16", "e2m1", m, 5760, 2880) for m in (1, 16, 512)),
    ],
    "layers": [
        layer(m, n, k)
        for n, k in ((14336, 4096), (4096, 4096), (5760, 2880), (28672, 8192))
        for m in (1, 16, 32, 64, 128, 256, 512, 4096)
    ],
    "other-layers": other_layers(),
    "quantize": conversions("bf16", 16384),
}

CPU = {
    "rows": [p for t in ("f32", "bf16") for p in softmaxes(t, (8192, 4096), (256, 50257))],
    "odd": [Problem("softmax", t, s) for t in ("f32", "bf16") for s in with_neighbours(6000, 5003)],
    "f64": [
        Problem(op, "f64", shape, log=log)
        for op, log in (("softmax", False), ("softmax", True), ("backward", False))
        for shape in with_neighbours(2048, 1024)
    ],
    "backward": [Problem("backward", "f32", (8192, 4096))],
    "small": softmaxes("f32", (4096, 64), (1024, 1024), (64, 4096), (1, 131072)),
    "outer": softmaxes("f32", (4096, 10), (4096, 128), (8192, 1024), axis=0),
    "dot": [
        dot("e4m3", "e4m3", 512, 1024, 512),
        dot("e4m3", "e4m3", 2048, 2048, 2048),
        *(dot("f32", "e2m1", m, 5760, 2880) for m in (1, 16, 512)),
    ],
    "linear": [
        Problem("dot", a, shape, b_dtype=b, extra="quantizing" * (a == "int8"))
        for a, b in (("bf16", "e2m1"), ("bf16", "e4m3"), ("int8", "e2m1"))
        for m in (16, 512)
        for shape in with_neighbours(m, 5760, 2880)
    ],
    "quantize": conversions("f32", 4096),
}
