"""PyTorch in float64 and ml_dtypes as references, with the bounds of docs/numerics.md."""

import ml_dtypes
import numpy as np
import torch

ELEMENTS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
BITS = {"e4m3": 8, "e5m2": 8, "e3m2": 6, "e2m3": 6, "e2m1": 4, "int8": 8}


def assert_within(actual, exact, units):
    """`units` counts roundings of the type that did the computing; a 16-bit result has one more."""
    compute = np.finfo(np.float64 if actual.dtype == np.float64 else np.float32)
    bound = units * float(compute.eps) / 2 + float(compute.tiny)
    if actual.itemsize == 2:
        own = ml_dtypes.finfo(actual.dtype)
        bound += (
            np.maximum((abs(exact) + bound) * float(own.eps), float(own.smallest_subnormal)) / 2
        )
    assert actual.shape == exact.shape
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual.astype(np.float64)[~finite], exact[~finite])
    excess = abs(actual.astype(np.float64)[finite] - exact[finite]) / bound[finite]
    assert (excess <= 1).all(), f"an element is at {excess.max():.3g} times its bound"


def check_softmax(y, x, axis=-1, scale=1.0, log=False):
    x = x.astype(np.float64)
    d = scale * (x - x.max(axis, keepdims=True))
    exact = (torch.log_softmax if log else torch.softmax)(torch.from_numpy(d), axis).numpy()
    if y.dtype == np.float64:  # PyTorch's own sum can be further off than this type's bound
        wide = d.astype(np.longdouble)
        logarithm = wide - np.log(np.exp(wide).sum(axis, keepdims=True))
        exact = (logarithm if log else np.exp(logarithm)).astype(np.float64)
    d = np.where(d == -np.inf, 0, d)
    assert_within(y, exact, 16 * np.maximum(1, abs(exact)) if log else (16 + 4 * abs(d)) * exact)


def logits(x, scale=1.0, bias=None, mask=None, causal=False):
    """In float64, but rounded to float32 after a bias. `scale` should be exact in float32."""
    z = scale * x.astype(np.float64)
    if bias is not None:
        z = (z + bias.astype(np.float64)).astype(np.result_type(x.dtype, np.float32))
    if causal:
        queries, keys = x.shape[-2:]
        z = np.where(np.tri(queries, keys, keys - queries, bool), z, -np.inf)
    return z if mask is None else np.where(mask, z, -np.inf)


def check_backward(dx, y, dy, axis=-1, scale=1.0, log=False, kept=True):
    y, dy = y.astype(np.float64), dy.astype(np.float64)
    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    exact = backward(torch.from_numpy(dy), torch.from_numpy(y), axis, torch.float64).numpy()
    if log:
        weight = (16 + 4 * abs(np.maximum(y, -1e4))) * np.exp(y)
        units = 16 * abs(dy) + weight * abs(dy).sum(axis, keepdims=True)
    else:
        units = 16 * y * (abs(dy) + abs(y * dy).sum(axis, keepdims=True))
    assert_within(dx, np.where(kept, scale * exact, 0), np.where(kept, scale * units, 0))


def check_product(c, a, b):
    a, b = (torch.from_numpy(x.astype(np.float64)) for x in (a, b))
    assert_within(c, (a @ b.mT).numpy(), (a.shape[-1] + 8) * (a.abs() @ b.abs().mT).numpy())


def pack(codes, format):
    bits = np.unpackbits(codes[..., None], axis=-1, count=BITS[format], bitorder="little")
    return np.packbits(bits.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def decode(codes, scales, format):
    with np.errstate(invalid="ignore"):
        elements = codes.view(np.int8) / 64 if format == "int8" else codes.view(ELEMENTS[format])
        factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float64).repeat(32, -1)
        return elements.astype(np.float64) * factors[..., : codes.shape[-1]]


def encode(x, format, rounding="floor"):
    """The codes and scale bytes of finite values."""
    largest = 127 / 64 if format == "int8" else float(ml_dtypes.finfo(ELEMENTS[format]).max)
    x = x.astype(np.float64)
    amax = np.maximum.reduceat(abs(x), np.arange(0, x.shape[-1], 32), axis=-1)
    exponent = np.frexp(amax)[1] - np.frexp(largest)[1]
    if rounding == "rceil":
        exponent += amax > np.ldexp(largest, exponent)
    exponent = np.where(amax == 0, -127, exponent).clip(-127, 127)
    scaled = np.ldexp(x, -exponent.repeat(32, -1)[..., : x.shape[-1]]).clip(-largest, largest)
    if format == "int8":
        codes = np.rint(scaled * 64).astype(np.int8)
    else:
        codes = scaled.astype(np.float32).astype(ELEMENTS[format])
    return codes.view(np.uint8), (exponent + 127).astype(np.uint8)
