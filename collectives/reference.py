"""The collectives in plain NumPy: an oracle that shares no code with the JAX rules.

Each function takes the operands of all ranks, stacked along a leading dimension, and returns
their results stacked the same way. Other arguments are those of the function of the same name in
`collectives`, less `axis_name`, and dimensions count within one rank's operand.

Sums have the bits that `options(deterministic=True)` gives. They start at +0.0 and add in the order
in which a group lists its ranks, narrow floats in f32, and count subnormals as zeros. Over a narrow
wire they have the bits that it gives.

    >>> from collectives import reference
    >>> reference.psum([1, 2, 3, 4], axis_index_groups=[[0, 2], [1, 3]])
    array([4, 6, 4, 6])
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from collectives import _options

__all__ = [
    "all_gather",
    "all_to_all",
    "collective_broadcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "reduce_scatter",
]

_Array = NDArray[Any]
_Groups = Iterable[Sequence[int]] | None
_Wire = _options.Wire | None


def psum(x: ArrayLike, *, axis_index_groups: _Groups = None, wire: _Wire = None) -> _Array:
    """Each rank gets the sum of its group.

    Args:
        x: The operands of all ranks, stacked.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.
        wire: As for `collectives.options`, whose setting is the default.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(psum([1, 2, 6]))
        [9 9 9]
    """
    wire = _wire(wire)

    def total(group: _Array) -> _Array:
        return _narrow_total(group, wire) if _is_rounded(group, wire) else _total(group)

    return _shared(x, axis_index_groups, total)


def pmean(x: ArrayLike, *, axis_index_groups: _Groups = None, wire: _Wire = None) -> _Array:
    """Each rank gets the mean of its group.

    Args:
        x: The operands of all ranks, stacked.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.
        wire: As for `collectives.options`, whose setting is the default.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(pmean([1, 2, 6]))
        [3. 3. 3.]
    """
    x, wire = np.asarray(x), _wire(wire)
    if _is_integer(x.dtype):
        x, wire = x.astype(np.float64 if x.itemsize == 8 else np.float32), "exact"

    def mean(group: _Array) -> _Array:
        if _is_rounded(group, wire):
            return _narrow_total(group, wire, mean=True)
        total = _total(_widen(group))
        parts = _parts(total)
        share = _flush((0 + parts) / parts.dtype.type(len(group)))
        return share.view(total.dtype).reshape(total.shape).astype(group.dtype)

    return _shared(x, axis_index_groups, mean)


def pmax(x: ArrayLike, *, axis_index_groups: _Groups = None) -> _Array:
    """Each rank gets the elementwise maximum of its group. NaN wins.

    Args:
        x: The operands of all ranks, stacked.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(pmax([1, 2, 6]))
        [6 6 6]
    """
    return _shared(x, axis_index_groups, lambda g: _widen(g).max(axis=0).astype(g.dtype))


def pmin(x: ArrayLike, *, axis_index_groups: _Groups = None) -> _Array:
    """Each rank gets the elementwise minimum of its group. NaN wins.

    Args:
        x: The operands of all ranks, stacked.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(pmin([1, 2, 6]))
        [1 1 1]
    """
    return _shared(x, axis_index_groups, lambda g: _widen(g).min(axis=0).astype(g.dtype))


def all_gather(
    x: ArrayLike, *, axis: int = 0, tiled: bool = False, axis_index_groups: _Groups = None
) -> _Array:
    """Each rank gets the operands of its group, in the group's order.

    Args:
        x: The operands of all ranks, stacked.
        axis: The dimension of a rank's result along which the operands lie.
        tiled: Join along a dimension that exists, rather than stack along a new one.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> all_gather([[1], [2]], tiled=True).tolist()
        [[1, 2], [1, 2]]
    """
    return _shared(x, axis_index_groups, lambda group: _join(list(group), axis, tiled))


def reduce_scatter(
    x: ArrayLike,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    axis_index_groups: _Groups = None,
    wire: _Wire = None,
) -> _Array:
    """The rank at position `i` of a group gets piece `i` of the group's sum.

    Args:
        x: The operands of all ranks, stacked.
        scatter_dimension: The dimension of a rank's operand that is cut into pieces.
        tiled: Keep that dimension. Otherwise its length is the group's size, and it is dropped.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.
        wire: As for `collectives.options`, whose setting is the default.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(reduce_scatter([[1, 2], [10, 20]]))
        [11 22]
    """
    wire = _wire(wire)

    def receive(group: _Array) -> list[_Array]:
        if _is_rounded(group, wire):
            sent = [_pieces(operand, len(group), scatter_dimension, tiled) for operand in group]
            by_owner = map(np.stack, zip(*sent, strict=True))
            return [_narrow_total(terms, wire, sent_on=False) for terms in by_owner]
        return _pieces(_total(group), len(group), scatter_dimension, tiled)

    return _each_group(x, axis_index_groups, receive)


def all_to_all(
    x: ArrayLike,
    split_axis: int,
    concat_axis: int,
    *,
    tiled: bool = False,
    axis_index_groups: _Groups = None,
) -> _Array:
    """The rank at position `i` of a group gets piece `i` from each of its members.

    Args:
        x: The operands of all ranks, stacked.
        split_axis: The dimension of a rank's operand that is cut into pieces.
        concat_axis: The dimension of a rank's result along which the received pieces lie.
        tiled: Keep both dimensions. Otherwise `split_axis` is dropped, and `concat_axis` is new.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> all_to_all([[1, 2], [3, 4]], 0, 0).tolist()
        [[1, 3], [2, 4]]
    """

    def receive(group: _Array) -> list[_Array]:
        sent = [_pieces(operand, len(group), split_axis, tiled) for operand in group]
        return [_join(list(pieces), concat_axis, tiled) for pieces in zip(*sent, strict=True)]

    return _each_group(x, axis_index_groups, receive)


def collective_broadcast(x: ArrayLike, source: int, *, axis_index_groups: _Groups = None) -> _Array:
    """Each rank gets the operand at position `source` of its group.

    Args:
        x: The operands of all ranks, stacked.
        source: The sender's position in its group.
        axis_index_groups: Lists of ranks that communicate among themselves. By default, all ranks
            are one group.

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(collective_broadcast([1, 2, 3], 2))
        [3 3 3]
    """
    return _shared(x, axis_index_groups, lambda group: group[source, ...])


def ppermute(x: ArrayLike, perm: Iterable[tuple[int, int]]) -> _Array:
    """Each destination gets the operand of its source, and any other rank gets zeros.

    Args:
        x: The operands of all ranks, stacked.
        perm: Pairs of (source, destination).

    Returns:
        The results of all ranks, stacked.

    Examples:
        >>> print(ppermute([1, 2, 3], [(0, 1), (1, 2)]))
        [0 1 2]
    """
    x = np.asarray(x)
    result = np.zeros(x.shape, x.dtype)
    for source, destination in perm:
        result[destination, ...] = x[source, ...]
    return result


def _each_group(x: ArrayLike, groups: _Groups, receive: Callable[[_Array], list[_Array]]) -> _Array:
    x, results = np.asarray(x), dict[int, _Array]()
    for ranks in [range(len(x))] if groups is None else groups:
        results.update(zip(ranks, receive(x[list(ranks)]), strict=True))
    return np.stack([results[rank] for rank in range(len(x))])


def _shared(x: ArrayLike, groups: _Groups, result: Callable[[_Array], _Array]) -> _Array:
    return _each_group(x, groups, lambda group: [result(group)] * len(group))


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("bool", "int", "uint"))


def _widen(x: _Array) -> _Array:
    if x.itemsize >= 4:
        return x
    return x.astype(np.int32 if _is_integer(x.dtype) else np.float32)


def _parts(x: _Array) -> _Array:
    """The elements in a row, complex ones as two floats."""
    return np.ascontiguousarray(x).reshape(-1).view(x.real.dtype)


def _flush(x: _Array) -> _Array:
    if _is_integer(x.dtype):
        return x
    parts = _parts(x)
    kept = parts * ~(abs(parts) < np.finfo(parts.dtype).tiny)
    return kept.view(x.dtype).reshape(x.shape)


def _total(group: _Array) -> _Array:
    terms = _flush(_widen(group))
    total = np.asarray(functools.reduce(lambda a, b: _flush(a + b), terms, np.zeros_like(terms[0])))
    return total if group.dtype == np.bool_ else total.astype(group.dtype)


def _wire(wire: _Wire) -> _options.Wire:
    with _options.options(wire=wire):
        return _options.current().wire


def _is_rounded(group: _Array, wire: _Wire) -> bool:
    if wire == "exact" or _is_integer(group.dtype) or len(group) == 1:
        return False
    return group[0].nbytes >= 64 * 1024 and group.itemsize > (1 if wire == "int8" else 2)


def _narrow_total(group: _Array, wire: _Wire, sent_on: bool = True, mean: bool = False) -> _Array:
    """The terms cross the wire, and so does their total if it is `sent_on`."""
    across = _as_int8 if wire == "int8" else _as_bfloat16
    single = np.complex64 if group.dtype.kind == "c" else np.float32
    with np.errstate(all="ignore"):
        terms = np.stack([across(_parts(term.astype(single))) for term in group])
        total = _total(terms / 2 if mean else terms)
        total = across(total) if sent_on else total
        total = 0 + _flush(total * (2 / np.float32(len(group)))) if mean else total
        return total.view(single).reshape(group.shape[1:]).astype(group.dtype)


def _as_bfloat16(x: _Array) -> _Array:
    """Eight significant bits, within the range of bfloat16."""
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - 8)
    nearest = np.clip(np.rint(x / unit) * unit, -255 * 2.0**120, 255 * 2.0**120)
    return np.where(np.isfinite(x), nearest, x).astype(np.float32)


def _as_int8(x: _Array) -> _Array:
    """Whole steps, of which 127 reach the largest magnitude in a block of 128."""

    def sixteen_bits(y: _Array) -> _Array:
        fraction, exponent = np.frexp(y.astype(np.float64))
        return np.ldexp(np.floor(fraction * 2**16), exponent - 16).astype(np.float32)

    blocks = np.pad(x, (0, -x.size % 128)).reshape(-1, 128)
    largest = abs(blocks).max(axis=1, keepdims=True)
    step = sixteen_bits(np.maximum(largest * np.float32(1 / 127), np.float32(2.0**-125)))
    rounded = 0 + np.rint(blocks * sixteen_bits(1 / step.astype(np.float64))) * step
    return np.where(np.isfinite(largest), rounded, np.float32(np.nan)).ravel()[: x.size]


def _pieces(x: _Array, count: int, axis: int, tiled: bool) -> list[_Array]:
    return [piece if tiled else piece.squeeze(axis) for piece in np.split(x, count, axis)]


def _join(pieces: list[_Array], axis: int, tiled: bool) -> _Array:
    return np.concatenate(pieces, axis) if tiled else np.stack(pieces, axis)
