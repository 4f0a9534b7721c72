"""Softmax and MX block-scaled matrix products, on CPUs and CUDA GPUs.

Each function takes NumPy, PyTorch, JAX or CuPy arrays without a copy, runs where they live, and
returns the same kind. A bad argument raises ValueError or TypeError, and nothing is written.
"""

from typing import Any, TypeVar

from softdot import _codes, _native
from softdot._dispatch import check_same, framework_for
from softdot._framework import Operand
from softdot._tensor import MXTensor

__all__ = [
    "MXTensor",
    "devices",
    "log_softmax",
    "quantize",
    "scaled_dot",
    "softmax",
    "softmax_backward",
]
__version__ = _native.version

_A = TypeVar("_A")


def softmax(
    x: _A, axis: int = -1, *, scale: float = 1.0, dtype: object = None, out: _A | None = None
) -> _A:
    """softmax(scale * x) along one axis.

    x is float32, float16, bfloat16 or float64. The result has x's dtype, unless x has 16 bits and
    `dtype` or `out` asks for float32. `out` may be x itself.
    """
    y: _A = framework_for(x, "x", out).softmax(x, axis, scale, False, dtype, out)
    return y


def log_softmax(
    x: _A, axis: int = -1, *, scale: float = 1.0, dtype: object = None, out: _A | None = None
) -> _A:
    """The logarithm of `softmax`, with the same arguments."""
    y: _A = framework_for(x, "x", out).softmax(x, axis, scale, True, dtype, out)
    return y


def softmax_backward(
    y: _A, dy: _A, axis: int = -1, *, scale: float = 1.0, log: bool = False, out: _A | None = None
) -> _A:
    """The gradient of x, from the output y of `softmax` (or `log_softmax`) and its gradient dy.

    PyTorch's autograd and jax.grad call this by themselves. `out` may be y or dy.
    """
    framework = framework_for(y, "y", out)
    check_same(framework, dy, "dy")
    dx: _A = framework.backward(y, dy, axis, scale, bool(log), out)
    return dx


def quantize(
    x: _A,
    format: _codes.Format,
    rounding: _codes.Rounding = "floor",
    *,
    out: MXTensor[_A] | None = None,
) -> MXTensor[_A]:
    """Quantises float32, float16 or bfloat16 along the last axis, to the same bytes everywhere.

    "floor" is the OCP rule for a block's scale, under which its largest values may saturate.
    "rceil" takes the smallest power of two at which none does.
    """
    array: Any = x
    code = _codes.choose("format", format, _codes.FORMATS)
    if out is not None and not isinstance(out, MXTensor):
        raise TypeError(f"out is a {type(out).__name__}, but must be an MXTensor")
    framework = framework_for(x, "x", None if out is None else out.data)
    if out is not None and (out.format != format or out.shape != tuple(array.shape)):
        raise ValueError(f"out is {out}, but must be {format} of shape {tuple(array.shape)}")
    data, scales = framework.quantize(
        x,
        code,
        _codes.choose("rounding", rounding, _codes.ROUNDINGS),
        (None, None) if out is None else (out.data, out.scales),
    )
    return MXTensor._unchecked(data, scales, format, array.shape[-1]) if out is None else out


def _operand(x: object) -> Operand:
    return x._operand() if isinstance(x, MXTensor) else Operand(x, None, 0, 0)


def scaled_dot(
    a: MXTensor[_A] | _A,
    b: MXTensor[_A] | _A,
    *,
    precision: _codes.Precision = "exact",
    dtype: object = None,
    out: _A | None = None,
) -> _A:
    """a[..., M, K] times the transpose of b[..., N, K]; the leading axes broadcast.

    Each operand is an MXTensor, or float32, float16 or bfloat16. The result is float32 unless
    `dtype` or `out` asks for 16 bits. "exact" rounds no operand and sums in float32; "fast" allows
    a relative error of 5e-4 where that is faster.
    """
    left, right = _operand(a), _operand(b)
    framework = framework_for(left.data, "a", out)
    check_same(framework, right.data, "b")
    code = _codes.choose("precision", precision, _codes.PRECISIONS)
    c: _A = framework.scaled_dot(left, right, code, dtype, out)
    return c


def devices() -> list[str]:
    """The devices that this build can use here: "cpu", "cuda:0", ..."""
    return _native.devices()
