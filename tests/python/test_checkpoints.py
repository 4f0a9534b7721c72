"""Weights that other projects wrote, against those projects' own code."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from reference import ELEMENTS, check_product, decode, pack
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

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


def moved(q, device):
    def move(x):
        if isinstance(x, np.ndarray):
            x = torch.tensor(x.view(np.uint8))
        return None if x is None else x.to(device)

    scales = None if q.layout == "gguf" else move(q.scales)
    keywords = {"k": q.k, "layout": q.layout, "swizzled": q.swizzled}
    return softdot.MXTensor(
        move(q.data), scales, q.format, tensor_scale=move(q.tensor_scale), **keywords
    )


def check_reads(device, rng, q, values, rtol=0):
    q = q if device == "cpu" else moved(q, device)
    np.testing.assert_allclose(torch.as_tensor(q.dequantize()).cpu(), values, rtol=rtol, atol=0)
    for rows in 1, 5, 40:
        tokens = rng.normal(size=(rows, q.k)).astype(np.float32)
        own = torch.from_numpy(tokens).to(device) if torch.is_tensor(q.data) else tokens
        product = torch.as_tensor(softdot.scaled_dot(own, q)).cpu().numpy()
        check_product(product, tokens, np.asarray(values))


def just_past_a_power_of_two(x, format):
    """The blocks for which torchao's rceil may round its logarithm down."""
    amax = x.double().unflatten(-1, (-1, 32)).abs().amax(-1)
    mantissa, _ = torch.frexp(amax / float(ml_dtypes.finfo(ELEMENTS[format]).max))
    return ((mantissa > 0.5) & (mantissa < 0.5 + 2**-19)).repeat_interleave(32, -1)


def test_rceil_is_exact_where_torchaos_logarithm_rounds(device):
    x = torch.zeros(3, 32)
    x[:, 0] = 448 * 2.0**14 * torch.tensor([1, 1 + 2**-22, 1 + 2**-18])
    assert just_past_a_power_of_two(x, "e4m3")[:, 0].tolist() == [False, True, False]
    scales, _ = to_mx(x, TORCHAO["e4m3"], 32, ScaleCalculationMode.RCEIL)
    assert scales.view(torch.uint8).flatten().tolist() == [141, 141, 142]
    q = softdot.quantize(x.to(device), "e4m3", "rceil")
    assert q.scales.flatten().tolist() == [141, 142, 142]


