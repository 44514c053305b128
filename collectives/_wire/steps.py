"""A call over a narrow wire, as local passes between exact collectives.

Each rank encodes its terms, and sends each piece to its owner. The owner adds them in f32, in rank
order. For an all-reduce it encodes the total too, and every rank, the owner included, decodes that.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import _dtypes, _meaning, _ordered
from collectives._description import Collective
from collectives._primitives import bind, rank
from collectives._wire.formats import BLOCK, FORMATS


def in_steps(op: Collective, *xs: Array) -> list[Array]:
    """The results of a call that `is_narrow`. This is for a lowering, so it ignores types."""
    call = op.replace(maps=(), typed=frozenset())
    run = functools.partial(_sum, call) if op.traits.adds else functools.partial(bind, call.exact())
    return under_maps(op, run)(list(xs))


def under_maps(
    op: Collective, f: Callable[[list[Any]], Any], transposed: bool = False
) -> Callable[[list[Any]], Any]:
    """`f`, from one rank's operands to its results or back, under the `vmap`s that `op` has met."""
    for each in reversed(op.maps):
        dims = [0 if has else None for has in (each.in_operand, each.in_result)]
        in_axes, out_axes = reversed(dims) if transposed else dims
        f = jax.vmap(f, in_axes, out_axes, each.name, each.size)
    return f


def _sum(op: Collective, xs: list[Array]) -> list[Array]:
    encode, decode = FORMATS[op.options.wire]
    # An all-to-all takes no unequal groups. Then each rank owns a piece of every group's sum.
    among = op.exact() if op.equal_groups else op.exact().replace(groups=None)
    exchange = among.to("all_to_all", split_dim=0, concat_dim=0)

    def add(terms: Array) -> Array:
        # Rounding may lift a sum just beyond the range of f32, so a mean adds halves.
        return _ordered.total(
            decode(terms) * 0.5 if op.traits.reduction == "mean" else decode(terms)
        )

    def for_each_rank(terms: Array) -> Array:
        totals = jnp.stack([add(terms[np.array(group)]) for group in op.rank_groups])
        return encode(totals)[op.group_of_each_rank()]

    terms = bind(exchange, [encode(_pieces(op, x, among.group_size)) for x in xs])
    if op.traits.cuts:
        totals = [*map(add, terms)]
    elif op.equal_groups:
        gather = among.to("all_gather", concat_dim=0)
        totals = [*map(decode, bind(gather, [encode(add(each)) for each in terms]))]
    else:
        totals = [*map(decode, bind(exchange, [*map(for_each_rank, terms)]))]
    return [_result(op, total, x) for total, x in zip(totals, xs, strict=True)]


def _pieces(op: Collective, x: Array, count: int) -> Array:
    """f32 of shape (count, blocks, BLOCK). A block starts where a rank's result does."""
    op = op.for_ndim(x.ndim)
    rows = _meaning.cut(x, op.split_dim, count, op.tiled) if op.traits.cuts else x[None]
    if _dtypes.is_complex(x.dtype):
        rows = jnp.stack([rows.real, rows.imag], -1)
    rows = lax.collapse(rows, 1).astype(np.float32)
    spare = -rows.shape[1] % (BLOCK * count // len(rows))
    return jnp.pad(rows, ((0, 0), (0, spare))).reshape(count, -1, BLOCK)


def _result(op: Collective, total: Array, x: Array) -> Array:
    """From the blocks of this rank's sum to its result, for the operand `x`."""
    sizes = np.array([*map(len, op.rank_groups)])[op.group_of_each_rank()]

    def own(by_rank: np.ndarray) -> Any:
        return by_rank[0] if op.equal_groups else jnp.asarray(by_rank)[rank(op)]

    if op.traits.reduction == "mean":
        total = _ordered.add([total * own(2 / sizes.astype(np.float32))])
    shape = op.result_shape(x.shape)
    if _dtypes.is_complex(x.dtype):
        parts = total.ravel()[: 2 * math.prod(shape)].reshape(*shape, 2)
        y = lax.complex(parts[..., 0], parts[..., 1]).astype(x.dtype)
    else:
        y = total.ravel()[: math.prod(shape)].reshape(shape).astype(x.dtype)
    return jnp.where(own(sizes == 1), x, y) if 1 in sizes else y
