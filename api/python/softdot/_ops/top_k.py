"""The softmax of each row's largest values, and its gradient."""

import operator
from typing import Any, NamedTuple

from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._native import MAX_TOP_K
from softdot._ops import logits as options
from softdot._ops.loss import empty_rows, whole_rows
from softdot._ops.sample import as_float32
from softdot._ops.softmax import SOFTMAX
from softdot._record import Array, Kind, Named, Op, Rules


class Options(NamedTuple):
    top_k: int
    whole_row: bool
    log: bool


class TopK(NamedTuple):
    weights: Any
    indices: Any


def top_k_softmax(logits: Any, k: int, *, renormalize: bool = True, log: bool = False) -> TopK:
    """The k largest of each row of logits [..., classes], as (weights, indices).

    The largest comes first, and among equals the lower index. The weights are float32: the softmax
    over those k, or without `renormalize` over the whole row. `log` gives their logarithms.
    """
    xp = framework_for(logits)
    x = as_float32(xp, xp.take_floats(logits, "logits", None, xp.float32))
    k = k if isinstance(k, int) else operator.index(k)
    if x.ndim == 0 or not 0 <= k <= min(x.shape[-1], MAX_TOP_K):
        raise ValueError(
            f"k is {k}, but must be from 0 to {MAX_TOP_K},"
            f" and at most the last extent of logits {tuple(x.shape)}"
        )
    return TopK(*xp.call(TOP_K, (x,), Options(k, not renormalize, bool(log))))


class Choice:
    """In a framework's own arithmetic, for tangents and higher derivatives."""

    def __init__(self, xp: Framework, arrays: Named, o: Options):
        x, self.math = arrays["x"], xp.math
        self.picked = arrays["indices"][..., None] == xp.arange(x, x.shape[-1])
        self.weights = xp.math.exp(arrays["weights"]) if o.log else arrays["weights"]
        plain = options.Options(-1, 1.0, 0.0, False, 0, False, False, False, xp.float32, False)
        # The distribution over which the weights are normalised.
        self.p = (
            SOFTMAX.call(xp, {"x": x}, plain)["y"] if o.whole_row else self.spread(self.weights)
        )

    def spread(self, values: Array) -> Array:
        return self.math.where(self.picked, values[..., None], 0).sum(-2)


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    choice, dx = Choice(xp, saved, o), xp.cast(moving["x"], xp.float32)
    centred = dx - (choice.p * dx).sum(-1)[..., None]
    of_logs = xp.math.where(choice.picked, centred[..., None, :], 0).sum(-1)
    return {"weights": of_logs if o.log else choice.weights * of_logs}


def backward_formula(xp: Framework, arrays: Named, o: Options) -> Named:
    choice = Choice(xp, arrays, o)
    of_logs = arrays["dweights"] if o.log else arrays["dweights"] * choice.weights
    dx = choice.spread(of_logs) - choice.p * of_logs.sum(-1)[..., None]
    return {"dx": xp.cast(dx, arrays["x"].dtype)}


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    return {"x": BACKWARD.call(xp, saved | {"dweights": given["weights"]}, o)["dx"]}


TOP_K = Op(
    "top_k_softmax",
    inputs=("x",),
    outputs=("weights", "indices"),
    options=Options,
    results=lambda xp, q, o: tuple(
        empty_rows(xp, q[0], o.top_k, dtype) for dtype in (xp.float32, xp.index_dtype())
    ),
    axes=whole_rows,
    mapped=lambda names: ("x",),
    differentiable=("x",),
    rules=Rules(gradient, tangent, lambda o, wanted: ("x", "weights", "indices")),
)

BACKWARD: Op = Op(
    "top_k_softmax_backward",
    title=TOP_K.name,
    inputs=("x", "weights", "indices", "dweights"),
    outputs=("dx",),
    options=Options,
    results=lambda xp, q, o: (xp.empty_like(q[0], None),),
    axes=whole_rows,
    mapped=lambda names: BACKWARD.inputs,
    differentiable=("x", "weights", "dweights"),
    formula=backward_formula,
)
