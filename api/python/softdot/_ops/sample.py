"""Draws a token from each row of logits."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._ops.logits import read_bias, read_mask
from softdot._ops.loss import empty_rows, whole_rows
from softdot._record import Array, Cut, Named, Op

WORD = 2**32
RANGES = {"temperature": (0, 2.0**60), "top_k": (-1, 2**63), "top_p": (0, 1), "min_p": (0, 1)}
SETTINGS = "seeds", "steps", "temperatures", "top_ks", "top_ps", "min_ps"


class Options(NamedTuple):
    """A 64-bit number comes in two words, because options travel as float64."""

    seed_low: int = 0
    seed_high: int = 0
    step_low: int = 0
    step_high: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Sample(NamedTuple):
    tokens: Any
    log_probs: Any
    cutoff: Any


def sample(
    logits: Any,
    seed: Any,
    *,
    step: Any = 0,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    bias: Any = None,
    mask: Any = None,
) -> Sample:
    """Draws from softmax((logits + bias) / temperature) of each row of logits [..., classes].

    `top_k`, `top_p` and `min_p` filter in that order, and equal values stay or go together. A
    temperature of 0 takes the largest value. Each of these, `seed` and `step` is a number, or an
    array with one for each row. Count `step` up for each token.

    Returns the tokens, their log-probabilities among the kept classes, and the least kept values.
    With a seed for each row, a row's results depend on nothing else, on any device. Rows that share
    a seed draw independently. A row with NaN, or with nothing left, gives the token -1.
    """
    given = seed, step, temperature, top_k, top_p, min_p
    xp = framework_for(logits, bias, mask, *given)
    x = as_float32(xp, xp.take_floats(logits, "logits", (bias, mask, *given), xp.float32))
    added = read_bias(xp, bias, x)
    arrays = {"x": x, "bias": as_float32(xp, added), "mask": read_mask(xp, mask, x)}
    plain: dict[str, Any] = {}
    for name, value in zip(SETTINGS, given, strict=True):
        read = read_counter if name in ("seeds", "steps") else read_setting
        arrays[name] = for_rows(read(xp, value, name[:-1], x, plain), name[:-1], x)
    found = SAMPLE.call(xp, arrays, Options(**plain))
    return Sample(found["tokens"][..., 0], found["out"][..., 0], found["cutoff"][..., 0])


def as_float32(xp: Framework, x: Array) -> Array:
    """Selections compare float32 values."""
    return xp.cast(x, xp.float32) if x is not None and x.dtype == xp.float64 else x


def is_number(xp: Framework, value: Any) -> bool:
    return isinstance(value, (int, float, numbers.Real)) or xp.is_symbol(value)


def for_rows(array: Array, name: str, x: Array) -> Array:
    """With the logits' rank."""
    if array is None or array.ndim == x.ndim:
        return array
    if array.ndim > x.ndim:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but must be a number,"
            f" or have one for each row of logits {tuple(x.shape)}"
        )
    return array[(*[None] * (x.ndim - 1 - array.ndim), ..., None)]


# Each of these two gives an array, or puts a number into `plain` and gives None.


def read_counter(xp: Framework, value: Any, name: str, x: Array, plain: dict[str, Any]) -> Array:
    narrow = xp.index_dtype() == xp.int32
    if isinstance(value, (list, tuple, np.ndarray)) and narrow:
        if not np.array_equal(value, np.asarray(value).astype(np.uint32)):
            raise ValueError(f"{name} has an element beyond 32 bits, so JAX needs jax_enable_x64")
        value = np.asarray(value).astype(np.uint32)
    if not is_number(xp, value):
        return xp.follow(xp.take_integers(value, name, x), x)
    if isinstance(value, (float, np.floating)):
        raise TypeError(f"{name} is {value}, but must be an integer")
    value = int(value) if isinstance(value, np.integer) else value
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} is {value}, but must fit 64 bits")
    # Under vmap a seed must be an array, or the mapped rows would be numbered too.
    if xp.is_mapping() and name == "seed" and not narrow:
        return xp.constant(x, [value - 2**64 if value >= 2**63 else value], xp.index_dtype())[0]
    if xp.compiles_options and 0 <= value < WORD:
        return xp.constant(x, value - WORD if value >= WORD // 2 else value, xp.int32)
    plain[f"{name}_low"], plain[f"{name}_high"] = value % WORD, value // WORD % WORD
    return None


def read_setting(xp: Framework, value: Any, name: str, x: Array, plain: dict[str, Any]) -> Array:
    counts = name == "top_k"
    if value is None:
        return None
    if not is_number(xp, value):
        array = xp.take_integers(value, name, x) if counts else xp.take(value, name, x, xp.float32)
        return xp.follow(
            array if counts or array.dtype in xp.floats else xp.cast(array, xp.float32), x
        )
    if counts and isinstance(value, (float, np.floating)):
        raise TypeError(f"top_k is {value}, but must be an integer")
    low, high = RANGES[name]
    if not low <= value <= high:
        rule = "positive, or 0 for no limit" if counts else f"from 0 to {high:g}"
        raise ValueError(f"{name} is {value}, but must be {rule}")
    if counts and xp.compiles_options:
        return xp.constant(x, min(value, 2**31 - 1), xp.int32)
    if not counts and (xp.compiles_options or xp.varies(value)):
        return xp.constant(x, value, xp.float32)
    plain[name] = (
        (int(value) if isinstance(value, np.integer) else value) if counts else float(value)
    )
    return None


def piece_of_rows(
    xp: Framework, arrays: Named, o: Options, cuts: dict[Any, Cut]
) -> tuple[Named, Options]:
    """C would number the rows that share a seed from 0 in each piece."""
    x, seeds = arrays["x"], arrays.get("seeds")
    streams, rows = xp.arange(x, 1), 1
    for d in range(-2, -x.ndim - 1, -1):
        start, extent, having = cuts.get(d, (0, x.shape[d], ()))
        if seeds is None or (seeds.shape[d] == 1 and "seeds" not in having):
            place = (xp.arange(x, x.shape[d]) + start)[(..., *[None] * (-1 - d))]
            streams, rows = streams + place * rows, rows * extent
    return arrays | {"streams": streams[(None,) * (x.ndim - streams.ndim)]}, o


SAMPLE = Op(
    "sample",
    inputs=("x", "bias", "mask", *SETTINGS, "streams"),
    outputs=("tokens", "out", "cutoff"),
    options=Options,
    results=lambda xp, q, o: tuple(
        empty_rows(xp, q[0], 1, dtype) for dtype in (xp.index_dtype(), xp.float32, xp.float32)
    ),
    axes=whole_rows,
    piece=piece_of_rows,
    mapped=lambda names: ("x", *SETTINGS),
)
