"""Softmax, its logarithm, and their gradient."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from softdot._frameworks import framework_for
from softdot._frameworks.base import BY_TYPE, Framework
from softdot._ops.logits import (
    INF,
    ONE,
    EmptyRows,
    Logits,
    Options,
    empty_lines,
    piece_of_queries,
    read_bias,
    read_mask,
    read_options,
    read_scale,
    read_sink,
    whole_lines,
)
from softdot._record import Array, Arrays, Kind, Named, Op, Rules

A = TypeVar("A")
new_tuple = tuple.__new__  # twice as fast as a named tuple's own constructor


def softmax(
    x: A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | A = ONE,
    softcap: float | None = None,
    bias: A | None = None,
    mask: A | None = None,
    causal: bool = False,
    window: int | None = None,
    sink: float | A | None = None,
    empty_rows: EmptyRows = "nan",
    reproducible: bool = False,
    dtype: object = None,
    out: A | None = None,
) -> A:
    """softmax(scale * x + bias) along `axis`, which may also be given as `dim`.

    x is float32, float16, bfloat16 or float64. The result has x's dtype, unless `dtype` or `out`
    asks for another. `out` may be x itself.

    `scale` is a number, or an array with one for each line. With `softcap`, scale * x becomes
    softcap * tanh(scale * x / softcap). `sink` is one more logit for each line, which takes its
    share but is not returned.

    `bias` and the boolean `mask` broadcast to x. A position counts as -inf where `mask` is False,
    and with `causal` where k > q + K - Q in [..., Q, K]. A `window` then keeps only that many keys.
    A row with nothing left is NaN, or 0 with empty_rows="zero". With `reproducible`, a row's bits
    depend only on its values and these arguments.
    """
    # fmt: off
    y: A = forward(x, axis, dim, scale, softcap, bias, mask, causal, window, sink, empty_rows,
                   reproducible, False, dtype, out)
    # fmt: on
    return y


def log_softmax(
    x: A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | A = ONE,
    softcap: float | None = None,
    bias: A | None = None,
    mask: A | None = None,
    causal: bool = False,
    window: int | None = None,
    sink: float | A | None = None,
    empty_rows: EmptyRows = "nan",
    reproducible: bool = False,
    dtype: object = None,
    out: A | None = None,
) -> A:
    """The logarithm of `softmax`, with the same arguments."""
    # fmt: off
    y: A = forward(x, axis, dim, scale, softcap, bias, mask, causal, window, sink, empty_rows,
                   reproducible, True, dtype, out)
    # fmt: on
    return y


def forward(
    x: Array,
    axis: int,
    dim: int | None,
    scale: Any,
    softcap: float | None,
    bias: Array,
    mask: Array,
    causal: bool,
    window: int | None,
    sink: Any,
    empty_rows: EmptyRows,
    reproducible: bool,
    log: bool,
    dtype: Any,
    out: Array,
) -> Array:
    if axis == -1 and dim is not None:
        axis, dim = dim, None
    # A small call takes no time but the host's, so the usual one skips what follows.
    xp = BY_TYPE.get(type(x))
    if (
        xp is not None
        and xp.is_eager()
        and dim is softcap is bias is mask is window is sink is dtype is None
        and type(axis) is int
        and (scale is ONE or type(scale) is float)
        and empty_rows == "nan"
        and x.dtype in xp.floats
        and -(rank := x.ndim) <= axis < rank
        and (out is None or (type(out) is type(x) and out.dtype is x.dtype))
        and not (causal or reproducible)
    ):
        plain = axis % rank - rank, scale, 0.0, False, 0, False, False, log, None, False
        given = None if out is None else (out, None)
        return xp.call(SOFTMAX, (x, None, None, None, None), new_tuple(Options, plain), given)[0]

    xp = framework_for(x, bias, mask, scale, sink, out)
    x = xp.take_floats(x, "x", (out, bias, mask, scale, sink), xp.float64)
    bias = None if bias is None else read_bias(xp, bias, x)
    written = None
    if dtype is not None or out is not None:
        written = dtype = xp.result_dtype(dtype, out)
        if dtype == xp.float64:
            x, bias = xp.cast(x, dtype), None if bias is None else xp.cast(bias, dtype)
        elif out is None and dtype != x.dtype:  # the library only widens, so the framework rounds
            written = xp.wide(x.dtype)
    elif xp.autocasts(x):
        written = xp.wide(x.dtype)
    single = x.ndim == 0
    x = x[None] if single else x
    number, line_scale = read_scale(xp, scale, x, reproducible)
    o = read_options(
        x, axis, dim, number, softcap, causal, window, empty_rows, reproducible, log, written
    )
    mask = None if mask is None else read_mask(xp, mask, x)
    arrays = x, bias, mask, line_scale, None if sink is None else read_sink(xp, sink, x)
    if out is not None:
        xp.call(SOFTMAX, arrays, o, (out[None] if single else out, None))
        return out
    y = xp.call(SOFTMAX, arrays, o)[0]
    y = y if dtype is None else xp.cast(y, dtype)
    return y.reshape(()) if single else y


def softmax_backward(
    y: A,
    dy: A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | A = ONE,
    softcap: float | None = None,
    x: A | None = None,
    log: bool = False,
    mask: A | None = None,
    causal: bool = False,
    window: int | None = None,
    empty_rows: EmptyRows = "nan",
    out: A | None = None,
) -> A:
    """The gradient of x, from the output y of `softmax` (or `log_softmax`) and y's gradient.

    It is 0 at masked positions, and with empty_rows="zero" in an empty row. A `softcap` needs `x`.
    PyTorch's autograd and jax.grad call this by themselves. `out` may be y or dy.
    """
    xp = framework_for(y, dy, x, mask, scale, out)
    values = xp.take_floats(y, "y", (out, dy, x, mask, scale), xp.float64)
    upstream = xp.take_floats(dy, "dy", values, values.dtype)
    given = None if x is None else xp.take_floats(x, "x", values, values.dtype)
    written: Array = out
    dtype = None if out is None else xp.result_dtype(None, out)
    single = values.ndim == 0
    if single:
        values, upstream, given, written = (
            None if array is None else array[None] for array in (values, upstream, given, written)
        )
    number, line_scale = read_scale(xp, scale, values, False)
    o = read_options(
        values, axis, dim, number, softcap, causal, window, empty_rows, False, bool(log), dtype
    )
    arrays = values, upstream, given, read_mask(xp, mask, values), line_scale, None, None
    dx = xp.call(BACKWARD, arrays, o, None if out is None else (written, None, None))[0]
    result: A = out if out is not None else dx.reshape(()) if single else dx
    return result


# ---- The records ----


def results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    """Only the gradient of a sink needs the logsumexp."""
    x = arrays[0]
    return xp.empty_like(x, o.dtype), None if arrays[4] is None else empty_lines(xp, x, o)


def saves(o: Options, wanted: Collection[str]) -> Collection[str]:
    names = "y", "mask", "line_scale", "sink", "logsumexp"
    return (*names, "x") if o.softcap or "line_scale" in wanted else names


def probabilities(xp: Framework, y: Array, o: Options) -> Array:
    wide = xp.cast(y, xp.wide(y.dtype))
    return xp.math.exp(wide) if o.log else wide


def unless_empty(xp: Framework, y: Array, o: Options, values: Array) -> Array:
    """A line that empty_rows made -inf is a constant."""
    if not (o.log and o.zero_empty):
        return values
    return xp.math.where((y == -INF).all(o.axis, keepdims=True), 0, values)


def by_input(outputs: Named) -> Named:
    """A gradient call's outputs, under the names of the inputs that they belong to."""
    return {"x": outputs["dx"], "sink": outputs.get("dsink"), "line_scale": outputs.get("dscale")}


