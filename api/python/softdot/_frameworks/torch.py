"""PyTorch tensors. A call goes through its custom operator whenever PyTorch has to see it, and
otherwise straight to the library, which costs a fraction of the host time."""

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from softdot._frameworks import torch_operators
from softdot._frameworks.eager import Exported
from softdot._frameworks.torch_autograd import Softdot, check_differentiable, tangents_of, tracked
from softdot._frameworks.torch_eager import CODES, TorchEager, to_dlpack
from softdot._native import run
from softdot._record import OPS, Array, Arrays, Op, Options
from softdot._tensor import MXTensor

PLAIN = (torch.Tensor, torch.nn.Parameter)


def export_plain(arrays: Arrays, exported: list[Exported | None]) -> bool | None:
    """Appends the tensors as eager.export gives them, and tells whether any requires a gradient.
    The result is None if one is more than plain memory."""
    requires_grad = False
    for x in arrays:
        if x is None:
            exported.append(None)
            continue
        if type(x) not in PLAIN or x.is_neg() or x._is_zerotensor():
            return None
        try:
            size = x.untyped_storage().nbytes()
            exported.append((to_dlpack(x), CODES[x.dtype], size, x.storage_offset()))
        except (RuntimeError, BufferError, KeyError):  # such as a meta or batched tensor
            return None
        requires_grad = requires_grad or x.requires_grad
    return requires_grad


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


class Torch(TorchEager):
    def call(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None = None) -> Arrays:
        if (
            is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
        ):
            return self.call_operator(op, arrays, options, out)
        exported: list[Exported | None] = []
        requires_grad = export_plain(arrays + out if out else arrays, exported)
        records = requires_grad and torch.is_grad_enabled()
        if requires_grad is None or (records and (out or not op.rules)):
            return self.call_operator(op, arrays, options, out)
        if records:
            check_differentiable(op, tracked(op, arrays))
        results = out or op.results(self, arrays, options)
        if not out:
            for y in results:
                exported.append(None if y is None else (to_dlpack(y), CODES[y.dtype]))
        run(op.binding, options, exported, *self.place(arrays[0]))
        if records:
            results = Softdot.apply((self, op, options, results, ()), *arrays)
        elif out:  # autograd must learn of the change, in case it saved the tensor
            torch.autograd.graph.increment_version([y for y in out if y is not None])
        return results

    def call_operator(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None) -> Arrays:
        if out:
            refuse_derivatives(op, arrays + out)
        returned = OPERATORS[op.name](*arrays, *options)
        results = tuple(returned) if len(op.outputs) > 1 else (returned,)
        return tuple(map(deliver, results, out)) if out else results


def flatten_with_keys(q: MXTensor[Array]) -> tuple[list[tuple[object, Array]], object]:
    parts, form = q._flatten()
    return [(pytree.GetAttrKey(name), x) for name, x in parts.items()], form


framework = Torch()
OPERATORS = {op.name: torch_operators.define(framework, op) for op in OPS}
pytree.register_pytree_node(
    MXTensor,
    lambda q: (list(q._flatten()[0].values()), q._flatten()[1]),
    lambda parts, form: MXTensor._unflatten(form, parts),
    serialized_type_name="softdot.MXTensor",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=flatten_with_keys,  # type: ignore[arg-type]
)
torch.serialization.add_safe_globals([MXTensor])
framework.register(*PLAIN)
