"""The logit options, which the softmax family shares: z = cap(scale * x) + bias, and the masks."""

import numbers
import operator
from typing import Any, Literal, NamedTuple

import numpy as np

from softdot._formats import Shape, choose
from softdot._frameworks.base import Framework, first_item
from softdot._record import Array, Axes, Cut, Named

EmptyRows = Literal["nan", "zero"]
INF, NAN = float("inf"), float("nan")


class DefaultScale(float):
    """Under dynamic=True, Dynamo would make a plain 1.0 an input, which takes slower kernels."""


ONE = DefaultScale(1)


class Options(NamedTuple):
    axis: int  # from the end, so that it stays the same when vmap adds one in front
    scale: float
    softcap: float
    causal: bool
    window: int
    zero_empty: bool
    reproducible: bool
    log: bool
    dtype: Any  # of the elements that are written; None for that of those that are read
    needs_dscale: bool


# ---- What users pass ----


def axis_or_dim(axis: Any, dim: Any) -> Any:
    if dim is not None and axis != -1 and axis != dim:
        raise TypeError(f"axis is {axis} and dim is {dim}, but they are two names of one thing")
    return axis if dim is None else dim


def read_softcap(softcap: Any) -> float:
    if softcap is not None and not isinstance(softcap, (float, int, numbers.Real, np.ndarray)):
        raise TypeError(f"softcap is a {type(softcap).__name__}, but must be a number")
    return 0.0 if softcap is None else float(softcap)


def read_options(
    x: Array,
    axis: int,
    dim: int | None,
    scale: float,
    softcap: float | None,
    causal: bool,
    window: int | None,
    empty_rows: EmptyRows,
    reproducible: bool,
    log: bool,
    dtype: Any,
) -> Options:
    if dim is not None:
        axis = axis_or_dim(axis, dim)
    if type(axis) is not int:
        axis = operator.index(axis)
    if axis >= 0 and axis < x.ndim:
        axis -= x.ndim
    if window is not None:
        window = window if isinstance(window, int) else operator.index(window)
        if window < 1:
            raise ValueError(f"window is {window}, but must be at least 1, or None for no window")
    return Options(
        axis,
        scale,
        0.0 if softcap is None else read_softcap(softcap),
        bool(causal),
        window or 0,
        empty_rows != "nan" and choose("empty_rows", empty_rows, {"nan": False, "zero": True}),
        bool(reproducible),
        log,
        dtype,
        False,
    )


def read_line_values(xp: Framework, given: object, name: str, x: Array) -> Array:
    """A sink or a scale, with a value for each line."""
    wide = xp.wide(x.dtype)
    values = xp.follow(xp.take(given, name, x, wide), x)
    if values.dtype in xp.floats and (values.dtype != xp.float64 or wide == xp.float64):
        return values
    if "complex" in str(values.dtype):
        raise TypeError(f"{name} has dtype {values.dtype}, but must be real")
    return xp.cast(values, wide)


def read_scale(xp: Framework, scale: Any, x: Array, reproducible: bool) -> tuple[float, Array]:
    """As a number or as an array; the other is 1 or None."""
    if type(scale) is DefaultScale:
        return 1.0, None
    if isinstance(scale, (float, int)):
        # In an array, a number that changes needs no new graph. It is rounded to float32 there.
        if not xp.varies(scale) or reproducible or not 2.0**-60 < scale < 2.0**60:
            return float(scale), None
    elif not isinstance(scale, xp.array) and xp.varies(scale):
        return 1.0, xp.constant(x, scale, xp.wide(x.dtype))
    elif isinstance(scale, numbers.Real) or (type(scale) is np.ndarray and scale.ndim == 0):
        return float(scale), None
    return 1.0, read_line_values(xp, scale, "scale", x)


def read_bias(xp: Framework, bias: object, x: Array) -> Array:
    return None if bias is None else xp.take_floats(bias, "bias", x, xp.wide(x.dtype))


def read_mask(xp: Framework, mask: object, x: Array) -> Array:
    if mask is None:
        return None
    listed = xp.bool_ if isinstance(first_item(mask), (bool, np.bool_)) else xp.float32
    array = xp.take(mask, "mask", x, listed)
    if array.dtype != xp.bool_:
        raise TypeError(
            f"mask has dtype {array.dtype}, but must be bool; pass an additive mask as bias"
        )
    return array


