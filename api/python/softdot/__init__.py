"""Softmax and MX block-scaled matrix products, on CPUs and CUDA GPUs.

Each function takes NumPy, PyTorch, JAX or CuPy arrays without a copy, runs where they live, and
returns the same kind. A bad argument raises ValueError or TypeError, and nothing is written.
"""

from softdot import _frameworks, _native, sharded
from softdot._ops.logsumexp import logsumexp
from softdot._ops.quantize import quantize
from softdot._ops.scaled_dot import scaled_dot
from softdot._ops.softmax import log_softmax, softmax, softmax_backward
from softdot._tensor import MXTensor

__all__ = [
    "MXTensor",
    "devices",
    "log_softmax",
    "logsumexp",
    "quantize",
    "scaled_dot",
    "sharded",
    "softmax",
    "softmax_backward",
]
__version__ = _native.version


def devices() -> list[str]:
    """The devices that this build can use here: "cpu", "cuda:0", ..."""
    return _native.devices()


# A pickle names what it holds by this, and must not name a private module.
for _public in MXTensor, log_softmax, logsumexp, quantize, scaled_dot, softmax, softmax_backward:
    _public.__module__ = __name__

_frameworks.load_with_packages()
