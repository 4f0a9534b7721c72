"""A linear function with a transpose of its own.

JAX makes reverse mode by transposing forward mode. With this primitive as the tangent of a call,
forward mode runs the record's tangent rule, and reverse mode its gradient rule.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from softdot._frameworks.jax_sharding import lowers_in_pieces
from softdot._record import Array

# Takes the constants and the values in which it is linear. In a transpose, None stands for zeros.
Linear = Callable[[Sequence[Array], Sequence[Array]], list[Array]]

primitive = Primitive("softdot_linear")
primitive.multiple_results = True


def linear_call(
    forward: Linear,
    backward: Linear,
    types: Iterable[Any],
    constants: Iterable[Array],
    values: Iterable[Array],
) -> list[Array]:
    """forward(constants, values), whose results have `types`."""
    fixed = list(constants)
    results: list[Array] = primitive.bind(
        *fixed, *values, forward=forward, backward=backward, types=tuple(types), count=len(fixed)
    )
    return results


def evaluate(*operands: Array, forward: Linear, count: int, **unused: Any) -> list[Array]:
    return forward(operands[:count], operands[count:])


def transpose(
    gradients: Sequence[Any], *operands: Any, backward: Linear, count: int, **unused: Any
) -> list[Array]:
    given = [None if type(g) is ad.Zero else g for g in gradients]
    if all(g is None for g in given):
        return [None] * len(operands)
    pairs = zip(backward(operands[:count], given), operands[count:], strict=True)
    return [None] * count + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


def with_tangents(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}

    def of_moving(moved: dict[int, Array]) -> list[Array]:
        return evaluate(*(moved.get(i, x) for i, x in enumerate(operands)), **params)

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))


def mapped(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: Linear,
    backward: Linear,
    count: int,
    **unused: Any,
) -> tuple[list[Array], list[int]]:
    of_constants, of_values = tuple(axes[:count]), tuple(axes[count:])

    def all_forward(constants: Sequence[Array], values: Sequence[Array]) -> list[Array]:
        return jax.vmap(forward, (of_constants, of_values))(tuple(constants), tuple(values))

    def all_backward(constants: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        found = jax.vmap(backward, (of_constants, 0))(tuple(constants), gradients)
        return [
            g if g is None else g.sum(0) if axis is None else jnp.moveaxis(g, 0, axis)
            for g, axis in zip(found, of_values, strict=True)
        ]

    constants, values = operands[:count], operands[count:]
    types = jax.make_jaxpr(all_forward)(constants, values).out_avals
    return linear_call(all_forward, all_backward, types, constants, values), [0] * len(types)


primitive.def_impl(evaluate)
primitive.def_abstract_eval(lambda *operands, types, **unused: list(types))
mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
lowers_in_pieces(primitive)
ad.primitive_transposes[primitive] = transpose
ad.primitive_jvps[primitive] = with_tangents
batching.primitive_batchers[primitive] = mapped
