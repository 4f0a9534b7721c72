"""What the package does to the process around it."""

import os
import re
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import softdot


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_only_numpy_is_imported():
    run(
        "import sys, numpy, softdot\n"
        "softdot.quantize(softdot.softmax(numpy.ones(3, 'f')), 'e4m3')\n"
        "assert not {'torch', 'jax', 'cupy', 'ml_dtypes'} & set(sys.modules)"
    )


def test_the_first_torch_call_may_be_a_compiled_one():
    run(
        "import softdot, torch\n"
        "f = torch.compile(lambda x: softdot.softmax(x), fullgraph=True, backend='eager')\n"
        "assert f(torch.ones(2)).tolist() == [0.5, 0.5]"
    )


def test_a_child_may_import_it_after_pytorch_ran_threads_in_the_parent():
    run(
        "import os, signal, numpy, torch\n"
        "torch.set_num_threads(2)\n"
        "torch.ones(2048, 2048).softmax(-1)\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(60)\n"
        "    import softdot\n"
        "    y = softdot.softmax(numpy.zeros((512, 1024), 'f'))\n"
        "    os._exit(int((y != 1 / 1024).any()))\n"
        "assert os.wait()[1] == 0"
    )


def test_arrays_are_not_copied_or_kept():
    x = np.ones((1000, 1000), np.float32).T[::2]
    references = sys.getrefcount(x)
    tracemalloc.start()
    softdot.softmax(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 100
    assert sys.getrefcount(x) == references


def test_the_gil_is_released():
    """With no forced switches, this thread can run before the worker ends only during a call."""
    x, seen, calls = np.ones((600, 600), np.float32), threading.Event(), []

    def work():
        while not seen.is_set() and len(calls) < 200:
            calls.append(softdot.scaled_dot(x, x, out=out))

    out, interval = softdot.scaled_dot(x, x), sys.getswitchinterval()
    worker = threading.Thread(target=work)
    sys.setswitchinterval(1000)
    try:
        worker.start()
        seen.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(calls) < 200


@pytest.mark.parametrize("order", ["softdot, {}", "{}, softdot"])
def test_a_stored_or_wrapped_tensor_may_come_before_any_call(tmp_path, order):
    torch.save(softdot.quantize(torch.ones(1, 32), "mxfp4"), tmp_path / "q.pt")
    run(f"import {order.format('torch')}\nassert torch.load({str(tmp_path / 'q.pt')!r}).k == 32")
    run(
        f"import numpy, {order.format('jax')}\n"
        "q = jax.device_put(softdot.quantize(numpy.ones((1, 32), 'f'), 'mxfp4'))\n"
        "assert isinstance(q.data, jax.Array) and q.dequantize().sum() == 32"
    )


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
@pytest.mark.parametrize(("variable", "counts"), [("", [1, 2, 1]), ("2", [2, 2, 2])])
def test_pytorchs_number_of_threads_is_followed(monkeypatch, variable, counts):
    """The workspace in the verbose line holds a row for each thread."""
    monkeypatch.setenv("SOFTDOT_NUM_THREADS", variable)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("SOFTDOT_VERBOSE", "1")
    program = (
        "import softdot, torch\n"
        "softdot.softmax(torch.ones(600, 600).numpy())\n"
        "for count in 1, 2, 1:\n"
        "    torch.set_num_threads(count)\n"
        "    softdot.softmax(torch.ones(600, 600))"
    )
    log = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    )
    of_two, *sizes = map(int, re.findall(r"(\d+) bytes of workspace", log.stderr))
    assert [round(2 * size / of_two) for size in sizes] == counts
