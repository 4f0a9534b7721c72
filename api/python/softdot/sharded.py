"""Softmax of rows that are cut into slices, for any way of communicating.

Each holder of a slice calls `stats`. The results of all are concatenated along the axis, and each
holder passes them to `finish`. A slice may be empty. These calls have no gradients of their own:
`softdot.distributed` has, for PyTorch.
"""

from typing import TypeVar

from softdot._frameworks import framework_for
from softdot._ops import logits, slices
from softdot._ops.logits import EmptyRows

__all__ = ["backward_finish", "backward_stats", "finish", "stats"]

_A = TypeVar("_A")


def stats(
    x: _A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | _A = logits.ONE,
    softcap: float | None = None,
    bias: _A | None = None,
    mask: _A | None = None,
) -> tuple[_A, _A]:
    """max(z) and sum(exp(z - max)) for softmax's logits z, so logsumexp is max + log(sum).

    Both are float64, of x's shape with 1 on `axis`.
    """
    xp = framework_for(x, bias, mask, scale)
    values = xp.take_floats(x, "x", (bias, mask, scale), xp.float64)
    number, line_scale = logits.read_scale(xp, scale, values, False)
    o = logits.read_options(
        values, axis, dim, number, softcap, False, None, "nan", False, False, None
    )
    options = logits.read_bias(xp, bias, values), logits.read_mask(xp, mask, values), line_scale
    max, sum = xp.call(slices.STATS, (values, *options), o)
    return max, sum


def finish(
    x: _A,
    max: _A,
    sum: _A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | _A = logits.ONE,
    softcap: float | None = None,
    log: bool = False,
    bias: _A | None = None,
    mask: _A | None = None,
    sink: float | _A | None = None,
    empty_rows: EmptyRows = "nan",
    dtype: object = None,
    out: _A | None = None,
) -> _A:
    """The slice's part of the softmax or log-softmax, from the `stats` of all slices.

    Every holder passes the same `sink`, and it counts once.
    """
    xp = framework_for(x, max, sum, bias, mask, scale, sink, out)
    values = xp.take_floats(x, "x", (max, sum), xp.float64)
    number, line_scale = logits.read_scale(xp, scale, values, False)
    own = None if dtype is None and out is None else xp.result_dtype(dtype, out)
    o = logits.read_options(
        values, axis, dim, number, softcap, False, None, empty_rows, False, bool(log), own
    )
    arrays = (
        values,
        logits.read_bias(xp, bias, values),
        logits.read_mask(xp, mask, values),
        line_scale,
        logits.read_sink(xp, sink, values),
        xp.take_floats(max, "max", values, xp.float64),
        xp.take_floats(sum, "sum", values, xp.float64),
    )
    y: _A = xp.call(slices.FINISH, arrays, o, None if out is None else (out, None))[0]
    return y


def backward_stats(
    y: _A,
    dy: _A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | _A = logits.ONE,
    log: bool = False,
    empty_rows: EmptyRows = "nan",
) -> _A:
    """sum(y * dy), or with `log` sum(dy): float64, of y's shape with 1 on `axis`.

    The options are those that `backward_finish` will get.
    """
    xp = framework_for(y, dy, scale)
    values = xp.take_floats(y, "y", (dy, scale), xp.float64)
    number, line_scale = logits.read_scale(xp, scale, values, False)
    o = logits.read_options(
        values, axis, dim, number, None, False, None, empty_rows, False, bool(log), None
    )
    arrays = values, xp.take_floats(dy, "dy", values, values.dtype), line_scale
    sum: _A = xp.call(slices.BACKWARD_STATS, arrays, o)[0]
    return sum


def backward_finish(
    y: _A,
    dy: _A,
    sum: _A,
    axis: int = -1,
    *,
    dim: int | None = None,
    scale: float | _A = logits.ONE,
    softcap: float | None = None,
    x: _A | None = None,
    log: bool = False,
    mask: _A | None = None,
    empty_rows: EmptyRows = "nan",
    out: _A | None = None,
) -> _A:
    """The slice's part of the gradient, from all `backward_stats`, concatenated.

    They may also be added up, except with both `log` and empty_rows="zero". A `softcap` needs `x`.
    """
    xp = framework_for(y, dy, sum, x, mask, scale, out)
    values = xp.take_floats(y, "y", (dy, sum), xp.float64)
    number, line_scale = logits.read_scale(xp, scale, values, False)
    own = None if out is None else xp.result_dtype(None, out)
    o = logits.read_options(
        values, axis, dim, number, softcap, False, None, empty_rows, False, bool(log), own
    )
    arrays = (
        values,
        xp.take_floats(dy, "dy", values, values.dtype),
        None if x is None else xp.take_floats(x, "x", values, values.dtype),
        logits.read_mask(xp, mask, values),
        line_scale,
        None,
        None,
        xp.take_floats(sum, "sum", values, xp.float64),
    )
    dx: _A = xp.call(slices.BACKWARD_FINISH, arrays, o, None if out is None else (out, None, None))[
        0
    ]
    return dx
