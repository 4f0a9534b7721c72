"""The logarithm of softmax's denominator, and its gradient."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._ops.logits import (
    ONE,
    EmptyRows,
    Logits,
    Options,
    axis_or_dim,
    empty_lines,
    piece_of_queries,
    read_bias,
    read_mask,
    read_options,
    read_scale,
    read_sink,
    whole_lines,
)
from softdot._ops.softmax import SOFTMAX, by_input, gradient_outputs, gradient_results
from softdot._record import Array, Kind, Named, Op, Rules

A = TypeVar("A")


def logsumexp(
    x: A,
    axis: int | Sequence[int] = -1,
    *,
    dim: int | Sequence[int] | None = None,
    scale: float | A = ONE,
    softcap: float | None = None,
    bias: A | None = None,
    mask: A | None = None,
    causal: bool = False,
    window: int | None = None,
    sink: float | A | None = None,
    empty_rows: EmptyRows = "nan",
    reproducible: bool = False,
    keepdims: bool = False,
    keepdim: bool = False,
    dtype: object = None,
    out: A | None = None,
) -> A:
    """log(sum(exp(z))) over one axis or several, for the logits z and the sink of `softmax`.

    The result is float32, or float64 from float64, unless `dtype` or `out` asks for another. It
    keeps those axes only with `keepdims` or `keepdim`. A line with nothing left gives -inf, and
    `empty_rows` says whether its gradient is NaN or 0.
    """
    xp = framework_for(x, bias, mask, scale, sink, out)
    values = xp.take_floats(x, "x", (out, bias, mask, scale, sink), xp.float64)
    added = read_bias(xp, bias, values)
    own = None if dtype is None and out is None else xp.result_dtype(dtype, out)
    if own is not None and own == xp.float64:
        values, added = xp.cast(values, own), None if added is None else xp.cast(added, own)
    single = values.ndim == 0
    values = values[None] if single else values
    axes = read_axes(axis, dim, values.ndim)
    number, line_scale = read_scale(xp, scale, values, reproducible)
    o = read_options(
        values,
        axes[0],
        None,
        number,
        softcap,
        causal,
        window,
        empty_rows,
        reproducible,
        False,
        None,
    )
    arrays = values, added, read_mask(xp, mask, values), line_scale
    # Each further axis is a plain call. An empty part of a line must not spoil its gradient.
    for following in axes[1:]:
        arrays = (
            xp.call(LOGSUMEXP, (*arrays, None), o._replace(zero_empty=True))[0],
            None,
            None,
            None,
        )
        o = o._replace(axis=following, scale=1.0, softcap=0.0, causal=False, window=0)
    dropped = axes if single or not (keepdims or keepdim) else ()
    inputs = (*arrays, read_sink(xp, sink, values))
    if out is not None:
        target: Array = out
        kept = [None if d in dropped else slice(None) for d in range(-values.ndim, 0)]
        if target.ndim != kept.count(slice(None)):
            raise ValueError(
                f"out has {target.ndim} axes, but the result has {values.ndim - len(dropped)}"
            )
        xp.call(LOGSUMEXP, inputs, o, (target[tuple(kept)],))
        return out
    lines = xp.call(LOGSUMEXP, inputs, o)[0]
    lines = lines if own is None else xp.cast(lines, own)
    result: A = lines.squeeze(tuple(dropped)) if dropped else lines
    return result


def read_axes(axis: Any, dim: Any, rank: int) -> list[int]:
    """From the end, and the last first. One that is out of range stays, for C to refuse."""
    given = axis_or_dim(axis, dim)
    listed = [operator.index(d) for d in (given if isinstance(given, (list, tuple)) else [given])]
    axes = sorted([d - rank if 0 <= d < rank else d for d in listed], reverse=True)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis is {given}, but must name one axis at least, and none twice")
    return axes


# ---- The records ----


def shares(xp: Framework, arrays: Named, o: Options) -> tuple[Logits, Array, Named]:
    """The logits' derivatives, the softmax, and the inputs with what else that call gives."""
    x = arrays["x"]
    found = SOFTMAX.call(xp, arrays, o._replace(dtype=xp.wide(x.dtype), needs_dscale=False))
    return Logits(xp, arrays, o, x), found["y"], arrays | found


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    upstream, found = given["logsumexp"], {}
    if any(name != "bias" for name in wanted):
        own = o._replace(needs_dscale="line_scale" in wanted)
        first = BACKWARD.call(xp, saved | {"dlogsumexp": upstream}, own)
        found = by_input(first)
    if "bias" in wanted:
        z, p, _ = shares(xp, saved, o)
        found["bias"] = z.masked(p) * upstream
    return found


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    z, p, arrays = shares(xp, saved, o)
    return {"logsumexp": z.tangents(p, arrays, moving)[1]}


LOGSUMEXP = Op(
    "logsumexp",
    inputs=SOFTMAX.inputs,
    outputs=("logsumexp",),
    options=Options,
    results=lambda xp, arrays, o: (empty_lines(xp, arrays[0], o),),
    axes=whole_lines,
    piece=piece_of_queries,
    mapped=SOFTMAX.mapped,
    differentiable=SOFTMAX.differentiable,
    rules=Rules(gradient, tangent, lambda o, wanted: SOFTMAX.inputs),
)


def backward_formula(xp: Framework, inputs: Named, o: Options) -> Named:
    z, p, arrays = shares(xp, inputs, o)
    upstream, dsink = z.widen(arrays["dlogsumexp"]), None
    if "sink" in arrays:
        dsink = upstream * z.sink_share(arrays["sink"], arrays["logsumexp"])
    return gradient_outputs(z, z.masked(p) * upstream, dsink, arrays["x"].dtype, o)


BACKWARD = Op(
    "logsumexp_backward",
    inputs=(*SOFTMAX.inputs, "dlogsumexp"),
    outputs=("dx", "dsink", "dscale"),
    options=Options,
    results=lambda xp, arrays, o: gradient_results(xp, arrays[0], arrays[4], o),
    axes=whole_lines,
    piece=piece_of_queries,
    mapped=SOFTMAX.mapped,
    differentiable=(*SOFTMAX.differentiable, "dlogsumexp"),
    formula=backward_formula,
)
