"""The lowering rule: pack small operands, and run the strategy that the table picks for each."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from collectives import _compat, _dtypes, _wire
from collectives._description import Collective
from collectives._lowering import mpi, nodes, packing, table
from collectives._lowering.case import Case, Target
from collectives._primitives import PRIMITIVES, by_key, outlived


def _rule(platform: str, ctx: Any, *args: Any, op: Collective) -> Any:
    context = ctx.module_context.axis_context
    for axis in op.unmapped_axes:
        if axis not in getattr(context, "manual_axes", ()):
            raise outlived(op, axis)
    if op.is_narrow:
        return _compat.lower_untyped(functools.partial(_wire.in_steps, op), ctx, *args)
    if op.traits.route == "own":
        return args
    spread = [a for a, n in context.mesh.shape.items() if n > 1 and a not in context.manual_axes]
    exported = ctx.module_context.lowering_parameters.for_export
    distributed = jax.distributed.is_initialized() and not exported
    processes = None if exported else jax.process_count() if distributed else 1
    mesh = tuple(context.mesh.shape.items())
    target = Target(platform, mesh, bool(spread), processes, distributed=distributed)
    if op.over_mpi:
        mpi.check(op, target, context.manual_axes)
    if target.accelerator:
        backend = None if exported else ctx.module_context.backend
        target = dataclasses.replace(target, nodes=nodes.of_mesh(platform, context.mesh, backend))
    return _compat.lower_untyped(functools.partial(_lower, op, target), ctx, *args)


def _lower(op: Collective, target: Target, *xs: Array) -> list[Array]:
    if not op.traits.has_operands:
        return [lax.axis_index(op.axes if len(op.axes) > 1 else op.axes[0]).astype(jnp.int32)]

    def run(op: Collective, x: Array) -> Array:
        if x.size == 0:
            return _dtypes.as_bits(lambda bits: _empty(op.for_ndim(x.ndim), bits), x)
        return Case(op.for_ndim(x.ndim), x, target, table.choose).run()

    def run_bucket(_: Any, bucket: list[Array]) -> list[Array]:
        return packing.run_packed(run, op, bucket) if len(bucket) > 1 else [run(op, bucket[0])]

    return by_key(packing.buckets(op, xs, target), xs, run_bucket)


def _empty(op: Collective, x: Array) -> Array:
    return jnp.zeros(op.result_shape(x.shape), x.dtype)


for _primitive in PRIMITIVES.values():
    mlir.register_lowering(_primitive, functools.partial(_rule, "other"))
    for _platform in ("cpu", "gpu", "tpu"):
        mlir.register_lowering(_primitive, functools.partial(_rule, _platform), platform=_platform)
