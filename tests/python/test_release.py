"""What programs written for the first release rely on. A later release may only add to it."""

import importlib
import inspect
import operator
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import softdot

MASKS = "bias=None, mask=None"
FORWARD = (
    f"x, axis=-1, *, scale=1.0, {MASKS}, causal=False, empty_rows='nan', reproducible=False,"
    " dtype=None, out=None"
)
DISTRIBUTED = f"x, axis=-1, *, group=None, scale=1.0, {MASKS}, empty_rows='nan', dtype=None"
LOSS = f"scale=1.0, softcap=None, {MASKS}, ignore_index=-100"
CROSS_ENTROPY = f"{LOSS}, reduction='mean', label_smoothing=0.0, z_loss=0.0"
LOG_PROBS = f"{LOSS}, entropy=False, reproducible=False"
SLICE = "*, group=None, first_class=None, **options"
SIGNATURES = {
    "softmax": FORWARD,
    "log_softmax": FORWARD,
    "softmax_backward": "y, dy, axis=-1, *, scale=1.0, log=False, mask=None, causal=False,"
    " out=None",
    "logsumexp": f"x, axis=-1, *, scale=1.0, {MASKS}, causal=False, keepdims=False",
    "quantize": "x, format, rounding='floor', *, layout='packed', swizzled=False,"
    " tensor_scale=None, out=None",
    "scaled_dot": "a, b, *, precision='exact', dtype=None, out=None",
    "devices": "",
    "MXTensor": "data, scales, format, *, k=None, layout=None, swizzled=False, tensor_scale=None",
    "MXTensor.dequantize": "self, dtype=None, *, out=None",
    "sharded.stats": f"x, axis=-1, *, scale=1.0, {MASKS}",
    "sharded.finish": f"x, max, sum, axis=-1, *, scale=1.0, log=False, {MASKS}, empty_rows='nan',"
    " dtype=None, out=None",
    "sharded.backward_stats": "y, dy, axis=-1, *, log=False",
    "sharded.backward_finish": "y, dy, sum, axis=-1, *, scale=1.0, log=False, mask=None, out=None",
    "distributed.softmax": DISTRIBUTED,
    "distributed.log_softmax": DISTRIBUTED,
    "cross_entropy": f"logits, targets, *, {CROSS_ENTROPY}",
    "log_probs": f"logits, targets, *, {LOG_PROBS}",
    "linear_cross_entropy": f"hidden, weight, targets, *, linear_bias=None, {CROSS_ENTROPY}",
    "linear_log_probs": f"hidden, weight, targets, *, linear_bias=None, {LOG_PROBS}",
    **{
        f"distributed.{prefix}{name}": f"{inputs}, targets, {SLICE}"
        for prefix, inputs in (("", "logits"), ("linear_", "hidden, weight"))
        for name in ("cross_entropy", "log_probs")
    },
    "sample": f"logits, seed, *, step=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, {MASKS}",
    "top_k_softmax": "logits, k, *, renormalize=True, log=False",
    "experts": "x, indices, weights, gate_up, down, *, gate_up_bias=None, down_bias=None,"
    " activation='swiglu', reproducible=False",
    "LogProbs": "log_probs, entropy",
    "Sample": "tokens, log_probs, cutoff",
    "TopK": "weights, indices",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_old_calls_still_bind(name):
    if name.startswith("distributed."):
        importlib.import_module("softdot.distributed")
    now = inspect.signature(operator.attrgetter(name)(softdot)).parameters
    then = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    for place, old in enumerate(then.values()):
        assert now[old.name].default == old.default, old.name
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (list(now)[place], now[old.name].kind) == (old.name, old.kind)
    assert all(now[added].default is not inspect.Parameter.empty for added in now.keys() - then)


def test_every_public_name_is_pinned():
    modules = softdot, softdot.sharded, importlib.import_module("softdot.distributed")
    public = {f"{m.__name__}.{name}" for m in modules for name in m.__all__} - {"softdot.sharded"}
    assert public <= {f"softdot.{name}" for name in SIGNATURES}


@pytest.mark.parametrize(
    ("format", "layout", "row_bytes"),
    [
        ("e4m3", "packed", 64),
        ("e5m2", "packed", 64),
        ("int8", "packed", 64),
        ("e3m2", "packed", 48),
        ("e2m3", "packed", 48),
        ("e2m1", "packed", 32),
        ("nvfp4", "packed", 32),
        ("e3m2", "unpacked", 64),
        ("e2m3", "unpacked", 64),
        ("e2m1", "unpacked", 64),
        ("e2m1", "gguf", 34),
    ],
)
def test_a_tensor_keeps_its_attributes(format, layout, row_bytes):
    q = softdot.quantize(np.ones((3, 64), np.float32), format, layout=layout)
    assert (q.format, q.layout, q.swizzled, q.k, q.shape) == (format, layout, False, 64, (3, 64))
    assert (q.data.dtype, q.data.shape) == (np.uint8, (3, row_bytes))
    assert (q.scales.dtype, q.scales.shape) == (np.uint8, (3, 4 if format == "nvfp4" else 2))
    assert (q.tensor_scale is None) == (format != "nvfp4")
    assert b"softdot._" not in pickle.dumps(q), "a pickle names a private module"


STORED = Path(__file__).parent.parent / "release"
STORED_VALUES = np.arange(2 * 64, dtype=np.float32).reshape(2, 64) % 7 - 3


def test_pickles_of_the_first_release():
    tensors = pickle.loads((STORED / "tensors_1.pickle").read_bytes())
    assert [(q.format, q.layout, q.swizzled, q.k) for q in tensors] == [
        ("e2m1", "packed", False, 64),
        ("e2m1", "gguf", False, 64),
        ("e2m3", "unpacked", False, 61),
        ("nvfp4", "packed", True, 64),
    ]
    for q in tensors:
        np.testing.assert_array_equal(q.dequantize(), STORED_VALUES[:, : q.k])
    q = torch.load(STORED / "tensors_1.pt", weights_only=False)["weight"]
    np.testing.assert_array_equal(q.dequantize(), STORED_VALUES)
