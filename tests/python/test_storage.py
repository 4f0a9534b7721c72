"""Layouts, swizzled scales and NVFP4 through each framework."""

import pickle

import jax
import numpy as np
import pytest
import torch
from reference import check_product

import softdot

STORAGES = {
    "gguf": {"format": "e2m1", "layout": "gguf"},
    "unpacked-swizzled": {"format": "e3m2", "layout": "unpacked", "swizzled": True},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-given": {"format": "nvfp4", "swizzled": True, "tensor_scale": 0.01},
}


@pytest.fixture(params=STORAGES)
def storage(request):
    return STORAGES[request.param]


@pytest.fixture
def x(rng):
    return (rng.normal(size=(3, 5, 96)) * [[[1]], [[2]], [[0.1]]]).astype(np.float32)


def on_host(x):
    return (
        x.cpu().numpy() if torch.is_tensor(x) else x.get() if hasattr(x, "get") else np.asarray(x)
    )


def parts(q, back=on_host):
    return [None if part is None else back(part) for part in (q.data, q.scales, q.tensor_scale)]


def test_every_framework_agrees(kind, x, storage):
    expected, q = softdot.quantize(x, **storage), softdot.quantize(kind.to(x), **storage)
    np.testing.assert_equal(parts(q, kind.back), parts(expected))
    values = kind.back(q.dequantize())
    assert np.linalg.norm(values - x) < 0.15 * np.linalg.norm(x)
    check_product(kind.back(softdot.scaled_dot(q, kind.to(x))), values, x)
    check_product(kind.back(softdot.scaled_dot(kind.to(x[0]), q)), x[0], values)
    np.testing.assert_equal(parts(pickle.loads(pickle.dumps(q))), parts(expected))
    assert softdot.quantize(kind.to(x[:, :0]), **storage).dequantize().shape == (3, 0, 96)


def test_into_an_existing_tensor(x, storage):
    q = softdot.quantize(x * 7, **storage)
    arguments = (
        {**storage, "tensor_scale": q.tensor_scale} if "tensor_scale" in storage else storage
    )
    assert softdot.quantize(x, **arguments, out=q) is q
    np.testing.assert_equal(parts(q), parts(softdot.quantize(x, **storage)))


def test_torch_compile(device, x, storage):
    def run(x):
        q = softdot.quantize(x, **storage)
        return q.dequantize(), softdot.scaled_dot(x, q)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.from_numpy(x).to(device)
    torch.testing.assert_close(compiled(x), run(x), rtol=0, atol=0)


def test_vmap_gives_each_matrix_its_own_scales(x, storage):
    q = jax.jit(jax.vmap(lambda one: softdot.quantize(one, **storage)))(x)
    values = np.stack([softdot.quantize(one, **storage).dequantize() for one in x])
    np.testing.assert_array_equal(jax.vmap(softdot.MXTensor.dequantize)(q), values)
    check_product(np.asarray(jax.vmap(softdot.scaled_dot)(x, q)), x, values)


def wrap(data=(4, 32), scales=(4, 4), format="nvfp4", **keywords):
    arrays = (None if shape is None else np.zeros(shape, np.uint8) for shape in (data, scales))
    return softdot.MXTensor(*arrays, format, **keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"layout": "gguf"}, ValueError, "for nvfp4, layout is 'gguf', but must be one of packed"),
        ({"scales": (4, 2)}, ValueError, r"nvfp4 of shape \(4, 64\) needs \(4, 4\)"),
        ({"scales": None}, TypeError, "scales is a NoneType"),
        ({"swizzled": True}, ValueError, r"needs \(1, 512\)"),
        ({"data": (32,), "swizzled": True}, ValueError, "data has one axis"),
        ({"tensor_scale": np.ones(1)}, TypeError, "must be float32"),
        ({"tensor_scale": np.ones(4, np.float32)}, ValueError, r"must broadcast to \(4, 1\)"),
        ({"format": "e2m1", "scales": (4, 2), "tensor_scale": 1}, ValueError, "only nvfp4 has one"),
        ({"format": "e2m1", "layout": "gguf"}, ValueError, "gguf blocks hold their own"),
        ({"format": "e2m1", "layout": "gguf", "scales": None}, ValueError, "blocks of 32 in 17"),
    ],
)
def test_bad_parts(keywords, error, words):
    with pytest.raises(error, match=words):
        wrap(**keywords)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tensor_scale": 0}, "tensor_scale is 0, but must be"),
        ({"tensor_scale": np.float32("nan")}, "tensor_scale is nan, but must be"),
        ({"rounding": "rceil"}, "always round to nearest"),
        ({"format": "e2m1", "layout": "gguf"}, "K = 48, but e2m1_gguf needs a multiple of 32"),
        ({"format": "e2m1", "layout": "gguf", "swizzled": True}, "hold their own scales"),
        ({"out": wrap((4, 24), (4, 3))}, "out.tensor_scale must be one number"),
        ({"out": wrap((4, 24), (4, 3), tensor_scale=1), "tensor_scale": 2}, "must be None or out"),
        ({"out": wrap((4, 24), (512,), swizzled=True)}, "the layout and swizzling"),
    ],
)
def test_bad_arguments_of_quantize(keywords, words):
    with pytest.raises(ValueError, match=words):
        softdot.quantize(np.ones((4, 48), np.float32), **{"format": "nvfp4", **keywords})
    assert "out" not in keywords or not keywords["out"].data.any()
