"""The product of block-scaled operands, and its gradients."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeVar

from softdot._formats import Shape, choose, ties_rows
from softdot._frameworks import framework_for
from softdot._frameworks.base import BY_TYPE, Framework, not_a_float
from softdot._ops import grouped_dot
from softdot._record import Array, Arrays, Axes, Kind, Named, Op, Rules
from softdot._tensor import MXTensor

A = TypeVar("A")
PRECISIONS = {"exact": 0, "fast": 1}
PARTS = {side: (side, f"{side}_scales", f"{side}_tensor_scale") for side in "ab"}
OTHER = {"a": "b", "b": "a"}


class Options(NamedTuple):
    precision: int
    a_format: int  # 0 for floats, whose k is 0 too
    a_k: int
    b_format: int
    b_k: int
    dtype: Any  # of the result
    summed: int  # of a gradient: bit i is set if it is summed over batch axis i from the end
    reproducible: bool


def scaled_dot(
    a: MXTensor[A] | A,
    b: MXTensor[A] | A,
    *,
    bias: A | None = None,
    offsets: A | None = None,
    reproducible: bool = False,
    precision: Literal["exact", "fast"] = "exact",
    dtype: object = None,
    out: A | None = None,
) -> A:
    """a[..., M, K] times the transpose of b[..., N, K], plus `bias`; the leading axes broadcast.

    Each operand is an MXTensor, or float32, float16 or bfloat16. As in matmul, one of shape [K]
    leaves its axis out of the result. The result is float32 unless `dtype` or `out` asks for 16
    bits. "exact" rounds no operand and sums in float32; "fast" allows a relative error of 5e-4
    where that is faster. With `reproducible`, a row's bits do not depend on the other rows.

    With integer `offsets` [G] the product is grouped: rows offsets[g - 1] to offsets[g] of a [T, K]
    meet b[g] of [G, N, K] and bias[g] of [G, N]. Rows after the last offset are 0.
    """
    left, a_format, a_k = parts_of(a)
    right, b_format, b_k = parts_of(b)
    xp = framework_for(left[0], right[0], bias, offsets, out)
    if type(left[0]) is not type(right[0]) or type(left[0]) not in BY_TYPE:
        left = read_operand(xp, left, a_format, "a", right[0])
        right = read_operand(xp, right, b_format, "b", left[0])
    if not a_format and left[0].dtype not in xp.floats:
        raise not_a_float(left[0].dtype, "a")
    if not b_format and right[0].dtype not in xp.floats:
        raise not_a_float(right[0].dtype, "b")
    added = None if bias is None else xp.take_floats(bias, "bias", left[0], xp.float32)
    choice = 0 if precision == "exact" else choose("precision", precision, PRECISIONS)
    own = xp.float32 if dtype is None and out is None else xp.result_dtype(dtype, out)
    o = Options(choice, a_format, a_k, b_format, b_k, own, 0, bool(reproducible))
    c: A
    if offsets is not None:
        arrays = (*left, *right, added, xp.take_integers(offsets, "offsets", left[0]))
        grouped = grouped_dot.Options(a_format, a_k, b_format, b_k, own, o.reproducible)
        c = xp.call(grouped_dot.GROUPED, arrays, grouped, None if out is None else (out,))[0]
    elif left[0].ndim == 1 or right[0].ndim == 1:
        c = of_vectors(xp, left, right, added, o, out)
    else:
        c = xp.call(DOT, (*left, *right, added), o, None if out is None else (out,))[0]
    return c


def parts_of(x: Any) -> tuple[Arrays, int, int]:
    """An operand's three arrays, its format and its k."""
    if isinstance(x, MXTensor):
        return x._aligned_parts(), x._code, x._k
    return (x, None, None), 0, 0


def read_operand(xp: Framework, parts: Arrays, format: int, name: str, beside: Array) -> Arrays:
    if format:
        return xp.own(parts[0], name), *parts[1:]
    return xp.take(parts[0], name, beside, xp.float32), None, None


def read_weights(xp: Framework, parts: Arrays, format: int, name: str, beside: Array) -> Arrays:
    parts = read_operand(xp, parts, format, name, beside)
    if not format and parts[0].dtype not in xp.floats:
        raise not_a_float(parts[0].dtype, name)
    return parts


def of_vectors(xp: Framework, a: Arrays, b: Arrays, bias: Array, o: Options, out: Array) -> Array:
    """A vector is a matrix of one row, whose axis the result then loses."""
    lifted = [q[0].ndim == 1 for q in (a, b)]
    a, b = (
        tuple(None if x is None else x[None] for x in q) if q[0].ndim == 1 else q for q in (a, b)
    )

    def with_both_axes(x: Array) -> Array:
        x = x[..., None] if lifted[1] else x
        return x[..., None, :] if lifted[0] and x.ndim else x

    arrays = (*a, *b, None if bias is None else with_both_axes(bias))
    if out is not None:
        xp.call(DOT, arrays, o, (with_both_axes(out),))
        return out
    return xp.call(DOT, arrays, o)[0].squeeze(tuple(d - 2 for d in (0, 1) if lifted[d]))


