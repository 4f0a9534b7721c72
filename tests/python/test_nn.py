"""softdot.nn: quantised layers in any PyTorch model."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import softdot.nn

FORMATS = ["mxfp4", "NVFP4", "fp8"]


def model_of(device, seed=0):
    torch.manual_seed(seed)
    layers = nn.Embedding(50, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 50, bias=False)
    model = nn.Sequential(*layers).to(device)
    model[3].weight = model[0].weight
    return model


def decoded(model):
    plain = model_of(model[1].bias.device)
    for i in 0, 1:
        plain[i].weight.data = model[i].weight.tensor.dequantize()
    return plain


def tokens(device):
    return torch.arange(24, device=device).reshape(2, 12)


@pytest.mark.parametrize("format", FORMATS)
def test_it_computes_and_trains_as_the_decoded_model(device, format):
    model = softdot.nn.quantize_(model_of(device), format, vocabulary_format=format)
    assert model[0].weight is model[3].weight
    plain = decoded(model)
    outputs = [m(tokens(device)) for m in (model, plain)]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-4)
    for y in outputs:
        y.square().mean().backward()
    torch.testing.assert_close(model[1].bias.grad, plain[1].bias.grad)
    assert [name for name, _ in model.named_parameters()] == ["1.bias"]


@pytest.mark.parametrize("format", FORMATS)
def test_it_survives_saving_copying_and_moving(device, format, tmp_path):
    model = softdot.nn.quantize_(model_of(device), format)
    exact = model(tokens(device))
    safetensors.torch.save_model(model, tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "state")
    first = softdot.nn.quantize_(model_of(device, 1), "e5m2")
    safetensors.torch.load_model(first, tmp_path / "model")
    second = softdot.nn.quantize_(model_of("meta"), format)
    assert second(tokens("meta")).shape == exact.shape
    second.load_state_dict(torch.load(tmp_path / "state"), assign=True)
    for other in first, second, copy.deepcopy(model), copy.deepcopy(model).cpu().to(device):
        assert torch.equal(other(tokens(device)), exact)
        assert other[0].weight is other[3].weight
    values = model[1].weight.tensor.dequantize()
    assert model.to(torch.bfloat16)(tokens(device)).dtype == torch.bfloat16
    assert torch.equal(model[1].weight.tensor.dequantize(), values)


@pytest.mark.parametrize("format", FORMATS)
def test_a_cast_of_every_buffer_leaves_the_bytes(format):
    """Unlike `to`, `type` casts integers too. Some routers call it on their weight."""
    model = softdot.nn.quantize_(model_of("cpu"), format)
    exact = copy.deepcopy(model).half()(tokens("cpu"))
    assert torch.equal(model.type(torch.float16)(tokens("cpu")), exact)


def test_a_model_keeps_one_parameter_that_follows_it(device):
    def quantized(where):
        return softdot.nn.quantize_(nn.Sequential(nn.Linear(64, 8, bias=False, device=where)))

    model, loaded = quantized(device), quantized("meta")
    loaded.load_state_dict(model.state_dict(), assign=True)
    for m, where in (model, device), (loaded, device), (quantized(device).to("meta"), "meta"):
        (x,) = m.parameters()
        assert (x.device.type, x.numel(), x.requires_grad) == (where, 0, False)
    assert list(model.state_dict()) == ["0.weight.data", "0.weight.scales", "0.weight.form"]


def test_a_bad_state_is_refused():
    model = softdot.nn.quantize_(model_of("cpu"), "nvfp4")
    for lost in "1.weight.data", "1.weight.scales", "1.weight.tensor_scale", "1.weight.form":
        with pytest.raises(RuntimeError, match=r"1\.weight"):
            model.load_state_dict({k: x for k, x in model.state_dict().items() if k != lost})
    with pytest.raises(RuntimeError, match=r"1\.weight"):
        model.load_state_dict(model_of("cpu").state_dict())


@pytest.mark.parametrize("format", FORMATS)
def test_it_compiles(device, format):
    model = softdot.nn.quantize_(model_of(device), format)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(tokens(device)), model(tokens(device)))


@torch.no_grad()
def test_it_runs_in_a_cuda_graph(gpu):
    model, ids = softdot.nn.quantize_(model_of("cuda")), tokens("cuda")
    exact, graph = model(ids + 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(ids)
    ids += 1
    graph.replay()
    assert torch.equal(y, exact)


def experts_of(device, format="mxfp4", seed=0):
    """The layer, and the arguments of a call."""
    torch.manual_seed(seed)
    weights = [softdot.quantize(torch.randn(4, n, 64, device=device), format) for n in (128, 64)]
    biases = [torch.randn(4, n, device=device) for n in (128, 64)]
    shares, indices = torch.randn(5, 4, device=device).topk(2)
    layer = softdot.nn.Experts(*weights, *biases, activation="gpt_oss")
    return layer, (torch.randn(5, 64, device=device), indices, shares)


@pytest.mark.parametrize("format", FORMATS)
def test_experts_survive_saving_copying_and_compiling(device, format, tmp_path):
    layer, inputs = experts_of(device, format)
    exact = layer(*inputs)
    safetensors.torch.save_model(layer, tmp_path / "layer")
    first, _ = experts_of(device, "e5m2", seed=1)
    safetensors.torch.load_model(first, tmp_path / "layer")
    second, shapes = experts_of("meta", format)
    assert second(*shapes).shape == exact.shape
    second.load_state_dict(layer.state_dict(), assign=True)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for other in first, second, compiled, copy.deepcopy(layer).cpu().to(device):
        assert torch.equal(other(*inputs), exact)
    values = layer.down.tensor.dequantize()
    assert torch.equal(layer.half().down.tensor.dequantize(), values)


@torch.no_grad()
def test_experts_follow_new_routes_in_a_cuda_graph(gpu):
    layer, (x, indices, shares) = experts_of("cuda")
    exact, graph = layer(x, 3 - indices, shares), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, indices, shares)
    indices.copy_(3 - indices)
    graph.replay()
    assert torch.equal(y, exact)


def test_mxint8_activations_serve_inference_alone(device):
    exact, rounded = (
        softdot.nn.quantize_(model_of(device), activations=a) for a in (None, "mxint8")
    )
    x = torch.randn(20, 64, device=device)
    with torch.no_grad():
        assert 0 < (rounded[1](x) - exact[1](x)).norm() < 0.02 * exact[1](x).norm()
    assert torch.equal(rounded[1](x.requires_grad_()), exact[1](x))


def test_what_is_skipped():
    def kinds(**options):
        return [
            type(m).__module__ == "softdot.nn"
            for m in softdot.nn.quantize_(model_of("cpu"), **options)
        ]

    assert kinds(skip="1") == [True, False, False, True]
    assert kinds(skip=["3"]) == kinds(vocabulary_format=None) == [False, True, False, False]


@pytest.mark.parametrize(
    "options", [{"skip": "head"}, {"format": "int3"}, {"rounding": "up"}, {"activations": "x"}]
)
def test_a_bad_argument_changes_nothing(options):
    model = model_of("cpu")
    with pytest.raises(ValueError, match=next(iter(options.values()))):
        softdot.nn.quantize_(model, **options)
    assert type(model[0]) is nn.Embedding


def test_a_bad_token_is_refused():
    for token in -1, 50:
        with pytest.raises(IndexError):
            softdot.nn.quantize_(model_of("cpu"))[0](torch.tensor([token]))


@torch.no_grad()
def test_pytorchs_own_transformer():
    layer, x = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval(), torch.randn(2, 5, 64)
    exact = layer(x)
    torch.testing.assert_close(softdot.nn.quantize_(layer, "mxint8")(x), exact, rtol=0, atol=0.05)
    assert isinstance(layer.linear1, softdot.nn.Linear)


@pytest.mark.parametrize("shape", [(64,), (64, 5), (2, 3, 64, 20)])
def test_a_weight_multiplies_from_the_left(device, shape):
    weight = softdot.nn.quantize_(model_of(device))[3].weight
    x = torch.randn(shape, device=device, requires_grad=True)
    found, exact = weight @ x, weight.tensor.dequantize() @ x
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)
    dy = torch.randn_like(exact)
    gradients = [torch.autograd.grad(y, x, dy) for y in (found, exact)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.div_(2),
        lambda w: w.T,
        lambda w: 2 * w,
        lambda w: w + torch.ones(64),
        lambda w: torch.ones(64) @ w,
        lambda w: torch.einsum("nk->n", w),
    ],
)
def test_another_use_of_a_weight_names_the_remedy(use):
    with pytest.raises((AttributeError, TypeError), match="name its layer in `skip`"):
        use(softdot.nn.quantize_(model_of("cpu"))[1].weight)