def input_gradients(
    xp: Framework,
    backward: Callable[[Named, Options], Named],
    arrays: Named,
    o: Options,
    wanted: Collection[str],
) -> Named:
    """Of x, the bias, the scale and the sink. `backward` is a call like BACKWARD."""
    arrays = {n: x for n, x in arrays.items() if n != "sink" or n in wanted}
    y, found = arrays["y"], {}
    wide = xp.wide(y.dtype)
    # The bias's gradient is a sum, so its terms are not rounded to 16 bits first.
    dx_is_dz = o.scale == 1 and not o.softcap and "line_scale" not in arrays and y.dtype == wide
    if dx_is_dz or any(name != "bias" for name in wanted):
        first = backward(arrays, o._replace(dtype=None, needs_dscale="line_scale" in wanted))
        found = by_input(first)
    if "bias" in wanted:
        plain = {n: x for n, x in arrays.items() if n not in ("x", "line_scale", "sink")}
        unscaled = o._replace(scale=1.0, softcap=0.0, dtype=wide)
        found["bias"] = found["x"] if dx_is_dz else backward(plain, unscaled)["dx"]
    return {name: found[name] for name in wanted}


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    found: Named = {}
    if "y" in given:
        arrays = saved | {"dy": given["y"]}
        found = input_gradients(xp, lambda *call: BACKWARD.call(xp, *call), arrays, o, wanted)
    if "logsumexp" in given:  # only a higher derivative of the sink's gradient gets here
        z, upstream = Logits(xp, saved, o, saved["y"]), given["logsumexp"]
        more = z.gradients(upstream * probabilities(xp, saved["y"], o))
        more["sink"] = upstream * z.sink_share(saved["sink"], saved["logsumexp"])
        found = {name: more[name] + found.get(name, 0) for name in wanted}
    return found


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    y = saved["y"]
    p = probabilities(xp, y, o)
    dz, total = Logits(xp, saved, o, y).tangents(p, saved, moving)
    return {
        "y": unless_empty(xp, y, o, dz - total) if o.log else p * (dz - total),
        "logsumexp": total,
    }


