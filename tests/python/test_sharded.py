"""Rows in slices: by hand in each framework, and over three gloo ranks."""

import datetime
import multiprocessing
import os

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from arrays import BF16
from reference import check_backward, check_softmax, logits

import softdot
import softdot.distributed
from softdot import sharded


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float64])
@pytest.mark.parametrize(("axis", "log"), [(-1, False), (0, True)])
def test_slices(kind, rng, dtype, axis, log):
    to, back = kind.to, kind.back
    x, dy, bias = rng.normal(0, 3, (3, 300, 300)).astype(dtype)
    mask = rng.random(x.shape) < 0.8
    np.moveaxis(mask, axis, 0)[:7] = False
    parts = list(
        zip(*(map(to, np.split(a, [7, 7, 100], axis)) for a in (x, dy, bias, mask)), strict=True)
    )

    def joined(arrays):
        return np.concatenate([back(a) for a in arrays], axis)

    stats = [sharded.stats(x, axis, scale=0.5, bias=b, mask=m) for x, _, b, m in parts]
    max, sum = map(joined, zip(*stats, strict=True))
    z = logits(x, 0.5, bias, mask)
    with np.errstate(divide="ignore"):
        logsumexp = np.logaddexp.reduce(max + np.log(sum), axis)
    np.testing.assert_allclose(logsumexp, np.logaddexp.reduce(z.astype(np.float64), axis), 1e-6)

    ys = [
        sharded.finish(x, to(max), to(sum), axis, scale=0.5, log=log, bias=b, mask=m)
        for x, _, b, m in parts
    ]
    check_softmax(joined(ys), z, axis, log=log)
    pairs = list(zip(ys, parts, strict=True))
    sums = to(joined(sharded.backward_stats(y, p[1], axis, log=log) for y, p in pairs))
    dxs = [
        sharded.backward_finish(y, p[1], sums, axis, scale=0.5, log=log, mask=p[3])
        for y, p in pairs
    ]
    check_backward(joined(dxs), joined(ys), dy, axis, 0.5, log, mask)


def test_jax_needs_float64():
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        sharded.stats(jax.device_put(np.ones(3, np.float32), jax.devices("cpu")[0]))


def test_torch_operators(rng):
    def alone(x, dy):
        y = sharded.finish(x, *sharded.stats(x))
        return y, sharded.backward_finish(y, dy, sharded.backward_stats(y, dy))

    x, dy = torch.from_numpy(rng.normal(size=(2, 5, 70)))
    compiled = torch.compile(alone, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, dy), alone(x, dy), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="stats has no gradient"):
        sharded.stats(x.clone().requires_grad_())


# Where the rows are cut, the axis, and log.
CASES = [([1000, 1031], -1, False), ([0, 77], 1, True), ([2, 5], 0, False)]


