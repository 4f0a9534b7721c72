import numpy as np
import pytest
import torch
from arrays import SMALL_SHAPES
from reference import check_backward, check_softmax
from torch.autograd import forward_ad

import softdot


@pytest.fixture
def normal(rng, device):
    def make(*shape, dtype=torch.float32, grad=False):
        return torch.from_numpy(rng.normal(size=shape)).to(device, dtype).requires_grad_(grad)

    return make


def host(x):
    return x.detach().cpu().numpy()


@pytest.mark.parametrize("function", [softdot.softmax, softdot.log_softmax])
@pytest.mark.parametrize("axis", [0, -1])
def test_gradcheck(normal, function, axis):
    x = normal(5, 7, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(lambda x: function(x, axis, scale=0.7), x)


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_autograd(normal, shape):
    x, dy = normal(*shape, grad=True), normal(*shape)
    y = softdot.softmax(x)
    y.backward(dy)
    check_softmax(host(y), host(x))
    check_backward(host(x.grad), host(y), host(dy))


def test_gradient_of_a_widened_sum(normal):
    x = normal(6, 40, dtype=torch.float16, grad=True)
    y = softdot.log_softmax(x, dtype=torch.float32)
    y.sum().backward()
    assert x.grad.dtype == torch.float16
    check_backward(host(x.grad), host(y), np.ones((6, 40)), log=True)


def everything(x, w, weights):
    q = softdot.quantize(w, "e3m2", "rceil")
    rebuilt = softdot.MXTensor(q.data, q.scales, "e3m2", k=w.shape[-1])
    logits = (
        softdot.scaled_dot(x, rebuilt) + softdot.scaled_dot(q.dequantize("bfloat16"), weights)[:1]
    )
    y = softdot.softmax(logits, scale=0.1)
    softdot.log_softmax(logits, 0, out=logits)
    return y, logits, softdot.softmax_backward(y, logits)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(normal, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic)
    weights = softdot.quantize(normal(12, 70), "e2m1")
    for rows in (8, 9)[: 1 + dynamic]:
        args = normal(rows, 70), normal(12, 70), weights
        torch.testing.assert_close(compiled(*args), everything(*args), rtol=0, atol=0)


def test_compile_leaves_the_table_of_modules_alone(normal, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(softdot._frameworks, "sys", None)
    x = normal(3, 20)
    y = torch.compile(softdot.softmax, fullgraph=True, backend="eager")(x)
    check_softmax(host(y), host(x))


def test_compile_with_autograd(normal):
    x, dy = normal(8, 70, grad=True), normal(8, 70)
    y = torch.compile(softdot.log_softmax, fullgraph=True)(x)
    y.backward(dy)
    check_backward(host(x.grad), host(y), host(dy), log=True)


def test_vmap(normal):
    x = normal(3, 4, 50)
    check_softmax(host(torch.vmap(lambda row: softdot.softmax(row, 0))(x)), host(x), 1)


def test_meta_tensors():
    x = torch.empty(3, 100, device="meta")
    assert softdot.scaled_dot(softdot.softmax(x), softdot.quantize(x, "e2m1")).shape == (3, 3)


def test_a_lazily_negated_view(normal):
    x = normal(3, 20)
    check_softmax(host(softdot.softmax(x._neg_view())), -host(x))


def test_out_has_no_derivative(normal):
    x, plain = normal(4, 32, grad=True), normal(4, 32)
    for call in [lambda: softdot.softmax(x, out=plain), lambda: softdot.softmax(plain, out=x)]:
        with pytest.raises(RuntimeError, match="has no gradient"):
            call()
        with torch.no_grad():
            call()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no gradient"):
        softdot.softmax(forward_ad.make_dual(plain, plain.clone()), out=plain.clone())


def test_autograd_sees_an_overwritten_tensor(normal):
    x, saved = normal(4, 8, grad=True), normal(4, 8)
    loss = (x * saved).sum()
    softdot.softmax(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(normal):
    with torch.inference_mode():
        x = normal(4, 8)
        before = host(x).copy()
        check_softmax(host(softdot.softmax(x, out=x)), before)


def test_the_current_stream(gpu, rng):
    values = rng.normal(size=(64, 500)).astype(np.float32)
    source, x = torch.from_numpy(values).cuda(), torch.zeros(64, 500, device="cuda")
    softdot.softmax(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # any other stream would now read x too early
        x.copy_(source)
        y = host(softdot.softmax(x))
    check_softmax(y, values)


def test_cuda_graphs(gpu):
    torch.manual_seed(1)
    x, w, long = (torch.randn(*shape, device="cuda") for shape in [(8, 70), (12, 70), (300000, 8)])
    weights = softdot.quantize(w, "e2m1")

    def step():
        return *everything(x, w, weights), softdot.softmax(long, 0)  # the last needs scratch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        for tensor in x, w, long:
            tensor.normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


def test_a_default_device_keeps_the_eager_path(device, monkeypatch):
    from softdot._frameworks.torch import framework

    monkeypatch.setattr(framework, "call_operator", None)
    with torch.device(device):
        out = torch.empty(2)
        assert softdot.softmax(torch.zeros(2), out=out).tolist() == [0.5, 0.5]
