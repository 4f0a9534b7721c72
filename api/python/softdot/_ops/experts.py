"""A mixture-of-experts layer, and its gradients."""

from collections.abc import Collection
from typing import Literal, NamedTuple, TypeVar

from softdot._formats import choose
from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._ops import scaled_dot as dot
from softdot._record import Array, Arrays, Axes, Kind, Named, Op, Rules, as_gradient, bits_of, named
from softdot._tensor import MXTensor

A = TypeVar("A")
ACTIVATIONS = {"swiglu": 0, "silu": 0, "gptoss": 1}
# gate_up and down travel as the operands a and b.
PARTS = dot.PARTS
BIASES = {"a": "gate_up_bias", "b": "down_bias"}
GRADIENTS = {name: f"d{name}" for name in ("x", "weights", "a", BIASES["a"], "b", BIASES["b"])}


class Options(NamedTuple):
    activation: int
    reproducible: bool
    a_format: int
    a_k: int
    b_format: int
    b_k: int
    wanted: int = 0  # a bit for each output of the gradient call


def experts(
    x: A,
    indices: A,
    weights: A,
    gate_up: MXTensor[A] | A,
    down: MXTensor[A] | A,
    *,
    gate_up_bias: A | None = None,
    down_bias: A | None = None,
    activation: Literal["swiglu", "gpt_oss"] = "swiglu",
    reproducible: bool = False,
) -> A:
    """Sends each token of x [..., H] through its experts, and adds their weighted outputs.

    `indices` and `weights` are [..., k], `gate_up` is [E, 2 * I, H] and `down` is [E, H, I]. The
    biases are [E, 2 * I] and [E, H]. An index outside 0 to E - 1 adds nothing. With "swiglu" the
    gates are the first half of gate_up's rows, and with "gpt_oss" the even ones. With
    `reproducible`, a token's bits do not depend on the other tokens.
    """
    first, a_format, a_k = dot.parts_of(gate_up)
    second, b_format, b_k = dot.parts_of(down)
    others = indices, weights, first[0], second[0], gate_up_bias, down_bias
    xp = framework_for(x, *others)
    tokens = xp.take_floats(x, "x", others, xp.float32)
    biases = [
        None if bias is None else xp.take_floats(bias, name, tokens, xp.float32)
        for bias, name in ((gate_up_bias, "gate_up_bias"), (down_bias, "down_bias"))
    ]
    arrays: Arrays = (
        tokens,
        xp.take_integers(indices, "indices", tokens),
        xp.take_floats(weights, "weights", tokens, xp.float32),
        *dot.read_weights(xp, first, a_format, "gate_up", tokens),
        *dot.read_weights(xp, second, b_format, "down", tokens),
        *biases,
    )
    choice = choose("activation", activation, ACTIVATIONS)
    o = Options(choice, bool(reproducible), a_format, a_k, b_format, b_k)
    single = tokens.ndim == 1
    if single:
        arrays = (*[array[None] for array in arrays[:3]], *arrays[3:])
    y = xp.call(EXPERTS, arrays, o)[0]
    result: A = y[0] if single else y
    return result


# ---- Every expert on every token, for tangents and higher derivatives ----


