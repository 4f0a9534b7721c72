"""What people type, beside the clean form that it stands for."""

import numpy as np
import pytest
import torch
from arrays import BF16, Jax
from reference import check_product, check_softmax

import softdot


@pytest.fixture
def x(rng):
    return rng.normal(size=(3, 4, 64)).astype(np.float32)


@pytest.mark.parametrize("function", [softdot.softmax, softdot.log_softmax, softdot.logsumexp])
def test_dim(kind, x, function):
    x = kind.to(x)
    np.testing.assert_array_equal(
        kind.back(function(x, dim=1)), kind.back(function(x, np.int64(-2)))
    )
    with pytest.raises(TypeError, match="axis is 0 and dim is 1"):
        function(x, 0, dim=1)


def test_no_axes(kind):
    x = kind.to(np.array(3, np.float32))
    results = softdot.softmax(x), softdot.log_softmax(x, 0), softdot.logsumexp(x, keepdims=True)
    assert [kind.back(y).tolist() for y in results] == [1, 0, 3]
    assert kind.back(softdot.softmax_backward(results[0], x)).tolist() == 0
    if kind.writable:
        assert softdot.softmax(x, out=x) is x
        assert kind.back(x).tolist() == 1


@pytest.mark.parametrize("library", [np, torch])
def test_an_array_that_starts_at_any_byte(library, x):
    """As the tensors of many safetensors files do."""
    memory = memoryview(bytearray(b"1" + x.tobytes()))[1:]
    odd = library.frombuffer(memory, dtype=library.float32).reshape(x.shape)
    clean = library.asarray(x)
    for function in softdot.softmax, lambda x: softdot.scaled_dot(x, x, bias=x[0, 0, :4]):
        np.testing.assert_array_equal(function(odd), function(clean))


def test_lists_and_numbers(kind):
    assert softdot.softmax([[1, 1], [0, -np.inf]]).tolist() == [[0.5, 0.5], [1, 0]]
    assert softdot.softmax(np.float32(2)).tolist() == softdot.softmax(2).tolist() == 1
    assert softdot.scaled_dot([1, 2], softdot.quantize([[3, 4]], "mxfp4"), bias=1).tolist() == [12]
    x = kind.to(np.zeros((2, 3), np.float32))
    y = softdot.softmax(
        x, mask=[True, True, False], bias=[0, np.log(2), 0], scale=[[1], [2]], sink=0
    )
    np.testing.assert_allclose(kind.back(y), [[0.25, 0.5, 0]] * 2, 1e-6)
    y = softdot.softmax([0, 1], scale=kind.to(np.array(np.log(3))))
    np.testing.assert_allclose(kind.back(y), [0.25, 0.75], 1e-6)
    with pytest.raises(TypeError, match="pass an additive mask as bias"):
        softdot.softmax(x, mask=[0.0, -np.inf, 0.0])


def test_a_list_lies_with_the_other_arrays():
    assert softdot.softmax([0, 1], bias=torch.empty(2, dtype=torch.float64, device="meta")).is_meta


def test_vectors(kind, x):
    a, q = x[0, 0], softdot.quantize(kind.to(x), "e4m3")
    values, bias = kind.back(q.dequantize()), np.arange(4, dtype=np.float32)
    for c in softdot.scaled_dot(kind.to(a), q), softdot.scaled_dot(q, kind.to(a)):
        check_product(kind.back(c)[:, None], a[None], values)
        assert c.shape == (3, 4)
    for pair in (kind.to(0 * a), q), (q, kind.to(0 * a)):
        assert (kind.back(softdot.scaled_dot(*pair, bias=kind.to(bias))) == bias).all()
    c = kind.back(softdot.scaled_dot(kind.to(a), q[1, 2]))
    check_product(c[None, None], a[None], values[1, 2:3])
    if kind.writable:
        out = kind.to(np.zeros((3, 4), np.float32))
        assert softdot.scaled_dot(kind.to(a), q, out=out) is out
        check_product(kind.back(out)[:, None], a[None], values)


@pytest.mark.parametrize("given", [np.float16, BF16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(np.float64, np.float64), ("FP32", np.float32), ("bf16", BF16), ("half", np.float16)],
)
def test_any_float_dtype(kind, x, given, name, dtype):
    x = x.astype(given)
    y = kind.back(softdot.softmax(kind.to(x), bias=kind.to(0 * x), dtype=name))
    assert y.dtype == dtype
    check_softmax(y, x)


def test_logsumexp_over_several_axes(kind, x):
    exact = np.log(np.exp(x.astype(np.float64)).sum((0, 2), keepdims=True) + np.e)
    kept = softdot.logsumexp(kind.to(x), (0, -1), sink=1, keepdim=True)
    np.testing.assert_allclose(kind.back(kept), exact, 1e-6)
    out = kind.to(np.zeros(4, np.float32)) if kind.writable else None
    dropped = softdot.logsumexp(kind.to(x), dim=[2, 0], sink=1, out=out)
    np.testing.assert_array_equal(kind.back(dropped), kind.back(kept).ravel())
    with pytest.raises(ValueError, match="none twice"):
        softdot.logsumexp(kind.to(x), (2, -1))


def test_numpy_beside_jax(device, x):
    on, mask = Jax(device), np.arange(64) < 2
    y = on.back(softdot.softmax(on.to(0 * x), mask=mask, bias=np.zeros(64, np.float32)))
    assert (y == mask / 2).all()
    q = softdot.quantize(x[0], "mxfp4")
    check_product(on.back(softdot.scaled_dot(q, on.to(x))), q.dequantize(), x)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("mxfp4", "e2m1"),
        ("MXFP8", "e4m3"),
        ("NVFP4", "nvfp4"),
        ("mxfp8_e5m2", "e5m2"),
        ("MXFP6-E3M2", "e3m2"),
        ("float8_e4m3fn", "e4m3"),
        ("mxint8", "int8"),
        (" E2M3 ", "e2m3"),
    ],
)
def test_names_of_formats(x, name, format):
    q = softdot.quantize(x, name, "Floor", layout="PACKED")
    assert (q.format, q.layout) == (format, "packed")
    assert softdot.MXTensor(q.data, q.scales, name).format == format
    np.testing.assert_array_equal(q.data, softdot.quantize(x, format).data)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.bool_, np.complex64])
@pytest.mark.parametrize("function", [softdot.softmax, softdot.logsumexp])
def test_logits_must_be_real_floats(kind, function, dtype):
    with pytest.raises(
        TypeError, match=f"x has dtype .*{np.dtype(dtype)}, but must be one of float32"
    ):
        function(kind.to(np.ones(3, dtype)), dtype="float64")


def test_lists_of_what_is_no_number():
    for bad in [1j], ["1"], [None]:
        with pytest.raises(TypeError, match=r"x holds a .*, but must hold real"):
            softdot.softmax(bad)
    with pytest.raises(TypeError, match="bias holds a complex"):
        softdot.softmax(torch.ones(1), bias=[1j])