def check_options_over_ranks(rank, device):
    """Against the same call on whole lines."""
    values = torch.linspace(-9, 9, 2 * 11, device=device).reshape(2, 11)
    x, scale, sink = (
        t.clone().requires_grad_() for t in (values, 1 + values[:, -1:] ** 2 / 99, values[:, 7:8])
    )
    own, options = (
        slice(*[0, 4, 4, 11][rank : rank + 2]),
        {"scale": scale, "sink": sink, "softcap": 5},
    )
    whole = softdot.softmax(x, **options)
    exact = torch.autograd.grad(whole, (x, scale, sink), values.cos())
    y = softdot.distributed.softmax(x[:, own], **options)
    found = torch.autograd.grad(y, (x, scale, sink), values.cos()[:, own], create_graph=True)
    torch.testing.assert_close(y, whole[:, own], rtol=1e-5, atol=0)
    torch.testing.assert_close(
        (found[0][:, own], *found[1:]), (exact[0][:, own], *exact[1:]), rtol=0, atol=1e-6
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        (found[1].sum() + scale.sum()).backward()


def check_loss_over_ranks(rank, device):
    """Against the same calls on the whole vocabulary. The second rank has no classes."""
    own, targets = slice(*[0, 4, 4, 11][rank : rank + 2]), [10, -100, 3]
    values = torch.linspace(-9, 9, 11 * 5, device=device).reshape(11, 5).sin()
    hidden, weight, bias, scale = (
        t.clone().requires_grad_() for t in (values[:3], values, values[:, 0], 2 + values[:3, :1])
    )
    logits, whole, cut = hidden.detach() @ values.T, softdot, softdot.distributed
    logits.requires_grad_()

    def check(call, leaves, sliced):
        exact, found = call(whole, slice(None)), call(cut, own)
        torch.testing.assert_close(found, exact)
        gradients = (torch.autograd.grad(y.sum(), leaves) for y in (found, exact))
        for index, a, b in zip(sliced, *gradients, strict=True):
            torch.testing.assert_close(a[index], b[index])

    options, everything = {"scale": scale, "softcap": 4.0}, slice(None)
    check(
        lambda m, s: m.cross_entropy(logits[:, s], targets, bias=bias[s], z_loss=0.1, **options),
        (logits, bias, scale),
        ((everything, own), own, everything),
    )
    check(
        lambda m, s: sum(m.log_probs(logits[:, s], targets, entropy=True)),
        (logits,),
        ((everything, own),),
    )
    for call in (
        lambda m, s: m.linear_cross_entropy(
            hidden, weight[s], targets, linear_bias=bias[s], label_smoothing=0.1, **options
        ),
        lambda m, s: m.linear_log_probs(hidden, weight[s], targets, linear_bias=bias[s], **options),
    ):
        check(call, (hidden, weight, bias, scale), (everything, own, own, everything))
    x = torch.arange(4.0, device=device)[None, slice(*[0, 2, 2, 4][rank : rank + 2])]
    smoothed = cut.cross_entropy(x, [3], label_smoothing=0.1, first_class=min(2 * rank, 2))
    assert smoothed.item() == pytest.approx(0.5901897)


def rank_main(rank, folder, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, timeout = dist.FileStore(f"{folder}/store", 3), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timeout)
    whole, results, sent = np.load(f"{folder}/inputs.npz"), {}, []
    gather = dist.all_gather
    dist.all_gather = lambda parts, own, group: (
        sent.append(own.numel()),
        gather(parts, own, group),
    )
    for case, (cuts, axis, log) in enumerate(CASES):
        x, dy, bias, mask = (
            torch.from_numpy(np.split(a, cuts, axis)[rank]).to(device) for a in whole.values()
        )
        function = softdot.distributed.log_softmax if log else softdot.distributed.softmax
        y = function(
            x.requires_grad_(),
            axis,
            group=dist.group.WORLD,
            scale=0.5,
            bias=bias.requires_grad_(),
            mask=mask,
        )
        y.backward(dy)
        results |= {f"y{case}": y.detach(), f"dx{case}": x.grad, f"dbias{case}": bias.grad}
    check_options_over_ranks(rank, device)
    check_loss_over_ranks(rank, device)
    pair = dist.new_group([0, 1])
    if rank == 2:
        with pytest.raises(ValueError, match="not in the group"):
            softdot.distributed.softmax(torch.ones(2), group=pair)
    else:
        assert softdot.distributed.softmax(torch.ones(2), group=pair).tolist() == [0.25, 0.25]
    np.savez(f"{folder}/{rank}.npz", sent=sent[:2], **{k: v.cpu() for k, v in results.items()})
    dist.barrier()
    dist.destroy_process_group()


def test_three_uneven_gloo_ranks(device, rng, tmp_path):
    x, dy, bias = rng.normal(0, 3, (3, 12, 5003)).astype(np.float32)
    mask = rng.random(x.shape) < 0.9
    mask[3, :1000] = False
    np.savez(tmp_path / "inputs.npz", x, dy, bias, mask)
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap_async(rank_main, [(rank, tmp_path, device) for rank in range(3)], 1).get(300)
    ranks = [np.load(tmp_path / f"{rank}.npz") for rank in range(3)]
    assert [list(rank["sent"]) for rank in ranks] == [[2 * 12, 12]] * 3
    for case, (_, axis, log) in enumerate(CASES):
        y, dx, dbias = (
            np.concatenate([r[f"{name}{case}"] for r in ranks], axis)
            for name in ("y", "dx", "dbias")
        )
        check_softmax(y, logits(x, 0.5, bias, mask), axis, log=log)
        check_backward(dx, y, dy, axis, 0.5, log, mask)
        check_backward(dbias, y, dy, axis, 1, log, mask)


def test_the_loss_on_nccl(gpu, tmp_path):
    dist.init_process_group(
        "nccl", store=dist.FileStore(f"{tmp_path}/store", 1), rank=0, world_size=1
    )
    try:
        x = torch.arange(4.0, device="cuda")[None]
        loss = softdot.distributed.cross_entropy(x, [3], label_smoothing=0.1)
        assert loss.item() == pytest.approx(0.5901897)
    finally:
        dist.destroy_process_group()
