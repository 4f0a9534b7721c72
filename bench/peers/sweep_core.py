"""The sweep's random softmaxes, products and conversions, and what all of its calls share.

PyTorch has no block scales. Its product gets operands that are already decoded, in the same layout,
and its quantising is a plain conversion to float8.
"""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import softdot

from .data import relative_error

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
FORMATS = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8", "nvfp4"]


class Call(NamedTuple):
    text: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    error: Callable[[], float]  # of ours, relative
    tolerance: float = 1e-5


def between(rng: random.Random, low: float, high: float) -> int:
    """Even in the logarithm. Half are round numbers."""
    value = math.exp(rng.uniform(math.log(low), math.log(high)))
    return 2 ** round(math.log2(value)) if rng.random() < 0.5 else round(value)


def laid_out(x: Tensor, layout: str) -> Tensor:
    if layout == "transposed":
        return x.mT.contiguous().mT
    if layout == "strided":
        return x.repeat_interleave(2, -1)[..., ::2]
    if layout == "padded":
        return torch.cat([x, x[..., :1]], -1)[..., :-1]
    return x[:1].expand(x.shape) if layout == "expanded" else x


def any_layout(rng: random.Random, *others: str) -> str:
    return rng.choice(["dense", "dense", "dense", "padded", "transposed", *others])


def softmax_call(rng: random.Random) -> Call:
    count, log, backward = between(rng, 2**14, 2**22), rng.random() < 0.3, rng.random() < 0.3
    length = between(rng, 2, count)
    inner = between(rng, 1, max(count // length, 1)) if rng.random() < 0.4 else 1
    shape = (max(count // length // inner, 1), length, inner)[: 2 + (inner > 1)]
    name, dtype = rng.choice([*FLOATS.items(), ("f64", torch.float64)])
    layout = any_layout(rng, "strided", "expanded")
    x, dy = (laid_out(torch.randn(shape, dtype=dtype), layout) for _ in range(2))
    text = f"{'log ' * log}softmax{' backward' * backward} {name} {shape} {layout}"
    forward = torch.log_softmax if log else torch.softmax
    if not backward:
        ours = softdot.log_softmax if log else softdot.softmax
        return Call(
            text,
            lambda: ours(x, 1),
            lambda: forward(x, 1),
            lambda: relative_error(
                ours(x, 1, dtype=torch.promote_types(dtype, torch.float32)), forward(x.double(), 1)
            ),
        )
    y = laid_out(forward(x, 1), layout)
    theirs = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    wide = torch.empty(shape, dtype=torch.promote_types(dtype, torch.float32))
    return Call(
        text,
        lambda: softdot.softmax_backward(y, dy, 1, log=log),
        lambda: theirs(dy, y, 1, dtype),
        lambda: relative_error(
            softdot.softmax_backward(y, dy, 1, log=log, out=wide),
            theirs(dy.double(), y.double(), 1, torch.float64),
        ),
    )


def operand(shape: tuple[int, ...], name: str, layout: str) -> tuple[Any, Tensor]:
    """And its values in float32."""
    if name in FLOATS:
        x = torch.randn(shape, dtype=FLOATS[name])
        return laid_out(x, layout), laid_out(x.float(), layout)
    q = softdot.quantize(torch.randn(shape), name)
    stored = softdot.MXTensor(
        laid_out(q.data, layout), q.scales, name, k=q.k, tensor_scale=q.tensor_scale
    )
    return stored, laid_out(q.dequantize(), layout)


def dot_call(rng: random.Random) -> Call:
    while True:
        m, n, k = between(rng, 1, 2048), between(rng, 1, 8192), between(rng, 4, 8192)
        batch = between(rng, 2, 4096) if rng.random() < 0.35 else 1
        if 2**18 <= batch * m * n * k <= 2**29 and batch * (m * n + n * k + m * k) <= 2**24:
            break
    shared = rng.choice(["none", "a", "b"])
    shapes = [
        (batch, rows, k)[batch == 1 or shared == side :] for side, rows in (("a", m), ("b", n))
    ]
    names = rng.choice([*FLOATS, *FLOATS, *FORMATS]), rng.choice([*FLOATS, *FORMATS])
    layouts = any_layout(rng), any_layout(rng, "transposed")
    (a, left), (b, right) = map(operand, shapes, names, layouts)
    text = "dot " + " x ".join(map("{} {} {}".format, names, shapes, layouts))
    return Call(
        text,
        lambda: softdot.scaled_dot(a, b),
        lambda: left @ right.mT,
        lambda: relative_error(softdot.scaled_dot(a, b), left.double() @ right.double().mT),
    )


def conversion_call(rng: random.Random) -> Call:
    count, k = between(rng, 2**14, 2**22), between(rng, 32, 2**14)
    shape, format, layout = (max(count // k, 1), k), rng.choice(FORMATS), any_layout(rng)
    name, dtype = rng.choice(list(FLOATS.items()))
    q, values = operand(shape, format, layout)
    if rng.random() < 0.5:
        narrow = values.to(torch.float8_e4m3fn)
        return Call(
            f"dequantize {format} {shape} {layout} to {name}",
            lambda: q.dequantize(dtype),
            lambda: narrow.to(dtype),
            lambda: relative_error(q.dequantize(dtype), values.to(dtype).double()),
        )
    x = laid_out(values.to(dtype), layout)
    return Call(
        f"quantize {name} {shape} {layout} to {format}",
        lambda: softdot.quantize(x, format),
        lambda: x.to(torch.float8_e4m3fn),
        lambda: relative_error(
            *(softdot.quantize(own, format).dequantize().double() for own in (x, x.contiguous()))
        ),
    )
