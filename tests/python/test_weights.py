"""An MXTensor behaves like a weight."""

import copy
import io
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from arrays import Jax, NumPy, Torch
from torch.utils import _pytree as pytree

import softdot

STORAGES = {
    "mxfp4": {"format": "mxfp4"},
    "fp6": {"format": "e3m2"},
    "gguf": {"format": "mxfp4", "layout": "gguf"},
    "swizzled": {"format": "mxfp8", "swizzled": True},
    "nvfp4": {"format": "nvfp4", "swizzled": True},
    "scale_each": {"format": "nvfp4", "tensor_scale": [[[0.5]], [[0.01]], [[3]]]},
}


@pytest.fixture(params=STORAGES)
def storage(request):
    return STORAGES[request.param]


@pytest.fixture
def x(rng):
    return rng.normal(size=(3, 140, 160)).astype(np.float32)


def test_indexing(kind, x, storage):
    q = softdot.quantize(kind.to(x), **storage)
    values, rows = kind.back(q.dequantize()), np.array([[139, 0], [7, 7]])
    at = np.s_
    basic = (
        1,
        -1,
        at[1:],
        at[2, 130:],
        at[:, 5:135:2],
        at[..., :3, :],
        at[0, 4],
        at[None],
        at[:, :0],
    )
    gathers = [2, 0], at[1, rows], at[:, rows[0]], np.array([True, False, True])
    for index in *basic, *gathers:
        entries = index if isinstance(index, tuple) else (index,)
        picked = q[tuple(kind.to(e) if isinstance(e, np.ndarray) else e for e in entries)]
        assert picked.shape == values[index].shape
        np.testing.assert_array_equal(kind.back(picked.dequantize()), values[index])
    assert [one.shape for one in q] == [(140, 160)] * 3
    for index in at[..., :32], at[0, 0, 0], at[0, 0, 0, 0]:
        with pytest.raises(IndexError, match=r"last axis|does not fit"):
            q[index]


def test_rows_of_different_matrices_keep_their_tensor_scales(x):
    q = softdot.quantize(x, **STORAGES["scale_each"])
    for index in np.s_[:, 0], np.s_[[0, 1], [0, 0]], np.ones((3, 140), bool):
        np.testing.assert_array_equal(q[index].dequantize(), q.dequantize()[index])


def test_numpy_weights_under_a_traced_index(x):
    q = softdot.quantize(x[0], "nvfp4")
    rows = jax.jit(lambda ids: q[ids].dequantize())(np.array([5, 1]))
    np.testing.assert_array_equal(rows, q.dequantize()[[5, 1]])


def test_a_tensor_scale_may_stay_out_of_a_map(x):
    q = softdot.quantize(Jax("cpu").to(x), "nvfp4")
    axes = jax.tree.map(lambda part: 0 if part.ndim else None, q)
    np.testing.assert_array_equal(jax.vmap(softdot.MXTensor.dequantize, (axes,))(q), q.dequantize())


def test_a_slice_shares_memory(x):
    q = softdot.quantize(x, "mxfp4")
    assert np.shares_memory(q[1, 3:].data, q.data) and np.shares_memory(q[1].scales, q.scales)


def test_size_and_device(kind, x):
    array = kind.to(x)
    sizes = [
        softdot.quantize(array, **STORAGES[name]).nbytes for name in ("mxfp4", "gguf", "scale_each")
    ]
    assert sizes == [420 * 85, 420 * 85, 420 * 90 + 12]
    q = softdot.quantize(array, "nvfp4")
    assert (q.device, q.ndim) == (array.device, 3)
    there_and_back = q.to("CPU") if type(kind) is NumPy else q.to(q.device)
    np.testing.assert_array_equal(kind.back(there_and_back.dequantize()), kind.back(q.dequantize()))


def test_moving(device, x, storage):
    values = softdot.quantize(x, **storage).dequantize()
    for kind in Torch, Jax:
        moved = softdot.quantize(kind("cpu").to(x), **storage).to(device)
        np.testing.assert_array_equal(kind(device).back(moved.dequantize()), values)
    assert softdot.quantize(torch.from_numpy(x), **storage).to("meta").dequantize().is_meta


def test_moving_changes_no_dtype_or_framework(x):
    with pytest.raises(TypeError):
        softdot.quantize(torch.from_numpy(x), "mxfp4").to(torch.float16)
    with pytest.raises(ValueError, match="NumPy arrays are on the CPU"):
        softdot.quantize(x, "mxfp4").to("cuda")


def test_the_blocks_of_gpt_oss(kind, x):
    q = softdot.quantize(x, "mxfp4")
    wrapped = softdot.MXTensor(kind.to(q.data.reshape(3, 140, 5, 16)), kind.to(q.scales), "mxfp4")
    np.testing.assert_array_equal(kind.back(wrapped.dequantize()), q.dequantize())


def test_a_pytree_in_pytorch(x, storage):
    q = softdot.quantize(torch.from_numpy(x), **storage)
    copied = pytree.tree_map(torch.clone, {"weight": q})["weight"]
    assert copied.data.data_ptr() != q.data.data_ptr()

    class Module(torch.nn.Module):
        def forward(self, q):
            return q[1, :7].dequantize()

    stored = io.BytesIO()
    torch.export.save(torch.export.export(Module(), (q,), strict=False), stored)
    stored.seek(0)
    torch.compiler.reset()
    compiled = torch.compile(Module(), fullgraph=True, backend="aot_eager")
    for module in torch.export.load(stored).module(), compiled:
        assert torch.equal(module(copied), q.dequantize()[1, :7])


