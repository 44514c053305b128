"""Sort along a split dimension, by a sorting network whose elements are the ranks' parts."""

from collections.abc import Iterator
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import collectives
from collectives._extend import comparable, is_key, sorts_last
from shard._layout import masks
from shard._layout.division import Division, own_entry, static_or_none
from shard._layout.indices import dtype_for
from shard._layout.partition import Chunks
from shard._layout.transfer import redivided
from shard._local.block import Block
from shard._local.part import Operand, block_like, divisions_of
from shard._local.sequence import along


@overload
def sort(b: Block, axis: int | None = -1) -> Block: ...
@overload
def sort(b: ArrayLike, axis: int | None = -1) -> jax.Array: ...
def sort(b: Operand, axis: int | None = -1) -> Block | jax.Array:
    """`jnp.sort` of the whole array: ascending and stable, with NaN last.

    Along a split dimension, pairs of ranks swap their parts in rounds: 6 on 8 ranks, and 21 on 64.
    A rank never has more than its own part and one other.

    Args:
        b: A block or a plain array.
        axis: The dimension to sort along, or `None` for the flattened array.

    Returns:
        The sorted array, split as `b` is.

    Examples:
        >>> f = shard.vmap(shard.sort, {"i": 2}, jax.P("i"), jax.P("i"))
        >>> print(f(np.array([3, 1, 4, 1, 5])))
        [1 1 3 4 5]
    """
    b, dim = along("shard.sort", b, axis)
    division = static_or_none("shard.sort", divisions_of(b)[dim])
    data = comparable(b.data)
    if not division or not b.data.size:
        return block_like(b, jnp.sort(data, dim).astype(b.dtype))
    if is_key(b.dtype):
        raise TypeError(
            f"shard.sort: b has dtype {b.dtype}, and PRNG keys have no order.\nPass numbers."
        )

    # Ties go by the index in the whole array. Padding has the last value and the last index.
    index = lax.broadcasted_iota(dtype_for(division.size), b.data.shape, dim) + division.offset()
    fills = (data, sorts_last(data.dtype)), (index, division.size)
    own = _sorted([masks.fill(x, divisions_of(b), fill, [dim]) for x, fill in fills], dim)
    count = division.partition.count
    for pairs in _network(count):
        own = _keep_own_half(own, dim, division, pairs)
    # Now the first ranks are full, and all padding is at the end.
    packed = Division(division.axes, Chunks(division.capacity).partition(division.size, count))
    return block_like(b, redivided(own[0].astype(b.dtype), dim, packed, division.partition))


def _sorted(values_and_indices: list[jax.Array], dim: int) -> list[jax.Array]:
    return list(lax.sort(values_and_indices, dim, is_stable=False, num_keys=2))


def _keep_own_half(
    own: list[jax.Array], dim: int, division: Division, pairs: list[tuple[int, int]]
) -> list[jax.Array]:
    """Of a pair's two sorted parts, give the first rank the lesser half, and the second the rest.

    With one part reversed, the lesser of each two elements that face each other form that half.
    """
    side = np.full(division.partition.count, 2)  # A rank in no pair keeps what it has.
    side[np.transpose(pairs)] = [[0], [1]]
    perm = [*pairs, *((second, first) for first, second in pairs)]
    peers = collectives.ppermute([jnp.flip(x, dim) for x in own], division.axes, perm)
    faced = _sorted([jnp.stack(both) for both in zip(own, peers, strict=True)], 0)
    which = own_entry(side, division.axes)
    return _sorted([lax.select_n(which, *both, x) for both, x in zip(faced, own, strict=True)], dim)


def _network(count: int) -> Iterator[list[tuple[int, int]]]:
    """The rounds of a bitonic sorter in which every pair has the lesser rank first.

    It is that of the next power of two. The missing ranks would hold only padding, and keep it.
    """
    for level in range((count - 1).bit_length()):
        mirror = (2 << level) - 1
        for flip in (mirror, *(1 << bit for bit in reversed(range(level)))):
            yield [(rank, rank ^ flip) for rank in range(count) if rank < rank ^ flip < count]
