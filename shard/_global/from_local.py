"""Make one array from the rows that each process has."""

import itertools
from collections.abc import Mapping
from typing import Any, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from shard._global.array import Array
from shard._global.put import Key, NumPyArray, Tree, assemble
from shard._layout import arguments
from shard._layout.layout import axes_by_dimension, lay_out, within
from shard._layout.partition import Chunks, Sizes

PyTree = Any


@overload
def from_local(x: NumPyArray, sharding: Any, *, axis: int = 0) -> Array: ...
@overload
def from_local(x: jax.Array, sharding: Any, *, axis: int = 0) -> Array: ...
@overload
def from_local(
    x: Mapping[Key, ArrayLike | Array], sharding: Any, *, axis: int = 0
) -> dict[Key, Array]: ...
@overload
def from_local(x: Tree, sharding: Any, *, axis: int = 0) -> PyTree: ...
def from_local(x: PyTree, sharding: Any, *, axis: int = 0) -> PyTree:
    """Join the rows that each process passes, however many, into one `shard.Array`.

    Every process must call this. Its rows stay on its own devices, and the result has them in the
    order of those devices along `axis`. Processes whose devices replicate each other along `axis`
    pass the same rows.

    Args:
        x: This process's rows: an array, or a pytree of arrays.
        sharding: A `NamedSharding` that splits `axis` over all processes, or a pytree prefix of
            them.
        axis: The dimension to join along. The processes must agree on all others.

    Returns:
        `x` with a `shard.Array` of all processes' rows for each leaf.

    Examples:
        >>> rows = jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.P("i"))
        >>> from_local(np.arange(5), rows)  # Here there is one process.
        shard.Array(int32[5], dimension 0: 5 over 'i' as 3,2, 16.7% padding)
    """
    leaves, tree = jax.tree.flatten(x)
    shardings = arguments.spread("shard.from_local", "sharding", sharding, x)
    pairs = zip(leaves, shardings, strict=True)
    return jax.tree.unflatten(tree, [_from_local(np.asarray(x), s, axis) for x, s in pairs])


def _from_local(rows: np.ndarray, sharding: Any, axis: int) -> Array:
    from jax.experimental import multihost_utils

    caller = "shard.from_local"
    mesh, spec = arguments.mesh_and_spec(caller, "sharding", sharding)

    # All processes learn all shapes before any may raise, so that they raise together.
    own = f"{rows.dtype.name} {' '.join(map(str, rows.shape))}".ljust(256).encode()
    gathered = multihost_utils.process_allgather(np.frombuffer(own, np.uint8))
    described = [bytes(line).decode().split() for line in gathered]
    shapes = [tuple(map(int, words[1:])) for words in described]
    if not all(-len(shape) <= axis < len(shape) for shape in shapes):
        raise ValueError(f"{caller}: axis={axis} is out of range for the shapes {shapes}.")
    others = {(w[0], *np.delete(shape, axis)) for w, shape in zip(described, shapes, strict=True)}
    if len(others) > 1:
        found = [f"{w[0]}{list(shape)}" for w, shape in zip(described, shapes, strict=True)]
        raise ValueError(
            f"{caller}: the processes pass {found}.\nThey may differ only along axis={axis}."
        )

    axis %= rows.ndim
    names = axes_by_dimension(caller, rows.ndim, mesh, spec)[axis]
    at = [mesh.axis_names.index(name) for name in names]
    by_rank = np.moveaxis(mesh.devices, at, range(len(at)))
    by_rank = by_rank.reshape(int(np.prod(by_rank.shape[: len(at)])), -1)
    owners = [frozenset(device.process_index for device in devices) for devices in by_rank]
    runs = [(processes, len(list(run))) for processes, run in itertools.groupby(owners)]
    if sorted(p for processes, _ in runs for p in processes) != list(range(len(shapes))):
        raise ValueError(
            f"{caller}: along axis={axis}, the ranks belong to the processes "
            f"{[sorted(o) for o in owners]}.\nUse a mesh that gives each process one run of ranks."
        )
    sizes, start = list[int](), 0
    for processes, count in runs:
        lengths = {shapes[p][axis] for p in processes}
        if len(lengths) > 1:
            raise ValueError(
                f"{caller}: the processes {sorted(processes)} hold the same ranks of the spec "
                f"{spec}, but pass {sorted(lengths)} rows.\nSplit axis={axis} over all processes."
            )
        start = sum(sizes) if jax.process_index() in processes else start
        sizes += Chunks().partition(lengths.pop(), count).lengths

    shape = (*rows.shape[:axis], sum(sizes), *rows.shape[axis + 1 :])
    layout = lay_out(caller, shape, mesh, spec, {axis: Sizes(sizes)})
    held = tuple(range(start * (d == axis), n) for d, n in enumerate(shape))
    kind = getattr(sharding, "memory_kind", None)
    data = assemble(lambda box: rows[within(box, held)], rows.dtype, layout, None, kind)
    return Array(data, layout)