def read_sink(xp: Framework, sink: object, x: Array) -> Array:
    return None if sink is None else read_line_values(xp, sink, "sink", x)


# ---- For the records ----


def line_shape(x: Array, axis: int) -> Shape:
    """For a bad axis the shape stays, and the C library says what is wrong."""
    return tuple(1 if axis == d - x.ndim else n for d, n in enumerate(x.shape))


def empty_lines(xp: Framework, x: Array, o: Options, wanted: bool = True) -> Array:
    return xp.empty(x, line_shape(x, o.axis), xp.wide(x.dtype)) if wanted else None


def whole_lines(o: Options) -> Axes:
    return Axes({o.axis})


def piece_of_queries(
    xp: Framework, arrays: Named, o: Options, cuts: dict[Any, Cut]
) -> tuple[Named, Options]:
    """C places a causal mask by the queries that it sees, so a piece gets it as an array."""
    if not o.causal or -2 not in cuts:
        return arrays, o
    mask = kept(xp, next(iter(arrays.values())), arrays.get("mask"), o, cuts[-2])
    return arrays | {"mask": mask}, o._replace(causal=False, window=0)


# ---- The same step in a framework's own arithmetic, for tangents and higher derivatives ----


def kept(xp: Framework, x: Array, mask: Array, o: Options, cut: Cut | None = None) -> Array:
    """Where the logits are not masked, or None for everywhere."""
    if not o.causal:
        return mask
    queries, keys = x.shape[-2:]
    start, all_queries = cut[:2] if cut else (0, queries)
    own_key = xp.arange(x, queries)[:, None] + (start + keys - all_queries)
    behind = own_key - xp.arange(x, keys)
    seen = (behind >= 0) & (behind < min(o.window, 2**31 - 1)) if o.window else behind >= 0
    return seen if mask is None else seen & mask


class Logits:
    """The derivatives of z. `arrays` has the inputs, and x only where they depend on it."""

    def __init__(self, xp: Framework, arrays: Named, o: Options, like: Array):
        self.xp, self.axis, self.dtype = xp, o.axis, xp.wide(like.dtype)
        self.kept = kept(xp, like, arrays.get("mask"), o)
        self.scale = self.widen(arrays["line_scale"]) if "line_scale" in arrays else o.scale
        self.x: Array = None
        self.slope: Array = 1.0
        if "x" in arrays:
            # An x that is masked or infinite does not move with the scale.
            x, math = self.masked(self.widen(arrays["x"])), xp.math
            self.x = math.where(math.isinf(x), 0, x)
            if o.softcap:
                tanh = math.tanh(self.scale * self.x / o.softcap)
                self.slope = math.where(math.isinf(x), 0, 1 - tanh * tanh)

    def widen(self, x: Array) -> Array:
        return self.xp.cast(x, self.dtype)

    def masked(self, x: Array) -> Array:
        return x if self.kept is None else self.xp.math.where(self.kept, x, 0)

    def sum(self, x: Array) -> Array:
        return x.sum(self.axis, keepdims=True)

    def sink_share(self, sink: Array, logsumexp: Array) -> Array:
        math, sink = self.xp.math, self.widen(sink)
        return math.exp(math.where(sink == -INF, -INF, sink - logsumexp))

    def tangents(self, p: Array, arrays: Named, moving: Named) -> tuple[Array, Array]:
        """Of z and of its logsumexp, from the inputs' tangents and the probabilities."""
        dz = self.xp.math.zeros_like(p)
        if "x" in moving:
            dz = dz + self.slope * self.scale * self.widen(moving["x"])
        if "line_scale" in moving:
            dz = dz + self.slope * self.x * self.widen(moving["line_scale"])
        if "bias" in moving:
            dz = dz + self.widen(moving["bias"])
        dz = self.masked(dz)
        total = self.sum(self.masked(p) * dz)
        if "sink" in moving:
            share = self.sink_share(arrays["sink"], arrays["logsumexp"])
            total = total + share * self.widen(moving["sink"])
        return dz, total

    def gradients(self, dz: Array) -> Named:
        """Of the inputs, from that of z."""
        dz = self.masked(dz)
        found = {"x": dz * self.slope * self.scale, "bias": dz}
        if self.x is not None:
            found["line_scale"] = self.sum(dz * self.slope * self.x)
        return found
