"""Write into blocks, and join them, along dimensions that are not split. Nothing is sent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from collectives._extend import accumulator, is_float
from shard._layout import masks
from shard._layout.division import Division
from shard._local import elementwise, shapes
from shard._local.part import (
    Operand,
    Part,
    as_part,
    block_like,
    check_distinct_axes,
    dimension,
    divisions_of,
)

if TYPE_CHECKING:
    from shard._local.block import Block


class Indexer:
    """What `Block.at` is."""

    def __init__(self, b: Part) -> None:
        self._b = b

    def __getitem__(self, key: Any) -> "Selection":
        return Selection(self._b, key)


class Selection:
    """What `Block.at[key]` is. Each method takes the keywords of JAX's."""

    def __init__(self, b: Part, key: Any) -> None:
        self._b = b
        self._key, self._divisions = shapes.selection(b, key)

    def get(self, **options: Any) -> "Block":
        """The selected elements."""
        return block_like(
            self._b, shapes.selected(self._b.data, self._key, **options), self._divisions
        )

    def set(self, values: Operand, **options: Any) -> "Block":
        """The block, with `values` in place of the selected elements."""
        return self._update("set", values, options)

    def add(self, values: Operand, **options: Any) -> "Block":
        """The block, with `values` added to the selected elements."""
        return self._update("add", values, options)

    def multiply(self, values: Operand, **options: Any) -> "Block":
        """The block, with the selected elements multiplied by `values`."""
        return self._update("multiply", values, options)

    def min(self, values: Operand, **options: Any) -> "Block":
        """The block, with the lesser of each selected element and its value."""
        return self._update("min", values, options)

    def max(self, values: Operand, **options: Any) -> "Block":
        """The block, with the greater of each selected element and its value."""
        return self._update("max", values, options)

    def _update(self, how: str, values: Operand, options: dict[str, Any]) -> "Block":
        b, caller = self._b, f"Block.at[...].{how}"
        selected = Part(jax.eval_shape(lambda: b.data[self._key]), self._divisions)
        given = as_part(values)
        wanted = self._divisions[max(0, selected.ndim - given.ndim) :]
        pairs = zip(divisions_of(given), wanted, strict=False)
        if given.ndim > selected.ndim or any(own and own != other for own, other in pairs):
            raise ValueError(
                f"{caller}: values={values!r} do not fit the selected {selected!r}.\n"
                "Pass a block that is split alike, or a plain array."
            )
        data = elementwise.broadcastable(caller, values, self._divisions, [selected])
        if how == "add" and is_float(b.dtype) and any(np.ndim(e) for e in self._key):
            # An array of indices may add to an element so often that a narrow sum would stall.
            wide = accumulator(b.dtype)
            total = b.data.astype(wide).at[self._key].add(jnp.asarray(data, wide), **options)
            return block_like(b, total.astype(b.dtype))
        return block_like(b, getattr(b.data.at[self._key], how)(data, **options))


def concatenate(blocks: Sequence[Operand], axis: int = 0) -> "Block | jax.Array":
    """`jnp.concatenate` along a dimension that is not split.

    Args:
        blocks: Blocks that are split alike, and plain arrays of the whole length where those are
            split.
        axis: The dimension to join along.

    Returns:
        A block if any of `blocks` is one, and otherwise a plain array.

    Examples:
        >>> def body(b):
        ...     return shard.concatenate([b, 10 * b], axis=1)
        >>> f = shard.vmap(body, {"i": 2}, jax.P("i"), jax.P("i"))
        >>> print(f(np.array([[1], [2], [3]])))
        [[ 1 10]
         [ 2 20]
         [ 3 30]]
    """
    caller = "shard.concatenate"
    if not isinstance(blocks, Sequence) or not blocks:
        raise ValueError(f"{caller}: blocks={blocks!r}.\nPass a list of one or more.")
    parts, split = [*map(as_part, blocks)], [x for x in blocks if isinstance(x, Part)]
    dim = dimension(caller, parts[0], axis)
    found = [b.global_shape for b in parts]
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in found}) > 1:
        raise ValueError(
            f"{caller}: blocks have the shapes {found}.\nThey may differ only along axis={axis}."
        )
    if along := [b for b in parts if divisions_of(b)[dim]]:
        raise ValueError(
            f"{caller}: axis={axis} of {along[0]!r} is split.\n"
            "Use shard.all_gather on it first, or jnp.concatenate under shard.jit."
        )
    columns = zip(*map(divisions_of, parts), strict=True)
    divisions = tuple(elementwise.common_division(caller, column, split) for column in columns)
    check_distinct_axes(caller, divisions, *split)

    def storage(b: Part) -> jax.Array:
        data = b.data
        for d, division in enumerate(divisions):
            if isinstance(division, Division) and not divisions_of(b)[d]:
                data = masks.own_piece(data, d, division)
        return data

    joined = jnp.concatenate([*map(storage, parts)], dim)
    return block_like(split[0], joined, divisions) if split else joined
