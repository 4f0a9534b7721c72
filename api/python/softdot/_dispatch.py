"""From an array to its framework. A framework's module is imported when its first array comes."""

import sys

import numpy as np

from softdot import _numpy
from softdot._framework import Array, Framework


def framework_of(x: Array, name: str) -> Framework:
    # torch.compile traces this function, so it keeps no state. Nor may a tensor lead it to
    # sys.modules, which it would copy, and fail if that changed meanwhile.
    if hasattr(x, "__torch_function__"):
        import torch

        import softdot._torch

        if isinstance(x, torch.Tensor):
            return softdot._torch.framework
    if isinstance(x, np.ndarray):
        return _numpy.framework
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.Array):
        import softdot._jax

        return softdot._jax.framework
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(x, cupy.ndarray):
        import softdot._cupy

        return softdot._cupy.framework
    raise TypeError(
        f"{name} is a {type(x).__name__}, but must be a NumPy, PyTorch, JAX or CuPy array"
    )


def check_same(framework: Framework, x: Array, name: str) -> None:
    other = framework_of(x, name)
    if other is not framework:
        raise TypeError(
            f"{name} is a {other.name} array, but the first is a {framework.name} array"
        )


def framework_for(
    x: Array, name: str, out: Array, bias: Array = None, mask: Array = None
) -> Framework:
    """x's framework, which must also be that of each other array that is given."""
    framework = framework_of(x, name)
    if out is not None:
        check_same(framework, out, "out")
    if bias is not None:
        check_same(framework, bias, "bias")
    if mask is not None:
        check_same(framework, mask, "mask")
    return framework