SOFTMAX = Op(
    "softmax",
    inputs=("x", "bias", "mask", "line_scale", "sink"),
    outputs=("y", "logsumexp"),
    options=Options,
    results=results,
    axes=whole_lines,
    piece=piece_of_queries,
    mapped=lambda names: ("x",),
    differentiable=("x", "bias", "line_scale", "sink"),
    rules=Rules(gradient, tangent, saves),
)


def gradient_results(xp: Framework, first: Array, sink: Array, o: Options) -> Arrays:
    """dx, dsink and dscale."""
    dsink, dscale = (
        empty_lines(xp, first, o, wanted) for wanted in (sink is not None, o.needs_dscale)
    )
    return xp.empty_like(first, o.dtype), dsink, dscale


def gradient_outputs(z: Logits, dz: Array, dsink: Array, dtype: Any, o: Options) -> Named:
    """The same three, from a formula."""
    found = z.gradients(dz)
    dscale = found["line_scale"] if o.needs_dscale else None
    dx = z.xp.cast(found["x"], dtype if o.dtype is None else o.dtype)
    return {"dx": dx, "dsink": dsink, "dscale": dscale}


def backward_formula(xp: Framework, arrays: Named, o: Options) -> Named:
    y = arrays["y"]
    z, p = Logits(xp, arrays, o, y), probabilities(xp, y, o)
    dy = z.widen(arrays["dy"])
    total = z.sum(dy if o.log else p * dy)
    dz = unless_empty(xp, y, o, dy - p * total) if o.log else p * (dy - total)
    dsink = -total * z.sink_share(arrays["sink"], arrays["logsumexp"]) if "sink" in arrays else None
    return gradient_outputs(z, dz, dsink, y.dtype, o)


BACKWARD = Op(
    "softmax_backward",
    inputs=("y", "dy", "x", "mask", "line_scale", "sink", "logsumexp"),
    outputs=("dx", "dsink", "dscale"),
    options=Options,
    results=lambda xp, arrays, o: gradient_results(xp, arrays[0], arrays[5], o),
    axes=whole_lines,
    piece=piece_of_queries,
    mapped=lambda names: ("y", "dy", "x", "logsumexp"),
    differentiable=("y", "dy", "x", "line_scale", "sink", "logsumexp"),
    formula=backward_formula,
)
