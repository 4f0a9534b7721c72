"""Softmax, block-scaled matrix products, and the loss, sampler and experts that are made of them.

Each function takes NumPy, PyTorch, JAX or CuPy arrays without a copy, runs where they live, and
returns the same kind. A bad argument raises ValueError or TypeError, and nothing is written.
"""

from softdot import _frameworks, _native, sharded
from softdot._ops.experts import experts
from softdot._ops.linear_loss import linear_cross_entropy, linear_log_probs
from softdot._ops.logsumexp import logsumexp
from softdot._ops.loss import LogProbs, cross_entropy, log_probs
from softdot._ops.quantize import quantize
from softdot._ops.sample import Sample, sample
from softdot._ops.scaled_dot import scaled_dot
from softdot._ops.softmax import log_softmax, softmax, softmax_backward
from softdot._ops.top_k import TopK, top_k_softmax
from softdot._tensor import MXTensor

__all__ = [
    "LogProbs",
    "MXTensor",
    "Sample",
    "TopK",
    "cross_entropy",
    "devices",
    "experts",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "logsumexp",
    "quantize",
    "sample",
    "scaled_dot",
    "sharded",
    "softmax",
    "softmax_backward",
    "top_k_softmax",
]
__version__ = _native.version


def devices() -> list[str]:
    """The devices that this build can use here: "cpu", "cuda:0", ..."""
    return _native.devices()


# A pickle names what it holds by this, and must not name a private module.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__

_frameworks.load_with_packages()
