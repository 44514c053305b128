"""Run passes as one Pallas kernel, which reads each operand once."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from collectives import _compat
from shard.nn._norm_math import Pass, Tile

#: A program that sums by column covers this many rows, so that its partial sums are few.
_ROWS_SUMMED = 32
#: Triton's limit on the elements of one value.
_LARGEST_BLOCK = 2**20


def run(
    passes: Sequence[Pass], tile: Tile, *, block_rows: int, num_warps: int, interpret: bool
) -> list[Array]:
    *lead, length = tile.elements["x"].shape
    rows, width = math.prod(lead), 1 << (length - 1).bit_length()
    if block_rows * width > _LARGEST_BLOCK:
        raise ValueError(
            f"shard.nn: backend='pallas' cannot hold block_rows={block_rows} rows of {length}, "
            f"since its limit is {_LARGEST_BLOCK} elements.\nPass fewer rows, or backend='xla'."
        )
    sums = any(each.gives == "columns" for each in passes)
    span = max(block_rows, _ROWS_SUMMED * sums)
    programs = pl.cdiv(rows, span)
    specs = {
        "elements": pl.BlockSpec((span, width), lambda i: (i, 0)),
        "rows": pl.BlockSpec((span, 1), lambda i: (i, 0)),
        "columns": pl.BlockSpec((1, width), lambda i: (0, 0)),
    }
    shapes = {"elements": (rows, length), "rows": (rows, 1), "columns": (programs, length)}
    partial_sums = pl.BlockSpec((1, width), lambda i: (i, 0))

    if width != length and "real" not in tile.columns:  # Beyond the array, it loads as zeros.
        tile = tile.adding(columns={"real": jnp.ones(length, tile.dtype)})
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), tile))
    types = tuple((shapes[gives], dtype or tile.dtype) for _, gives, dtype in passes)
    in_specs = _by_kind(lambda kind, _: specs[kind], tile)

    def launch(*leaves: Array) -> list[Array]:
        return pl.pallas_call(
            functools.partial(_kernel, passes, rows, length, block_rows, span),
            out_shape=[jax.ShapeDtypeStruct(*each) for each in types],
            grid=(programs,),
            in_specs=[in_specs],
            out_specs=[partial_sums if p.gives == "columns" else specs[p.gives] for p in passes],
            compiler_params=triton.CompilerParams(num_warps=num_warps),
            interpret=interpret,
            name="shard_norm",
        )(jax.tree.unflatten(tree, leaves))

    results = _launch_p.bind(*leaves, launch=launch, types=types, anywhere=interpret)
    return [
        y.sum(0) if each.gives == "columns" else y.reshape(*lead, y.shape[-1])
        for each, y in zip(passes, results, strict=True)
    ]


def _kernel(
    passes: Sequence[Pass],
    rows: int,
    length: int,
    block_rows: int,
    span: int,
    refs: Tile,
    *outs: Any,
) -> None:
    width, first = refs.elements["x"].shape[1], pl.program_id(0) * span
    in_row = lax.broadcasted_iota(np.int32, (1, width), 1) < length

    def step(index: Any, totals: list[Array]) -> list[Array]:
        start = index * block_rows
        in_array = first + start + lax.broadcasted_iota(np.int32, (block_rows, 1), 0) < rows
        masks = {"elements": in_array & in_row, "rows": in_array, "columns": in_row}

        def part(kind: str, ref: Any) -> Any:
            return ref if kind == "columns" else ref.at[pl.ds(start, block_rows), :]

        tile = _by_kind(lambda k, ref: triton.load(part(k, ref), mask=masks[k], other=0.0), refs)
        earlier, sums = iter(totals), []
        for (f, gives, _), out in zip(passes, outs, strict=True):
            if gives == "columns":
                sums.append(next(earlier) + jnp.where(in_array, f(tile), 0))
            else:
                triton.store(part(gives, out), f(tile).astype(out.dtype), mask=masks[gives])
        return sums

    summed = [out for each, out in zip(passes, outs, strict=True) if each.gives == "columns"]
    zeros = [jnp.zeros((block_rows, width), out.dtype) for out in summed]
    totals = lax.fori_loop(np.int32(0), np.int32(span // block_rows), step, zeros)
    for out, total in zip(summed, totals, strict=True):
        triton.store(out, total.sum(0, keepdims=True), mask=in_row)


def _by_kind(f: Any, tile: Tile) -> Tile:
    kinds = ("elements", "rows", "columns")
    parts: Any = {kind: {k: f(kind, x) for k, x in getattr(tile, kind).items()} for kind in kinds}
    return dataclasses.replace(tile, **parts)


def _result_types(*avals: Any, types: Any, **_: Any) -> list[Any]:
    x = avals[0]
    sharding = x.sharding.update(spec=PartitionSpec())
    return [x.update(shape=s, dtype=d, weak_type=False, sharding=sharding) for s, d in types]


def _batch(xs: Any, dims: Any, *, launch: Any, types: Any, anywhere: bool) -> tuple[Any, Any]:
    size = next(x.shape[dim] for x, dim in zip(xs, dims, strict=True) if dim is not None)
    mapped, types = jax.vmap(launch, tuple(dims)), tuple(((size, *s), d) for s, d in types)
    return _launch_p.bind(*xs, launch=mapped, types=types, anywhere=anywhere), [0] * len(types)


def _lower(on_gpu: bool, ctx: Any, *args: Any, launch: Any, types: Any, anywhere: bool) -> Any:
    if not (on_gpu or anywhere):
        raise RuntimeError(
            "shard.nn: backend='pallas' needs a GPU, and this program is for "
            f"{', '.join(ctx.module_context.platforms)}.\n"
            "Use backend='xla', or shard.nn.Pallas(interpret=True) to test the kernel."
        )
    return _compat.lower_untyped(launch, ctx, *args)


# Only lowering knows the platform: a program traced on a laptop may be exported for a GPU.
_launch_p = Primitive("norm_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(lambda *xs, **params: jax.jit(functools.partial(_launch_p.bind, **params))(*xs))
_launch_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_launch_p] = _batch
mlir.register_lowering(_launch_p, functools.partial(_lower, False))
mlir.register_lowering(_launch_p, functools.partial(_lower, True), platform="gpu")
