"""ONNX's node test data (Apache-2.0), from the folder that SOFTDOT_ONNX_DATA names."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from reference import BITS, ELEMENTS, assert_within, pack

import softdot

DATA = Path(os.environ.get("SOFTDOT_ONNX_DATA", "/nonexistent"))
CASTS = {"FLOAT8E4M3FN": "e4m3", "FLOAT8E5M2": "e5m2", "FLOAT4E2M1": "e2m1"}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="SOFTDOT_ONNX_DATA names no folder")


def load(name):
    folder = DATA / name / "test_data_set_0"
    tensors = (onnx.load_tensor(folder / f"{part}_0.pb") for part in ("input", "output"))
    return [onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors]


def test_softmax(kind):
    names = sorted(path.name for path in DATA.glob("test_*softmax_*"))
    assert names
    for name in names:
        (node,) = onnx.load(DATA / name / "model.onnx").graph.node
        axis = next((a.i for a in node.attribute if a.name == "axis"), -1)
        log = node.op_type == "LogSoftmax"
        x, expected = load(name)
        y = kind.back((softdot.log_softmax if log else softdot.softmax)(kind.to(x), axis))
        # The expected values were computed in float32 too, so each side has its bound.
        d = x - x.max(axis, keepdims=True)
        units = 16 * np.maximum(1, abs(expected)) if log else (16 + 4 * abs(d)) * expected
        assert_within(y, expected.astype(np.float64), 2 * units.astype(np.float64))


@pytest.mark.parametrize("name", CASTS)
def test_decoding(kind, name):
    codes, expected = load(f"test_cast_{name}_to_FLOAT")
    data = pack(codes.view(np.uint8).reshape(-1, 1), CASTS[name])
    q = softdot.MXTensor(kind.to(data), kind.to(np.full_like(data, 127)), CASTS[name], k=1)
    np.testing.assert_array_equal(kind.back(q.dequantize()).ravel(), expected.ravel())


@pytest.mark.parametrize("name", CASTS)
def test_encoding(kind, name):
    """ONNX casts with no scale, so each value shares a block with one that pins the scale to 1.

    A value past twice that would raise the scale instead of saturating, and one that is not finite
    marks the scale, where ONNX changes the element.
    """
    x, expected = (array.ravel() for array in load(f"test_cast_FLOAT_to_{name}"))
    format = CASTS[name]
    largest = float(ml_dtypes.finfo(ELEMENTS[format]).max)
    limit = np.nextafter(np.float32(2 ** np.frexp(largest)[1]), np.float32(0))
    finite = np.isfinite(x)
    blocks = np.stack([np.where(finite, x.clip(-limit, limit), x), np.full_like(x, largest)], -1)
    q = softdot.quantize(kind.to(blocks), format)
    np.testing.assert_array_equal(kind.back(q.scales).ravel(), np.where(finite, 127, 255))
    codes = kind.back(q.data)[:, 0] & (2 ** BITS[format] - 1)
    np.testing.assert_array_equal(codes[finite], expected.view(np.uint8)[finite])


def test_scales(kind):
    scales, expected = load("test_cast_e8m0_FLOAT8E8M0_to_FLOAT")
    scales = scales.view(np.uint8).reshape(-1, 1)
    ones = softdot.MXTensor(kind.to(np.full_like(scales, 0x38)), kind.to(scales), "e4m3")
    np.testing.assert_array_equal(kind.back(ones.dequantize()).ravel(), expected.ravel())
