"""Operations that depend on the order of a split dimension. None gathers the array."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import collectives
from shard import _collectives, _padded, _reduce, _shapes, _split
from shard._block import Block
from shard._padded import Padded
from shard._partition import Partition, integer
from shard._split import Split
from shard._transfer import Move, transfer


def cumsum(b: Any, axis: int | None = None) -> Any:
    """`jnp.cumsum` of the whole array, split as `b` is. Ranks exchange only their totals."""
    b, dim = _along("shard.cumsum", b, axis)
    dtype = jax.eval_shape(jnp.cumsum, jax.ShapeDtypeStruct((1,), b.dtype)).dtype
    data = _padded.fill(b.data, b._splits, 0, [dim]).astype(_reduce.wide(dtype))
    result = jnp.cumsum(data, dim)
    if split := b._splits[dim]:
        total = data.sum(dim, dtype=data.dtype, keepdims=True)
        result += _split.sum_of_earlier_ranks(total, split.axes)
    return b._like(_padded.fill(result.astype(dtype), b._splits, 0, [dim]))


def top_k(b: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    """`lax.top_k` of the whole array: the `k` largest along `axis`, and their indices in it."""
    caller = "shard.top_k"
    (b, dim), k = _along(caller, b, axis), integer(caller, "k", k)
    split = b._splits[dim] and _padded.static(caller, b._splits[dim])
    length = split.size if split else b.data.shape[dim]
    if not 0 <= k <= length:
        raise ValueError(
            f"{caller}: k={k}, but axis={axis} has length {length}.\nPass 0 to {length}."
        )

    def choose(data: jax.Array, count: int) -> jax.Array:
        chosen = lax.top_k(jnp.moveaxis(lax.stop_gradient(data), dim, -1), count)[1]
        return jnp.moveaxis(chosen, -1, dim)

    def pick(data: jax.Array, chosen: jax.Array) -> jax.Array:
        return jnp.take_along_axis(data, chosen, dim, mode="clip")

    if not split:
        chosen = choose(b.data, k)
        return b._like(pick(b.data, chosen)), b._like(chosen)

    # Padding comes last and holds the least value, so it loses even a tie.
    data = _padded.fill(b.data, b._splits, _least(b.dtype), [dim])
    few = Split(split.axes, Partition(tuple(min(n, k) for n in split.partition.lengths)))
    chosen = choose(data, few.capacity)
    values, indices = (
        _padded.view(
            _collectives.all_gather(Block(x, _padded.replace(b._splits, dim, few)), few.axes)
        )
        for x in (pick(data, chosen), chosen + split.offset())
    )
    chosen = choose(values.data, k)
    return values._like(pick(values.data, chosen)), values._like(pick(indices.data, chosen))


def take(b: Any, indices: Any, axis: int | None = None) -> Any:
    """`jnp.take` by index in the whole array, as in an embedding lookup.

    `indices` must be the same on all ranks that split `axis`, and may be a block over other axes.
    As in `jnp.take`, a negative index counts from the end, and one out of range gives NaN.
    """
    caller = "shard.take"
    (b, dim), wanted = _along(caller, b, axis), _padded.view(indices)
    if not jnp.issubdtype(wanted.dtype, jnp.integer):
        raise TypeError(f"{caller}: indices has dtype {wanted.dtype}.\nPass integers.")
    split, splits = b._splits[dim], _padded.replace(b._splits, dim, *wanted._splits)
    _padded.check_distinct_axes(caller, [*splits, split], b, indices)
    index = wanted.data.astype(jnp.promote_types(wanted.dtype, np.int32))

    def spread(x: jax.Array) -> jax.Array:
        return x.reshape(x.shape + (1,) * (b.ndim - dim - 1))

    if not split:
        result = jnp.take(b.data, index, dim)
    elif jax.typeof(index).mat.varying & set(split.axes):
        raise ValueError(
            f"{caller}: indices vary over {_split.show(split.axes)}, which splits {b!r}.\n"
            "Gather them first, so that every rank looks up the same ones."
        )
    else:
        total = split.total()
        index = jnp.where(index < 0, index + total, index)
        local = index - split.offset()
        rows = jnp.take(_padded.pad_end(b.data, dim, not split.capacity), local, dim, mode="clip")
        owned = spread((local >= 0) & (local < split.length()))
        result = collectives.psum(jnp.where(owned, rows, jnp.zeros_like(rows)), split.axes)
        missing = jnp.take(jnp.zeros(1, b.dtype), 1)
        result = jnp.where(spread((index >= 0) & (index < total)), result.astype(b.dtype), missing)
    result = _padded.fill(result, splits, 0, range(dim, dim + wanted.ndim))
    return Block(result, splits) if any(splits) else result


def roll(b: Any, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Any:
    """`jnp.roll` of the whole array, split as `b` is. Only rows that change rank are sent."""
    caller, b = "shard.roll", _padded.view(b)
    if axis is None and b.ndim != 1:
        flat = _padded.view(roll(_shapes.reshape(b, [-1]), shift, 0))
        return b._like(flat.data.reshape(b.data.shape))
    for by, each in np.broadcast(np.array(shift, object), np.array(axis or 0, object)):
        dim, by = _padded.dimension(caller, b, each), integer(caller, "shift", by)
        split = b._splits[dim]
        data = _fetch(caller, b, dim, -by, 0, True, 0) if split else jnp.roll(b.data, by, dim)
        b = type(b)(data, b._splits)
    return b._like(b.data)


def halo(
    b: Any, before: int, after: int, axis: int = 0, *, wrap: bool = False, fill: Any = 0
) -> Any:
    """Each element with its neighbours along `axis`, from whichever ranks hold them.

    The result is split as `b` is, and has a new last dimension of `before + 1 + after`: entry `j`
    of element `i` is element `i - before + j`. A stencil is `halo(b, 1, 1) @ weights`.

    Args:
        wrap: Whether the ends are neighbours. If not, beyond them lies `fill`.
    """
    caller = "shard.halo"
    b, dim = _along(caller, b, axis)
    before, after = integer(caller, "before", before), integer(caller, "after", after)
    if before < 0 or after < 0:
        raise ValueError(
            f"{caller}: before={before} or after={after} is negative.\nPass 0 or more."
        )
    extended = _fetch(caller, b, dim, -before, before + after, wrap, fill)
    length, splits = b.data.shape[dim], (*b._splits, None)
    windows = [
        lax.slice_in_dim(extended, j, j + length, axis=dim) for j in range(before + 1 + after)
    ]
    return b._like(_padded.fill(jnp.stack(windows, axis=-1), splits, 0, [dim]), splits)


def _along(caller: str, x: Any, axis: int | None) -> tuple[Padded, int]:
    b = _padded.view(x)
    if axis is None:
        return _padded.view(_shapes.reshape(b, [-1])), 0
    return b, _padded.dimension(caller, b, axis)


def _least(dtype: Any) -> Any:
    """`lax.top_k` orders floats by their bits, which puts a negative NaN below -inf."""
    return -np.nan if jnp.issubdtype(dtype, jnp.floating) else _reduce.limit(dtype, highest=False)


def _fetch(
    caller: str, b: Padded, dim: int, shift: int, extra: int, wrap: bool, fill: Any
) -> jax.Array:
    """Storage whose rows begin `shift` rows after this rank's, and number `extra` more."""
    split = b._splits[dim] or Split((), Partition((b.data.shape[dim],)))
    partition = _padded.static(caller, split).partition
    shape = [n + extra * (d == dim) for d, n in enumerate(b.data.shape)]
    moves = _moves(partition, shift, extra, wrap) if b.data.size else ()
    return transfer(b.data, split.axes, [dim], moves, jnp.full(shape, fill, b.dtype))


def _moves(partition: Partition, shift: int, extra: int, wrap: bool) -> Iterator[Move]:
    total, ends = partition.total, np.cumsum(partition.lengths)
    for target, (offset, length) in enumerate(
        zip(partition.offsets, partition.lengths, strict=True)
    ):
        first, stop = offset + shift, offset + shift + length + extra
        row, stop = (first, stop) if wrap else (max(first, 0), min(stop, total))
        while length and row < stop:
            source = int(np.searchsorted(ends, row % total, side="right"))
            start = row % total - partition.offsets[source]
            count = min(partition.lengths[source] - start, stop - row)
            yield Move(source, target, (start,), (row - first,), (count,))
            row += count
