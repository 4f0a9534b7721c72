"""JAX arrays. Every record is a call of one primitive, which becomes a custom call through XLA's
foreign function interface; native/xla.c is the other side."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from softdot import _native
from softdot._formats import Shape
from softdot._frameworks import jax_sharding
from softdot._frameworks.base import DType, Framework
from softdot._frameworks.jax_linear import linear_call
from softdot._frameworks.numpy import NumPyTypes
from softdot._record import (
    Array,
    Arrays,
    Named,
    Op,
    Options,
    as_gradient,
    as_tangent,
    call_mapped,
    named,
    ordered,
)
from softdot._tensor import PARTS, MXTensor

TARGET = "softdot"
Names = tuple[str, ...]

# Its operands and results are the arrays that are present. The parameter `inputs` names the former.
primitive = Primitive("softdot")
primitive.multiple_results = True


def results_of(op: Op, inputs: Named, options: Options) -> Named:
    return named(op.outputs, op.results(framework, ordered(op.inputs, inputs), options))


def as_array(x: Array) -> Array:
    """A tracer with a weak type may hold a Python number, which would reach the rules as that."""
    return jax.lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x


class Jax(NumPyTypes, Framework):
    name = "JAX"
    array = jax.Array
    math = jnp
    takes_numpy = compiles_options = True

    def call(self, op: Op, arrays: Arrays, options: Options, out: Arrays | None = None) -> Arrays:
        if out:
            raise TypeError("out is given, but JAX arrays cannot be written to")
        results = op.results(self, arrays, options)
        shapes = [None if x is None else (x.shape, self.code(x.dtype)) for x in arrays + results]
        _native.plan(op.binding, options, shapes, 0, 0, None)
        inputs = named(op.inputs, arrays)
        operands = jax_sharding.vary_alike(list(map(as_array, inputs.values())))
        values = iter(primitive.bind(*operands, op=op, inputs=tuple(inputs), options=options))
        return tuple(None if y is None else next(values) for y in results)

    def empty(self, beside: Array, shape: Shape, dtype: DType) -> Array:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"a result of this call is {dtype}, so JAX needs jax_enable_x64")
        return jax.ShapeDtypeStruct(shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Array:
        return self.empty(x, x.shape, x.dtype if dtype is None else dtype)

    def own_dtype(self, given: Any) -> DType:
        return jax.dtypes.canonicalize_dtype(np.dtype(given))

    def constant(self, beside: Array, value: object, dtype: DType) -> Array:
        x = jnp.asarray(value, self.own_dtype(dtype))
        placed = isinstance(beside, jax.Array) and not isinstance(beside, jax.core.Tracer)
        if not placed or not beside.committed:
            return x
        return jax.device_put(x, jax_sharding.replicated(beside.sharding))

    def is_mapping(self) -> bool:
        return True

    def is_tracked(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def detach(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def arange(self, beside: Array, count: int) -> Array:
        return jnp.arange(count)

    def as_bytes(self, x: Array) -> Array:
        if x.dtype.name.startswith(("float4", "float6")):
            raise TypeError(f"data has dtype {x.dtype}, which JAX cannot view as a byte an element")
        return super().as_bytes(x)

    def move(self, x: Array, device: Any, non_blocking: bool) -> Array:
        if isinstance(device, str):
            platform, _, index = device.lower().partition(":")
            device = jax.local_devices(backend=platform)[int(index or 0)]
        return jax.device_put(x, jax_sharding.where_it_fits(x, device))


# ---- The primitive's rules ----


def result_types(*operands: Any, op: Op, inputs: Names, options: Options) -> list[Any]:
    types = named(inputs, operands)
    return jax_sharding.result_types(op.axes(options), types, results_of(op, types, options))


@functools.cache
def register_handlers() -> None:
    """Not before a call: a JAX that refuses them would also refuse to start without softdot."""
    handlers = _native.xla_handlers()
    if not handlers:
        raise ImportError("softdot was built without jaxlib's headers, so it cannot serve JAX")
    for platform, handler in handlers.items():
        jax.ffi.register_ffi_target(TARGET, handler, platform=platform)


def custom_call(op: Op, options: Options, inputs: Named) -> Named:
    results = results_of(op, inputs, options)
    register_handlers()
    numbers = [float(value) if isinstance(value, (int, float)) else 0.0 for value in options]
    values = jax.ffi.ffi_call(TARGET, list(results.values()))(
        *inputs.values(),
        binding=np.frombuffer(op.bind(tuple(inputs), tuple(results)), np.uint8),
        options=np.array(numbers, np.float64),
    )
    return named(tuple(results), values)


def lowered(*operands: Array, op: Op, inputs: Names, options: Options) -> list[Array]:
    def run(piece: Named, cuts: dict[Any, Any]) -> Named:
        own = options
        if cuts and op.piece:
            piece, own = op.piece(framework, piece, options, cuts)
        return custom_call(op, own, named(op.inputs, ordered(op.inputs, piece)))

    arrays = named(inputs, operands)
    return jax_sharding.in_pieces(run, op.axes(options), arrays, results_of(op, arrays, options))


def mapped(
    operands: Sequence[Array], axes: Sequence[Any], *, op: Op, inputs: Names, options: Options
) -> tuple[list[Array], list[int]]:
    arrays, where = (ordered(op.inputs, named(inputs, values)) for values in (operands, axes))
    results = [y for y in call_mapped(framework, op, arrays, where, options) if y is not None]
    return results, [0] * len(results)


def with_tangents(
    operands: Sequence[Array], tangents: Sequence[Any], *, op: Op, inputs: Names, options: Options
) -> tuple[list[Array], list[Array]]:
    arrays = named(inputs, operands)
    moving = {
        name: t
        for name, t in zip(inputs, tangents, strict=True)
        if type(t) is not ad.Zero and t.dtype != jax.dtypes.float0
    }
    for name in moving.keys() - op.differentiable:
        raise ValueError(f"{op.refusal(name)}, so it cannot be differentiated")
    names = tuple(results_of(op, arrays, options))
    if op.formula and moving:
        formula = op.formula
        pair = jax.jvp(
            lambda moved: ordered(names, formula(framework, arrays | moved, options)),
            ({name: arrays[name] for name in moving},),
            (moving,),
        )
        return list(pair[0]), list(pair[1])
    results = primitive.bind(*operands, op=op, inputs=inputs, options=options)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    if not moving:
        return results, zeros
    assert op.rules
    rules, outputs = op.rules, ordered(op.outputs, named(names, results))
    saved = op.saved(ordered(op.inputs, arrays), outputs, options, moving)
    # The two rules run later, so they may keep types and names, but no array.
    floats = [jax.typeof(y) if y.dtype in framework.floats else None for y in results]
    kept, result_types = tuple(saved), named(names, floats)
    moving_types = {name: jax.typeof(t) for name, t in moving.items()}

    def forward(saved: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        given = named(tuple(moving_types), tangents)
        found = rules.tangent(framework, named(kept, saved), given, options)
        return [
            jax_sharding.shard_as(as_tangent(framework, found[name], own), own)
            for name, own in result_types.items()
        ]

    def backward(saved: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        kinds = {name: (own.shape, own.dtype) for name, own in moving_types.items()}
        given = named(tuple(result_types), gradients)
        found = rules.gradient(framework, named(kept, saved), given, options, kinds)
        return [
            jax_sharding.shard_as(as_gradient(framework, found[name], kinds[name]), own)
            if name in found
            else None
            for name, own in moving_types.items()
        ]

    types = [own.to_tangent_aval() for own in result_types.values()]
    found = iter(linear_call(forward, backward, types, saved.values(), moving.values()))
    return results, [
        next(found) if n in result_types else z for n, z in zip(names, zeros, strict=True)
    ]


def register() -> None:
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=True))
    jax_sharding.lowers_in_pieces(primitive)
    batching.primitive_batchers[primitive] = mapped
    ad.primitive_jvps[primitive] = with_tangents

    # To JAX, a part that is None is an empty subtree.
    keys = list(map(jax.tree_util.GetAttrKey, PARTS))
    jax.tree_util.register_pytree_with_keys(
        MXTensor,
        lambda q: (list(zip(keys, q._parts, strict=True)), q._form),
        lambda form, parts: MXTensor._from_parts(tuple(parts), *form),
    )
    framework.register()


framework = Jax()
register()
