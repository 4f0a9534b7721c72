"""Calls on arrays that lie on several devices. A record's Axes tell how they may be cut."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import dispatch
from jax._src.mesh import use_abstract_mesh
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from softdot._record import Array, Axes, Cut, Named, named

Labels = dict[str, list[Hashable]]  # of each array's axes; None for one that broadcasts
Cuts = dict[Hashable, tuple[str, ...]]  # the axes of the mesh over which a label is cut


def labels_of(axes: Axes, arrays: Named) -> Labels:
    labels: Labels = {}
    for name, x in arrays.items():
        last = list(axes.last.get(name, ()))[::-1]
        own = [last[back] if back < len(last) else -1 - back for back in range(len(x.shape))]
        labels[name] = [
            None if n == 1 else label for label, n in zip(own[::-1], x.shape, strict=True)
        ]
    return labels


def choose_cuts(labels: Labels, shardings: Mapping[str, Any]) -> Cuts:
    """An earlier array decides, and no axis of the mesh cuts two labels."""
    cuts: Cuts = {}
    for name, sharding in shardings.items():
        for label, entry in zip(labels[name], getattr(sharding, "spec", ()), strict=False):
            over = (entry,) if isinstance(entry, str) else tuple(entry or ())
            taken = {axis for others in cuts.values() for axis in others}
            if over and label is not None and label not in cuts and taken.isdisjoint(over):
                cuts[label] = over
    return cuts


def spec_of(labels: Sequence[Hashable], cuts: Cuts) -> PartitionSpec:
    return PartitionSpec(*(cuts.get(label) for label in labels))


# ---- Meshes with explicit or manual axes, which are part of an array's type ----


def varying_axes(x: Array) -> frozenset[str]:
    own = jax.typeof(x)
    return frozenset(own.manual_axis_type.varying if hasattr(own, "manual_axis_type") else own.vma)


def vary_alike(arrays: list[Array]) -> list[Array]:
    """Under shard_map, marks each array as varying over all axes over which any does. The transpose
    of that mark is what sums a replicated input's gradient."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    every = frozenset().union(*map(varying_axes, arrays))
    lax: Any = jax.lax

    def vary(x: Array) -> Array:
        axes = tuple(sorted(every - varying_axes(x), key=str))
        if not axes:
            return x
        return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, axes)

    return list(map(vary, arrays))


def result_types(axes: Axes, types: Named, results: Named) -> list[Any]:
    labels = labels_of(axes, types | results)
    shardings = {name: own.sharding for name, own in types.items()}
    cuts = choose_cuts(labels, shardings)
    first = next(iter(types.values()))
    mesh = next((s.mesh for s in shardings.values() if not s.mesh.empty), first.sharding.mesh)
    return [
        first.update(
            shape=y.shape,
            dtype=y.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh, spec_of(labels[name], cuts)),
        )
        for name, y in results.items()
    ]


def shard_as(x: Array, own: Any) -> Array:
    if jax.typeof(x).sharding.spec == own.sharding.spec:
        return x
    return jax.sharding.reshard(x, own.sharding)


# ---- What each device runs ----


def lowers_in_pieces(primitive: Any) -> None:
    """JAX tells a lowering rule the devices, which in_pieces needs, only if it is on this list."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """A piece is traced while the program compiles, under a mesh that does not apply to it."""
    with use_abstract_mesh(AbstractMesh((), ())):
        yield


def in_pieces(
    run: Callable[[Named, dict[Hashable, Cut]], Named], axes: Axes, inputs: Named, results: Named
) -> list[Array]:
    """`run` on each device's piece of the inputs, in whatever way XLA finds them cut."""
    arrays = inputs | results
    labels = {
        name: [None if label in axes.whole else label for label in own]
        for name, own in labels_of(axes, arrays).items()
    }
    extents = {
        label: n
        for name, x in arrays.items()
        for label, n in zip(labels[name], x.shape, strict=True)
    }
    names, outputs = tuple(inputs), tuple(results)

    def partition(mesh: Any, operands: Sequence[Any], unused: Any) -> tuple[Any, ...]:
        cuts = choose_cuts(labels, named(names, [x.sharding for x in operands]))
        counts = {label: math.prod(mesh.shape[axis] for axis in cuts[label]) for label in cuts}
        # XLA would pad the pieces of any other extent.
        cuts = {label: over for label, over in cuts.items() if extents[label] % counts[label] == 0}

        @without_mesh()
        def run_piece(*piece: Array) -> list[Array]:
            places = {
                label: Cut(
                    jax.lax.axis_index(over) * (extents[label] // counts[label]),
                    extents[label],
                    [name for name in names if label in labels[name]],
                )
                for label, over in cuts.items()
            }
            found = run(named(names, piece), places)
            for name in outputs:
                over = tuple(axis for n in cuts if n not in labels[name] for axis in cuts[n])
                found[name] = jax.lax.psum(found[name], over) if over else found[name]
            return list(found.values())

        def shardings(which: Sequence[str]) -> list[Any]:
            if mesh.empty:
                return [replicated(operands[0].sharding)] * len(which)
            return [NamedSharding(mesh, spec_of(labels[name], cuts)) for name in which]

        return mesh, run_piece, shardings(outputs), tuple(shardings(names))

    def factors(which: Sequence[str]) -> tuple[ArrayMapping, ...]:
        numbers = {label: number for number, label in enumerate(extents)}
        return tuple(
            ArrayMapping(
                *(
                    f"{name}_{d}" if n is None else f"f{numbers[n]}"
                    for d, n in enumerate(labels[name])
                )
            )
            for name in which
        )

    call = custom_partitioning(lambda *operands: list(run(named(names, operands), {}).values()))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=SdyShardingRule(factors(names), factors(outputs)),
    )
    return list(call(*inputs.values()))


# ---- Placing arrays ----


def replicated(sharding: Any) -> Any:
    """On all of a sharding's devices."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    if len(sharding.device_set) == 1:
        return sharding
    return type(sharding).get_replicated(sharding._device_assignment)


def where_it_fits(x: Array, device: Any) -> Any:
    """A sharding of an MXTensor, for one of its arrays: a tensor scale is too small to cut."""
    small = isinstance(device, NamedSharding) and x.dtype != "uint8"
    return replicated(device) if small else device
