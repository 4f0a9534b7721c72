"""The records of a scaled dot with offsets. It is linear in each of a, b and the bias, so each
derivative is one of these two calls again."""

from collections.abc import Collection
from typing import Any, NamedTuple

from softdot._frameworks.base import Framework
from softdot._record import Array, Arrays, Axes, Kind, Named, Op, Rules, bits_of, named

A, B = (("a", "a_scales", "a_tensor_scale"), ("b", "b_scales", "b_tensor_scale"))
GRADIENTS = {"a": "da", "b": "db", "bias": "dbias"}


class Options(NamedTuple):
    a_format: int
    a_k: int
    b_format: int
    b_k: int
    dtype: Any
    reproducible: bool
    wanted: int = 0  # the bit of a gradient call's one output


def replaced(arrays: Named, o: Options, side: str, x: Array) -> tuple[Named, Options]:
    """The same call with floats on one side."""
    kept = {name: y for name, y in arrays.items() if name not in (A if side == "a" else B)}
    floats = o._replace(a_format=0, a_k=0) if side == "a" else o._replace(b_format=0, b_k=0)
    return kept | {side: x}, floats


def product(xp: Framework, arrays: Named, o: Options, term: str, x: Array) -> Array:
    """The float32 term of c in which x stands for that input."""
    own = o._replace(dtype=xp.float32, wanted=0)
    if term != "bias":
        return GROUPED.call(xp, *replaced(arrays | {"bias": None}, own, term, x))["c"]
    # With K = 0 only the bias is left. Its rows come from any array that has them.
    rows, offsets = arrays["dc" if "dc" in arrays else "a"], arrays["offsets"]
    columns = arrays["dc"].shape[1] if "dc" in arrays else arrays["b"].shape[1]
    bias = xp.math.broadcast_to(x, (offsets.shape[0], columns))
    a, b = xp.cast(rows[:, :0], xp.float32), bias[..., None][..., :0]
    empty = {"a": xp.detach(a), "b": xp.detach(b), "bias": bias, "offsets": offsets}
    return GROUPED.call(xp, empty, Options(0, 0, 0, 0, xp.float32, False))["c"]


def gradient_of(xp: Framework, arrays: Named, o: Options, name: str, dtype: Any) -> Array:
    needed = ("dc", "offsets", *{"a": B, "b": A, "bias": ()}[name])
    own = o._replace(dtype=dtype, wanted=bits_of(GRADIENTS, [name]))
    return BACKWARD.call(xp, {n: arrays[n] for n in needed if n in arrays}, own)[GRADIENTS[name]]


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    arrays = saved | {"dc": given["c"]}
    return {
        name: gradient_of(xp, arrays, o, name, xp.float32 if name == "bias" else kind[1])
        for name, kind in wanted.items()
    }


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    return {"c": sum(product(xp, saved, o, name, t) for name, t in moving.items())}


def backward_gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    ((output, upstream),) = given.items()
    term = output.removeprefix("d")
    return {
        name: product(xp, saved, o, term, upstream)
        if name == "dc"
        else gradient_of(xp, *replaced(saved, o, term, upstream), name, kind[1])
        for name, kind in wanted.items()
    }


def backward_tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    own = o._replace(dtype=xp.float32)
    terms = [BACKWARD.call(xp, saved | {name: t}, own) for name, t in moving.items()]
    return {name: sum(term[name] for term in terms) for name in terms[0]}


def extent(x: Array, axis: int) -> int:
    """For a bad rank any will do, and the C library says what is wrong."""
    return x.shape[axis] if x.ndim >= -axis else 1


def backward_results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    given = named(BACKWARD.inputs, arrays)
    dc, groups = given["dc"], given["offsets"].shape[0]
    rows, n = dc.shape
    if o.wanted == 1:
        return xp.empty(dc, (rows, o.b_k or given["b"].shape[-1]), o.dtype), None, None
    if o.wanted == 2:
        return None, xp.empty(dc, (groups, n, o.a_k or given["a"].shape[-1]), o.dtype), None
    return None, None, xp.empty(dc, (groups, n), o.dtype)


def axes(o: Options) -> Axes:
    """Offsets count all the rows, so nothing is cut."""
    return Axes({-1, -2, -3})


def saves(o: Options, wanted: Collection[str]) -> Collection[str]:
    return *A, *B, "offsets"


INPUTS = (*A, *B, "bias", "offsets")
GROUPED = Op(
    "grouped_dot",
    title="scaled_dot",
    inputs=INPUTS,
    outputs=("c",),
    options=Options,
    results=lambda xp, q, o: (xp.empty(q[0], (extent(q[0], -2), extent(q[3], -2)), o.dtype),),
    axes=axes,
    mapped=lambda names: (),
    shared=INPUTS,
    differentiable=tuple(GRADIENTS),
    rules=Rules(gradient, tangent, saves),
)

BACKWARD: Op = Op(
    "grouped_dot_backward",
    title="scaled_dot",
    inputs=("dc", *A, *B, "offsets"),
    outputs=tuple(GRADIENTS.values()),
    options=Options,
    results=backward_results,
    axes=axes,
    mapped=lambda names: (),
    shared=("dc", *INPUTS),
    differentiable=("dc", "a", "b"),
    rules=Rules(backward_gradient, backward_tangent, lambda o, wanted: BACKWARD.inputs),
)
