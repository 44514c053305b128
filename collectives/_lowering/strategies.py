"""Ways to compute a collective other than XLA's own op. `table` says when each is used."""

import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import _dtypes, _meaning, _ordered
from collectives._description import EXTREMA
from collectives._lowering.case import Case
from collectives._primitives import is_source


def bits(case: Case) -> Array:
    """Move the operand as integers."""
    return _dtypes.as_bits(functools.partial(case.step, case.op), case.x)


def widen(case: Case) -> Array:
    """Reduce in a wider dtype, and round once."""
    return _dtypes.widened(functools.partial(case.step, case.op), case.x)


def exchange(case: Case) -> Array:
    """Send each rank the terms of its piece, add them there in rank order, and gather."""
    to_owners = case.op.to("all_to_all", split=0, concat=0)
    return _reduce_by_pieces(case, lambda pieces: list(case.step(to_owners, pieces)))


def swap(case: Case) -> Array:
    """`exchange` within pairs, where a rank's own term need not be copied.

    Swapping everything would save the gather. But XLA may compute a rank's own term again, and
    round it otherwise than what it sent, so the two ranks' totals would differ.
    """
    perm = tuple(send for a, b in case.op.rank_groups for send in ((a, b), (b, a)))
    to_peer = case.op.to("ppermute", groups=None, perm=perm)

    def terms(pieces: Array) -> list[Array]:
        own = is_source(case.op.replace(source=1), case.rank()).astype(np.int32)
        return [pieces[own], case.step(to_peer, pieces[1 - own])]

    return _reduce_by_pieces(case, terms)


def gather_all(case: Case) -> Array:
    """Gather every rank's operand, and apply the meaning locally."""
    stacked = case.step(case.op.to("all_gather", groups=None, concat=0), case.x)
    results = _meaning.apply(case.op, stacked)
    return results if _meaning.has_one_result(case.op) else results[case.rank()]


def ordered_integers(case: Case) -> Array:
    """Compare floats as integers of the same order, with NaN at the winning end."""
    return _from_keys(case, case.step(case.op, _keys(case, case.x)))


def masked_sum(case: Case) -> Array:
    """Broadcast by adding zeros to the source's operand."""
    return _sum_of_source(case, functools.partial(case.step, case.op.to("psum")), case.x)


def masked_scatter(case: Case) -> Array:
    """Like `masked_sum`, in two halves, so that only one piece is cast back from its bits."""
    scatter = functools.partial(case.step, case.op.to("reduce_scatter", split=0))
    return _scatter_and_gather(case, functools.partial(_sum_of_source, case, scatter))


def tree(case: Case) -> Array:
    """Broadcast by doubling the ranks that have the value."""
    op = case.op
    assert op.source is not None
    orders = [(*group[op.source :], *group[: op.source]) for group in op.rank_groups]

    def send(x: Array) -> Array:
        for have in (1 << level for level in range((op.group_size - 1).bit_length())):
            perm = tuple(
                pair for order in orders for pair in zip(order[:have], order[have:], strict=False)
            )
            receives = jnp.asarray(np.isin(np.arange(op.size), [to for _, to in perm]))
            received = case.step(op.to("ppermute", groups=None, perm=perm), x)
            x = jnp.where(receives[case.rank()], received, x)
        return x

    return _dtypes.as_bits(send, case.x) if _dtypes.is_emulated(case.dtype) else send(case.x)


def _reduce_by_pieces(case: Case, terms_of_own_piece: Callable[[Array], list[Array]]) -> Array:
    op = case.op

    def own_piece(pieces: Array) -> Array:
        return (_extremum if op.kind in EXTREMA else _add)(case, terms_of_own_piece(pieces))

    if op.split is None:
        return _scatter_and_gather(case, own_piece)
    return own_piece(_meaning.cut(case.x, op.split, op.group_size, op.tiled))


def _add(case: Case, terms: list[Array]) -> Array:
    """Written out, this is one vectorised loop. A reduction is up to 20 times slower on CPU."""
    divisor = len(terms) if case.op.kind == "pmean" else 1
    if case.op.in_order(case.dtype):
        return _ordered.add(terms, divisor)
    total = functools.reduce(operator.add, (t.astype(_dtypes.accumulator(t.dtype)) for t in terms))
    return (total if divisor == 1 else _meaning.mean(case.op, total, divisor)).astype(case.dtype)


def _extremum(case: Case, terms: list[Array]) -> Array:
    """Of floats. Comparing them as floats would flush subnormals."""
    pick = lax.max if case.op.kind == "pmax" else lax.min
    return _from_keys(case, functools.reduce(pick, (_keys(case, term) for term in terms)))


def _keys(case: Case, x: Array) -> Array:
    limits = np.iinfo(f"int{8 * x.dtype.itemsize}")
    nan = limits.dtype.type(limits.max if case.op.kind == "pmax" else limits.min)
    return jnp.where(jnp.isnan(x), nan, _flip(lax.bitcast_convert_type(x, limits.dtype)))


def _from_keys(case: Case, keys: Array) -> Array:
    return lax.bitcast_convert_type(_flip(keys), case.dtype)


def _flip(pattern: Array) -> Array:
    """Sign and magnitude to two's complement, and back."""
    return jnp.where(
        pattern < 0, pattern ^ pattern.dtype.type(np.iinfo(pattern.dtype).max), pattern
    )


def _sum_of_source(case: Case, add: Callable[[Array], Array], x: Array) -> Array:
    # Adding floats would turn -0.0 into 0.0 and flush subnormals, so add the bits.
    keep = is_source(case.op, case.rank())
    return _dtypes.as_bits(lambda bits: add(jnp.where(keep, bits, lax.full_like(bits, 0))), x)


def _scatter_and_gather(case: Case, scatter: Callable[[Array], Array]) -> Array:
    """Cut the operand into rows, let `scatter` give each rank one finished row, and gather."""
    own = scatter(_meaning.rows(case.x, case.op.group_size))
    whole = case.step(case.op.to("all_gather", concat=0, tiled=True), own)
    return whole[: case.x.size].reshape(case.x.shape)