class Dense:
    """The arrays between the products are [..., E, tokens, columns]."""

    def __init__(self, xp: Framework, arrays: Named, o: Options):
        math = xp.math
        self.xp, self.arrays, self.o = xp, arrays, o
        self.chosen = arrays["indices"][..., None] == xp.arange(arrays["x"], arrays["a"].shape[0])
        self.x, self.shares = self.lifted(arrays["x"]), self.shares_of(arrays["weights"])
        gate, up = self.split(self.product("a", self.x, arrays.get(BIASES["a"])))
        moves: Array = 1.0, 1.0
        if o.activation:
            moves = gate <= 7, math.abs(up) <= 7
            gate, up = (
                math.where(moves[0], gate, 7),
                math.where(moves[1], up, 7 * math.sign(up)) + 1,
            )
        t = 1.702 * gate if o.activation else gate
        open = (1 + math.tanh(t / 2)) / 2
        self.activation = gate * open * up
        self.slopes = moves[0] * up * open * (1 + t * (1 - open)), moves[1] * gate * open
        self.outputs = self.product("b", self.activation, arrays.get(BIASES["b"]))

    def lifted(self, x: Array) -> Array:
        return x[..., None, :, :]

    def shares_of(self, weights: Array) -> Array:
        wide = self.xp.cast(weights, self.xp.float32)[..., None]
        return self.xp.math.where(self.chosen, wide, 0).sum(-2).mT[..., None]

    def split(self, both: Array) -> tuple[Array, Array]:
        half = both.shape[-1] // 2
        if self.o.activation:
            return both[..., 0::2], both[..., 1::2]
        return both[..., :half], both[..., half:]

    def join(self, gate: Array, up: Array) -> Array:
        both = self.xp.math.stack([gate, up], -1 if self.o.activation else -2)
        return both.reshape(*gate.shape[:-1], 2 * gate.shape[-1])

    def operands(self, side: str, x: Array) -> tuple[Named, dot.Options]:
        parts = named(PARTS["b"], [self.arrays.get(name) for name in PARTS[side]])
        code, k = getattr(self.o, f"{side}_format"), getattr(self.o, f"{side}_k")
        return parts | {"a": x}, dot.Options(0, 0, 0, code, k, self.xp.float32, 0, False)

    def product(self, side: str, x: Array, bias: Array) -> Array:
        arrays, o = self.operands(side, x)
        return dot.DOT.call(self.xp, arrays | {"bias": self.of_experts(bias)}, o)["c"]

    def of_experts(self, bias: Array) -> Array:
        return bias if bias is None or bias.ndim == 0 else bias[..., None, :]

    def tangent_of(self, side: str, x: Array, dx: Array, moving: Named) -> Array:
        given = dx, moving.get(side), self.of_experts(moving.get(BIASES[side]))
        arrays, o = self.operands(side, x)
        own = named(("a", "b", "bias"), given)
        return dot.tangent(self.xp, arrays, own, o)["c"] if own else 0.0

    def back(self, side: str, x: Array, upstream: Array, wanted: Collection[str]) -> Named:
        """The gradients of a product's input, as "x", and of its matrices and bias."""
        xp, (arrays, o) = self.xp, self.operands(side, x)
        found = {"x": dot.operand_gradient(xp, arrays, upstream, o, "a", (x.shape, xp.float32))}
        if side in wanted:
            kind = self.arrays[side].shape, self.arrays[side].dtype
            found[side] = as_gradient(
                xp, dot.operand_gradient(xp, arrays, upstream, o, "b", kind), kind
            )
        shape = upstream.shape[-3], upstream.shape[-1]
        return found | {BIASES[side]: as_gradient(xp, upstream.sum(-2), (shape, xp.float32))}


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    d = Dense(xp, saved, o)
    dx = d.lifted(moving["x"]) if "x" in moving else None
    zeros = xp.math.zeros_like(d.join(d.activation, d.activation))
    gate, up = d.split(zeros + d.tangent_of("a", d.x, dx, moving))
    terms = d.shares * d.tangent_of(
        "b", d.activation, d.slopes[0] * gate + d.slopes[1] * up, moving
    )
    if "weights" in moving:
        terms = terms + d.shares_of(moving["weights"]) * d.outputs
    return {"y": terms.sum(-3)}


def backward_formula(xp: Framework, arrays: Named, o: Options) -> Named:
    d, dy = Dense(xp, arrays, o), xp.cast(arrays["dy"], xp.float32)
    wanted = [name for bit, name in enumerate(GRADIENTS) if o.wanted >> bit & 1]
    second = d.back("b", d.activation, d.shares * d.lifted(dy), wanted)
    first = d.back("a", d.x, d.join(d.slopes[0] * second["x"], d.slopes[1] * second["x"]), wanted)
    of_shares = (d.outputs * d.lifted(dy)).sum(-1).mT[..., None, :]
    found = second | first | {"x": xp.cast(first["x"][..., 0, :, :], arrays["x"].dtype)}
    found["weights"] = xp.cast(
        xp.math.where(d.chosen, of_shares, 0).sum(-1), arrays["weights"].dtype
    )
    return {GRADIENTS[name]: found[name] for name in wanted}


# ---- The records ----


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    own = o._replace(wanted=bits_of(GRADIENTS, wanted))
    found = BACKWARD.call(xp, saved | {"dy": given["y"]}, own)
    return {name: found[GRADIENTS[name]] for name in wanted}


def backward_results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    given = named(BACKWARD.inputs, arrays)

    def empty(name: str) -> Array:
        for side, bias in BIASES.items():
            if name == bias:
                return xp.empty(given["x"], tuple(given[side].shape[:2]), xp.float32)
        return xp.empty_like(given[name], None)

    return tuple(empty(name) if o.wanted >> bit & 1 else None for bit, name in enumerate(GRADIENTS))


SHARED = (*PARTS["a"], *PARTS["b"], *BIASES.values())
LABELS = dict.fromkeys((*SHARED, "da", "db", *(f"d{name}" for name in BIASES.values())), "enk")


def axes(o: Options) -> Axes:
    """Only tokens are cut."""
    return Axes({-1, "e", "n", "k"}, LABELS)


def mapped(names: Collection[str]) -> Collection[str]:
    return "x", "indices", "weights", "dy"


EXPERTS: Op = Op(
    "experts",
    inputs=("x", "indices", "weights", *SHARED),
    outputs=("y",),
    options=Options,
    results=lambda xp, q, o: (xp.empty(q[0], tuple(q[0].shape), q[0].dtype),),
    axes=axes,
    mapped=mapped,
    shared=SHARED,
    differentiable=tuple(GRADIENTS),
    rules=Rules(gradient, tangent, lambda o, wanted: EXPERTS.inputs),
)

BACKWARD = Op(
    "experts_backward",
    title=EXPERTS.name,
    inputs=(*EXPERTS.inputs, "dy"),
    outputs=tuple(GRADIENTS.values()),
    options=Options,
    results=backward_results,
    axes=axes,
    mapped=mapped,
    shared=SHARED,
    sums_tokens=lambda o: o.wanted > 3,
    differentiable=(*GRADIENTS, "dy"),
    formula=backward_formula,
)
