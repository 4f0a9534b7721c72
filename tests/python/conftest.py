import importlib.util
import os
import zlib

import numpy as np
import pytest
from arrays import CuPy, Jax, NumPy, Torch

import softdot

SEED = int(os.environ.get("SOFTDOT_TEST_SEED", "1"))

# JAX shares the GPU with the other frameworks here.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# On a GPU, transformers would download kernels for its other layers.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
# The tests of sharding make meshes of these.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


def pytest_report_header():
    return f"softdot {softdot.__version__} on {softdot.devices()}, SOFTDOT_TEST_SEED={SEED}"


@pytest.fixture
def rng(request):
    return np.random.default_rng([SEED, zlib.crc32(request.node.name.encode())])


def need_gpu(module):
    if len(softdot.devices()) > 1 and importlib.util.find_spec(module):
        return
    reason = f"needs a GPU and {module}"
    if os.environ.get("SOFTDOT_REQUIRE_GPU") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu("torch")
    return request.param


@pytest.fixture
def gpu():
    need_gpu("torch")


@pytest.fixture(params=["numpy", "torch", "jax", "torch-cuda", "jax-cuda", "cupy-cuda"])
def kind(request):
    """Converts NumPy arrays to one framework's on one device, and back."""
    name, _, where = request.param.partition("-")
    if where:
        need_gpu(name)
    return {"numpy": NumPy, "torch": Torch, "jax": Jax, "cupy": CuPy}[name](where or "cpu")
