"""The driver for libraries whose arrays are memory that can be used at once."""

from abc import abstractmethod
from collections.abc import Callable

from softdot import _native
from softdot._frameworks.base import Framework
from softdot._record import Array, Arrays, Op, Options

Exported = tuple[object, ...]
Place = tuple[int, int, Callable[[int, int], Exported] | None]


class Eager(Framework):
    @abstractmethod
    def export(self, x: Array) -> Exported:
        """The array as the native module reads it."""

    @abstractmethod
    def place(self, x: Array) -> Place:
        """The stream, the threads and the allocator of scratch for a call on x."""

    def aligned(self, x: Array) -> Array:
        """An array that is mapped from a file may start at any byte, and is then copied."""
        return x

    def call(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None = None) -> Arrays:
        results, export = out or op.results(self, arrays, options), self.export
        exported = [None if x is None else export(self.aligned(x)) for x in arrays]
        exported += [None if y is None else export(y) for y in results]
        _native.run(op.binding, options, exported, *self.place(arrays[0]))
        return results

    def kernel(self, op: Op, arrays: Arrays, options: Options) -> str:
        """The name of the one that would run on these inputs and outputs."""
        exported = [None if x is None else self.export(x) for x in arrays]
        return _native.plan(op.binding, options, exported, *self.place(arrays[0])[:2], None)
