"""Cross between an array at its true shape and its padded storage, inside a program.

XLA's partitioner masks uneven values within a program. Only the program's inputs and outputs must
divide, and only JAX's types for Explicit axes must. So we slice on entry and pad on exit, and in
between treat every axis as Auto.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from shard import _split
from shard._layout import AnyMesh, Layout
from shard._transfer import Move, transfer


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data"], meta_fields=["layout"])
@dataclasses.dataclass(slots=True)
class Stored:
    """The padded storage of an array with this layout."""

    data: Any
    layout: Layout


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data"], meta_fields=["layout"])
@dataclasses.dataclass(slots=True)
class Whole:
    """An array at its true shape, which is to have this layout."""

    data: Any
    layout: Layout


def is_placed(x: Any) -> bool:
    return type(x) is Stored or type(x) is Whole


def layouts_in(tree: Any) -> list[Layout]:
    return [x.layout for x in jax.tree.leaves(tree, is_placed) if is_placed(x)]


def to_whole(x: Any) -> Any:
    """The true value of `x`, if it is placed."""
    if not is_placed(x):
        return x
    data, layout = x.data, x.layout
    if type(x) is Stored:
        data = lax.slice(_repartition(x, layout.default()).data, [0] * data.ndim, layout.shape)
    return _constrain(data, layout)


def to_stored(x: Any) -> Any:
    if type(x) is not Whole:
        return x
    data, default = jnp.asarray(x.data), x.layout.default()
    if default.padded_shape != default.shape:
        widths = [(0, p - n, 0) for p, n in zip(default.padded_shape, default.shape, strict=True)]
        data = lax.pad(_constrain(data, default), lax.full_like(data, 0, shape=()), widths)
    return _repartition(Stored(_constrain(data, default), default), x.layout)


def convert(x: Stored, layout: Layout) -> Stored:
    """The same array in another layout on the same devices."""
    if x.layout.is_default and layout.is_default:  # XLA has single collectives for these.
        return to_stored(Whole(to_whole(x), layout))
    return _repartition(x, layout)


@functools.lru_cache(maxsize=64)
def auto(mesh: AnyMesh) -> AnyMesh:
    """The same mesh with its Explicit axes made Auto."""
    if not mesh.explicit_axes:
        return mesh
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def run(mesh: AnyMesh | None, f: Callable[[Any], Any], args: Any, *, stored: bool) -> Any:
    """Trace `f(args)` on Auto axes. Its placed results come out `stored`, or else plain."""

    def finish(x: Any) -> Any:
        if not is_placed(x):
            return x
        return to_stored(x) if stored else Whole(to_whole(x), x.layout)

    # An outer trace that has nothing Explicit in it could not work with an Explicit result.
    outer = [
        x.data if is_placed(x) else x
        for x in jax.tree.leaves(args, is_placed)
        if type(x) is not Stored
    ]
    explicit = (
        stored or jax.sharding.get_abstract_mesh().explicit_axes or any(map(_is_explicit, outer))
    )
    retype = explicit and not _split.is_inheriting()
    with _split.inheriting(split for layout in layouts_in(args) for split in layout.splits):
        if mesh is None:
            results = jax.tree.map(finish, f(args), is_leaf=is_placed)
        else:
            with jax.sharding.use_abstract_mesh(auto(mesh).abstract_mesh):
                results = jax.tree.map(finish, f(jax.tree.map(_untype, args)), is_leaf=is_placed)
    if mesh is not None and mesh.explicit_axes and retype:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            results = jax.tree.map(functools.partial(_retype, mesh), results, is_leaf=is_placed)
    return jax.tree.map(lambda x: x.data if type(x) is Whole else x, results, is_leaf=is_placed)


def _is_explicit(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _untype(x: Any) -> Any:
    """On Auto axes, `reshard` changes only the type."""
    return jax.reshard(x, PartitionSpec()) if _is_explicit(x) else x


def _retype(mesh: AnyMesh, x: Any) -> Any:
    if not is_placed(x):
        return x if jax.typeof(x).dtype == jax.dtypes.float0 else jax.reshard(x, PartitionSpec())
    entries = [
        tuple(axis for axis in split.axes if axis in mesh.explicit_axes) or None
        if split and length % split.partition.count == 0
        else None
        for split, length in zip(x.layout.splits, x.data.shape, strict=True)
    ]
    return type(x)(jax.reshard(x.data, PartitionSpec(*entries)), x.layout)


def _constrain(x: Any, layout: Layout) -> jax.Array:
    return lax.with_sharding_constraint(x, NamedSharding(auto(layout.mesh), layout.spec))


def _repartition(x: Stored, new: Layout) -> Stored:
    """Send each device exactly the parts that it lacks."""
    old = x.layout
    if old.splits == new.splits:
        return Stored(x.data, new)
    if 0 in new.shape:
        return Stored(_constrain(jnp.zeros(new.padded_shape, x.data.dtype), new), new)
    axes = tuple(axis for axis in new.mesh.axis_names if axis in {*old.axes, *new.axes})
    dims = [dim for dim, split in enumerate(old.splits) if split or new.splits[dim]]
    moves = _moves(old, new, axes, dims)

    def body(data: jax.Array) -> jax.Array:
        return transfer(data, axes, dims, moves, jnp.zeros(new.local_shape, data.dtype))

    # Types cannot tell that ranks which were sent the same parts now agree.
    check = set(new.axes) == set(axes)
    specs: dict[str, Any] = {"in_specs": old.spec, "out_specs": new.spec, "check_vma": check}
    return Stored(jax.shard_map(body, mesh=auto(new.mesh), **specs)(x.data), new)


def _moves(old: Layout, new: Layout, axes: _split.Axes, dims: list[int]) -> list[Move]:
    sizes = [new.mesh.shape[axis] for axis in axes]
    positions = [dict(zip(axes, index, strict=True)) for index in np.ndindex(*sizes)]
    held, wanted = (
        np.array(
            [[(box[d].start, box[d].stop) for d in dims] for box in map(layout.box, positions)]
        )
        for layout in (old, new)
    )
    # Of the replicas of a part, ask the one that differs from the receiver only where it must.
    replica = np.array([[p[axis] for axis in axes if axis not in old.axes] for p in positions])
    moves = []
    for target, want in enumerate(wanted):
        first = np.maximum(held[..., 0], want[:, 0])
        extent = np.minimum(held[..., 1], want[:, 1]) - first
        for source in np.flatnonzero((extent > 0).all(1) & (replica == replica[target]).all(1)):
            box = first[source] - held[source, :, 0], first[source] - want[:, 0], extent[source]
            moves.append(Move(int(source), target, *(tuple(part.tolist()) for part in box)))
    return moves
