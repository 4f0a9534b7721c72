"""The record of an operation: all that the drivers in _frameworks need to know about it.

The arrays of a call are a tuple in the order of the record's names, with None for each that is
absent. They line up at their last axes, as in broadcasting. The options are a named tuple of plain
values, which a compiler treats as constants. `xp` is the arrays' Framework.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from softdot import _native
from softdot._formats import Shape

if TYPE_CHECKING:
    from softdot._frameworks.base import Framework

Array = Any
Arrays = tuple[Array, ...]
Options = Any
Named = dict[str, Array]  # without the absent ones
Kind = tuple[Shape, Any]  # an array's shape and dtype


class Axes(NamedTuple):
    """How a call may be cut into pieces for several devices.

    An axis is labelled by its place from the end (-1 is the last), unless `last` has labels for
    that array's last axes. Axes with one label are cut alike, and those in `whole` are never cut.
    The pieces of an output that lacks a label are added up.
    """

    whole: Collection[Hashable]
    last: Mapping[str, Sequence[str]] = {}


class Cut(NamedTuple):
    start: Array
    extent: int  # of all pieces together
    arrays: Collection[str]  # those that have the axis, and do not broadcast along it


@dataclass(frozen=True)
class Rules:
    """An operation's derivatives. Both rules work on the arrays that `saves` names.

    Their results may have any float dtype. A gradient may still have the axes along which its input
    was broadcast, and a tangent need only broadcast to its output.
    """

    # (xp, saved, the outputs' gradients, options, wanted) gives the wanted inputs' gradients.
    gradient: Callable[["Framework", Named, Named, Options, dict[str, Kind]], Named]
    # (xp, saved, the inputs' tangents, options) gives the outputs' tangents.
    tangent: Callable[["Framework", Named, Named, Options], Named]
    # (options, the inputs that are differentiated) gives names of inputs and outputs.
    saves: Callable[[Options, Collection[str]], Collection[str]]


@dataclass(eq=False)
class Op:
    name: str  # this, and the names of the arrays and options, are in native/request.h
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: type[Any]
    # Makes the outputs with xp.empty and xp.empty_like, for any inputs: C then finds what is wrong.
    results: Callable[["Framework", Arrays, Options], Arrays]
    axes: Callable[[Options], Axes]
    # From the inputs that vmap maps, those that must then have its axis too. The rest broadcast.
    mapped: Callable[[Collection[str]], Collection[str]]
    # Inputs that all tokens share, such as weights. They do not line up with the others. If one is
    # mapped, or a result is a sum over the tokens, vmap makes a call for each of its steps.
    shared: Collection[str] = ()
    sums_tokens: Callable[[Options], bool] = lambda options: False
    differentiable: Collection[str] = ()  # a derivative for any other input raises
    rules: Rules | None = None
    # In place of rules: the operation in the framework's own arithmetic, for it to differentiate.
    formula: Callable[["Framework", Named, Options], Named] | None = None
    # For results that depend on an element's position: the same call for one piece of the arrays.
    piece: Callable[["Framework", Named, Options, dict[Any, Cut]], tuple[Named, Options]] | None = (
        None
    )
    title: str = ""  # what users call it, if that is not `name`
    binding: bytes = field(init=False)
    places: dict[str, int] = field(init=False)  # of the inputs, and then the outputs

    def __post_init__(self) -> None:
        self.binding = self.bind(self.inputs, self.outputs)
        self.places = {name: i for i, name in enumerate(self.inputs + self.outputs)}
        OPS.append(self)

    def __repr__(self) -> str:
        return self.name

    def bind(self, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> bytes:
        return _native.bind(self.name, self.options._fields, inputs + outputs, len(inputs))

    def call(self, xp: "Framework", inputs: Named, options: Options) -> Named:
        """By names, for the rules. Inputs that the operation lacks are left out."""
        return named(self.outputs, xp.call(self, ordered(self.inputs, inputs), options))

    def refusal(self, name: str) -> str:
        return f"softdot.{self.title or self.name} has no gradient for {name}"

    def saved(
        self, inputs: Arrays, outputs: Arrays, options: Options, wanted: Collection[str]
    ) -> Named:
        assert self.rules
        arrays, places = inputs + outputs, self.places
        names = self.rules.saves(options, wanted)
        return {name: x for name in names if (x := arrays[places[name]]) is not None}


OPS: list[Op] = []


def named(names: Sequence[str], arrays: Sequence[Array]) -> Named:
    return {name: x for name, x in zip(names, arrays, strict=True) if x is not None}


def ordered(names: Sequence[str], arrays: Named) -> Arrays:
    return tuple(map(arrays.get, names))


def bits_of(names: Iterable[str], chosen: Collection[str]) -> int:
    return sum(1 << bit for bit, name in enumerate(names) if name in chosen)


def call_mapped(
    xp: "Framework", op: Op, arrays: Arrays, mapped: Sequence[int | None], options: Options
) -> Arrays:
    """The rule for vmap: the mapped axis is the first of every output."""
    moved = {
        name: xp.to_front(x, axis)
        for name, x, axis in zip(op.inputs, arrays, mapped, strict=True)
        if axis is not None
    }
    inputs, size = named(op.inputs, arrays), next(iter(moved.values())).shape[0]
    if op.sums_tokens(options) or any(name in op.shared for name in moved):
        steps = [inputs | {name: x[i] for name, x in moved.items()} for i in range(size)]
        each = [xp.call(op, ordered(op.inputs, step), options) for step in steps]
        return tuple(None if y[0] is None else xp.math.stack(y) for y in zip(*each, strict=True))
    rank = max(x.ndim - (name in moved) for name, x in inputs.items() if name not in op.shared)
    for name in {*moved, *op.mapped(moved)} & inputs.keys():
        x = moved[name] if name in moved else inputs[name][None]
        x = x[(slice(None), *[None] * (rank + 1 - x.ndim))]
        inputs[name] = x if name in moved else xp.math.broadcast_to(x, (size, *x.shape[1:]))
    return xp.call(op, ordered(op.inputs, inputs), options)


def as_gradient(xp: "Framework", x: Array, kind: Kind) -> Array:
    """Sums over the axes along which the input was broadcast, and rounds once."""
    shape, dtype = kind
    if x.shape != shape:
        own = (1,) * (x.ndim - len(shape)) + tuple(shape)
        axes = [d for d in range(-x.ndim, 0) if own[d] == 1 and x.shape[d] != 1]
        x = (x.sum(axes, dtype=xp.wide(x.dtype), keepdims=True) if axes else x).reshape(shape)
    return xp.cast(x, dtype)


def as_tangent(xp: "Framework", x: Array, output: Array) -> Array:
    return xp.math.broadcast_to(xp.cast(x, output.dtype), output.shape)
