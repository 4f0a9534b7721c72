"""A problem's inputs, softdot's call on them, and the check that every contender must pass."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

import softdot
from softdot._frameworks.torch_eager import eager
from softdot._ops import logits, scaled_dot, softmax

from .suites import Problem

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}
ROTATED_BYTES = 256 << 20  # of weights, so that none is still in a CPU's cache

Run = Callable[[], Any]
Operand = softdot.MXTensor[Tensor] | Tensor


class Unsupported(Exception):
    """A peer does not do this problem."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def size_of(x: Operand) -> int:
    return x.nbytes if isinstance(x, Tensor) else x.data.nbytes + x.scales.nbytes


def decoded(x: Operand, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if isinstance(x, Tensor) else x.dequantize(dtype)


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact).norm() / exact.norm())


def random_operand(dtype: str, rows: int, k: int, device: str) -> Operand:
    x = torch.randn(rows, k, device=device, dtype=DTYPES.get(dtype, torch.bfloat16))
    if dtype in DTYPES:
        return x
    q = softdot.quantize(x, dtype)
    q.scales.random_(120, 130)
    return q


def softmax_kernel(
    x: Tensor, axis: int, scale: float, log: bool, causal: bool, mask: Tensor | None, out: Tensor
) -> str:
    options = logits.Options(axis, scale, 0.0, causal, 0, False, False, log, None, False)
    return eager.kernel(softmax.SOFTMAX, (x, None, mask, None, None, out, None), options)