def test_saving_and_copying(x, storage):
    q, stored = softdot.quantize(torch.from_numpy(x), **storage), io.BytesIO()
    torch.save({"weight": q}, stored)
    stored.seek(0)
    for same in torch.load(stored)["weight"], copy.deepcopy(q):
        assert repr(same) == repr(q) and torch.equal(same.dequantize(), q.dequantize())


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_mapped_tensor_scales_serve_outside_the_map(x, framework):
    vmap, to = (jax.vmap, Jax("cpu").to) if framework == "jax" else (torch.vmap, torch.from_numpy)
    x = x.reshape(3, 2, 70, 160) * np.float32([1, 50, 0.01]).reshape(3, 1, 1, 1)
    q = vmap(vmap(lambda one: softdot.quantize(one, "nvfp4")))(to(x))
    values = [[softdot.quantize(one, "nvfp4").dequantize() for one in pair] for pair in x]
    assert q.tensor_scale.shape == (3, 2, 1, 1)
    for same in q.dequantize(), copy.copy(q).dequantize(), vmap(softdot.MXTensor.dequantize)(q):
        np.testing.assert_array_equal(same, values)
    np.testing.assert_array_equal(q[2].dequantize(), values[2])


def test_a_tensor_scale_lies_on_the_datas_device(x):
    second = jax.devices("cpu")[1]
    q = softdot.quantize(jax.device_put(x, second), "nvfp4", tensor_scale=0.01)
    assert q.tensor_scale.devices() == q.data.devices() == {second}


@pytest.mark.parametrize("kind", [NumPy("cpu"), Torch("cpu")], ids=["numpy", "torch"])
def test_out_keeps_a_calibrated_scale(kind, x):
    calibrated, fresh = kind.to(np.array(0.01, np.float32)), softdot.quantize(x, "nvfp4")
    q = softdot.quantize(kind.to(x), "nvfp4", tensor_scale=calibrated)
    for out in q, softdot.MXTensor(q.data, q.scales, "nvfp4", tensor_scale=calibrated):
        softdot.quantize(kind.to(x), "nvfp4", out=out)
        assert kind.back(calibrated) == np.float32(0.01)
        np.testing.assert_array_equal(kind.back(out.dequantize()), fresh.dequantize())
    own = q.tensor_scale
    softdot.quantize(kind.to(2 * x), "nvfp4", out=q)
    assert q.tensor_scale is own and kind.back(own) == 2 * fresh.tensor_scale


BLOCKS = {(128, 128): (3, 2), (1, 128): (300, 2), (1, 200): (300, 1), (None, -1): (1, 1)}


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_fp8_checkpoints(kind, rng, block):
    x = rng.normal(size=(2, 300, 200)).astype(np.float32)
    q = softdot.quantize(kind.to(x), "FP8", block=block)
    data, scales = kind.back(q.data), kind.back(q.scales)
    assert (scales.shape, scales.dtype) == ((2, *BLOCKS[block]), np.float32)
    spread = scales.repeat(128 if block[0] == 128 else 1, 1)[:, :300].repeat(128, 2)
    values = (
        data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        * spread[..., [0] * 200 if scales.shape[2] == 1 else slice(200)]
    )
    assert 0 < abs(values - x).max() <= abs(x).max() / 16
    loaded = pickle.loads(pickle.dumps(softdot.MXTensor(q.data, q.scales, "e4m3", block=block)))
    loaded = loaded.to(q.device)  # JAX unpickles to its default device
    np.testing.assert_array_equal(kind.back(loaded.dequantize()), values)
    np.testing.assert_array_equal(kind.back(loaded[1, 127:131].dequantize()), values[1, 127:131])
    c = kind.back(softdot.scaled_dot(kind.to(x[0, :3]), loaded))
    np.testing.assert_allclose(c, x[0, :3] @ values.swapaxes(1, 2), rtol=0, atol=2e-4)


def test_fp8_scales_of_rows_and_tensors_need_no_block():
    data = torch.ones(3, 40).to(torch.float8_e4m3fn)
    for scales, rows in (
        (2.0, [2] * 3),
        (torch.tensor([2.0]), [2] * 3),
        (torch.arange(3.0), [0, 1, 2]),
    ):
        assert softdot.MXTensor(data, scales, "e4m3").dequantize()[:, -1].tolist() == rows
    with pytest.raises(ValueError, match="block must say"):
        softdot.MXTensor(data, torch.ones(3, 2), "e4m3")
    with pytest.raises(ValueError, match=r"scales has shape \(3, 2\), but .* needs \(1, 1\)"):
        softdot.MXTensor(data, torch.ones(3, 2), "e4m3", block=(128, 128))
    with pytest.raises(ValueError, match="power of two"):
        softdot.MXTensor(data, torch.ones(3, 2), "e4m3", block=(1, 20))


def test_nvfp4_with_a_tensor_scale_for_each_row(kind, rng):
    parts = [
        softdot.quantize(rng.normal(0, s, (4, 48)).astype(np.float32), "nvfp4") for s in (1, 99)
    ]
    data, scales = (np.concatenate([getattr(q, n) for q in parts]) for n in ("data", "scales"))
    of_rows = np.repeat([q.tensor_scale for q in parts], 4)[:, None]
    fused = softdot.MXTensor(kind.to(data), kind.to(scales), "nvfp4", tensor_scale=kind.to(of_rows))
    values = np.concatenate([q.dequantize() for q in parts])
    np.testing.assert_array_equal(kind.back(fused[[6, 1]].dequantize()), values[[6, 1]])
    c = kind.back(softdot.scaled_dot(kind.to(np.eye(48, dtype=np.float32)[:2]), fused))
    np.testing.assert_allclose(c, values.T[:2], rtol=2e-7)
