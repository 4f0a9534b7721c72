"""From an array to its framework: the driver that runs any operation's record on such arrays."""

import contextlib
import functools
import importlib
import sys

from softdot._frameworks.base import BY_TYPE, FRAMEWORKS, Framework, is_literal, not_an_array
from softdot._frameworks.numpy import framework as numpy
from softdot._imports import after_import
from softdot._record import Array

# Each package's class of arrays.
PACKAGES = {"torch": "Tensor", "jax": "Array", "cupy": "ndarray"}


def load(package: str) -> None:
    importlib.import_module(f"{__name__}.{package}")


def load_with_packages() -> None:
    """A driver is loaded as soon as its package is, because loading a stored MXTensor or passing
    one to a transform calls nothing of ours first."""

    def load_quietly(package: str) -> None:
        # A version that we cannot serve must still be importable. Its first array gets the error.
        with contextlib.suppress(Exception):
            load(package)

    for package in PACKAGES:
        after_import(package, functools.partial(load_quietly, package))


def find(x: object) -> Framework | None:
    xp = BY_TYPE.get(type(x))
    if xp is not None or x is None or is_literal(x):
        return xp
    for xp in FRAMEWORKS:
        if isinstance(x, xp.array):
            return xp
    for package, name in PACKAGES.items():
        if isinstance(x, getattr(sys.modules.get(package), name, ())):
            load(package)
            return find(x)
    return None


def framework_of(x: Array, name: str) -> Framework:
    xp = find(x)
    if xp is None:
        raise not_an_array(x, name)
    return xp


def framework_for(first: object, *others: object) -> Framework:
    """That of the first array. Lists and numbers suit any, and NumPy's arrays also suit JAX."""
    xp = BY_TYPE.get(type(first)) or find(first)
    if xp is not None and xp is not numpy:
        return xp
    for x in others:
        other = None if x is None or isinstance(x, float) else find(x)
        if other is not None and (xp is None or other.takes_numpy):
            xp = other
    return xp or numpy
