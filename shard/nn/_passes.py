"""Run the passes of a norm on a backend."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax import Array, lax

from shard.nn._backend import Pallas
from shard.nn._norm_math import Pass, Tile


def run(backend: Literal["xla"] | Pallas, passes: Sequence[Pass], tile: Tile) -> list[Array]:
    if isinstance(backend, Pallas) and tile.elements["x"].size:
        return _with_kernel(backend, tuple(passes), tile)
    return _with_xla(passes, tile)


def _with_xla(passes: Sequence[Pass], tile: Tile) -> list[Array]:
    """XLA:CPU makes one sweep of each pass. If two share a subexpression it stores that, at the
    size of the array, so a barrier hides from each backward pass that it has the same tile."""
    results = []
    for each in passes:
        tile = lax.optimization_barrier(tile) if "u" in tile.elements else tile
        results.append(_on_whole(each, tile))
    return results


def _on_whole(each: Pass, tile: Tile) -> Array:
    result = each.f(tile)
    if each.gives == "columns":
        result = result.sum(range(result.ndim - 1))
    return result.astype(each.dtype or tile.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_kernel(settings: Pallas, passes: tuple[Pass, ...], tile: Tile) -> list[Array]:
    from shard.nn import _kernel  # Pallas takes a while to import.

    return _kernel.run(passes, tile, **dataclasses.asdict(settings))


@_with_kernel.defjvp
def _kernel_jvp(settings: Pallas, passes: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """First derivatives have kernels of their own. This serves the statistics, and higher ones."""
    _, derivatives = jax.jvp(
        lambda tile: [_on_whole(each, tile) for each in passes], primals, tangents
    )
    return _with_kernel(settings, passes, *primals), derivatives
