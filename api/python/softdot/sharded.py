"""Softmax of rows that are cut into slices, for any way of communicating.

Each holder of a slice calls `stats`. The results of all are concatenated along the axis, and each
holder passes them to `finish`. A slice may be empty. These calls have no gradients of their own:
`softdot.distributed` has, for PyTorch.
"""

from typing import TypeVar

from softdot import _codes
from softdot._dispatch import check_same, framework_for

__all__ = ["backward_finish", "backward_stats", "finish", "stats"]

_A = TypeVar("_A")


def stats(
    x: _A, axis: int = -1, *, scale: float = 1.0, bias: _A | None = None, mask: _A | None = None
) -> tuple[_A, _A]:
    """max(z) and sum(exp(z - max)) for z = scale * x + bias, so logsumexp is max + log(sum).

    Both are float64, of x's shape with 1 on `axis`.
    """
    return framework_for(x, "x", None, bias, mask).stats(x, bias, mask, (axis, scale, False, 0))


def finish(
    x: _A,
    max: _A,
    sum: _A,
    axis: int = -1,
    *,
    scale: float = 1.0,
    log: bool = False,
    bias: _A | None = None,
    mask: _A | None = None,
    empty_rows: _codes.EmptyRows = "nan",
    dtype: object = None,
    out: _A | None = None,
) -> _A:
    """The slice's part of the softmax or log-softmax, from the `stats` of all slices."""
    framework = framework_for(x, "x", out, bias, mask)
    check_same(framework, max, "max")
    check_same(framework, sum, "sum")
    options = axis, scale, bool(log), _codes.flags_of(False, empty_rows, False)
    y: _A = framework.softmax(x, bias, mask, (max, sum), options, dtype, out)
    return y


def backward_stats(
    y: _A,
    dy: _A,
    axis: int = -1,
    *,
    scale: float = 1.0,
    log: bool = False,
    empty_rows: _codes.EmptyRows = "nan",
) -> _A:
    """sum(y * dy), or with `log` sum(dy): float64, of y's shape with 1 on `axis`.

    The options are those that `backward_finish` will get.
    """
    framework = framework_for(y, "y", None)
    check_same(framework, dy, "dy")
    options = axis, scale, bool(log), _codes.flags_of(False, empty_rows, False)
    sum: _A = framework.backward_stats(y, dy, options)
    return sum


def backward_finish(
    y: _A,
    dy: _A,
    sum: _A,
    axis: int = -1,
    *,
    scale: float = 1.0,
    log: bool = False,
    mask: _A | None = None,
    empty_rows: _codes.EmptyRows = "nan",
    out: _A | None = None,
) -> _A:
    """The slice's part of the gradient, from all `backward_stats`, concatenated.

    They may also be added up, except with both `log` and empty_rows="zero".
    """
    framework = framework_for(y, "y", out, mask=mask)
    check_same(framework, dy, "dy")
    check_same(framework, sum, "sum")
    options = axis, scale, bool(log), _codes.flags_of(False, empty_rows, False)
    dx: _A = framework.backward(y, dy, mask, (sum,), options, out)
    return dx
