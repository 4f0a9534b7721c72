"""Log-probabilities and cross-entropy of logits, and their gradient."""

import operator
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeVar, overload

from softdot._formats import choose
from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._native import LOSS_STATS
from softdot._ops import logits as options
from softdot._ops.logits import INF, NAN, ONE, Logits
from softdot._ops.logsumexp import LOGSUMEXP
from softdot._ops.softmax import SOFTMAX
from softdot._record import Array, Arrays, Axes, Kind, Named, Op, Rules, bits_of

A = TypeVar("A")
Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = {name: name for name in ("mean", "sum", "none")}
ROW_INPUTS = "targets", "bias", "mask", "line_scale"


class Options(NamedTuple):
    scale: float
    softcap: float
    ignore_index: int
    reproducible: bool
    losses: bool  # the results are those, and not log-probabilities
    with_entropy: bool
    label_smoothing: float
    z_loss: float
    first_class: int = -1  # of a slice of the vocabulary; -1 for all of it
    b_format: int = 0  # of a linear loss's weight
    b_k: int = 0
    wanted: int = 0  # a bit for each output of a gradient call
    dtype: Any = None  # of the first of those, if that is not its input's


class LogProbs(NamedTuple):
    log_probs: Any
    entropy: Any


class Settings(NamedTuple):
    """What the loss functions' keywords say, before it is read."""

    scale: Any
    softcap: float | None
    bias: Any
    mask: Any
    ignore_index: int
    reproducible: bool = False
    entropy: bool = False
    reduction: Reduction | None = None  # None for log-probabilities
    label_smoothing: float = 0.0
    z_loss: float = 0.0


