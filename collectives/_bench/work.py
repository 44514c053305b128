"""What the benchmark runs: each collective as ours, as `jax.lax`'s, and as the oracle's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import collectives
from collectives import reference
from collectives._bench import timing

AXIS = "i"
MAIN = ("psum", "all_gather", "reduce_scatter", "collective_broadcast")
OPS = (*MAIN, "all_to_all", "ppermute", "pmean", "pmax", "pmin")


class Result(NamedTuple):
    ours: float
    lax: float
    wrong: int


@dataclasses.dataclass(frozen=True)
class Work:
    op: str
    dtype: np.dtype[Any]
    devices: int
    #: Bytes in one leaf on one rank, before rounding up to whole pieces.
    size: int
    leaves: int = 1

    @property
    def count(self) -> int:
        return -(-self.size // (self.dtype.itemsize * self.devices)) * self.devices

    @property
    def arguments(self) -> dict[str, Any]:
        ring = [(rank, (rank + 1) % self.devices) for rank in range(self.devices)]
        table: dict[str, dict[str, Any]] = {
            "all_gather": {"tiled": True},
            "reduce_scatter": {"tiled": True},
            "all_to_all": {"split_axis": 0, "concat_axis": 0, "tiled": True},
            "collective_broadcast": {"source": self.devices - 1},
            "ppermute": {"perm": ring},
        }
        return table.get(self.op, {})

    def run(self, seconds: float) -> Result:
        mesh, spec = Mesh(np.array(jax.devices()[: self.devices]), (AXIS,)), PartitionSpec(AXIS)
        # Small integers add exactly in f32, so the right answer does not depend on the order.
        values, rng = np.arange(-4, 5).astype(self.dtype), np.random.default_rng(0)
        stacked = [rng.choice(values, (self.devices, self.count)) for _ in range(self.leaves)]
        tree = jax.device_put([x.ravel() for x in stacked], NamedSharding(mesh, spec))

        def rival(function: Callable[..., Any]) -> Callable[[], Any]:
            body = functools.partial(function, axis_name=AXIS, **self.arguments)
            mapped = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
            return functools.partial(jax.jit(mapped), tree)

        ours, theirs = rival(getattr(collectives, self.op)), rival(_in_lax(self.op))
        oracle = functools.partial(getattr(reference, self.op), **self.arguments)
        wrong = sum(
            np.count_nonzero(_differ(np.asarray(y), oracle(x).ravel()))
            for x, y in zip(stacked, ours(), strict=True)
        )
        our_time, their_time = timing.interleaved([ours, theirs], seconds)
        return Result(our_time, their_time, int(wrong))


def _differ(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Equal up to one rounding, which XLA's division in a mean may take."""
    differ = actual != expected
    if jnp.issubdtype(expected.dtype, jnp.inexact):
        one_rounding = float(jnp.finfo(expected.dtype).eps) if expected.itemsize >= 4 else 0.0
        pair = (x[differ].astype(np.complex128) for x in (actual, expected))
        return ~np.isclose(*pair, rtol=one_rounding, atol=0, equal_nan=True)  # type: ignore[call-overload]
    return differ


def _in_lax(op: str) -> Callable[..., Any]:
    if op != "collective_broadcast":
        return getattr(lax, "psum_scatter" if op == "reduce_scatter" else op)
    return lax.pbroadcast if jax.default_backend() == "gpu" else _masked_psum


def _masked_psum(tree: Any, axis_name: str, source: int) -> Any:
    """The fastest broadcast that `jax.lax` offers where XLA has no such op."""
    keep = lax.axis_index(axis_name) == source
    return lax.psum(jax.tree.map(lambda x: jnp.where(keep, x, jnp.zeros_like(x)), tree), axis_name)
