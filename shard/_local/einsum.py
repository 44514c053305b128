"""Contractions of blocks and plain arrays."""

import collections
import functools
import string
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from collectives._extend import accumulator, has_zero, is_sub_byte
from shard._layout import masks
from shard._local import elementwise, masked_product
from shard._local.masked_contraction import contract
from shard._local.part import Operand, Part, as_part, block_like, check_distinct_axes, divisions_of

if TYPE_CHECKING:
    from shard._local.block import Block

_CALLER = "shard.einsum"


def einsum(subscripts: str, *operands: Operand, **options: Any) -> "Block | jax.Array":
    """`jnp.einsum` on this rank's true shards.

    Like `@`, it does not communicate. Contracting a split dimension gives this rank's partial sum,
    which `shard.psum` or `shard.reduce_scatter` completes. A plain operand may have a split
    dimension at its whole length; each rank then uses its own piece.

    Args:
        subscripts: A letter for each dimension, such as `"bh,hf->bf"`.
        operands: Blocks and plain arrays. Dimensions with one letter must be split alike, or whole.
        options: Keywords of `jnp.einsum`, such as `precision`.

    Returns:
        A block if the result keeps a split dimension, and otherwise a plain array.

    Examples:
        >>> def body(b):
        ...     return shard.psum(shard.einsum("n,n->", b, b), "i")
        >>> f = shard.vmap(body, {"i": 2}, jax.P("i"), jax.P())
        >>> print(f(np.arange(5)))
        30
    """
    blocks = [x for x in operands if isinstance(x, Part)]
    if not blocks:
        return jnp.einsum(subscripts, *operands, **options)
    views = [as_part(x) for x in operands]
    # Padding is masked with zeros, and XLA:CPU fails on some products of less than a byte.
    if any(is_sub_byte(b.dtype) or not has_zero(b.dtype) for b in views):
        dtype = options.pop("preferred_element_type", None) or jnp.result_type(
            *(b.dtype for b in views)
        )
        wide = einsum(
            subscripts,
            *(block_like(b, b.data.astype(accumulator(b.dtype))) for b in views),
            **options,
        )
        return wide.astype(dtype)
    inputs, output = _parse(subscripts, [b.ndim for b in views])
    seen = collections.defaultdict(list)
    for labels, b in zip(inputs, views, strict=True):
        for label, division in zip(labels, divisions_of(b), strict=True):
            seen[label].append(division)
    division_of = {
        label: elementwise.common_division(_CALLER, s, blocks) for label, s in seen.items()
    }
    check_distinct_axes(_CALLER, division_of.values(), *blocks)

    def masks_of(labels: str) -> dict[str, Any]:
        divisions = tuple(division_of[label] for label in labels)
        found = {label: masks.mask(divisions, [dim]) for dim, label in enumerate(labels)}
        return {label: real for label, real in found.items() if real is not None}

    def storage(labels: str, b: Part) -> Any:
        divisions = tuple(division_of[label] for label in labels)
        data = elementwise.align(_CALLER, b, divisions, blocks)
        # The gradient of a broadcast is a sum, which needs a mask of its own.
        broadcast = [d for d, n in enumerate(b.data.shape) if n == 1 and not divisions_of(b)[d]]
        return masks.fill(data, divisions, 0, broadcast)

    arrays, real = [*map(storage, inputs, views)], [*map(masks_of, inputs)]
    product = functools.partial(jnp.einsum, f"{','.join(inputs)}->{output}", **options)
    if not any(real):
        result = product(*arrays)
    elif masked_product.fits([*inputs, output], arrays, options):
        result = masked_product.multiply([*inputs, output], arrays, division_of, **options)
    else:
        result = contract(product, arrays, real, masks_of(output))
    return block_like(blocks[0], result, [division_of[label] for label in output])


def matmul(a: Any, b: Any) -> Any:
    ranks = as_part(a).ndim, as_part(b).ndim
    if 0 in ranks:
        raise ValueError("Block (matmul): an operand is a scalar.\nUse * instead.")
    row, column = "...m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
    right = "...kn" if column else "k"
    return einsum(f"{row}k,{right}->...{row[3:]}{column}", a, b)


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for each dimension of each operand and of the result."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [n - len(t.replace("...", "")) for t, n in zip(terms, ranks, strict=False)]
    fits = all(n == 0 or (n > 0 and "..." in t) for t, n in zip(terms, hidden, strict=False))
    if len(terms) != len(ranks) or not fits or set(output) - set(left) - {"."}:
        raise ValueError(
            f"{_CALLER}: subscripts={subscripts!r} do not fit operands with {ranks} dimensions.\n"
            "Give each operand a letter for each dimension, and use only those in the result."
        )
    spare = "".join(c for c in string.ascii_letters if c not in subscripts)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    inputs = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return inputs, output.replace("...", spare)
