"""Each record as a custom operator torch.ops.softdot.*, for whatever watches PyTorch's calls."""

import typing
from typing import Any

import torch

from softdot._frameworks.base import Framework
from softdot._frameworks.torch_autograd import differentiate
from softdot._frameworks.torch_checks import Described, check, check_inputs
from softdot._frameworks.torch_eager import eager
from softdot._record import Array, Arrays, Op, Options, call_mapped

# The only option of any other type is a dtype.
SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}

library = torch.library.Library("softdot", "DEF")

# Dynamo shows Python code a symbolic number as a plain one. An operator sees the symbol, and can
# answer through its result's shape. Nothing uses that result, so it leaves the graph.
library.define("empty_unless_symbol(Scalar number) -> Tensor")
library.impl(
    "empty_unless_symbol",
    lambda number: torch.empty(int(isinstance(number, (torch.SymFloat, torch.SymInt)))),
    "CompositeImplicitAutograd",
)


def without_axis(x: Array, axis: int | None) -> Array:
    return x if axis is None else Described(x.shape[:axis] + x.shape[axis + 1 :], x.dtype, x.device)


def define(xp: Framework, op: Op) -> Any:
    """Returns the operator. It takes the arrays and then the options."""
    hints, count = typing.get_type_hints(op.options), len(op.inputs)
    arguments = [f"Tensor? {name}" for name in op.inputs]
    arguments += [f"{SCHEMA_TYPES.get(hints[n], 'ScalarType?')} {n}" for n in op.options._fields]
    # An output that is absent comes back as None, as with PyTorch's own backward operators.
    schema = f"{op.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"
    library.define(schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    operator = getattr(torch.ops.softdot, op.name).default

    def as_kernel(function: Any) -> Any:
        def kernel(*args: Any) -> Any:
            results = function(args[:count], op.options(*args[count:]))
            return results if len(results) > 1 else results[0]

        return kernel

    def real(arrays: Arrays, options: Options) -> Arrays:
        return eager.call(op, arrays, options)

    def fake(arrays: Arrays, options: Options) -> Arrays:
        results = op.results(eager, arrays, options)
        check(op, arrays + results, options)
        return results

    def autograd(arrays: Arrays, options: Options) -> Arrays:
        def run(primals: Arrays) -> Arrays:
            with torch._C._AutoDispatchBelowAutograd():
                results = operator(*primals, *options)
            return tuple(results) if len(op.outputs) > 1 else (results,)

        return differentiate(xp, op, arrays, options, run)

    def vmap(info: Any, axes: tuple[int | None, ...], *args: Any) -> Any:
        arrays, options = args[:count], op.options(*args[count:])
        # The new axis could make a bad axis or rank look right.
        check_inputs(op, tuple(map(without_axis, arrays, axes)), options)
        results = call_mapped(xp, op, arrays, axes[:count], options)
        if len(results) == 1:
            return results[0], 0
        return results, tuple(None if y is None else 0 for y in results)

    library.impl(op.name, as_kernel(real), "CompositeExplicitAutograd")
    library.impl(op.name, as_kernel(autograd), "Autograd")
    torch.library.register_fake(operator, as_kernel(fake), lib=library)
    torch.library.register_vmap(operator, vmap, lib=library)
    return operator
