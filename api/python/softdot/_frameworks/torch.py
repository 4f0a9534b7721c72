"""PyTorch tensors. A call goes through its custom operator whenever PyTorch has to see it, and
otherwise straight to the library, which costs a fraction of the host time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_function_stack_at,
    _increment_version,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext

from softdot._frameworks import torch_operators
from softdot._frameworks.torch_autograd import attach, tangents_of, tracked
from softdot._frameworks.torch_eager import TorchEager, scratch, to_dlpack
from softdot._native import meet_torch, run_tensors
from softdot._record import OPS, Array, Arrays, Op, Options, named, ordered
from softdot._tensor import PARTS, MXTensor

PLAIN = (torch.Tensor, torch.nn.Parameter)


def deliver(result: Array, out: Array) -> Array:
    if out is None:
        return None
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out is {tuple(out.shape)} on {out.device},"
            f" but the result is {tuple(result.shape)} on {result.device}"
        )
    return out.copy_(result)


def refuse_derivatives(op: Op, arrays: Arrays) -> None:
    gradients = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays)
    if gradients or (not is_dynamo_compiling() and any(x is not None for x in tangents_of(arrays))):
        raise RuntimeError(
            f"softdot.{op.title or op.name} with out= has no gradient, but a tensor requires one;"
            " leave out `out`, detach the tensor or use torch.no_grad()"
        )


def only_sets_a_device() -> bool:
    """torch.set_default_device leaves a mode, but one that has no need to see our calls."""
    return _len_torch_function_stack() == 1 and type(_get_function_stack_at(0)) is DeviceContext


class Torch(TorchEager):
    def call(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None = None) -> Arrays:
        if (
            is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or (_is_torch_function_mode_enabled() and not only_sets_a_device())
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
        ):
            return self.call_operator(op, arrays, options, out)
        records = is_grad_enabled()
        may_require_grad = not records or (out is None and op.rules is not None)
        done = run_tensors(op.binding, options, arrays, out, op.results, self, may_require_grad)
        if done is None:
            return self.call_operator(op, arrays, options, out)
        results, requires_grad = done
        if out:  # autograd must learn of the change, in case it saved the tensor
            _increment_version([y for y in out if y is not None])
        elif records and requires_grad:
            return attach(self, op, arrays, options, results, tracked(op, arrays))
        return results

    def call_operator(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None) -> Arrays:
        if out:
            refuse_derivatives(op, arrays + out)
        returned = OPERATORS[op.name](*arrays, *options)
        results = tuple(returned) if len(op.outputs) > 1 else (returned,)
        return tuple(map(deliver, results, out)) if out else results


def flatten(q: MXTensor[Array]) -> tuple[list[Array], tuple[object, ...]]:
    """To PyTorch None is a leaf, so a part that is absent is left out."""
    parts = named(PARTS, q._parts)
    return list(parts.values()), (*q._form, *parts)


def flatten_with_keys(q: MXTensor[Array]) -> tuple[list[tuple[Any, Array]], tuple[object, ...]]:
    return [(pytree.GetAttrKey(n), x) for n, x in named(PARTS, q._parts).items()], flatten(q)[1]


def unflatten(leaves: Iterable[Array], context: Any) -> MXTensor[Array]:
    return MXTensor._from_parts(ordered(PARTS, named(context[4:], list(leaves))), *context[:4])


framework = Torch()
meet_torch(
    *PLAIN,
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    to_dlpack,
    getattr(torch._C, "_cuda_getCurrentRawStream", None),
    torch.get_num_threads,
    scratch,
)
OPERATORS = {op.name: torch_operators.define(framework, op) for op in OPS}
pytree.register_pytree_node(
    MXTensor,
    flatten,
    unflatten,
    serialized_type_name="softdot.MXTensor",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=flatten_with_keys,
)
register_pytree_flatten_spec(MXTensor, lambda q, spec: flatten(q)[0])
torch.serialization.add_safe_globals([MXTensor])
framework.register(*PLAIN)