@pytest.mark.parametrize("format", TORCHAO)
@pytest.mark.parametrize("rounding", ["floor", "rceil", "even"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantized_bytes_equal_torchaos(device, rng, format, rounding, dtype):
    x = weights(rng, 256, 2048).to(dtype)
    if rounding == "rceil":
        x = torch.where(just_past_a_power_of_two(x, format), 1.25 * x, x)
    scales, data = to_mx(x, TORCHAO[format], 32, ScaleCalculationMode(rounding))
    data = data.view(torch.uint8).numpy()
    fp6 = format in ("e3m2", "e2m3")
    x = x.to(device)
    q = moved(softdot.quantize(x, format, rounding), "cpu")
    np.testing.assert_array_equal(q.scales, scales.view(torch.uint8))
    np.testing.assert_array_equal(q.data, pack(data, format) if fp6 else data)
    q = softdot.quantize(x, format, rounding, layout="unpacked" if fp6 else "packed", swizzled=True)
    q = moved(q, "cpu")
    np.testing.assert_array_equal(q.scales.flatten(), to_blocked(scales.view(torch.uint8)))
    np.testing.assert_array_equal(q.data, data)


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
def test_pytorchs_dtypes_are_read_in_place(device, rng, tmp_path, format):
    scales, data = to_mx(weights(rng, 40, 96), TORCHAO[format], 32)
    values = to_dtype(data, scales, TORCHAO[format], 32, torch.float32)
    stored = through_a_file(tmp_path, data=data.view(TORCHAO[format]), scales=scales)
    assert stored["scales"].dtype == torch.float8_e8m0fnu
    q = softdot.MXTensor(stored["data"], stored["scales"], format)
    assert q.data.data_ptr() == stored["data"].data_ptr()
    assert q.scales.data_ptr() == stored["scales"].data_ptr()
    check_reads(device, rng, q, values)


def test_gpt_oss_experts(device, rng, tmp_path):
    scales, data = to_mx(weights(rng, 2, 24, 2880), torch.float4_e2m1fn_x2, 32)
    values = to_dtype(data, scales, torch.float4_e2m1fn_x2, 32, torch.float32)
    stored = through_a_file(
        tmp_path, blocks=data.view(torch.uint8).view(2, 24, 90, 16), scales=scales.view(torch.uint8)
    )
    q = softdot.MXTensor(stored["blocks"].flatten(-2), stored["scales"], "e2m1")
    assert q.data.data_ptr() == stored["blocks"].data_ptr()
    check_reads(device, rng, q, values)


def test_gguf_file(device, rng, tmp_path):
    mxfp4, x = gguf.GGMLQuantizationType.MXFP4, weights(rng, 2, 24, 2880).numpy()
    writer = gguf.GGUFWriter(tmp_path / "weights.gguf", "gpt-oss")
    writer.add_tensor("experts", gguf.quantize(x, mxfp4), raw_dtype=mxfp4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (stored,) = gguf.GGUFReader(tmp_path / "weights.gguf").tensors
    q = softdot.MXTensor(stored.data, None, "e2m1", layout="gguf")
    assert q.shape == x.shape and np.shares_memory(q.data, stored.data)
    check_reads(device, rng, q, gguf.dequantize(stored.data, mxfp4))
    ours = softdot.quantize(x, "e2m1", layout="gguf")
    np.testing.assert_array_equal(ours.scales, softdot.quantize(x, "e2m1").scales)
    np.testing.assert_array_equal(
        gguf.dequantize(ours.data, mxfp4), softdot.quantize(x, "e2m1").dequantize()
    )


@pytest.mark.parametrize("format", TORCHAO)
def test_swizzled_scales_and_unpacked_fp6(device, rng, tmp_path, format):
    scales, data = to_mx(weights(rng, 200, 160), TORCHAO[format], 32)
    values = to_dtype(data, scales, TORCHAO[format], 32, torch.float32)
    stored = through_a_file(tmp_path, data=data, scales=to_blocked(scales))
    layout = "unpacked" if format in ("e3m2", "e2m3") else "packed"
    q = softdot.MXTensor(stored["data"], stored["scales"], format, layout=layout, swizzled=True)
    assert q.data.data_ptr() == stored["data"].data_ptr()
    assert q.scales.data_ptr() == stored["scales"].data_ptr()
    check_reads(device, rng, q, values)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nvfp4(device, rng, tmp_path, dtype, swizzled):
    sizes = 2.0 ** rng.integers(-22, 0, (300, 65)).repeat(16, -1)
    x = torch.from_numpy(rng.normal(size=sizes.shape) * sizes).to(dtype)
    found = per_tensor_amax_to_scale(x.abs().max())
    for given, scale in (None, found), (found / 3, found / 3), (1.0, None):
        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled)
        own = given.to(device) if torch.is_tensor(given) else given
        ours = moved(
            softdot.quantize(x.to(device), "nvfp4", swizzled=swizzled, tensor_scale=own), "cpu"
        )
        assert ours.tensor_scale == (1 if scale is None else scale)
        # torchao has no subnormal block scales, and writes the least normal one, 8, instead.
        np.testing.assert_array_equal(
            torch.where(ours.scales > 0, ours.scales.clamp(min=8), 0).flatten(),
            theirs.scale.view(torch.uint8).flatten(),
        )
        normal = softdot.quantize(x, "nvfp4", tensor_scale=given).scales >= 8
        assert 0.1 < normal.float().mean() < 0.9
        normal = normal.repeat_interleave(8, -1)
        np.testing.assert_array_equal(ours.data[normal], theirs.qdata[normal])

        stored = through_a_file(tmp_path, data=theirs.qdata, scales=theirs.scale)
        q = softdot.MXTensor(
            stored["data"], stored["scales"], "nvfp4", swizzled=swizzled, tensor_scale=scale
        )
        assert q.scales.data_ptr() == stored["scales"].data_ptr()
        # torchao rounds twice, and softdot once.
        check_reads(device, rng, q, theirs.dequantize(torch.float32), rtol=2**-22)


def test_nvfp4_experts_have_their_own_tensor_scales(device, rng):
    x = torch.from_numpy(rng.normal(size=(3, 20, 64)) * [[[1]], [[100]], [[0.01]]]).float()
    scale = per_tensor_amax_to_scale(x.abs().amax((1, 2), keepdim=True))
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
    q = softdot.quantize(x, "nvfp4", tensor_scale=scale)
    np.testing.assert_array_equal(q.data, theirs.qdata)
    check_reads(device, rng, q, theirs.dequantize(torch.float32), rtol=2**-22)


@pytest.mark.parametrize("format", ["e3m2", "e2m3", "e2m1"])
def test_ml_dtypes_has_an_element_a_byte(device, rng, tmp_path, format):
    elements = rng.normal(size=(9, 70)).astype(ELEMENTS[format])
    scales = rng.integers(120, 130, (9, 3), np.uint8)
    elements.tofile(tmp_path / "elements")
    stored = np.memmap(tmp_path / "elements", elements.dtype, "r", shape=elements.shape)
    q = softdot.MXTensor(stored, scales, format)
    assert q.layout == "unpacked" and np.shares_memory(q.data, stored)
    powers = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, -1)[:, :70]
    check_reads(device, rng, q, elements.astype(np.float32) * powers)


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
