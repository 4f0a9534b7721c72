"""The peers on a GPU. Each gives the variants of itself that are worth trying on a job."""

import ctypes
import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import softdot

from .data import (
    Dot,
    Job,
    Operand,
    Run,
    Softmax,
    Unsupported,
    decoded,
    require,
    softmax_of,
    traffic,
)

LARGEST_BLOCK = 32768  # elements; a larger Triton block spills, and takes minutes to compile


def ceiling(job: Job) -> tuple[str, list[Run]]:
    if not isinstance(job, Dot):
        return traffic(job)
    a, b = (decoded(x, torch.bfloat16) for x in (job.a, job.b))
    return "cuBLAS bf16", [lambda: torch.mm(a, b.T, out_dtype=job.out.dtype)]


def pytorch(given: Job) -> list[Run]:
    job = softmax_of(given, fused=True)
    x, dy = job.x, job.dy
    if dy is None:
        return [lambda: job.in_torch(x)]
    return [lambda: torch._softmax_backward_data(dy, x, job.axis, x.dtype)]


def unfused(given: Job) -> list[Run]:
    job = softmax_of(given)
    require(job.dy is None and not job.log)

    def run() -> Tensor:
        e = (job.x - job.x.amax(job.axis, True)).exp()
        return e / e.sum(job.axis, True)

    return [run]


def compiled(given: Job) -> list[Run]:
    job = softmax_of(given, fused=True)
    torch.compiler.reset()
    # Tuning results are not cached: those of a process that shared the GPU would be wrong.
    options: dict[str, Any] = {
        "max_autotune": True,
        "coordinate_descent_tuning": True,
        "autotune_local_cache": False,
    }
    function = torch.compile(job.in_torch, dynamic=False, options=options)
    return [lambda: function(job.x)]


@functools.cache
def cudnn_handle() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    library = ctypes.CDLL(f"libcudnn.so.{(torch.backends.cudnn.version() or 0) // 10000}")
    handle = ctypes.c_void_p()
    library.cudnnCreate(ctypes.byref(handle))
    return library, handle


def cudnn(given: Job) -> list[Run]:
    job = softmax_of(given)
    require(job.x.numel() < 2**31)
    library, handle = cudnn_handle()
    rows, columns = job.x.shape
    extents = (rows, columns, 1, 1) if job.axis else (1, rows, columns, 1)
    dtype = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}[job.x.dtype]
    layout, one, zero = ctypes.c_void_p(), ctypes.c_float(1), ctypes.c_float(0)
    library.cudnnCreateTensorDescriptor(ctypes.byref(layout))
    library.cudnnSetTensor4dDescriptor(layout, 0, dtype, *extents)
    function = library.cudnnSoftmaxForward if job.dy is None else library.cudnnSoftmaxBackward
    inputs = [part for x in job.inputs for part in (layout, ctypes.c_void_p(x.data_ptr()))]
    output = (ctypes.byref(zero), layout, ctypes.c_void_p(job.out.data_ptr()))
    algorithm, over_channels = 2 if job.log else 1, 1

    def run() -> Tensor:
        status = function(handle, algorithm, over_channels, ctypes.byref(one), *inputs, *output)
        if status:
            raise RuntimeError(f"cuDNN status {status}")
        return job.out

    return [run]


def launcher(kernel: Any, blocks: int, result: Tensor, *args: object, **options: int) -> Run:
    def run() -> Tensor:
        kernel[(blocks,)](*args, **options)
        return result

    return run


