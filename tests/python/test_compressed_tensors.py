"""softdot.hf on checkpoints that compressed-tensors itself wrote, against its own rounding."""

import pytest
from compressed_tensors import ModelCompressor, quantization, transform
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from test_hf import MODELS, close, logits, random_model, rewrite
from torch.nn.functional import pad

import softdot.hf


@pytest.fixture(autouse=True)
def whole_groups(monkeypatch):
    """The writer needs rows that its groups divide."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
    monkeypatch.setitem(MODELS, "llama", MODELS["llama"] | sizes)


def fp8(targets="Linear", **weights):
    weights = quantization.QuantizationArgs(num_bits=8, type="float", **weights)
    return quantization.QuantizationScheme(targets=[targets], weights=weights)


def preset(name, targets="Linear"):
    return quantization.preset_name_to_scheme(name, [targets])


def calibrate(layer):
    """Sets the scales, and returns the weight as it will be rounded."""
    args, x = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = args.block_structure or (
        len(x) if args.strategy == "tensor" else 1,
        args.group_size or x.shape[1],
    )
    blocks = pad(x, (0, -x.shape[1] % columns, 0, -len(x) % rows))
    blocks = blocks.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    whole = None
    if args.strategy == "tensor_group":
        whole = layer.weight_global_scale.data.copy_(generate_gparam(x.min(), x.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    layer.weight_scale.data.copy_(scales.reshape(layer.weight_scale.shape))
    return fake_quantize(x, layer.weight_scale, zeros, args, global_scale=whole)


def write(folder, *schemes, rotations=()):
    """Returns the decoded model."""
    model, decoded = random_model("llama"), random_model("llama")
    if rotations:
        scheme = transform.TransformScheme(type="hadamard", apply=rotations, head_dim=64)
        transform.apply_transform_config(
            model, transform.TransformConfig(config_groups={"r": scheme})
        )
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            decoded.get_submodule(name).weight.data.copy_(calibrate(layer))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return decoded


READABLE = {
    **{
        name: [preset(name)]
        for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP6A16", "MXFP8")
    },
    "groups of 64": [fp8(strategy="group", group_size=64)],
    "blocks of 32 x 64": [fp8(strategy="block", block_structure=[32, 64])],
    "mixed": [
        fp8("re:.*q_proj", strategy="block", block_structure=[64, 64]),
        fp8("re:.*k_proj", strategy="group", group_size=32),
        preset("FP8_BLOCK", "re:.*v_proj"),
        preset("FP8_DYNAMIC", "re:.*up_proj"),
        preset("NVFP4", "re:.*down_proj"),
    ],
}


@pytest.mark.parametrize("name", READABLE)
def test_it_loads_as_it_is(device, name, tmp_path):
    exact = logits(write(tmp_path, *READABLE[name]))
    close(logits(softdot.hf.from_pretrained(tmp_path, device_map=device)), exact)


def test_a_block_may_be_written_as_text(tmp_path):
    exact = logits(write(tmp_path, fp8(strategy="block", block_structure=[32, 64])))
    groups = {"group_0": {"weights": {"num_bits": 8, "block_structure": "32x64"}}}
    rewrite(tmp_path, dict, {"quant_method": "compressed-tensors", "config_groups": groups})
    close(logits(softdot.hf.from_pretrained(tmp_path)), exact)


def test_other_blocks_are_not_taken_for_those_of_128(monkeypatch, tmp_path):
    """A row of 192 has two scales in blocks of 96, and in blocks of 128 too."""
    monkeypatch.setitem(MODELS, "llama", MODELS["llama"] | {"hidden_size": 192})
    write(tmp_path, fp8("re:.*up_proj", strategy="group", group_size=96))
    with pytest.raises(ValueError, match=r"blocks of \(1, 96\)"):
        softdot.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize(("name", "dtype"), [("W8A8", "int8"), ("W4A16", "int32")])
def test_integer_weights_are_named(name, dtype, tmp_path):
    write(tmp_path, preset(name))
    with pytest.raises(ValueError, match=f"q_proj: its weight is torch.{dtype} .* reads only"):
        softdot.hf.from_pretrained(tmp_path)


def rotation(layer, location, inverse=False):
    return transform.TransformArgs(targets=[f"re:.*{layer}"], location=location, inverse=inverse)


def test_a_rotation_within_the_weights_needs_nothing(tmp_path):
    pair = [rotation("v_proj", "weight_output"), rotation("o_proj", "weight_input", True)]
    exact = logits(write(tmp_path, preset("FP8_DYNAMIC"), rotations=pair))
    close(logits(softdot.hf.from_pretrained(tmp_path)), exact)


@pytest.mark.parametrize("quantised", ["re:.*up_proj", "re:.*down_proj"])
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_rotation_of_activations_is_refused(side, quantised, tmp_path):
    pair = [rotation("down_proj", side), rotation("down_proj", f"weight_{side}", True)]
    write(tmp_path, preset("FP8_DYNAMIC", quantised), rotations=pair)
    with pytest.raises(ValueError, match=f"rotates the {side} of .*down_proj"):
        softdot.hf.from_pretrained(tmp_path)