class Softmax:
    """Forward, or backward with x standing for the forward pass's output."""

    def __init__(self, problem: Problem, device: str):
        self.problem, self.axis, self.log = problem, problem.axis, problem.log
        self.x = torch.empty(problem.shape, device=device, dtype=DTYPES[problem.dtype]).normal_(
            0, 3
        )
        self.dy = torch.randn_like(self.x) if problem.op == "backward" else None
        if self.dy is not None:
            (softdot.log_softmax if self.log else softdot.softmax)(self.x, self.axis, out=self.x)
        self.out = torch.empty_like(self.x)
        self.inputs = [self.x] if self.dy is None else [self.x, self.dy]
        self.bytes, self.flops = self.x.nbytes * (len(self.inputs) + 1), 0
        # Peers may round in between; a 16-bit result is often subnormal on a long row.
        self.tolerance = 1e-4 if problem.dtype in ("f32", "f64") else 3e-2
        # ONNX Runtime and oneDNN get bare buffers. The nearest that softdot has is NumPy's views.
        bare = device == "cpu" and problem.dtype == "f32"
        self.arrays: list[Any] = [x.numpy() if bare else x for x in (self.out, *self.inputs)]

    def run(self) -> Tensor:
        out, x, *dy = self.arrays
        if dy:
            softdot.softmax_backward(x, dy[0], self.axis, log=self.log, out=out)
        else:
            (softdot.log_softmax if self.log else softdot.softmax)(x, self.axis, out=out)
        return self.out

    def kernel(self) -> str:
        if self.dy is None:
            return softmax_kernel(self.x, self.axis, 1.0, self.log, False, None, self.out)
        options = logits.Options(self.axis, 1.0, 0.0, False, 0, False, False, self.log, None, False)
        arrays = self.x, self.dy, None, None, None, None, None, self.out, None, None
        return eager.kernel(softmax.BACKWARD, arrays, options)

    def in_torch(self, x: Tensor) -> Tensor:
        return torch_softmax(self.axis, self.log, x, self.dy)

    def error(self, result: Tensor) -> float:
        def sample(x: Tensor) -> Tensor:
            lines = x.movedim(self.axis, -1)
            return torch.cat([lines[:: max(len(lines) // 8, 1)], lines[-1:]]).double()

        return relative_error(
            sample(result), torch_softmax(-1, self.log, *map(sample, self.inputs))
        )


class Fused(Softmax):
    """Attention scores with a scale and a mask, or logits with a float32 result."""

    def __init__(self, problem: Problem, device: str):
        super().__init__(problem, device)
        keys = problem.shape[-1]
        self.scale, self.causal = (
            1.0 if problem.extra == "to-f32" else 0.125,
            problem.extra == "causal",
        )
        self.mask = torch.rand(keys, device=device) < 0.9 if problem.extra == "mask" else None
        # PyTorch's softmax has no causal mask of its own.
        self.kept = (
            torch.ones(keys, keys, device=device).bool().tril() if self.causal else self.mask
        )
        if self.kept is None:
            self.out = torch.empty_like(self.x, dtype=torch.float32)
        self.bytes = self.x.nbytes + self.out.nbytes

    def run(self) -> Tensor:
        return softdot.softmax(
            self.x, scale=self.scale, mask=self.mask, causal=self.causal, out=self.out
        )

    def kernel(self) -> str:
        return softmax_kernel(self.x, -1, self.scale, False, self.causal, self.mask, self.out)

    def in_torch(self, x: Tensor) -> Tensor:
        if self.kept is None:
            return torch.softmax(x, -1, dtype=torch.promote_types(x.dtype, torch.float32))
        return torch.softmax(torch.where(self.kept, self.scale * x, -math.inf), -1)

    def error(self, result: Tensor) -> float:
        step = len(result) // 3
        return relative_error(result[::step], self.in_torch(self.x[::step].double()))


def torch_softmax(axis: int, log: bool, x: Tensor, dy: Tensor | None = None) -> Tensor:
    if dy is None:
        return (torch.log_softmax if log else torch.softmax)(x, axis)
    return (dy - x.exp() * dy.sum(axis, True)) if log else x * (dy - (x * dy).sum(axis, True))


class Dot:
    tolerance = 1e-2  # peers round f16 operands to bf16

    def __init__(self, problem: Problem, device: str):
        self.problem = problem
        m, n, k = problem.shape
        self.a = random_operand(problem.dtype, m, k, device)
        b = random_operand(problem.b_dtype, n, k, device)
        assert isinstance(b, softdot.MXTensor)
        self.b = (
            softdot.MXTensor(b.data.T.contiguous().T, b.scales, b.format, k=k)
            if problem.b_transposed
            else b
        )
        dtype = torch.bfloat16 if problem.extra == "to-bf16" else torch.float32
        self.out = torch.empty(m, n, device=device, dtype=dtype)
        self.bytes, self.flops = size_of(self.a) + size_of(b) + self.out.nbytes, 2 * m * n * k
        self.weights = self.rotation(self.b)
        self.floats = decoded(self.a, torch.bfloat16) if problem.extra == "quantizing" else None

    def rotation(self, b: Any) -> Iterator[Any]:
        """Equal copies of B in turn. On a GPU the cache is flushed instead."""
        count = (
            1 if self.out.is_cuda or len(self.out) > 64 else math.ceil(ROTATED_BYTES / size_of(b))
        )
        if isinstance(b, Tensor):
            return itertools.cycle([b.clone() for _ in range(count)])
        return itertools.cycle([copy.deepcopy(b) for _ in range(count)])

    def run(self) -> Tensor:
        precision: Literal["exact", "fast"] = "fast" if self.problem.fast else "exact"
        a = self.a if self.floats is None else softdot.quantize(self.floats, self.problem.dtype)
        return softdot.scaled_dot(a, next(self.weights), precision=precision, out=self.out)

    def kernel(self) -> str:
        a, a_format, a_k = scaled_dot.parts_of(self.a)
        b, b_format, b_k = scaled_dot.parts_of(self.b)
        options = scaled_dot.Options(
            self.problem.fast, a_format, a_k, b_format, b_k, None, 0, False
        )
        return eager.kernel(scaled_dot.DOT, (*a, *b, None, self.out), options)

    @functools.cached_property
    def exact(self) -> Tensor:
        a, b = (decoded(x, torch.float32) for x in (self.a, self.b))
        return a[::37].double() @ b[::29].double().T

    def error(self, result: Tensor) -> float:
        return relative_error(result[::37, ::29], self.exact)


class Conversion:
    tolerance = 0.0

    def __init__(self, problem: Problem, device: str):
        self.problem = problem
        self.x = torch.randn(problem.shape, device=device, dtype=DTYPES[problem.dtype])
        self.format = problem.b_dtype
        self.q = softdot.quantize(self.x, self.format)
        self.quantizes = problem.op == "quantize"
        self.values = torch.empty_like(self.x)
        self.out = self.q.scales if self.quantizes else self.values
        self.bytes, self.flops = self.x.nbytes + size_of(self.q), 0

    def run(self) -> Any:
        if self.quantizes:
            return softdot.quantize(self.x, self.format, out=self.q)
        return self.q.dequantize(out=self.values)

    def kernel(self) -> str:
        return self.problem.op

    def error(self, result: Any) -> float:
        """Against the CPU backend, on some rows."""
        exact = softdot.quantize(self.x[::501].cpu(), self.format).dequantize(self.x.dtype)
        return relative_error(decoded(result, self.x.dtype)[::501].cpu(), exact.double())


Job = Softmax | Dot | Conversion


def softmax_of(job: Job, fused: bool = False) -> Softmax:
    if not isinstance(job, Softmax) or (isinstance(job, Fused) and not fused):
        raise Unsupported
    return job


def make_job(problem: Problem, device: str) -> Job:
    torch.manual_seed(1)
    if problem.op in ("softmax", "backward"):
        return (Fused if problem.extra else Softmax)(problem, device)
    return Dot(problem, device) if problem.op == "dot" else Conversion(problem, device)


def traffic(job: Job) -> tuple[str, list[Run]]:
    """The ceiling of a job that only moves memory: a copy, or with two inputs an addition."""
    if isinstance(job, Softmax) and job.dy is not None:
        x, dy, out = job.x, job.dy, job.out
        return "add", [lambda: torch.add(x, dy, out=out)]
    source = torch.randn(job.bytes // 8, device=job.out.device)
    target = torch.empty_like(source)
    return "copy", [lambda: target.copy_(source), lambda: torch.neg(source, out=target)]