def warp_counts(elements: int) -> list[int]:
    """For 8, 16 and 32 elements a thread."""
    return sorted({min(max(elements // (32 * each), 1), 32) for each in (8, 16, 32)})


def triton_softmax(job: Softmax) -> list[Run]:
    from . import triton_kernels as kernels

    rows, n = job.x.shape
    if job.axis == 1:
        block = 1 << (n - 1).bit_length()
        require(block <= LARGEST_BLOCK)
        args = (job.x, job.dy, job.out, n, block, job.log)
        return [
            launcher(kernels.softmax_row, rows, job.out, *args, num_warps=warps)
            for warps in warp_counts(block)
        ]
    height = 1 << (rows - 1).bit_length()
    require(height <= LARGEST_BLOCK)
    widths = [width for width in (1, 2, 4, 8, 16, 32) if height * width <= LARGEST_BLOCK][-4:]
    return [
        launcher(
            kernels.softmax_columns,
            -(-n // width),
            job.out,
            job.x,
            job.out,
            n,
            rows,
            height,
            width,
            num_warps=warp_counts(height * width)[0],
        )
        for width in widths
    ]


def triton_dot(job: Dot) -> list[Run]:
    from . import triton_kernels as kernels

    m, n, k = job.problem.shape
    if m <= 16:
        tiles = [
            (16, 64, 64, 4),
            (16, 128, 64, 4),
            (16, 32, 256, 4),
            (16, 64, 128, 4),
            (16, 64, 256, 4),
            (16, 128, 128, 4),
        ]
    else:
        tiles = [
            (64, 64, 64, 4),
            (64, 64, 128, 4),
            (128, 64, 64, 4),
            (64, 128, 128, 4),
            (128, 128, 64, 4),
            (128, 128, 128, 8),
            (128, 256, 64, 8),
        ]
    a = (job.a, None) if isinstance(job.a, Tensor) else (job.a.data, job.a.scales)
    formats = ("fp16" if job.problem.dtype == "f16" else job.problem.dtype, job.b.format)
    args = (*a, job.b.data, job.b.scales, job.out, m, n, k, *job.b.data.stride(), *formats)
    return [
        launcher(
            kernels.scaled_dot, -(-m // bm) * (n // bn), job.out, *args, bm, bn, bk, num_warps=warps
        )
        for bm, bn, bk, warps in tiles
        if n % bn == 0 and k % bk == 0
    ]


def triton(job: Job) -> list[Run]:
    require(job.problem.extra != "to-bf16")
    return triton_dot(job) if isinstance(job, Dot) else triton_softmax(softmax_of(job))


def decoder(x: Operand) -> Run:
    from . import triton_kernels as kernels

    if isinstance(x, Tensor):
        return x.bfloat16
    (rows, k), transposed = x.shape, not x.data.is_contiguous()
    out = torch.empty_strided(
        x.shape, (1, rows) if transposed else (k, 1), dtype=torch.bfloat16, device="cuda"
    )
    args = (x.data, x.scales, out, k // 32, rows, x.format, transposed)
    return launcher(kernels.decode, -(-x.scales.numel() // 128), out, *args, num_warps=8)


def decode_and_cublas(job: Job) -> list[Run]:
    if not isinstance(job, Dot):
        raise Unsupported
    a, b = decoder(job.a), decoder(job.b)
    return [lambda: torch.mm(a(), b().T, out_dtype=job.out.dtype)]


def humming_product(
    a: Tensor, weights: softdot.MXTensor[Tensor], out: Tensor, bounds: Tensor | None = None
) -> Run:
    """Humming repacks MXFP4 weights, which with `bounds` are those of several experts. It is told
    the kernel that it would choose, or it would compile one for every number of rows."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    *experts, n, k = weights.shape
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config={"quant_method": "mxfp4"},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts[0] if experts else None,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_tensors({"weight": weights.data, "weight_scale": weights.scales})
    layer.transform()
    kind = {"gemm_type": "dense" if bounds is None else "grouped_contiguous"}
    tuning = get_heuristics_config(layer.humming_config, len(a), **kind)
    chosen = {"compute_config": json.dumps(kind), "tuning_config": json.dumps(tuning)}
    return lambda: layer(a, outputs=out, expert_layout=bounds, **chosen)


def humming(job: Job) -> list[Run]:
    if not isinstance(job, Dot) or job.problem.extra != "to-bf16":
        raise Unsupported
    assert isinstance(job.a, Tensor)
    return [humming_product(job.a, job.b, job.out)]


def quack(given: Job) -> list[Run]:
    from quack import softmax

    job = softmax_of(given)
    require(job.axis == 1 and job.dy is None and not job.log)
    return [lambda: softmax(job.x)]


PEERS: dict[str, Callable[[Job], list[Run]]] = {
    "PyTorch": pytorch,
    "torch.compile": compiled,
    "cuDNN": cudnn,
    "Triton": triton,
    "unfused": unfused,
    "decode+cuBLAS": decode_and_cublas,
    "Humming": humming,
    "quack": quack,
}
