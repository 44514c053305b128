"""`shard.Array`: an array of any size, split over a mesh."""

import math
import sys
from typing import Any, NoReturn, Self

import jax
import numpy as np
from jax.sharding import NamedSharding

from collectives._extend import compat
from shard._global import equinox_filters
from shard._layout.layout import Box, Layout, overlap, within
from shard._layout.partition import Sizes


class Array:
    """An array split over a mesh, stored with padding. `shard.put` makes one.

    It is not a pytree, so nothing can reach its padding by accident. Compute on it with
    `shard.jit` or `shard.shard_map`, and read it with `np.asarray`.

    Examples:
        >>> rows = jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.P("i"))
        >>> a = shard.put(np.arange(5), rows)
        >>> a.shape, a.padded.shape
        ((5,), (6,))
        >>> print(np.asarray(a))
        [0 1 2 3 4]
    """

    __slots__ = ("__weakref__", "_data", "_layout")
    __module__ = "shard"

    def __init__(self, data: jax.Array, layout: Layout) -> None:
        self._data = data
        self._layout = layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The true shape, which leaves out the padding."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of real elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the elements."""
        return self._data.dtype

    @property
    def sharding(self) -> NamedSharding:
        """The mesh, the axes over which each dimension is split, and the memory kind."""
        return self._layout.sharding_in(self._data.sharding.memory_kind)

    @property
    def splits(self) -> dict[int, Sizes]:
        """The ranks' lengths along each split dimension, in the form that `splits=` takes."""
        return self._layout.splits

    @property
    def padded(self) -> jax.Array:
        """The storage. What its padding holds is unspecified."""
        return self._data

    def block_until_ready(self) -> Self:
        """Wait until the devices have computed this array, as before reading a clock.

        Returns:
            This array.

        Examples:
            >>> rows = jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.P("i"))
            >>> shard.put(np.arange(5), rows).block_until_ready().shape
            (5,)
        """
        self._data.block_until_ready()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A shard.Array is in pieces, so it cannot be read with copy=False.")
        return np.asarray(read_box(self, tuple(map(range, self.shape))), dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        asker = sys._getframe().f_back
        if equinox_filters.is_filter(asker) and jax.dtypes.issubdtype(self.dtype, np.inexact):
            equinox_filters.warn_if_it_matters(asker)
        return type(self)

    def __jax_array__(self) -> NoReturn:
        raise TypeError(_not_for_jax(self))

    def __getattr__(self, name: str) -> NoReturn:
        advice = f"\n{_ADVICE}" if hasattr(np.ndarray, name) else ""
        raise AttributeError(f"A shard.Array has no attribute {name!r}.{advice}")

    def __eq__(self, other: object) -> Any:
        """Compare elementwise on the host, as NumPy does with a `shard.Array` on the right."""
        return np.asarray(self) == np.asarray(other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != np.asarray(other) if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        divisions = "".join(
            f", dimension {d}: {s}" for d, s in enumerate(self._layout.divisions) if s
        )
        stored = math.prod(self._layout.padded_shape)
        padding = f", {_percent(1 - self.size / stored)} padding" if stored > self.size else ""
        return f"shard.Array({self.dtype}{list(self.shape)}{divisions or ', replicated'}{padding})"


_ADVICE = (
    "Pass it as an argument to a function under shard.jit, shard.grad or shard.shard_map, "
    "or read it with np.asarray."
)


def _is_numeric(x: Any) -> bool:
    return hasattr(x, "dtype") or isinstance(x, int | float | complex | list | tuple)


def _not_for_jax(a: Array) -> str:
    return f"JAX cannot take {a!r}.\n{_ADVICE}"


compat.refuse_as_array(Array, _not_for_jax)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def read_box(a: Array, box: Box) -> np.ndarray:
    """Copy a part of `a` to the host, from the devices that hold it."""
    if isinstance(a.padded, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{a!r} was made from a ShapeDtypeStruct, so it has no values.\n"
            "Pass it to lower, eval_shape or checkpoint.restore, or put a real array."
        )
    result, boxes = np.empty([len(r) for r in box], a.dtype), a._layout.boxes()
    pieces = {boxes[shard.device]: shard.data for shard in a.padded.addressable_shards}
    copied = 0
    for held, piece in pieces.items():
        if all(part := overlap(held, box)):
            result[within(part, box)] = np.asarray(piece)[within(part, held)]
            copied += math.prod(map(len, part))
    if copied < result.size:
        raise ValueError(
            f"Other processes hold part of {a!r}.\n"
            "On every process, first replicate it: shard.reshard(a, NamedSharding(mesh, P()))."
        )
    return result


def visualize(a: Array) -> None:
    """Print which part of `a` each device holds, and how much of its storage is padding.

    Args:
        a: The array to draw.

    Examples:
        >>> mesh = jax.make_mesh((4,), ("i",))
        >>> visualize(shard.put(np.zeros((5, 3)), jax.NamedSharding(mesh, jax.P("i"))))
        shard.Array(float32[5, 3], dimension 0: 5 over 'i' as 2,2,1,0, 37.5% padding)
        cpu:0  ####################      0% padding  [0:2, 0:3]
        cpu:1  ####################      0% padding  [2:4, 0:3]
        cpu:2  ##########..........     50% padding  [4:5, 0:3]
        cpu:3  ....................    100% padding  [5:5, 0:3]
    """
    if not isinstance(a, Array):
        raise TypeError(f"shard.visualize: a is a {type(a).__name__}.\nPass a shard.Array.")
    stored, boxes = math.prod(a._layout.local_shape), a._layout.boxes()
    names = [f"{device.platform}:{device.id}" for device in boxes]
    width = max(map(len, names))
    print(a)
    for name, box in zip(names, boxes.values(), strict=True):
        real = math.prod(map(len, box)) / stored if stored else 1
        bar, index = "#" * math.ceil(20 * real), ", ".join(f"{r.start}:{r.stop}" for r in box)
        print(f"{name:<{width}}  {bar:.<20}  {_percent(1 - real):>6} padding  [{index}]")
