"""softdot.hf, on small random checkpoints in the layouts of real ones."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import softdot.hf
import softdot.nn

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 160,
}
MODELS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "olmo": SIZES,  # its norms have no weights, so quantising takes every parameter
    "gemma2": SIZES | {"final_logit_softcapping": 0.5},
    "gpt2": {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "gpt_oss": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "mixtral": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
TOKENS = torch.arange(3, 243, 10).reshape(2, 12)


def random_model(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **MODELS[kind], bos_token_id=1, eos_token_id=2)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, x in model.named_parameters():
        if "proj" in name:
            x.data.normal_(0, 0.1)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def close(found, exact, tolerance=1e-4):
    assert (found - exact).norm() <= tolerance * exact.norm()


def rewrite(folder, change, quantization_config=None):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: x.contiguous().clone() for name, x in change(tensors).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    more = {"quantization_config": quantization_config} if quantization_config else {}
    (folder / "config.json").write_text(json.dumps(config | more))


@pytest.mark.parametrize("kind", MODELS)
def test_quantising_while_loading_and_saving(device, kind, tmp_path):
    plain = random_model(kind)
    plain.save_pretrained(tmp_path / "plain")
    model = softdot.hf.from_pretrained(tmp_path / "plain", "mxint8", device_map=device)
    assert not [
        name
        for name, x in model.named_parameters()
        if x.ndim > 1 and "proj" in name and "bias" not in name
    ]
    # Rounding may send a few tokens to other experts.
    errors = (logits(model) - logits(plain)).norm(dim=-1) / logits(plain).norm(dim=-1)
    assert errors.median() < 0.1
    assert torch.equal(logits(model), logits(softdot.nn.quantize_(plain.to(device), "mxint8")))
    model.save_pretrained(tmp_path / "saved")
    for load in softdot.hf.from_pretrained, AutoModelForCausalLM.from_pretrained:
        again = load(tmp_path / "saved", device_map=device)
        assert torch.equal(logits(again), logits(model))
    tied = again.get_input_embeddings().weight is again.get_output_embeddings().weight
    assert tied == again.config.tie_word_embeddings
    assert again.generate(TOKENS[:1].to(device), max_new_tokens=2, min_new_tokens=2).shape == (
        1,
        14,
    )


def test_mamba_which_multiplies_by_a_layers_weight_itself(device):
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=300, hidden_size=64, num_hidden_layers=2)
    plain = AutoModelForCausalLM.from_config(config).eval().to(device)
    model = softdot.nn.quantize_(copy.deepcopy(plain))
    for name, weight in model.named_modules():
        if isinstance(weight, softdot.nn.Weight):
            plain.get_parameter(name).data = weight.tensor.dequantize()
    assert isinstance(model.backbone.layers[0].mixer.dt_proj, softdot.nn.Linear)
    close(logits(model), logits(plain))


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_experts_equal_transformers_in_float64(device, kind):
    theirs = random_model(kind).model.layers[0].mlp.experts.to(device)
    ours = softdot.nn.quantize_(torch.nn.Sequential(theirs))[0]
    for name in "gate_up", "down":
        values = getattr(ours, name).tensor.dequantize()
        getattr(theirs, f"{name}_proj").data = values.mT if theirs.is_transposed else values
    x = 6 * torch.randn(30, 128, device=device)
    weights, indices = softdot.top_k_softmax(torch.randn(30, 4, device=device), 2)
    results = []
    for layer, dtype in (ours, torch.float32), (theirs, torch.float64):
        leaves = [t.to(dtype).requires_grad_() for t in (x, weights)]
        y = layer.to(dtype)(leaves[0], indices, leaves[1])
        results.append((y, *torch.autograd.grad(y.square().sum(), leaves)))
    for found, exact in zip(*results, strict=True):
        close(found, exact, 1e-5)


def as_layout(layout, x):
    """A linear layer's tensors, and the values that they stand for by that layout's own rule."""
    if layout.endswith("nvfp4"):
        q = softdot.quantize(x, "nvfp4")
        scales, t = q.scales.view(torch.float8_e4m3fn), q.tensor_scale
        if layout == "modelopt_nvfp4":
            return {
                "weight": q.data,
                "weight_scale": scales,
                "weight_scale_2": t,
                "input_scale": t,
            }, q.dequantize()
        return {
            "weight_packed": q.data,
            "weight_scale": scales,
            "weight_global_scale": 1 / t[None],
        }, q.dequantize()
    block = {"channel_fp8": (1, None), "tensor_fp8": (None, None)}.get(layout, (128, 128))
    q = softdot.quantize(x, "fp8", block=block)
    data = q.data.view(torch.float8_e4m3fn)
    if layout.endswith("block_fp8"):
        spread = q.scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        values = data.float() * spread[: len(x), : x.shape[1]]
        if layout == "modelopt_block_fp8":
            return {"weight": data, "weight_scale": q.scales[:, None, :, None]}, values
        return {"weight": data, "weight_scale_inv": q.scales}, values
    scales = q.scales.bfloat16()
    return {
        "weight": data,
        "weight_scale": scales.squeeze() if layout == "tensor_fp8" else scales,
    }, data.float() * scales.float()


METHODS = {
    "block_fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "channel_fp8": {"quant_method": "compressed-tensors"},
    "tensor_fp8": {"quant_method": "fp8"},
    "modelopt_block_fp8": {"quant_method": "modelopt"},
    "modelopt_nvfp4": None,
    "compressed_nvfp4": {"quant_method": "compressed-tensors"},
}


def write_checkpoint(kind, layout, folder):
    """Returns the decoded model."""
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            parts, values[name] = as_layout(layout, tensors.pop(name))
            tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
        return tensors

    for own in folder, folder / "decoded":
        random_model(kind).save_pretrained(own)
    rewrite(folder, quantize, METHODS[layout])
    rewrite(folder / "decoded", lambda tensors: tensors | values)
    return AutoModelForCausalLM.from_pretrained(folder / "decoded")


@pytest.mark.parametrize("layout", METHODS)
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_quantised_checkpoints_load_as_they_are(device, kind, layout, tmp_path):
    exact = logits(write_checkpoint(kind, layout, tmp_path))
    model = softdot.hf.from_pretrained(tmp_path, device_map=device)
    assert isinstance(model.model.layers[1].self_attn.q_proj, softdot.nn.Linear)
    close(logits(model), exact)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        logits(softdot.hf.from_pretrained(tmp_path / "saved", device_map=device)), logits(model)
    )


def test_block_fp8_equals_transformers_own_decoding(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "llama", MODELS["llama"] | {"intermediate_size": 256})
    write_checkpoint("llama", "block_fp8", tmp_path)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    ours = softdot.hf.from_pretrained(tmp_path).model.layers[0].mlp.up_proj.weight.tensor
    assert torch.equal(ours.dequantize(), theirs.model.layers[0].mlp.up_proj.weight)


def test_gpt_oss_equals_transformers_own_decoding(device, tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            q = softdot.quantize(tensors.pop(name).mT, "mxfp4")
            tensors |= {
                f"{name}_blocks": q.data.unflatten(-1, (-1, 16)),
                f"{name}_scales": q.scales,
            }
        return tensors

    random_model("gpt_oss").save_pretrained(tmp_path)
    rewrite(tmp_path, quantize, {"quant_method": "mxfp4"})
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config).float()
    model = softdot.hf.from_pretrained(tmp_path, device_map=device)
    assert model.model.layers[0].mlp.experts.gate_up.tensor.format == "e2m1"
    close(logits(model), logits(theirs))


LAYER = "model.layers.1.mlp.up_proj"
DAMAGE = {
    f"{LAYER}.weight_scale_inv": lambda x: None,
    f"{LAYER}.weight": lambda x: None,
    LAYER: lambda x: x[:, :64],
    f"{LAYER}.weight_zero_point": lambda x: torch.ones(1),
    "model.norm.weight": lambda x: None,
    "model.layers.0.input_layernorm.weight": lambda x: x[:64],
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_names_the_tensor(name, tmp_path):
    def damage(tensors):
        key = f"{name}.weight" if name == LAYER else name
        tensors[key] = DAMAGE[name](tensors.get(key))
        return {key: x for key, x in tensors.items() if x is not None}

    write_checkpoint("llama", "block_fp8", tmp_path)
    rewrite(tmp_path, damage)
    with pytest.raises(ValueError, match=name):
        softdot.hf.from_pretrained(tmp_path)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"cannot read .*model\.safetensors"):
        softdot.hf.from_pretrained(tmp_path, "mxfp4")


def test_transformers_own_arguments_work(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    model, found = softdot.hf.from_pretrained(
        tmp_path, "mxfp4", config=config, output_loading_info=True, dtype=torch.bfloat16
    )
    assert logits(model).dtype == torch.bfloat16
    assert not found["unexpected_keys"]
    assert not hasattr(config, "quantization_config")


def test_a_tied_bias_of_the_output_layer_is_loaded(monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, "bert", SIZES | {"is_decoder": True})
    model = random_model("bert")
    model.cls.predictions.bias.data.normal_()
    model.save_pretrained(tmp_path)
    loaded = softdot.hf.from_pretrained(tmp_path, "mxfp4")
    assert torch.equal(loaded.cls.predictions.decoder.bias, model.cls.predictions.bias)
    close(logits(loaded), logits(softdot.nn.quantize_(model, "mxfp4")))
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(softdot.hf.from_pretrained(tmp_path / "saved")), logits(loaded))


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_with_no_parameter_left_knows_its_device_and_dtype(tied, monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, "olmo", SIZES | {"tie_word_embeddings": tied})
    random_model("olmo").save_pretrained(tmp_path)
    model = softdot.hf.from_pretrained(tmp_path, "mxfp4", dtype=torch.bfloat16)
    for part in model, model.model:
        assert (part.device.type, part.dtype) == ("cpu", torch.bfloat16)
    assert model.num_parameters() == 0
    assert logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("kind", "sizes", "skip"),
    [
        ("xlm-roberta", {"is_decoder": True}, ()),  # its output layer precedes the embedding
        ("hrm_text", {}, ()),  # its checkpoints join q, k and v
        ("hrm_text", {}, "k_proj"),
        ("mixtral", MODELS["mixtral"], "experts"),
    ],
)
def test_a_saved_model_opens_whatever_its_source_layout(kind, sizes, skip, monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, kind, SIZES | sizes)
    random_model(kind).save_pretrained(tmp_path)
    model = softdot.hf.from_pretrained(tmp_path, "mxfp4", skip=skip)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(softdot.hf.from_pretrained(tmp_path / "saved")), logits(model))


def test_another_method_is_refused(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    rewrite(tmp_path, dict, {"quant_method": "gptq"})
    with pytest.raises(ValueError, match="quant_method is 'gptq'"):
        softdot.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "gpt_oss"])
def test_lora_trains_with_the_fused_loss_and_checkpointing(device, kind, tmp_path):
    random_model(kind).save_pretrained(tmp_path)
    ids, gradients = TOKENS.to(device), []
    for fused in False, True:
        model = softdot.hf.from_pretrained(tmp_path, "mxfp4", fused_loss=fused, device_map=device)
        torch.manual_seed(1)
        targets = ["c_attn"] if kind == "gpt2" else ["q_proj", "v_proj"]
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False
        )
        model = peft.get_peft_model(model, config).train()
        if fused:
            model.activation_checkpointing_enable()
        output = model(ids, labels=ids.masked_fill(ids < 40, -100), use_cache=False)
        assert (output.logits is None) == fused
        output.loss.backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])
        )
    assert gradients[0].any()
    close(*gradients)


def test_the_fused_loss_refuses_logits_that_it_does_not_know():
    model = softdot.hf.fuse_loss(random_model("llama"))
    model.lm_head.register_forward_hook(lambda module, inputs, y: 2 * y)
    with pytest.raises(RuntimeError, match="changes its logits"):
        model(TOKENS, labels=TOKENS)