def cross_entropy(
    logits: A,
    targets: A,
    *,
    scale: float | A = ONE,
    softcap: float | None = None,
    bias: A | None = None,
    mask: A | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> A:
    """The loss of logits [..., classes] for integer targets [...], as float32 (or float64).

    The logit options are those of `softmax`. A row whose target is `ignore_index` gives 0, and
    "mean" leaves it out. Any other target that is not a class gives NaN. `z_loss` adds that
    multiple of the square of each row's logsumexp.
    """
    given = Settings(
        scale, softcap, bias, mask, ignore_index, False, False, reduction, label_smoothing, z_loss
    )
    loss: A = of_logits(logits, targets, given)
    return loss


@overload
def log_probs(logits: A, targets: A, *, entropy: Literal[True], **options: Any) -> LogProbs: ...
@overload
def log_probs(logits: A, targets: A, **options: Any) -> A: ...
def log_probs(  # type: ignore[misc]
    logits: Any,
    targets: Any,
    *,
    scale: Any = ONE,
    softcap: float | None = None,
    bias: Any = None,
    mask: Any = None,
    ignore_index: int = -100,
    entropy: bool = False,
    reproducible: bool = False,
) -> Any:
    """log_softmax(logits) at the targets, as float32 (or float64), and 0 at `ignore_index`.

    The targets are [...] for logits [..., classes], or [..., T] to pick several classes of a row.
    With `entropy`, the result is the pair (log_probs, entropy). With `reproducible`, the
    log-probabilities have the bits of the reproducible log_softmax in float32.
    """
    given = Settings(scale, softcap, bias, mask, ignore_index, reproducible, entropy)
    return of_logits(logits, targets, given)


def of_logits(logits: Any, targets: Any, given: Settings) -> Any:
    others = targets, given.bias, given.mask, given.scale
    xp = framework_for(logits, *others)
    x = xp.take_floats(logits, "logits", others, xp.float64)
    arrays, o, shape = read(xp, x, "logits", targets, given)
    arrays["x"] = x
    if o.with_entropy or xp.is_tracked(x):  # the gradient then reads the logits only once
        arrays["stats"] = STATS.call(xp, constants(xp, arrays), o)["stats"]
    return finish(xp, LOSS.call(xp, arrays, o), arrays["targets"], shape, given)


# ---- What every loss function does first and last ----


def read(
    xp: Framework,
    x: Array,
    name: str,
    targets: Any,
    given: Settings,
    b_format: int = 0,
    b_k: int = 0,
) -> tuple[Named, Options, tuple[int, ...]]:
    """For logits whose rows are those of x. Also gives the shape that the targets came in."""
    if given.reduction is not None:
        choose("reduction", given.reduction, REDUCTIONS)
    picks = xp.take_integers(targets, "targets", x)
    if x.ndim == 0 or picks.ndim not in (x.ndim - 1, x.ndim):
        raise ValueError(
            f"targets has shape {tuple(picks.shape)} and {name} has shape {tuple(x.shape)},"
            f" but they must be [...] and [..., {'classes' if name == 'logits' else 'K'}]"
        )
    scale, line_scale = options.read_scale(xp, given.scale, x, given.reproducible)
    if line_scale is not None and line_scale.ndim > 0 and line_scale.shape[-1] != 1:
        line_scale = line_scale[..., None]  # it can only be meant like the targets
    o = Options(
        scale,
        options.read_softcap(given.softcap),
        operator.index(given.ignore_index),
        bool(given.reproducible),
        given.reduction is not None,
        bool(given.entropy),
        float(given.label_smoothing),
        float(given.z_loss),
        b_format=b_format,
        b_k=b_k,
    )
    arrays = {
        "targets": picks if picks.ndim == x.ndim else picks[..., None],
        "bias": options.read_bias(xp, given.bias, x),
        "mask": options.read_mask(xp, given.mask, x),
        "line_scale": line_scale,
    }
    return {name: x for name, x in arrays.items() if x is not None}, o, tuple(picks.shape)


def constants(xp: Framework, arrays: Named) -> Named:
    """Statistics only spare a later call some work, and it is that call which has derivatives."""
    return {name: xp.detach(x) for name, x in arrays.items()}


def finish(
    xp: Framework, results: Named, targets: Array, shape: tuple[int, ...], given: Settings
) -> Any:
    values = results["out"] if len(shape) == targets.ndim else results["out"][..., 0]
    if given.entropy:
        return LogProbs(values, results["entropy"][..., 0])
    reduction = choose("reduction", given.reduction or "none", REDUCTIONS)
    if reduction != "mean":
        return values.sum() if reduction == "sum" else values
    count = xp.cast((targets != given.ignore_index).sum(), values.dtype)
    return values.sum() / xp.math.where(count == 0, NAN, count)


# ---- The same in a framework's own arithmetic, for tangents and higher derivatives ----


def logit_options(o: Options, log: bool = False, dtype: Any = None) -> options.Options:
    return options.Options(-1, o.scale, o.softcap, False, 0, False, False, log, dtype, False)


class Rows:
    """The softmax of the logits, and which classes the targets pick."""

    def __init__(self, xp: Framework, arrays: Named, o: Options):
        if o.first_class >= 0:
            raise RuntimeError("softdot.distributed has no forward mode and no second derivative")
        math, targets = xp.math, arrays["targets"]
        self.math, self.o = math, o
        self.live = targets != o.ignore_index
        # An ignored row may hold NaN, and no derivative may meet it.
        used = True if o.with_entropy else self.live.any(-1)[..., None]
        x = arrays["x"] if used is True else math.where(used, arrays["x"], 0)
        inputs = {n: arrays[n] for n in ("bias", "mask", "line_scale") if n in arrays} | {"x": x}
        self.z = Logits(xp, inputs, logit_options(o), x)
        log_p = SOFTMAX.call(xp, inputs, logit_options(o, True, self.z.dtype))["y"]
        self.p = math.where(math.isnan(log_p) & ~self.live.any(-1)[..., None], 0, math.exp(log_p))
        self.log_p = math.where(self.p > 0, log_p, 0)
        self.picked = targets[..., None] == xp.arange(x, x.shape[-1])
        self.bad = (self.live & ~self.picked.any(-1)).any(-1)[..., None]
        self.logsumexp = (
            LOGSUMEXP.call(xp, inputs, logit_options(o))["logsumexp"] if o.z_loss else 0.0
        )

    def tangents(self, dz: Array, total: Array) -> Named:
        math, o, dlog_p = self.math, self.o, dz - total
        out = math.where(self.picked, dlog_p[..., None, :], 0).sum(-1)
        if o.losses:
            smooth = o.label_smoothing * dlog_p.mean(-1)[..., None]
            out = (o.label_smoothing - 1) * out - smooth + 2 * o.z_loss * self.logsumexp * total
        entropy = -self.z.sum(self.p * self.log_p * dlog_p)
        out = math.where(self.live, math.where(self.bad, NAN, out), 0)
        return {"out": out, "entropy": math.where(self.bad, NAN, entropy)}

    def gradient(self, dout: Array, dentropy: Array) -> Array:
        """Of z."""
        math, o = self.math, self.o
        upstream = math.where(self.live, self.z.widen(dout), 0)
        spikes = math.where(self.picked, upstream[..., None], 0).sum(-2)
        total = self.z.sum(upstream)
        dz = spikes - self.p * total
        if o.losses:
            smooth = o.label_smoothing * (spikes - total / self.p.shape[-1])
            dz = smooth - dz + 2 * o.z_loss * self.logsumexp * total * self.p
        if dentropy is not None:
            centred = self.log_p - self.z.sum(self.p * self.log_p)
            dz = dz - self.z.widen(dentropy) * self.p * centred
        return math.where(self.bad, NAN, dz)


def tangent(xp: Framework, saved: Named, moving: Named, o: Options) -> Named:
    rows = Rows(xp, saved, o)
    return rows.tangents(*rows.z.tangents(rows.p, saved, moving))


def backward_formula(xp: Framework, arrays: Named, o: Options) -> Named:
    rows = Rows(xp, arrays, o)
    found = rows.z.gradients(rows.gradient(arrays["dout"], arrays.get("dentropy")))
    dx = xp.cast(found["x"], arrays["x"].dtype if o.dtype is None else o.dtype)
    return {"dx": dx, "dscale": found["line_scale"] if o.wanted & 2 else None}


# ---- The records ----


def with_upstream(xp: Framework, saved: Named, given: Named) -> Named:
    dout = given.get("out")
    if dout is None:
        dout = xp.cast(xp.math.zeros_like(saved["targets"]), given["entropy"].dtype)
    more = {"dentropy": given["entropy"]} if "entropy" in given else {}
    return saved | {"dout": dout} | more


def bias_gradient(xp: Framework, arrays: Named, o: Options) -> Array:
    """It is that of the finished logits, which therefore take the place of x."""
    x = xp.cast(arrays["x"], xp.wide(arrays["x"].dtype))
    z = x * (xp.cast(arrays["line_scale"], x.dtype) if "line_scale" in arrays else o.scale)
    if o.softcap:
        z = xp.math.where(x == -INF, x, o.softcap * xp.math.tanh(z / o.softcap))
    plain = {name: x for name, x in arrays.items() if name not in ("bias", "line_scale")}
    own = o._replace(scale=1.0, softcap=0.0, wanted=1, dtype=None)
    return BACKWARD.call(xp, plain | {"x": z + arrays["bias"]}, own)["dx"]


def gradient(
    xp: Framework, saved: Named, given: Named, o: Options, wanted: dict[str, Kind]
) -> Named:
    arrays, found = with_upstream(xp, saved, given), {}
    if any(name != "bias" for name in wanted):
        own = o._replace(wanted=1 | bits_of(("x", "line_scale"), wanted))
        first = BACKWARD.call(xp, arrays, own)
        found = {"x": first["dx"], "line_scale": first.get("dscale")}
    if "bias" in wanted:
        found["bias"] = bias_gradient(xp, arrays, o)
    return found


def empty_rows(xp: Framework, x: Array, columns: int, dtype: Any, wanted: Any = True) -> Array:
    return xp.empty(x, (*x.shape[:-1], columns), dtype) if wanted else None


def results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    x, targets, dtype = arrays[0], arrays[1], xp.wide(arrays[0].dtype)
    return empty_rows(xp, x, targets.shape[-1], dtype), empty_rows(xp, x, 1, dtype, o.with_entropy)


def stats_results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    """Each float64 travels as two int32, which JAX always has and no framework differentiates."""
    return (empty_rows(xp, arrays[0], 2 * (LOSS_STATS + arrays[1].shape[-1]), xp.int32),)


def mapped(names: Collection[str]) -> Collection[str]:
    return "x", "targets", "stats", "dout", "dentropy"


def whole_rows(o: Any) -> Axes:
    return Axes({-1})


STATS = Op(
    "loss_stats",
    inputs=("x", *ROW_INPUTS),
    outputs=("stats",),
    options=Options,
    results=stats_results,
    axes=whole_rows,
    mapped=mapped,
)

LOSS: Op = Op(
    "loss",
    title="log_probs or cross_entropy",
    inputs=(*STATS.inputs, "stats"),
    outputs=("out", "entropy"),
    options=Options,
    results=results,
    axes=whole_rows,
    mapped=mapped,
    differentiable=("x", "bias", "line_scale"),
    rules=Rules(gradient, tangent, lambda o, wanted: LOSS.inputs),
)

BACKWARD = Op(
    "loss_backward",
    title=LOSS.title,
    inputs=(*LOSS.inputs, "dout", "dentropy"),
    outputs=("dx", "dscale"),
    options=Options,
    results=lambda xp, q, o: (
        xp.empty_like(q[0], o.dtype),
        empty_rows(xp, q[0], 1, xp.wide(q[0].dtype), o.wanted & 2),
    ),
    axes=whole_rows,
    mapped=mapped,
    differentiable=(*LOSS.differentiable, "dout", "dentropy"),
    formula=backward_formula,
)
