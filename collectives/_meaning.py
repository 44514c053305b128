"""What each collective means, as a function on an array whose leading dimension is the rank."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import _dtypes
from collectives._description import EXTREMA, MOVES, Collective


def apply(op: Collective, stacked: Array) -> Array:
    """The ranks' results, stacked; or the one result, if `has_one_result(op)`."""
    op = op.for_ndim(stacked.ndim - 1)
    meaning = functools.partial(_in_groups if op.groups else _in_one_group, op)
    return (_dtypes.exactly if op.kind in MOVES else _dtypes.widened)(meaning, stacked)


def has_one_result(op: Collective) -> bool:
    return op.shared and not op.groups


def cut(x: Array, dim: int, count: int, tiled: bool) -> Array:
    """Cut `dim` into `count` pieces, stacked in front."""
    if tiled:
        x = x.reshape(*x.shape[:dim], count, x.shape[dim] // count, *x.shape[dim + 1 :])
    return jnp.moveaxis(x, dim, 0)


def join(pieces: Array, dim: int, tiled: bool) -> Array:
    """The inverse of `cut`."""
    x = jnp.moveaxis(pieces, 0, dim)
    return lax.collapse(x, dim, dim + 2) if tiled else x


def mean(op: Collective, total: Array, count: int | Array) -> Array:
    divisor = lax.full_like(total, count)
    if op.options.deterministic:
        # XLA turns division by a constant or a broadcast into multiplication, which rounds
        # otherwise. The select makes the divisor as batched as the total.
        divisor = lax.optimization_barrier(lax.select(total == 0, divisor, divisor))
    return lax.div(total, divisor)


def lexicographic(op: Collective, extremum: Callable[[Array], Array], x: Array) -> Array:
    """A complex extremum from a real one: the real part decides, then the imaginary part."""
    real = extremum(jnp.where(jnp.isnan(x.imag), x.imag, x.real))
    loser = -np.inf if op.kind == "pmax" else np.inf
    imag = extremum(jnp.where(x.real == real, x.imag, loser))
    return lax.complex(real, jnp.where(jnp.isnan(real), real, imag))


def _in_one_group(op: Collective, x: Array) -> Array:
    count = len(x)
    if op.kind in EXTREMA:
        return _extremum(op, x)
    if op.source is not None:
        return x[op.source]
    if op.perm is not None:
        return _permute(op.perm, x)
    if op.kind not in MOVES:
        x = _sum(op, x)
    if op.kind == "pmean":
        return mean(op, x, count)
    if op.split is not None:
        x = cut(x, op.split + (op.kind == "all_to_all"), count, op.tiled)
    if op.concat is not None:
        joined = functools.partial(join, dim=op.concat, tiled=op.tiled)
        x = jax.vmap(joined)(x) if op.kind == "all_to_all" else joined(x)
    return x


def _in_groups(op: Collective, x: Array) -> Array:
    """Apply the meaning to all groups of one size at once, then put the ranks back in order."""
    results, row_of_rank, rows = [], np.empty(op.size, np.int32), 0
    for _, same_size in itertools.groupby(sorted(op.rank_groups, key=len), len):
        ranks = np.array(list(same_size), np.int32)
        result = jax.vmap(functools.partial(_in_one_group, op))(x[ranks])
        result = result if op.shared else lax.collapse(result, 0, 2)
        row_of_rank[ranks] = rows + np.arange(len(result)).reshape(len(ranks), -1)
        rows += len(result)
        results.append(result)
    return lax.concatenate(results, 0)[row_of_rank]


def _sum(op: Collective, x: Array) -> Array:
    if op.options.deterministic:
        return lax.scan(lambda total, term: (total + term, None), x[0], x[1:])[0]
    return lax.reduce_sum(x, (0,))


def _extremum(op: Collective, x: Array) -> Array:
    if _dtypes.is_complex(x.dtype):
        return lexicographic(op, functools.partial(_extremum, op), x)
    if x.dtype == np.bool_:
        return (lax.reduce_or if op.kind == "pmax" else lax.reduce_and)(x, (0,))
    return (lax.reduce_max if op.kind == "pmax" else lax.reduce_min)(x, (0,))


def _permute(perm: tuple[tuple[int, int], ...], x: Array) -> Array:
    sender = np.full(len(x), -1, np.int32)
    for source, destination in perm:
        sender[destination] = source
    received = x[sender]
    if len(perm) == len(x):
        return received
    arrives = lax.broadcast_in_dim(sender >= 0, x.shape, (0,))
    return jnp.where(arrives, received, lax.full_like(received, 0))
