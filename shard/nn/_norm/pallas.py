"""Run passes as a Pallas kernel, which reads each operand once."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton  # type: ignore[attr-defined]
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from collectives._extend import compat
from shard.nn._norm import formulas, pallas_tiling, xla
from shard.nn._norm.backends import Pallas
from shard.nn._norm.formulas import Named, Pass, Tile
from shard.nn._norm.pallas_tiling import Tiling


def run(passes: Sequence[Pass], tile: Tile, settings: Pallas) -> list[Array]:
    x = tile.elements["x"]
    tiling = pallas_tiling.choose(settings, x.shape[-1], tile.dtype)
    if tiling.has_room_for_sums or not _sums_by_column(passes):
        return _launch(passes, tile, tiling, settings.interpret)
    # The kernel only surveys such long rows. The rest is elementwise, and one sweep for XLA.
    needed = formulas.statistics(tile) + formulas.means(tile)
    if names := [name for name in needed if name not in tile.rows]:
        found = _launch([formulas.entry(name) for name in names], tile, tiling, settings.interpret)
        tile = tile.adding(rows=dict(zip(names, found, strict=True)))
    return xla.plainly(passes, tile)


def _sums_by_column(passes: Sequence[Pass]) -> bool:
    return any(each.gives == "columns" for each in passes)


def _launch(passes: Sequence[Pass], tile: Tile, tiling: Tiling, interpret: bool) -> list[Array]:
    *lead, length = tile.elements["x"].shape
    rows = math.prod(lead)
    span = tiling.rows_summed(rows) if _sums_by_column(passes) else tiling.block_rows
    programs, width = pl.cdiv(rows, span), tiling.pieces * tiling.piece
    specs = {
        "elements": pl.BlockSpec((span, width), lambda i: (i, 0)),
        "rows": pl.BlockSpec((span, 1), lambda i: (i, 0)),
        "columns": pl.BlockSpec((1, width), lambda i: (0, 0)),
    }
    shapes = {"elements": (rows, length), "rows": (rows, 1), "columns": (programs, length)}
    partial_sums = pl.BlockSpec((1, width), lambda i: (i, 0))

    if "real" in tile.columns:  # Count the real columns here once, and not again for each row.
        tile = tile.adding(rows={"share": jnp.broadcast_to(formulas.share_of(tile), (*lead, 1))})
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), tile))
    types = tuple((shapes[gives], dtype or tile.dtype) for _, gives, dtype in passes)
    in_specs = _by_kind(lambda kind, _: specs[kind], tile)

    def launch(*leaves: Array) -> list[Array]:
        return pl.pallas_call(
            functools.partial(_kernel, passes, tiling, rows, length),
            out_shape=[jax.ShapeDtypeStruct(*each) for each in types],
            grid=(programs,),
            in_specs=[in_specs],
            out_specs=[partial_sums if p.gives == "columns" else specs[p.gives] for p in passes],
            compiler_params=triton.CompilerParams(num_warps=tiling.num_warps),
            interpret=interpret,
            name="shard_norm",
        )(jax.tree.unflatten(tree, leaves))

    results = _launch_p.bind(*leaves, launch=launch, types=types, anywhere=interpret)
    return [
        y.sum(0) if each.gives == "columns" else y.reshape(*lead, y.shape[-1])
        for each, y in zip(passes, results, strict=True)
    ]


def _kernel(
    passes: Sequence[Pass], tiling: Tiling, rows: int, length: int, refs: Tile, *outs: Any
) -> None:
    """One program: it takes its rows a block at a time, and keeps running sums by column."""
    by_row, by_element, by_column = (
        [(each.f, out) for each, out in zip(passes, outs, strict=True) if each.gives == kind]
        for kind in ("rows", "elements", "columns")
    )
    span = refs.elements["x"].shape[0]
    first = pl.program_id(0) * span

    def step(index: Any, totals: list[list[Array]]) -> list[list[Array]]:
        start = index * tiling.block_rows
        in_array = first + start + lax.iota(np.int32, tiling.block_rows)[:, None] < rows
        block = _Block(tiling, length, start, in_array)
        pieces = [block.load_piece(refs, piece) for piece in range(tiling.pieces)]
        known = pieces[0].adding(rows={k: block.load("rows", ref) for k, ref in refs.rows.items()})
        share = known.rows.get("share", 1 / length)
        found = formulas.survey(known, functools.partial(_sweep, pieces), share)
        for f, out in by_row:
            block.store("rows", out, f(known.adding(rows=found)))
        updated = []
        for piece, sums in enumerate(totals):
            tile = pieces[piece].adding(rows=found)
            for f, out in by_element:
                block.store("elements", out, f(tile), piece)
            terms = [jnp.where(in_array, f(tile), 0) for f, _ in by_column]
            updated.append([*map(operator.add, sums, terms)])
        return updated

    zeros = [jnp.zeros((tiling.block_rows, tiling.piece), refs.dtype)] * len(by_column)
    steps = np.int32(span // tiling.block_rows)
    totals = lax.fori_loop(np.int32(0), steps, step, [zeros] * tiling.pieces)
    for piece, sums in enumerate(totals):
        for (_, out), total in zip(by_column, sums, strict=True):
            _Block(tiling, length).store("columns", out, total.sum(0, keepdims=True), piece)


def _sweep(pieces: Sequence[Tile], terms: Callable[[Tile], Named]) -> Named:
    """Sum `terms` along each row. Threads must wait for each other to do that, so each thread
    first adds up its own part of every piece."""
    total = functools.reduce(functools.partial(jax.tree.map, operator.add), map(terms, pieces))
    return {name: value.sum(-1, keepdims=True) for name, value in total.items()}


@dataclasses.dataclass(frozen=True)
class _Block:
    """The rows that a program is working on. Its loads and stores stay inside the arrays."""

    tiling: Tiling
    #: The length of a row.
    length: int
    #: The first of these rows, counted from the program's first.
    start: Any = 0
    #: For each of these rows, whether the array has it.
    in_array: Any = None

    def load_piece(self, refs: Tile, piece: int) -> Tile:
        """The elements and columns of one piece."""
        refs = dataclasses.replace(refs, rows={})
        tile, in_row = (
            _by_kind(functools.partial(self.load, piece=piece), refs),
            self._in_row(piece),
        )
        if in_row is None or "real" in tile.columns:  # Beyond the array, `real` loads as 0.
            return tile
        return tile.adding(columns={"real": in_row.astype(tile.dtype)})

    def load(self, kind: str, ref: Any, piece: int = 0) -> Array:
        part, mask = self._part(kind, ref, piece)
        return triton.load(part, mask=mask, other=None if mask is None else 0.0)

    def store(self, kind: str, ref: Any, value: Array, piece: int = 0) -> None:
        part, mask = self._part(kind, ref, piece)
        triton.store(part, value.astype(ref.dtype), mask=mask)

    def _part(self, kind: str, ref: Any, piece: int) -> tuple[Any, Any]:
        """The part of `ref` that a piece of these rows covers, and its mask if it needs one."""
        rows = pl.ds(self.start, self.tiling.block_rows)
        if kind == "rows":
            return ref.at[rows, :], self.in_array
        columns, in_row = pl.ds(piece * self.tiling.piece, self.tiling.piece), self._in_row(piece)
        if kind == "columns":
            return ref.at[:, columns], in_row
        return ref.at[rows, columns], self.in_array if in_row is None else self.in_array & in_row

    def _in_row(self, piece: int) -> Array | None:
        """Which columns of a piece the row has, or `None` if it has them all."""
        size, left = self.tiling.piece, self.length - piece * self.tiling.piece
        return None if left >= size else lax.iota(np.int32, size)[None] < left


def _by_kind(f: Any, tile: Tile) -> Tile:
    kinds = ("elements", "rows", "columns")
    parts: Any = {kind: {k: f(kind, x) for k, x in getattr(tile, kind).items()} for kind in kinds}
    return dataclasses.replace(tile, **parts)


def _result_types(*avals: Any, types: Any, **_: Any) -> list[Any]:
    x = avals[0]
    sharding = x.sharding.update(spec=PartitionSpec())
    return [x.update(shape=s, dtype=d, weak_type=False, sharding=sharding) for s, d in types]


def _batch(
    axis: Any, xs: Any, dims: Any, *, launch: Any, types: Any, anywhere: bool
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        results = _launch_p.bind(*xs, launch=launch, types=types, anywhere=anywhere)
        return results, [None] * len(types)
    mapped, types = jax.vmap(launch, tuple(dims)), tuple(((axis.size, *s), d) for s, d in types)
    return _launch_p.bind(*xs, launch=mapped, types=types, anywhere=anywhere), [0] * len(types)


def _lower(on_gpu: bool, ctx: Any, *args: Any, launch: Any, types: Any, anywhere: bool) -> Any:
    if not (on_gpu or anywhere):
        raise RuntimeError(
            "shard.nn: backend='pallas' needs a GPU, and this program is for "
            f"{', '.join(ctx.module_context.platforms)}.\n"
            "Use backend='xla', or shard.nn.Pallas(interpret=True) to test the kernel."
        )
    return compat.lower_untyped(launch, ctx, *args)


# Only lowering knows the platform: a program traced on a laptop may be exported for a GPU.
_launch_p = Primitive("norm_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(lambda *xs, **params: jax.jit(functools.partial(_launch_p.bind, **params))(*xs))
_launch_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_launch_p] = _batch
mlir.register_lowering(_launch_p, functools.partial(_lower, False))
mlir.register_lowering(_launch_p, functools.partial(_lower, True), platform="gpu")
compat.SAFE_ON_ANY_SPLIT.ours.add(_launch_p)
