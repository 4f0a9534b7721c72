"""Softmax and MX block-scaled matrix products, on CPUs and CUDA GPUs.

Each function takes NumPy, PyTorch, JAX or CuPy arrays without a copy, runs where they live, and
returns the same kind. A bad argument raises ValueError or TypeError, and nothing is written.
"""

import numbers
from typing import Any, TypeVar

from softdot import _codes, _native, sharded
from softdot._dispatch import check_same, framework_for
from softdot._framework import Operand
from softdot._tensor import MXTensor, parts_to_write, tensor_scale_of

__all__ = [
    "MXTensor",
    "devices",
    "log_softmax",
    "quantize",
    "scaled_dot",
    "sharded",
    "softmax",
    "softmax_backward",
]
__version__ = _native.version

_A = TypeVar("_A")
_LARGEST_FLOAT32 = (2 - 2**-23) * 2.0**127


def softmax(
    x: _A,
    axis: int = -1,
    *,
    scale: float = 1.0,
    bias: _A | None = None,
    mask: _A | None = None,
    causal: bool = False,
    empty_rows: _codes.EmptyRows = "nan",
    reproducible: bool = False,
    dtype: object = None,
    out: _A | None = None,
) -> _A:
    """softmax(scale * x + bias) along `axis`.

    x is float32, float16, bfloat16 or float64. The result has x's dtype, unless x has 16 bits and
    `dtype` or `out` asks for float32. `out` may be x itself.

    `bias` and the boolean `mask` broadcast to x. A position counts as -inf where `mask` is False,
    and with `causal` where k > q + K - Q in [..., Q, K]. A row with nothing left is NaN, or 0 with
    empty_rows="zero". With `reproducible`, a row's bits depend only on its values and these
    arguments.
    """
    options = axis, scale, False, _codes.flags_of(causal, empty_rows, reproducible)
    y: _A = framework_for(x, "x", out, bias, mask).softmax(x, bias, mask, (), options, dtype, out)
    return y


def log_softmax(
    x: _A,
    axis: int = -1,
    *,
    scale: float = 1.0,
    bias: _A | None = None,
    mask: _A | None = None,
    causal: bool = False,
    empty_rows: _codes.EmptyRows = "nan",
    reproducible: bool = False,
    dtype: object = None,
    out: _A | None = None,
) -> _A:
    """The logarithm of `softmax`, with the same arguments."""
    options = axis, scale, True, _codes.flags_of(causal, empty_rows, reproducible)
    y: _A = framework_for(x, "x", out, bias, mask).softmax(x, bias, mask, (), options, dtype, out)
    return y


def softmax_backward(
    y: _A,
    dy: _A,
    axis: int = -1,
    *,
    scale: float = 1.0,
    log: bool = False,
    mask: _A | None = None,
    causal: bool = False,
    empty_rows: _codes.EmptyRows = "nan",
    out: _A | None = None,
) -> _A:
    """The gradient of x, from the output y of `softmax` (or `log_softmax`) and y's gradient.

    It is 0 at masked positions, and with empty_rows="zero" in an empty row. PyTorch's autograd and
    jax.grad call this by themselves. `out` may be y or dy.
    """
    framework = framework_for(y, "y", out, mask=mask)
    check_same(framework, dy, "dy")
    options = axis, scale, bool(log), _codes.flags_of(causal, empty_rows, False)
    dx: _A = framework.backward(y, dy, mask, (), options, out)
    return dx


def quantize(
    x: _A,
    format: _codes.Format,
    rounding: _codes.Rounding = "floor",
    *,
    layout: _codes.Layout = "packed",
    swizzled: bool = False,
    tensor_scale: _A | float | None = None,
    out: MXTensor[_A] | None = None,
) -> MXTensor[_A]:
    """Quantises float32, float16 or bfloat16 along the last axis, to the same bytes everywhere.

    "floor" is the OCP rule for a block's scale, under which its largest values may saturate.
    "rceil" takes the smallest power of two at which none does. `layout` and `swizzled` are as in
    MXTensor. "nvfp4" finds one tensor scale for all of x, unless `tensor_scale` gives it.
    """
    array: Any = x
    code = _codes.format_code(format, layout, swizzled)
    choice = _codes.choose("rounding", rounding, _codes.ROUNDINGS)
    if out is not None and not isinstance(out, MXTensor):
        raise TypeError(f"out is a {type(out).__name__}, but must be an MXTensor")
    framework = framework_for(x, "x", None if out is None else out.data)
    if (
        isinstance(tensor_scale, numbers.Real)
        and not 2.0**-149 <= float(tensor_scale) <= _LARGEST_FLOAT32
    ):
        raise ValueError(f"tensor_scale is {tensor_scale}, but must be a positive float32")
    kept = tensor_scale_of(framework, tensor_scale, format, x)
    if out is not None:
        framework.quantize(
            x, kept, code, choice, parts_to_write(out, format, code, array.shape, kept)
        )
        return out
    data, scales, found = framework.quantize(x, kept, code, choice, (None, None, None))
    operand = Operand(data, scales, found if kept is None else kept, code, array.shape[-1])
    return MXTensor._unchecked(operand, format, layout)


def _operand(x: object) -> Operand:
    return x._operand if isinstance(x, MXTensor) else Operand(x, None, None, 0, 0)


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
