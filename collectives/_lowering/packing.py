"""Run one collective for many small operands, since each costs a rendezvous of all ranks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from collectives import _dtypes, _meaning
from collectives._description import MOVES, Collective
from collectives._lowering.case import Target

#: Above this many bytes, copying an operand in and out costs more than its own collective.
SMALL = 64 * 1024
#: The most bytes in one bucket, which bounds the extra memory.
BUCKET = 4 * 1024 * 1024
#: The same between processes, where a collective costs as much as copying megabytes.
OVER_SOCKETS = 8 * 1024 * 1024, 32 * 1024 * 1024


def buckets(op: Collective, xs: Sequence[Array], target: Target) -> list[Hashable]:
    """A key for each operand. Those with equal keys travel together."""
    # XLA merges collectives by itself on GPU and TPU.
    packs = target.platform == "cpu" and not target.partly_manual and op.options.lowering == "auto"
    small, bucket = OVER_SOCKETS if target.over_sockets else (SMALL, BUCKET)
    keys: list[Hashable] = []
    filling: dict[Any, tuple[int, int]] = {}
    for position, x in enumerate(xs):
        nbytes = x.size * x.dtype.itemsize
        plain = not (_dtypes.is_key(x.dtype) or _dtypes.is_sub_byte(x.dtype))
        if not (packs and plain and 0 < nbytes <= small):
            keys.append(position)
            continue
        key, used = filling.get(x.dtype, (position, 0))
        if used + nbytes > bucket:
            key, used = position, 0
        filling[x.dtype] = key, used + nbytes
        keys.append(key)
    return keys


def run_packed(
    run: Callable[[Collective, Array], Array], op: Collective, xs: Sequence[Array]
) -> list[Array]:
    dtype = xs[0].dtype
    if op.kind in MOVES and _dtypes.is_emulated(dtype):
        bits = [lax.bitcast_convert_type(x, f"uint{8 * dtype.itemsize}") for x in xs]
        return [lax.bitcast_convert_type(y, dtype) for y in run_packed(run, op, bits)]

    # The buffer is (ranks, elements) on a side that has a piece per rank, else (elements,).
    ops = [op.for_ndim(x.ndim) for x in xs]
    pieces = [
        x[None] if each.split is None else _meaning.cut(x, each.split, op.group_size, op.tiled)
        for each, x in zip(ops, xs, strict=True)
    ]
    rows = [lax.collapse(piece, 1) for piece in pieces]
    packed = jnp.concatenate(rows, axis=1)
    split, concat = (None if dim is None else 0 for dim in (op.split, op.concat))
    flat = op.replace(split=split, concat=concat, tiled=False)
    result = run(flat, packed[0] if op.split is None else packed)

    results = []
    parts = lax.split(result, [row.shape[1] for row in rows], axis=result.ndim - 1)
    for each, piece, part in zip(ops, pieces, parts, strict=True):
        part = part.reshape(part.shape[:-1] + piece.shape[1:])
        results.append(part if each.concat is None else _meaning.join(part, each.concat, op.tiled))
    return results
