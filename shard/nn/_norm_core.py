"""A norm on raw storage: its passes, its collectives and its derivatives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import collectives
from collectives import _compat, _options
from shard._split import AnySplit, Axes, Split
from shard.nn import _norm_math as formulas
from shard.nn import _passes
from shard.nn._norm_math import Pass, Tile
from shard.nn._transpose import transposed_by


@dataclasses.dataclass(frozen=True)
class Job:
    backend: Any
    #: That of the result.
    dtype: Any
    #: Those that split the normalised dimension.
    axes: Axes
    # Derivatives are traced late, maybe after the map and the block that set these have ended.
    bound: tuple[Any, ...] = dataclasses.field(
        default_factory=lambda: (*_compat.bound_axes().items(),)
    )
    options: _options.Options = dataclasses.field(default_factory=_options.current)


def with_global_statistics(job: Job, tile: Tile, split: AnySplit) -> Tile:
    """Combine each rank's count, mean and squared deviation, by one collective."""
    names = ("pivot", "shift", "squares") if tile.centered else ("squares",)
    own = by_row(job.backend, formulas.moments, names, tile)
    if not isinstance(split, Split):
        own["count"] = jnp.broadcast_to(split.length().astype(tile.dtype), own["squares"].shape)
    packed = jnp.concatenate(list(own.values()), -1)
    if tile.centered:
        packed = collectives.all_gather(packed, job.axes, to="invarying")
    else:
        packed = collectives.psum(packed, job.axes)[None]
    each = dict(zip(own, jnp.split(packed, len(own), -1), strict=True))
    if isinstance(split, Split):
        lengths = split.partition.lengths if tile.centered else [split.size]
        each["count"] = jnp.array(lengths, tile.dtype).reshape(-1, *[1] * (packed.ndim - 1))
    count, squares = each["count"], each["squares"].sum(0)
    found = {"share": 1 / count.sum(0)}
    if tile.centered:
        found["pivot"] = lax.stop_gradient((count * found["share"] * each["pivot"]).sum(0))
        means = jnp.where(count > 0, each["pivot"] - found["pivot"] + each["shift"], 0)
        found["shift"] = (count * means).sum(0) * found["share"]
        squares += (count * jnp.square(means - found["shift"])).sum(0)
    found["rstd"] = lax.rsqrt(squares * found["share"] + tile.eps)
    return tile.adding(rows={k: jnp.broadcast_to(v, squares.shape) for k, v in found.items()})


def by_row(backend: Any, f: Any, names: tuple[str, ...], tile: Tile) -> dict[str, Array]:
    passes = [_entry(f, name) for name in names]
    return dict(zip(names, _passes.run(backend, passes, tile), strict=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def normalise(job: Job, tile: Tile) -> Array:
    return _passes.run(job.backend, [Pass(formulas.output, "elements", job.dtype)], tile)[0]


@normalise.defjvp
def _normalise_jvp(job: Job, primals: tuple[Tile], tangents: tuple[Tile]) -> tuple[Array, Array]:
    """The formula covers how the statistics follow `x`, so their own tangents go unused."""
    (tile,), (change,) = primals, tangents
    names = _parameters(tile)
    unscaled = {name: value for name, value in tile.columns.items() if name not in names}
    along = dataclasses.replace(tile, columns=unscaled).adding(elements={"u": change.elements["x"]})
    projected = formulas.project(_with_global_means(job, along, formulas.sums))
    result = projected * tile.columns["gamma"]
    result += formulas.standardised(tile)[0] * change.columns["gamma"]
    result = result + change.columns["beta"] if "beta" in names else result
    inputs = [change.elements["x"], *(change.columns[name] for name in names)]
    backward = functools.partial(_backward, job)
    return normalise(job, tile), transposed_by(backward, result.astype(job.dtype), inputs, tile)


def _backward(job: Job, tile: Tile, cotangent: Array) -> list[Array]:
    names = ("along_x", "along_1")[: 1 + tile.centered]
    sums = functools.partial(by_row, job.backend, formulas.sums, names)
    tile = _with_global_means(job, tile.adding(elements={"u": cotangent}), sums)
    passes = [Pass(formulas.project, "elements", tile.elements["x"].dtype)]
    passes += [Pass(terms, "columns") for terms in (formulas.gamma_terms, formulas.beta_terms)]
    return _passes.run(job.backend, passes[: 1 + len(_parameters(tile))], tile)


def _with_global_means(job: Job, tile: Tile, sums: Any) -> Tile:
    if not job.axes:
        return tile
    own = sums(tile)
    with _compat.rebinding(job.bound), collectives.options(**dataclasses.asdict(job.options)):
        totals = collectives.psum(jnp.concatenate(list(own.values()), -1), job.axes)
    means = jnp.split(totals * tile.rows["share"], len(own), -1)
    return tile.adding(rows=dict(zip(own, means, strict=True)))


def _parameters(tile: Tile) -> list[str]:
    return [name for name in ("gamma", "beta") if name in tile.columns]


@functools.cache
def _entry(f: Any, name: str) -> Pass:
    return Pass(lambda tile: f(tile)[name], "rows")