# ---- The records ----


def product_shape(a: Shape, b: Shape) -> Shape:
    """Gives some shape for any operands, so that the C library can say what is wrong with them."""
    if len(b) == 2 and len(a) >= 2:
        return (*a[:-1], b[0])
    rank = max(len(a), len(b), 2)
    a, b = (1,) * (rank - len(a)) + tuple(a), (1,) * (rank - len(b)) + tuple(b)
    return (*(y if x == 1 else x for x, y in zip(a[:-2], b[:-2], strict=True)), a[-2], b[-2])


LABELS = (
    dict.fromkeys((*PARTS["a"], "da"), "mk")
    | dict.fromkeys((*PARTS["b"], "db"), "nk")
    | dict.fromkeys(("c", "dc", "bias"), "mn")
)


def axes(o: Options) -> Axes:
    tied = [rows for rows, code in (("m", o.a_format), ("n", o.b_format)) if ties_rows(code)]
    return Axes({"k", *tied}, LABELS)


def mapped_operands(names: Collection[str]) -> list[str]:
    return [name for parts in PARTS.values() if set(parts) & set(names) for name in parts[:2]]


def other_operand(arrays: Named, side: str) -> Named:
    return {name: x for name, x in arrays.items() if name in PARTS[OTHER[side]]}


def with_floats(arrays: Named, o: Options, side: str, x: Array) -> tuple[Named, Options]:
    """The same operands, but with x as the one on that side."""
    floats = o._replace(a_format=0, a_k=0) if side == "a" else o._replace(b_format=0, b_k=0)
    return other_operand(arrays, side) | {side: x}, floats


def operand_gradient(
    xp: Framework, arrays: Named, dc: Array, o: Options, side: str, kind: Kind
) -> Array:
    shape, dtype = kind
    batch = (1,) * (dc.ndim - len(shape)) + tuple(shape[:-2])
    summed = sum(1 << i for i, n in enumerate(reversed(batch)) if n == 1 and dc.shape[-3 - i] != 1)
    own = o._replace(dtype=dtype, summed=summed)
    return BACKWARD.call(xp, other_operand(arrays, side) | {"dc": dc}, own)[f"d{side}"]


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    dc = given["c"]
    return {
        name: dc if name == "bias" else operand_gradient(xp, saved, dc, o, name, kind)
        for name, kind in wanted.items()
    }


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    """Each term is the bias of the next."""
    total = moving.get("bias")
    for side in "ab":
        if side in moving:
            arrays, own = with_floats(saved, o._replace(dtype=xp.float32), side, moving[side])
            total = DOT.call(xp, arrays | {"bias": total}, own)["c"]
    return {"c": total}


DOT = Op(
    "scaled_dot",
    inputs=(*PARTS["a"], *PARTS["b"], "bias"),
    outputs=("c",),
    options=Options,
    results=lambda xp, q, o: (xp.empty(q[0], product_shape(q[0].shape, q[3].shape), o.dtype),),
    axes=axes,
    # A mapped bias needs a result that is mapped.
    mapped=lambda names: mapped_operands(names) or PARTS["a"][:2],
    differentiable=("a", "b", "bias"),
    rules=Rules(
        gradient,
        tangent,
        lambda o, wanted: [n for s in "ab" if s in wanted for n in PARTS[OTHER[s]]],
    ),
)


def backward_results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    """A call has one operand, and gives the gradient of the other, with dc's rank."""
    dc, a, b = arrays[0], arrays[1], arrays[4]
    batch = [1 if o.summed >> (dc.ndim - 3 - d) & 1 else n for d, n in enumerate(dc.shape[:-2])]
    if a is None:
        return xp.empty(
            dc, (*batch, dc.shape[-2], o.b_k if o.b_format else b.shape[-1]), o.dtype
        ), None
    return None, xp.empty(dc, (*batch, dc.shape[-1], o.a_k if o.a_format else a.shape[-1]), o.dtype)


def backward_gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    """With the gradient of da in a's place, the product is dc's gradient; and likewise for db."""
    side = "a" if "da" in given else "b"
    arrays, own = with_floats(saved, o._replace(summed=0), side, given[f"d{side}"])
    return {
        name: DOT.call(xp, arrays, own._replace(dtype=kind[1]))["c"]
        if name == "dc"
        else operand_gradient(xp, arrays, saved["dc"], own, name, kind)
        for name, kind in wanted.items()
    }


def backward_tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    own = o._replace(dtype=xp.float32)
    terms = [BACKWARD.call(xp, saved | {name: t}, own) for name, t in moving.items()]
    return {name: sum(term[name] for term in terms) for name in terms[0]}


BACKWARD: Op = Op(
    "scaled_dot_backward",
    title="scaled_dot",
    inputs=("dc", *PARTS["a"], *PARTS["b"]),
    outputs=("da", "db"),
    options=Options,
    results=backward_results,
    axes=axes,
    mapped=lambda names: ["dc", *mapped_operands(names)],
    differentiable=("dc", "a", "b"),
    rules=Rules(backward_gradient, backward_tangent, lambda o, wanted: BACKWARD.inputs),
)
