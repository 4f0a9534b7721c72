"""The loss from hidden states, whose logits are never whole."""

from typing import Any, Literal, TypeVar, overload

from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._ops import loss
from softdot._ops import scaled_dot as dot
from softdot._ops.logits import ONE
from softdot._ops.loss import LogProbs, Options, Reduction, Settings
from softdot._record import Array, Arrays, Axes, Kind, Named, Op, Rules, bits_of, named
from softdot._tensor import MXTensor

A = TypeVar("A")
WEIGHT = dot.PARTS["b"]
GRADIENTS = {"x": "dx", "line_scale": "dscale", "b": "db", "linear_bias": "dlinear_bias"}


def linear_cross_entropy(
    hidden: A,
    weight: MXTensor[A] | A,
    targets: A,
    *,
    linear_bias: A | None = None,
    scale: float | A = ONE,
    softcap: float | None = None,
    bias: A | None = None,
    mask: A | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> A:
    """`cross_entropy` of hidden[..., K] times the transpose of weight[classes, K], plus
    `linear_bias`. The logits are float32, and exist only a block at a time.

    Gradients flow to `hidden`, a weight of floats, `linear_bias` and `scale`.
    """
    given = Settings(
        scale, softcap, bias, mask, ignore_index, False, False, reduction, label_smoothing, z_loss
    )
    result: A = of_hidden(hidden, weight, linear_bias, targets, given)
    return result


@overload
def linear_log_probs(
    hidden: A, weight: MXTensor[A] | A, targets: A, *, entropy: Literal[True], **options: Any
) -> LogProbs: ...
@overload
def linear_log_probs(hidden: A, weight: MXTensor[A] | A, targets: A, **options: Any) -> A: ...
def linear_log_probs(  # type: ignore[misc]
    hidden: Any,
    weight: Any,
    targets: Any,
    *,
    linear_bias: Any = None,
    scale: Any = ONE,
    softcap: float | None = None,
    bias: Any = None,
    mask: Any = None,
    ignore_index: int = -100,
    entropy: bool = False,
    reproducible: bool = False,
) -> Any:
    """`log_probs` of the logits of `linear_cross_entropy`. With `reproducible`, a row's bits do not
    depend on the other rows."""
    given = Settings(scale, softcap, bias, mask, ignore_index, reproducible, entropy)
    return of_hidden(hidden, weight, linear_bias, targets, given)


def read(
    hidden: Any, weight: Any, linear_bias: Any, targets: Any, given: Settings
) -> tuple[Framework, Named, Options, tuple[int, ...]]:
    parts, code, k = dot.parts_of(weight)
    others = parts[0], targets, linear_bias, given.bias, given.mask, given.scale
    xp = framework_for(hidden, *others)
    x = xp.take_floats(hidden, "hidden", others, xp.float32)
    arrays, o, shape = loss.read(xp, x, "hidden", targets, given, code, k)
    # PyTorch 2.6 cannot compile the | of two dicts.
    arrays = {**arrays, **named(WEIGHT, dot.read_weights(xp, parts, code, "weight", x)), "x": x}
    if "bias" in arrays:
        arrays["bias"] = xp.cast(arrays["bias"], xp.float32)
    if linear_bias is not None:
        arrays["linear_bias"] = xp.take_floats(linear_bias, "linear_bias", x, xp.float32)
    return xp, arrays, o, shape


def of_hidden(hidden: Any, weight: Any, linear_bias: Any, targets: Any, given: Settings) -> Any:
    xp, arrays, o, shape = read(hidden, weight, linear_bias, targets, given)
    arrays["stats"] = STATS.call(xp, loss.constants(xp, arrays), o)["stats"]
    return loss.finish(xp, LOSS.call(xp, arrays, o), arrays["targets"], shape, given)


# ---- With whole logits, for tangents and higher derivatives ----


def as_matrix(x: Array) -> Array:
    return x[None] if x.ndim == 1 else x


class Product:
    def __init__(self, xp: Framework, arrays: Named, o: Options):
        self.o = dot.Options(0, 0, 0, o.b_format, o.b_k, xp.float32, 0, False)
        live = (arrays["targets"] != o.ignore_index).any(-1)[..., None]
        x = arrays["x"] if o.with_entropy else xp.math.where(live, arrays["x"], 0)
        self.arrays = {n: arrays[n] for n in WEIGHT if n in arrays} | {"a": as_matrix(x)}
        with_bias = self.arrays | {"bias": arrays.get("linear_bias")}
        logits = dot.DOT.call(xp, with_bias, self.o)["c"]
        logits = logits[0] if x.ndim == 1 else logits
        self.of_loss = {n: x for n, x in arrays.items() if n != "stats"} | {"x": logits}


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    product = Product(xp, saved, o)
    of_dot = {"a": as_matrix(moving["x"])} if "x" in moving else {}
    of_dot |= named(("b", "bias"), (moving.get("b"), moving.get("linear_bias")))
    of_loss = named(("line_scale",), (moving.get("line_scale"),))
    if of_dot:
        dx = dot.tangent(xp, product.arrays, of_dot, product.o)["c"]
        of_loss["x"] = dx.reshape(-1) if saved["x"].ndim == 1 else dx
    return loss.tangent(xp, product.of_loss, of_loss, o)


def backward_formula(xp: Framework, arrays: Named, o: Options) -> Named:
    product = Product(xp, arrays, o)
    of_loss = loss.BACKWARD.call(xp, product.of_loss, o._replace(wanted=o.wanted | 1, dtype=None))
    dc, found = as_matrix(of_loss["dx"]), {"dscale": of_loss.get("dscale")}
    if o.wanted & 1:
        kind = product.arrays["a"].shape, arrays["x"].dtype
        dx = dot.operand_gradient(xp, product.arrays, dc, product.o, "a", kind)
        found["dx"] = dx.reshape(arrays["x"].shape)
    if o.wanted & 4:
        kind = arrays["b"].shape, arrays["b"].dtype
        db = dot.operand_gradient(xp, product.arrays, dc, product.o, "b", kind)
        found["db"] = db.reshape(kind[0])
    if o.wanted & 8:
        total = dc.sum(tuple(range(dc.ndim - 1)))
        found["dlinear_bias"] = xp.cast(total, arrays["linear_bias"].dtype)
    return found


# ---- The records ----


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    own = o._replace(wanted=bits_of(GRADIENTS, wanted))
    found = BACKWARD.call(xp, loss.with_upstream(xp, saved, given), own)
    return {name: found[GRADIENTS[name]] for name in wanted}


def backward_results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    given = named(BACKWARD.inputs, arrays)

    def like(name: str, bit: int, dtype: Any = None) -> Array:
        return xp.empty_like(given[name], dtype) if o.wanted & bit else None

    dscale = loss.empty_rows(xp, arrays[0], 1, xp.float32, o.wanted & 2)
    return like("x", 1, o.dtype), dscale, like("b", 4), like("linear_bias", 8)


LABELS = dict.fromkeys((*WEIGHT, "db"), "nk") | dict.fromkeys(("linear_bias", "dlinear_bias"), "n")
SHARED = (*WEIGHT, "linear_bias")


def axes(o: Options) -> Axes:
    return Axes({-1, "n", "k"}, LABELS)


STATS = Op(
    "linear_loss_stats",
    inputs=(*loss.STATS.inputs, *SHARED),
    outputs=("stats",),
    options=Options,
    results=loss.stats_results,
    axes=axes,
    mapped=loss.mapped,
    shared=SHARED,
)

LOSS: Op = Op(
    "linear_loss",
    title="linear_log_probs or linear_cross_entropy",
    inputs=(*STATS.inputs, "stats"),
    outputs=loss.LOSS.outputs,
    options=Options,
    results=loss.results,
    axes=axes,
    mapped=loss.mapped,
    shared=SHARED,
    differentiable=tuple(GRADIENTS),
    rules=Rules(gradient, tangent, lambda o, wanted: LOSS.inputs),
)

BACKWARD = Op(
    "linear_loss_backward",
    title=LOSS.title,
    inputs=(*LOSS.inputs, "dout", "dentropy"),
    outputs=tuple(GRADIENTS.values()),
    options=Options,
    results=backward_results,
    axes=axes,
    mapped=loss.mapped,
    shared=SHARED,
    sums_tokens=lambda o: o.wanted > 3,
    differentiable=(*GRADIENTS, "dout", "dentropy"),
    formula=backward_formula,
)
