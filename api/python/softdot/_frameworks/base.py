"""What the package needs of an array library."""

import numbers
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from softdot._formats import FLOAT_NAMES, FLOATS, Shape, spelled
from softdot._record import Array, Arrays, Op, Options

DType = Any

FRAMEWORKS: list["Framework"] = []
BY_TYPE: dict[type, "Framework"] = {}  # the usual classes, which need no search


def is_literal(x: object) -> bool:
    return isinstance(x, (float, int, list, tuple, np.generic))


def first_item(x: object) -> object:
    """Of nested lists. That of an empty one suits any dtype."""
    return (first_item(x[0]) if x else False) if isinstance(x, (list, tuple)) else x


def all_integers(x: object) -> bool:
    if isinstance(x, (list, tuple)):
        return all(all_integers(item) for item in x)
    return isinstance(x, (int, np.integer))


def not_an_array(x: object, name: str) -> TypeError:
    return TypeError(
        f"{name} is a {type(x).__name__}, but must be a NumPy, PyTorch, JAX or CuPy array"
    )


def not_a_float(dtype: object, name: str = "an array") -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, but must be one of {', '.join(FLOATS)}")


class Framework(ABC):
    name: str
    array: Any  # the class of its arrays
    math: Any  # a module with NumPy's exp, tanh, where, isinf, zeros_like and broadcast_to
    float32: DType
    float64: DType
    int32: DType
    uint8: DType
    bool_: DType
    floats: Any  # a container of the four float dtypes
    takes_numpy = False
    compiles_options = False  # each new value of an option costs a compilation

    def register(self, *classes: type) -> None:
        FRAMEWORKS.append(self)
        BY_TYPE.update(dict.fromkeys(classes, self))

    # ---- Calls ----

    @abstractmethod
    def call(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None = None) -> Arrays:
        """Returns the outputs, which are `out` if that is given."""

    @abstractmethod
    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def empty_like(self, x: Array, dtype: DType) -> Array:
        """With x's order of axes in memory, which the fast kernels need. None is x's dtype."""

    # ---- Types ----

    @abstractmethod
    def code(self, dtype: DType) -> int: ...

    @abstractmethod
    def own_dtype(self, given: object) -> DType:
        """From one of NumPy's names, or anything that the library takes for a dtype."""

    def dtype(self, given: object) -> DType:
        """The float dtype that a user asks for."""
        name = FLOAT_NAMES.get(spelled(given), given) if isinstance(given, str) else given
        dtype = self.own_dtype(name)
        if dtype not in self.floats:
            raise not_a_float(given, "the result")
        return dtype

    def result_dtype(self, given: object, out: Array) -> DType:
        """From a call's `dtype` and `out`, of which one at least is given."""
        if out is None:
            return self.dtype(given)
        dtype = self.own(out, "out").dtype
        if given is not None and self.dtype(given) != dtype:
            raise TypeError(f"dtype is {given}, but out has dtype {dtype}")
        if dtype not in self.floats:
            raise not_a_float(dtype, "out")
        return dtype

    def wide(self, dtype: DType) -> DType:
        """The type in which one of floats is computed."""
        return dtype if dtype == self.float64 else self.float32

    def index_dtype(self) -> DType:
        """That of the library's own argmax."""
        return self.own_dtype("int64")

    def autocasts(self, x: Array) -> bool:
        """Whether the library's own softmax would now widen x."""
        return False

    def is_eager(self) -> bool:
        """In one quick question: neither `autocasts` nor `varies` can hold."""
        return True

    # ---- Arrays ----

    @abstractmethod
    def constant(self, beside: Array, value: object, dtype: DType) -> Array:
        """A number or a list, on the device of `beside` unless that is None."""

    def follow(self, x: Array, beside: Array) -> Array:
        """Moves an array without axes to another's device, if the library's own calls would."""
        return x

    def varies(self, number: float) -> bool:
        """Whether a compiler has made this number an input of its graph."""
        return False

    def is_symbol(self, x: object) -> bool:
        """Whether a compiler has put this in place of a number."""
        return False

    def is_mapping(self) -> bool:
        """Whether vmap may be under way."""
        return False

    def is_tracked(self, x: Array) -> bool:
        """Whether a gradient of x is likely to be asked for. Only speed may depend on this."""
        return False

    def detach(self, x: Array) -> Array:
        return x

    @abstractmethod
    def arange(self, beside: Array, count: int) -> Array: ...

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else x.astype(dtype)

    def to_front(self, x: Array, axis: int) -> Array:
        return self.math.moveaxis(x, axis, 0)

    def as_bytes(self, x: Array) -> Array:
        """The bytes of an array of a one-byte type, as uint8."""
        return x.view(self.uint8)

    @abstractmethod
    def move(self, x: Array, device: Any, non_blocking: bool) -> Array: ...

    # ---- What users pass ----

    def own(self, x: Array, name: str) -> Array:
        if isinstance(x, self.array) or (self.takes_numpy and type(x) is np.ndarray):
            return x
        for other in FRAMEWORKS:
            if isinstance(x, other.array):
                raise TypeError(
                    f"{name} is a {other.name} array, but the first is a {self.name} array"
                )
        raise not_an_array(x, name)

    def take(self, x: object, name: str, beside: Array, dtype: DType) -> Array:
        """An array as it is, or one of `dtype` from a list or a number. That lies with `beside`,
        which may also be a tuple of the call's other arguments."""
        if isinstance(x, self.array):
            return x
        if isinstance(beside, tuple):
            beside = ([other for other in beside if isinstance(other, self.array)] or [None])[0]
        if self.takes_numpy and type(x) is np.ndarray:
            return self.constant(None, x, self.own_dtype(x.dtype))
        if is_literal(x) or isinstance(x, numbers.Real):
            first = first_item(x)
            if not isinstance(first, (float, int, numbers.Real, np.bool_)):
                raise TypeError(
                    f"{name} holds a {type(first).__name__}, but must hold real numbers"
                )
            return self.constant(beside, x, dtype)
        return self.own(x, name)

    def take_floats(self, x: object, name: str, beside: Array, dtype: DType) -> Array:
        array = x if isinstance(x, self.array) else self.take(x, name, beside, dtype)
        if array.dtype not in self.floats:
            raise not_a_float(array.dtype, name)
        return array

    def take_integers(self, x: object, name: str, beside: Array) -> Array:
        """As int32 or int64."""
        if is_literal(x) and not all_integers(x):
            raise TypeError(f"{name} must hold integers")
        array = self.take(x, name, beside, self.index_dtype())
        if array.dtype == self.int32 or array.dtype == self.index_dtype():
            return array
        if not str(array.dtype).removeprefix("torch.").startswith(("int", "uint")):
            raise TypeError(f"{name} has dtype {array.dtype}, but must hold integers")
        return self.cast(array, self.index_dtype())
