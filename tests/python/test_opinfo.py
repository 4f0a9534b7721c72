"""PyTorch's own samples for the softmax family, as its installed package has them."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import softdot


def masked(function):
    def call(x, dim, mask=None, **keywords):
        return function(x, dim=dim, mask=mask, **keywords)

    return call


def backward(dy, y, dim, input_dtype):
    return softdot.softmax_backward(y.to(dy.dtype), dy, dim).to(input_dtype)


def their_logsumexp(x, dim, keepdim=False):
    """PyTorch's gradient is exp(x - result), which loses digits to a large x. This one does not."""
    largest = x.detach().amax(dim, True) if x.numel() else x.new_zeros(())
    lines = torch.logsumexp(x - largest, dim, True) + largest
    return lines if keepdim else lines.squeeze(dim)


def logsumexp(x, dim, keepdim=False):
    return softdot.logsumexp(x, dim=dim, keepdim=keepdim, dtype=x.dtype)


def softmin(x, *args, **keywords):
    return softdot.softmax(-x, *args, **keywords)


OURS = {
    "softmax": softdot.softmax,
    "log_softmax": softdot.log_softmax,
    "nn.functional.softmin": softmin,
    "masked.softmax": masked(softdot.softmax),
    "masked.log_softmax": masked(softdot.log_softmax),
    "masked.softmin": masked(softmin),
    "logsumexp": logsumexp,
    "_softmax_backward_data": backward,
}
INFOS = [info for info in op_db if info.name in OURS]


def test_pytorch_has_samples_for_each():
    assert {info.name for info in INFOS} == set(OURS)


def in_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return torch.float64 if isinstance(value, torch.dtype) else value


def close(actual, exact):
    """Within a few roundings, of the element or of the largest one."""
    step, finite = torch.finfo(actual.dtype).eps, exact[exact.isfinite()]
    slack = 8 * step * max(1, finite.abs().max().item() if finite.numel() else 1)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("info", INFOS, ids=lambda info: f"{info.name}{info.variant_test_name}")
def test_samples(device, rng, info, dtype):
    torch.manual_seed(int(rng.integers(1 << 31)))
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in [*samples, *(sample.noncontiguous() for sample in samples)]:
        args, keywords = (sample.input, *sample.args), sample.kwargs
        wide = [in_float64(value) for value in args]
        y, exact = OURS[info.name](*args, **keywords), info.op(*wide, **keywords)
        asked = [value for value in (*args, *keywords.values()) if isinstance(value, torch.dtype)]
        assert y.dtype == (asked or [dtype])[0]
        close(y, exact)
        exact = their_logsumexp(*wide, **keywords) if info.name == "logsumexp" else exact
        if exact.isnan().any():  # PyTorch's gradient is then NaN at masked positions too
            continue
        dy = torch.randn_like(y)
        (dx,) = torch.autograd.grad(y, args[0], dy)
        close(dx, torch.autograd.grad(exact, wide[0], dy.to(exact.dtype))[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_cross_entropy(device, rng, dtype):
    """Less those with class weights or with probabilities as targets, which softdot lacks."""
    torch.manual_seed(int(rng.integers(1 << 31)))
    (info,) = (info for info in op_db if info.name == "nn.functional.cross_entropy")
    samples = [
        sample
        for sample in info.sample_inputs(device, dtype, requires_grad=True)
        if "weight" not in sample.kwargs and not sample.args[0].is_floating_point()
    ]
    assert samples
    for sample in samples:
        x, wide = sample.input, in_float64(sample.input)
        loss = softdot.cross_entropy(x.movedim(1, -1), *sample.args, **sample.kwargs)
        exact = info.op(wide, *sample.args, **sample.kwargs)
        close(loss, exact)
        close(torch.autograd.grad(loss.sum(), x)[0], torch.autograd.grad(exact.sum(), wide)[0])
