"""From one collective to its NCCL calls.

The calls asked of XLA follow the lowering's own table for a GPU, so that the two cannot drift
apart. The direct mapping has the same meaning, and also uses what StableHLO cannot say: any root,
`ncclReduce`, `ncclAvg`, and counts that differ by rank.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from collectives import _dtypes
from collectives._description import MOVES, Collective
from collectives._lowering import strategies, table
from collectives._lowering.case import Case, Target
from collectives._lowering.native import native
from collectives.nccl import _steps as steps
from collectives.nccl._call import DATATYPES, SEND_RECV, Call, Communicator, Site
from collectives.nccl._steps import Dtype, Step, Transpose

Shape = tuple[int, ...]

#: For each kind, its StableHLO op, NCCL's function, and NCCL's reduction.
NAMES = {
    "psum": ("all_reduce", "ncclAllReduce", "ncclSum"),
    "pmean": ("all_reduce", "ncclAllReduce", "ncclAvg"),
    "pmax": ("all_reduce", "ncclAllReduce", "ncclMax"),
    "pmin": ("all_reduce", "ncclAllReduce", "ncclMin"),
    "all_gather": ("all_gather", "ncclAllGather", None),
    "reduce_scatter": ("reduce_scatter", "ncclReduceScatter", "ncclSum"),
    "all_to_all": ("all_to_all", "ncclAlltoAll", None),
    "collective_broadcast": ("collective_broadcast", "ncclBroadcast", None),
    "ppermute": ("collective_permute", SEND_RECV, None),
}
_FOLDS = {"psum": "sum", "reduce_scatter": "sum", "pmean": "mean", "pmax": "max", "pmin": "min"}


@dataclasses.dataclass(frozen=True)
class Mapper:
    site: Site
    direct: bool
    nccl_version: tuple[int, ...]

    def calls(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        op = op.for_ndim(len(shape))
        if self.direct and op.kind in MOVES:
            return self._native(op, shape, dtype)
        operand: Any = jax.ShapeDtypeStruct(shape, dtype)
        strategy = table.choose(Case(op, operand, Target("gpu", self.site._mesh), table.choose))
        mirrors: dict[Any, Any] = {
            native: self._native,
            strategies.bits: self._bits,
            strategies.widen: self._widen,
            strategies.ordered_integers: self._ordered_integers,
            strategies.exchange: self._exchange,
            strategies.gather_all: self._gather_all,
            strategies.masked_sum: self._masked_sum,
        }
        return mirrors[strategy](op, shape, dtype)

    def _bits(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        if _dtypes.is_sub_byte(dtype):
            wide = _dtypes.accumulator(dtype)
            return _converted(self._bits(op, shape, wide), dtype, wide)
        if _dtypes.is_complex(dtype):
            return self._bits(op, (*shape, 2), _real(dtype))
        integer = jnp.issubdtype(dtype, jnp.integer)
        return self.calls(op, shape, dtype if integer else np.dtype(f"u{dtype.itemsize}"))

    def _widen(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        wide = _dtypes.accumulator(dtype)
        return _converted(self.calls(op, shape, wide), dtype, wide)

    def _ordered_integers(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        calls = self.calls(op, shape, np.dtype(f"i{dtype.itemsize}"))
        there = steps.Order(dtype, 1 if op.kind == "pmax" else -1)
        return _around([there], calls, [steps.Order(dtype, 0)])

    def _masked_sum(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        assert op.source is not None
        return _around(
            [steps.ZeroUnless((op.source,))], self._bits(op.to("psum"), shape, dtype), []
        )

    def _exchange(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        n, size = op.group_size, math.prod(shape)
        piece = -(-size // n)
        scatter = self.calls(op.to("all_to_all", split=0, concat=0), (n, piece), dtype)
        scatter = _around([], scatter, _fold(op, dtype, (tuple(range(n)),)))
        if op.split is not None:
            return _around(_cut(op, shape, dtype), scatter, [])
        calls = scatter + self.calls(op.to("all_gather", concat=0, tiled=True), (piece,), dtype)
        if size == n * piece:
            return calls
        grow, shrink = (steps.Resize(count * dtype.itemsize) for count in (n * piece, size))
        return _around([grow], calls, [shrink])

    def _gather_all(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        gather = self.calls(op.to("all_gather", groups=None, concat=0), shape, dtype)
        return _around([], gather, _fold(op, dtype, op.rank_groups))

    def _native(self, op: Collective, shape: Shape, dtype: Dtype) -> list[Call]:
        if op.kind == "pmean" and not self.direct:
            divide = _in_floats(dtype, steps.Divide)
            return _around([], self.calls(op.replace(kind="psum"), shape, dtype), divide)
        stablehlo, function, reduction = NAMES[op.kind]
        carried, wire = _carried(dtype, reduces=bool(reduction))
        elements = math.prod(shape) // (1 if op.split is None else op.group_size)
        # StableHLO has no root: the source leads its group.
        groups = op.device_groups(self.site._mesh, source_first=not self.direct)
        call = Call(
            self.site,
            SEND_RECV if function == "ncclAlltoAll" and self.nccl_version < (2, 28) else function,
            elements * carried.itemsize // wire.itemsize,
            wire,
            Communicator(groups),
            reduction,
            root=op.source if self.direct or op.source is None else 0,
            pairs=op.perm,
            before=_cut(op, shape, carried),
            after=_join(op, shape, carried),
            stablehlo=None if self.direct else (stablehlo, dtype),
        )
        if op.perm and len(op.perm) < op.size:
            call = dataclasses.replace(
                call, after=(steps.ZeroUnless(tuple(to for _, to in op.perm)),)
            )
        elif self.direct and op.needs.root is not None:
            only = (steps.ZeroUnless((op.needs.root,)),)
            call = dataclasses.replace(call, function="ncclReduce", root=op.needs.root, after=only)
        elif self.direct and (op.needs.cut or op.needs.joined):
            call = _exact(call, op, shape, carried.itemsize)
        return [call] if carried == dtype else _converted([call], dtype, carried)


def _carried(dtype: Dtype, reduces: bool) -> tuple[Dtype, Dtype]:
    """The dtype that the buffer holds during a call, and the one that NCCL is told."""
    if _dtypes.is_complex(dtype):
        return dtype, _real(dtype)
    # NCCL's fp8 needs a recent GPU even to be moved, and bytes need none.
    if dtype.name in DATATYPES and (reduces or not dtype.name.startswith("float8")):
        return dtype, dtype
    if not reduces or dtype == np.bool_:
        return dtype, np.dtype(np.uint8)
    wide = np.dtype(f"{dtype.kind}4") if dtype.kind in "iu" else _dtypes.accumulator(dtype)
    return wide, wide


def _cut(op: Collective, shape: Shape, dtype: Dtype) -> tuple[Step, ...]:
    """NCCL wants each rank's piece in one run."""
    if op.split is None:
        return ()
    outer, n = math.prod(shape[: op.split]), op.group_size
    return Transpose.moving((outer, n, math.prod(shape) // (outer * n)), [1], [0], dtype.itemsize)


def _join(op: Collective, shape: Shape, dtype: Dtype) -> tuple[Step, ...]:
    if op.concat is None:
        return ()
    result, n = op.result_shape(shape), op.group_size
    outer = math.prod(result[: op.concat])
    return Transpose.moving((n, outer, math.prod(result) // (outer * n)), [0], [1], dtype.itemsize)


def _exact(padded: Call, op: Collective, shape: Shape, itemsize: int) -> Call:
    """Send no padding. Uneven dimensions go to the front, so that a piece's real part leads it."""
    n, result = op.group_size, op.result_shape(shape)
    dims = [dim for dim in (op.concat, op.split) if dim is not None]
    others = [length for dim, length in enumerate(result) if dim not in dims]
    row, front = math.prod(others) * itemsize, range(len(dims))
    unit = row // padded.dtype.itemsize
    before: tuple[Step, ...] = Transpose.moving(shape, dims, front, itemsize)
    after: tuple[Step, ...] = Transpose.moving(
        [*(result[dim] for dim in dims), *others], front, dims, itemsize
    )
    changes: dict[str, Any]
    if op.split is None:
        changes = {"function": "ncclBroadcast", "by_sender": _times(unit, op.needs.joined)}
    elif op.concat is None:
        changes = {"function": "ncclReduce", "by_receiver": _times(unit, op.needs.cut)}
    else:
        rows, width = shape[op.concat], result[op.split]
        sent, cut = op.needs.joined or (rows,) * n, op.needs.cut or (width,) * n
        changes = {"function": SEND_RECV, "by_sender": sent, "by_receiver": _times(unit, cut)}
        before += Transpose.moving((rows, n, width * math.prod(others)), [1], [0], itemsize)
        if op.needs.cut and rows > 1:
            before += (steps.Compact(rows, _times(row, cut), undo=False),)
            after = (steps.Compact(rows, _times(row, cut), undo=True), *after)
    return dataclasses.replace(padded, before=before, after=after, **changes)


def _times(factor: int, lengths: Any) -> tuple[int, ...]:
    return tuple(factor * length for length in lengths)


def _real(dtype: Dtype) -> Dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if _dtypes.is_complex(dtype) else dtype


def _fold(op: Collective, dtype: Dtype, groups: Any) -> list[Step]:
    return _in_floats(dtype, lambda wide: steps.Fold(wide, _FOLDS[op.kind], groups))


def _in_floats(dtype: Dtype, step: Any) -> list[Step]:
    """`step(f32 or f64)`, for any inexact dtype."""
    wide = _dtypes.accumulator(dtype)
    if wide == dtype:
        return [step(_real(dtype))]
    return [steps.Convert(dtype, wide), step(wide), steps.Convert(wide, dtype)]


def _converted(calls: list[Call], dtype: Dtype, wide: Dtype) -> list[Call]:
    return _around([steps.Convert(dtype, wide)], calls, [steps.Convert(wide, dtype)])


def _around(before: Sequence[Step], calls: list[Call], after: Sequence[Step]) -> list[Call]:
    calls = [dataclasses.replace(calls[0], before=(*before, *calls[0].before)), *calls[1:]]
    return [*calls[:-1], dataclasses.replace(calls[-1], after=(*calls[-1].after, *after))]
