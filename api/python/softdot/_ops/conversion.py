"""The records of quantising and dequantising. MXTensor is built on them."""

from typing import Any, NamedTuple

from softdot._formats import FP8, NVFP4, dtype_of, quantized_shapes, ties_rows
from softdot._frameworks.base import Framework
from softdot._record import Arrays, Axes, Op

PARTS = "q", "q_scales", "q_tensor_scale"


class Options(NamedTuple):
    q_format: int
    q_k: int
    rounding: int = 0
    measured_axes: int = 0  # the last axes of x, over which quantising finds one tensor scale
    dtype: Any = None  # of the values that dequantising writes


def measures(code: int, tensor_scale: object) -> bool:
    """Whether quantising has to find a tensor scale."""
    return tensor_scale is None and dtype_of(code) == NVFP4


def quantize_results(xp: Framework, arrays: Arrays, o: Options) -> Arrays:
    x, measured = arrays[0], o.measured_axes
    data, scales = quantized_shapes(x.shape, o.q_format)
    return (
        xp.empty(x, data, xp.uint8),
        None
        if scales is None
        else xp.empty(x, scales, xp.float32 if dtype_of(o.q_format) == FP8 else xp.uint8),
        xp.empty(x, (*x.shape[:-measured], *[1] * measured), xp.float32) if measured else None,
    )


def whole_blocks(o: Options) -> Axes:
    """Some scales tie rows together too, and a measured tensor scale all of its elements."""
    return Axes(range(-max(2 if ties_rows(o.q_format) else 1, o.measured_axes), 0))


QUANTIZE = Op(
    "quantize",
    inputs=("x", "given_tensor_scale"),
    outputs=PARTS,
    options=Options,
    results=quantize_results,
    axes=whole_blocks,
    mapped=lambda names: ("x",),
)

DEQUANTIZE = Op(
    "dequantize",
    title="MXTensor.dequantize",
    inputs=PARTS,
    outputs=("x",),
    options=Options,
    results=lambda xp, q, o: (xp.empty(q[0], (*q[0].shape[:-1], o.q_k), o.dtype),),
    axes=whole_blocks,
    mapped=lambda names: PARTS[:2],
)
