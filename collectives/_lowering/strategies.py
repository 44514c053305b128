"""Ways to compute a collective other than XLA's own op. `table` says when each is used."""

import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import _dtypes, _meaning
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
    return _sum_by_pieces(case, lambda pieces: list(case.step(to_owners, pieces)))


def swap(case: Case) -> Array:
    """`exchange` within pairs, where a rank's own term need not be copied."""
    perm = tuple(send for a, b in case.op.rank_groups for send in ((a, b), (b, a)))
    to_peer = case.op.to("ppermute", groups=None, perm=perm)

    def terms(pieces: Array) -> list[Array]:
        own = is_source(case.op.replace(source=1), case.rank()).astype(np.int32)
        return [pieces[own], case.step(to_peer, pieces[1 - own])]

    return _sum_by_pieces(case, terms)


def gather_all(case: Case) -> Array:
    """Gather every rank's operand, and apply the meaning locally."""
    stacked = case.step(case.op.to("all_gather", groups=None, concat=0), case.x)
    results = _meaning.apply(case.op, stacked)
    return results if _meaning.has_one_result(case.op) else results[case.rank()]


def ordered_integers(case: Case) -> Array:
    """Compare floats as integers of the same order, with NaN at the winning end."""
    signed = np.dtype(f"int{8 * case.dtype.itemsize}")
    limits = np.iinfo(signed)

    def flip(pattern: Array) -> Array:  # Sign and magnitude to two's complement, and back.
        return jnp.where(pattern < 0, pattern ^ signed.type(limits.max), pattern)

    nan = signed.type(limits.max if case.op.kind == "pmax" else limits.min)
    keys = jnp.where(jnp.isnan(case.x), nan, flip(lax.bitcast_convert_type(case.x, signed)))
    return lax.bitcast_convert_type(flip(case.step(case.op, keys)), case.dtype)


def lexicographic(case: Case) -> Array:
    """Compare complex numbers by two real reductions."""
    return _meaning.lexicographic(case.op, functools.partial(case.step, case.op), case.x)


def masked_sum(case: Case) -> Array:
    """Broadcast by adding zeros to the source's operand."""
    return _sum_of_source(case, functools.partial(case.step, case.op.to("psum")), case.x)


def masked_scatter(case: Case) -> Array:
    """Like `masked_sum`, in two halves, so that only one piece is cast back from its bits."""
    scatter = functools.partial(case.step, case.op.to("reduce_scatter", split=0))
    return _scatter_and_gather(case, functools.partial(_sum_of_source, case, scatter))


def send_to_peer(case: Case) -> Array:
    """Broadcast within pairs, by one send."""
    op = case.op
    assert op.source is not None
    perm = tuple((pair[op.source], pair[1 - op.source]) for pair in op.rank_groups)

    def send(x: Array) -> Array:
        received = case.step(op.to("ppermute", groups=None, perm=perm), x)
        return jnp.where(is_source(op, case.rank()), x, received)

    return _dtypes.as_bits(send, case.x) if _dtypes.is_emulated(case.dtype) else send(case.x)


def _sum_by_pieces(case: Case, terms_of_own_piece: Callable[[Array], list[Array]]) -> Array:
    op = case.op

    def scatter(pieces: Array) -> Array:
        # Written out, this is one vectorised loop. A reduction is up to 20 times slower on CPU.
        terms = [t.astype(_dtypes.accumulator(case.dtype)) for t in terms_of_own_piece(pieces)]
        total = functools.reduce(operator.add, terms)
        total = _meaning.mean(op, total, len(terms)) if op.kind == "pmean" else total
        return total.astype(case.dtype)

    if op.split is None:
        return _scatter_and_gather(case, scatter)
    return scatter(_meaning.cut(case.x, op.split, op.group_size, op.tiled))


def _sum_of_source(case: Case, add: Callable[[Array], Array], x: Array) -> Array:
    # Adding floats would turn -0.0 into 0.0 and flush subnormals, so add the bits.
    keep = is_source(case.op, case.rank())
    return _dtypes.as_bits(lambda bits: add(jnp.where(keep, bits, lax.full_like(bits, 0))), x)


def _scatter_and_gather(case: Case, scatter: Callable[[Array], Array]) -> Array:
    """Cut the operand into rows, let `scatter` give each rank one finished row, and gather."""
    flat, count = case.x.ravel(), case.op.group_size
    rows = jnp.pad(flat, (0, -flat.size % count)).reshape(count, -1)
    whole = case.step(case.op.to("all_gather", concat=0, tiled=True), scatter(rows))
    return whole[: flat.size].reshape(case.x.shape)
