"""The peers on a CPU. Each gives the variants of itself that are worth trying on a job."""

import ctypes
import ctypes.util
import functools
import os
from collections.abc import Callable
from ctypes import byref, c_void_p

import numpy as np
import torch
from torch import Tensor

from .data import Dot, Job, Run, Unsupported, decoded, require, softmax_of, traffic


def ceiling(job: Job) -> tuple[str, list[Run]]:
    """For a product, the better of PyTorch's and NumPy's sgemm on decoded operands."""
    if not isinstance(job, Dot):
        return traffic(job)
    a, weights = decoded(job.a, torch.float32), job.rotation(decoded(job.b, torch.float32))
    out = job.out
    return "sgemm", [
        lambda: torch.mm(a, next(weights).T, out=out),
        lambda: np.matmul(a.numpy(), next(weights).numpy().T, out=out.numpy()),
    ]


def pytorch(given: Job) -> list[Run]:
    job = softmax_of(given)
    x, dy, out = job.x, job.dy, job.out
    if dy is None:
        function = torch._log_softmax if job.log else torch._softmax
        return [lambda: function(x, job.axis, False, out=out)]
    return [lambda: torch._softmax_backward_data(dy, x, job.axis, x.dtype, grad_input=out)]


def bf16_linear(job: Job) -> list[Run]:
    """On weights that are already decoded."""
    if not isinstance(job, Dot):
        raise Unsupported
    a, weights = decoded(job.a, torch.bfloat16), job.rotation(decoded(job.b, torch.bfloat16))
    return [lambda: torch.nn.functional.linear(a, next(weights))]


def onnx_runtime(given: Job) -> list[Run]:
    import onnxruntime
    from onnx import TensorProto, helper

    job = softmax_of(given)
    require(job.dy is None and job.x.dtype == torch.float32)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, job.x.shape) for name in "xy")
    node = helper.make_node("LogSoftmax" if job.log else "Softmax", ["x"], ["y"], axis=job.axis)
    graph = helper.make_graph([node], "softmax", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runner = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    binding = runner.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, job.x.shape, job.x.data_ptr())
    binding.bind_output("y", "cpu", 0, np.float32, job.x.shape, job.out.data_ptr())

    def run() -> Tensor:
        runner.run_with_iobinding(binding)
        return job.out

    return [run]


@functools.cache
def onednn_library() -> ctypes.CDLL:
    name = os.environ.get("ONEDNN_LIBRARY") or ctypes.util.find_library("dnnl")
    if not name:
        raise ImportError("libdnnl is not on the library path, and ONEDNN_LIBRARY is not set")
    # PyTorch holds a oneDNN of its own, whose symbols must not stand in for this one's.
    return ctypes.CDLL(name, os.RTLD_DEEPBIND)


def dnnl(what: str, *args: object) -> c_void_p:
    """Calls one of oneDNN's constructors. The few objects that a run makes are never freed."""
    made = c_void_p()
    status, unimplemented = getattr(onednn_library(), f"dnnl_{what}")(byref(made), *args), 3
    require(status != unimplemented)
    if status:
        raise RuntimeError(f"oneDNN status {status} from {what}")
    return made


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", c_void_p))


def onednn(given: Job) -> list[Run]:
    job = softmax_of(given)
    # The numbers are those of dnnl_types.h in oneDNN 3.
    cpu, in_order, training, algorithm = 1, 1, 64, 0x30000 + job.log
    source, target, source_gradient, target_gradient = 1, 17, 129, 145
    require(job.x.dtype != torch.float64)
    dtype = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}[job.x.dtype]

    engine = dnnl("engine_create", cpu, ctypes.c_size_t(0))
    stream = dnnl("stream_create", engine, in_order)
    shape, strides = ((ctypes.c_int64 * 12)(*values) for values in (job.x.shape, job.x.stride()))
    layout = dnnl("memory_desc_create_with_strides", 2, shape, dtype, strides)
    plan = dnnl(
        "softmax_forward_primitive_desc_create",
        engine,
        training,
        algorithm,
        layout,
        layout,
        job.axis,
        None,
    )
    roles = {source: job.x, target: job.out}
    if job.dy is not None:
        plan = dnnl(
            "softmax_backward_primitive_desc_create",
            engine,
            algorithm,
            *[layout] * 3,
            job.axis,
            plan,
            None,
        )
        roles = {target: job.x, target_gradient: job.dy, source_gradient: job.out}
    primitive = dnnl("primitive_create", plan)
    arguments = (Argument * len(roles))(
        *(
            Argument(role, dnnl("memory_create", layout, engine, c_void_p(x.data_ptr())))
            for role, x in roles.items()
        )
    )

    def run() -> Tensor:
        onednn_library().dnnl_primitive_execute(primitive, stream, len(roles), arguments)
        return job.out

    return [run]


PEERS: dict[str, Callable[[Job], list[Run]]] = {
    "PyTorch": pytorch,
    "bf16-linear": bf16_linear,
    "ONNX-Runtime": onnx_runtime,
    "oneDNN": onednn,
}
