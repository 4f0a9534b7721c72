"""Weights that other projects wrote, against those projects' own code."""

import ml_dtypes
import numpy as np
import pytest
import torch
from reference import ELEMENTS, check_product, decode, pack
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import softdot

TORCHAO = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e3m2": "fp6_e3m2",
    "e2m3": "fp6_e2m3",
    "e2m1": torch.float4_e2m1fn_x2,
}


def weights(rng, *shape):
    """Blocks of very different sizes."""
    sizes = 2.0 ** rng.integers(-30, 30, (*shape[:-1], shape[-1] // 32)).repeat(32, -1)
    return torch.from_numpy(rng.normal(size=shape) * sizes).float()


def through_a_file(folder, **tensors):
    save_file(tensors, folder / "weights.safetensors")
    return load_file(folder / "weights.safetensors")


@pytest.mark.parametrize("format", TORCHAO)
@pytest.mark.parametrize("rounding", ["floor", "rceil"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantized_bytes_equal_torchaos(rng, format, rounding, dtype):
    x = weights(rng, 256, 2048).to(dtype)
    scales, data = to_mx(x, TORCHAO[format], 32, ScaleCalculationMode(rounding))
    data = data.view(torch.uint8).numpy()
    q = softdot.quantize(x, format, rounding)
    np.testing.assert_array_equal(q.scales, scales.view(torch.uint8))
    np.testing.assert_array_equal(
        q.data, pack(data, format) if format in ("e3m2", "e2m3") else data
    )


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
def test_pytorchs_dtypes_are_read_in_place(rng, tmp_path, format):
    scales, data = to_mx(weights(rng, 40, 96), TORCHAO[format], 32)
    values = to_dtype(data, scales, TORCHAO[format], 32, torch.float32)
    stored = through_a_file(tmp_path, data=data.view(TORCHAO[format]), scales=scales)
    assert stored["scales"].dtype == torch.float8_e8m0fnu
    q = softdot.MXTensor(stored["data"], stored["scales"], format)
    assert q.data.data_ptr() == stored["data"].data_ptr()
    assert q.scales.data_ptr() == stored["scales"].data_ptr()
    torch.testing.assert_close(q.dequantize(), values, rtol=0, atol=0)


def test_gpt_oss_experts(rng, tmp_path):
    scales, data = to_mx(weights(rng, 2, 24, 2880), torch.float4_e2m1fn_x2, 32)
    values = to_dtype(data, scales, torch.float4_e2m1fn_x2, 32, torch.float32)
    stored = through_a_file(
        tmp_path, blocks=data.view(torch.uint8).view(2, 24, 90, 16), scales=scales.view(torch.uint8)
    )
    q = softdot.MXTensor(stored["blocks"].flatten(-2), stored["scales"], "e2m1")
    assert q.data.data_ptr() == stored["blocks"].data_ptr()
    tokens = rng.normal(size=(2, 3, 2880)).astype(np.float32)
    check_product(softdot.scaled_dot(torch.from_numpy(tokens), q).numpy(), tokens, values.numpy())


def test_ml_dtypes_arrays(rng):
    codes, scales = (
        rng.integers(0, 0x7C, (64, 5), np.uint8).T,
        rng.integers(120, 130, (5, 2), np.uint8),
    )
    q = softdot.MXTensor(
        codes.view(ELEMENTS["e5m2"]), scales.view(ml_dtypes.float8_e8m0fnu), "e5m2"
    )
    assert np.shares_memory(q.data, codes)
    np.testing.assert_array_equal(q.dequantize(), decode(codes, scales, "e5m2"))


def test_a_dtype_of_another_format():
    data, scales = torch.zeros(2, 32, dtype=torch.float8_e5m2), torch.zeros(2, 1, dtype=torch.uint8)
    with pytest.raises(TypeError, match="must be uint8 or float8_e4m3fn"):
        softdot.MXTensor(data, scales, "e4m3")
    with pytest.raises(TypeError, match="must be uint8 or float8_e8m0fnu"):
        softdot.MXTensor(data, scales.view(torch.float8_e4m3fn), "e5m2")
