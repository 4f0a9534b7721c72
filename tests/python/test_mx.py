import pickle

import numpy as np
import pytest
from arrays import BF16
from reference import BITS, check_product, decode, encode, pack

import softdot


@pytest.mark.parametrize("format", BITS)
def test_every_code_under_every_scale(kind, format):
    codes = np.tile(np.arange(256) % 2 ** BITS[format], (256, 1)).astype(np.uint8)
    scales = np.arange(256, dtype=np.uint8).repeat(8).reshape(256, 8)
    q = softdot.MXTensor(kind.to(pack(codes, format)), kind.to(scales), format)
    with np.errstate(over="ignore"):
        expected = decode(codes, scales, format).astype(np.float32)
    assert q.shape == (256, 256)
    np.testing.assert_array_equal(kind.back(q.dequantize()), expected, strict=True)


@pytest.mark.parametrize("rounding", ["floor", "rceil"])
@pytest.mark.parametrize("format", BITS)
def test_quantized_bytes(kind, rng, format, rounding):
    # bfloat16 values land on ties often.
    wide = rng.normal(size=(3, 60, 101)) * 2.0 ** rng.integers(-135, 120, (3, 60, 1))
    for x in wide.astype(np.float32), wide.astype(BF16):
        q = softdot.quantize(kind.to(x), format, rounding)
        codes, scales = encode(x, format, rounding)
        assert (q.shape, q.format, q.k) == (x.shape, format, 101)
        np.testing.assert_array_equal(kind.back(q.scales), scales, strict=True)
        np.testing.assert_array_equal(kind.back(q.data), pack(codes, format), strict=True)


def test_conversions_into_existing_arrays(kind, rng):
    x = rng.normal(size=(5, 70)).astype(np.float32)
    q, values = softdot.quantize(kind.to(x * 0), "e3m2"), kind.to(np.zeros((5, 70), BF16))
    with pytest.raises(ValueError, match=r"must be e2m3 of shape \(5, 70\)"):
        softdot.quantize(kind.to(x), "e2m3", out=q)
    with pytest.raises(ValueError, match=r"must be e3m2 of shape \(5, 69\)"):
        softdot.quantize(kind.to(x[:, 1:]), "e3m2", out=q)
    with pytest.raises(TypeError, match="must be an MXTensor"):
        softdot.quantize(kind.to(x), "e3m2", out=values)
    if not kind.writable:
        with pytest.raises(TypeError, match="cannot be written"):
            softdot.quantize(kind.to(x), "e3m2", out=q)
        with pytest.raises(TypeError, match="cannot be written"):
            q.dequantize(out=values)
        return
    assert softdot.quantize(kind.to(x), "e3m2", out=q) is q
    assert q.dequantize(out=values) is values
    np.testing.assert_array_equal(kind.back(values), decode(*encode(x, "e3m2"), "e3m2"))


def operand(kind, rng, shape, format):
    """An operand, and its values."""
    x = rng.normal(size=shape).astype(np.float32 if format in BITS else np.dtype(format))
    if format not in BITS:
        return kind.to(x), x
    return softdot.quantize(kind.to(x), format), decode(*encode(x, format), format)


@pytest.mark.parametrize("b_format", [*BITS, "bfloat16"])
@pytest.mark.parametrize("a_format", ["e4m3", "float32", "float16"])
def test_products(kind, rng, a_format, b_format):
    a, a_values = operand(kind, rng, (19, 203), a_format)
    b, b_values = operand(kind, rng, (70, 203), b_format)
    c = kind.back(softdot.scaled_dot(a, b))
    assert c.dtype == np.float32
    check_product(c, a_values, b_values)


@pytest.mark.parametrize(("left", "right"), [((2, 1), (3,)), ((4,), ()), ((), (2,))])
def test_batches_broadcast(kind, rng, left, right):
    a, a_values = operand(kind, rng, (*left, 5, 64), "bfloat16")
    b, b_values = operand(kind, rng, (*right, 9, 64), "e2m1")
    c = kind.back(softdot.scaled_dot(a, b, dtype="bfloat16"))
    assert c.dtype == BF16
    check_product(c, a_values, b_values)


def test_weights_stored_k_by_n(kind, rng):
    a, a_values = operand(kind, rng, (20, 128), "float32")
    codes, scales = encode(rng.normal(size=(48, 128)), "e2m1")
    stored = kind.to(np.ascontiguousarray(pack(codes, "e2m1").T))
    b = softdot.MXTensor(stored.T, kind.to(scales), "e2m1")
    out = kind.to(np.zeros((20, 48), np.float32)) if kind.writable else None
    c = softdot.scaled_dot(a, b, out=out)
    assert out is None or c is out
    check_product(kind.back(c), a_values, decode(codes, scales, "e2m1"))


def test_pickle(rng):
    q = softdot.quantize(rng.normal(size=(2, 7)).astype(np.float32), "e2m1")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())
