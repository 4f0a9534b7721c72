"""From floats to an MXTensor."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from softdot import _formats
from softdot._frameworks import framework_for
from softdot._frameworks.base import Framework
from softdot._ops.conversion import QUANTIZE, Options, measures
from softdot._record import Array
from softdot._tensor import MXTensor, read_tensor_scale

A = TypeVar("A")
ROUNDINGS = {"floor": 0, "rceil": 1, "even": 2}
LARGEST_FLOAT32 = (2 - 2**-23) * 2.0**127


def quantize(
    x: A,
    format: str,
    rounding: Literal["floor", "rceil", "even"] = "floor",
    *,
    layout: _formats.Layout = "packed",
    swizzled: bool = False,
    tensor_scale: A | float | None = None,
    block: Sequence[int | None] | None = None,
    out: MXTensor[A] | None = None,
) -> MXTensor[A]:
    """Quantises float32, float16 or bfloat16 along the last axis, to the same bytes everywhere.

    "floor" is the OCP rule for a block's scale, under which its largest values may saturate.
    "rceil" takes the smallest power of two at which none does, and "even" is torchao's rule between
    the two. `format`, `layout`, `swizzled` and `block` are as in MXTensor; "fp8" has blocks of 128
    by 128 unless `block` says otherwise. "nvfp4" finds one tensor scale for all of x, unless
    `tensor_scale` gives it.
    """
    name = _formats.format_name(format)
    code = _formats.format_code(name, layout, swizzled)
    choice = _formats.choose("rounding", rounding, ROUNDINGS)
    if out is not None and not isinstance(out, MXTensor):
        raise TypeError(f"out is a {type(out).__name__}, but must be an MXTensor")
    others = None if out is None else out.data, tensor_scale
    xp = framework_for(x, *others)
    values = xp.take_floats(x, "x", others, xp.float32)
    if block is not None or _formats.spelled(format) == "fp8":
        code = _formats.block_code(name, swizzled, block or (128, 128), tuple(values.shape))
    if isinstance(tensor_scale, numbers.Real) and not 2.0**-149 <= tensor_scale <= LARGEST_FLOAT32:  # type: ignore[operator]
        raise ValueError(f"tensor_scale is {tensor_scale}, but must be a positive float32")
    given = read_tensor_scale(xp, tensor_scale, name, values)
    k = values.shape[-1] if values.ndim else 1
    o = Options(code, k, choice, values.ndim if measures(code, given) else 0)
    if out is not None:
        if given is not None and tensor_scale is not out.tensor_scale:
            raise ValueError("with out, tensor_scale must be None or out.tensor_scale")
        write(xp, values, given, o, name, out)
        return out
    data, scales, found = xp.call(QUANTIZE, (values, given), o)
    parts = data, scales, given if found is None else found.reshape(())
    return MXTensor._from_parts(parts, name, _formats.spelled(layout), code, k, found is not None)


def write(
    xp: Framework, x: Array, given: Array, o: Options, format: str, out: MXTensor[Any]
) -> None:
    """`out` must be what the call would return without it."""
    data, scales, own = out._parts
    xp.own(data, "out")
    if out._code != o.q_format or out.shape != tuple(x.shape):
        raise ValueError(
            f"out is {out}, but must be {format} of shape {tuple(x.shape)},"
            " with the layout and swizzling that the arguments give"
        )
    if not o.measured_axes:
        xp.call(QUANTIZE, (x, given), o, (data, scales, None))
        return
    if own is None or math.prod(own.shape) != 1:
        raise ValueError("out.tensor_scale must be one number, for quantize to write")
    # A tensor scale that came from the caller, such as a calibrated one, is not ours to change.
    found = own if out._owns_tensor_scale else xp.empty(x, tuple(own.shape), xp.float32)
    xp.call(QUANTIZE, (x, None), o, (data, scales, found.reshape((1,) * x.ndim)))
    out._parts, out._owns_tensor_scale = (data, scales, found), True
