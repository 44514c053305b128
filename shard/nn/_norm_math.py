"""The formulas of both norms and of their gradients, along the last dimension of a tile.

Both backends run these: XLA on the whole array, and Pallas on a few rows at a time. A tile that
has whole rows finds their statistics afresh, which costs less than reading them back would.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["elements", "rows", "columns"],
    meta_fields=["centered", "eps", "dtype"],
)
@dataclasses.dataclass(frozen=True)
class Tile:
    #: Whether the mean is taken off: a layer norm, and not an RMS norm.
    centered: bool
    eps: float
    #: That of the arithmetic.
    dtype: Any
    #: `x`; and in a derivative, `u`, the tangent of `x` or the cotangent of the result.
    elements: dict[str, Array]
    #: For rows that span ranks: the statistics, and the means that `project` needs.
    rows: dict[str, Array]
    #: `gamma`, `beta`; and `real`, which is 1, or 0 in padding.
    columns: dict[str, Array]

    def adding(self, **parts: dict[str, Array]) -> "Tile":
        merged = {name: getattr(self, name) | values for name, values in parts.items()}
        return dataclasses.replace(self, **merged)


class Pass(NamedTuple):
    """A function of a tile. It gives elements, a value for each row, or terms to sum by column."""

    f: Callable[[Tile], Array]
    gives: Literal["elements", "rows", "columns"]
    dtype: Any = None


def moments(t: Tile) -> dict[str, Array]:
    """The mean is `pivot + shift`. As one f32 it could be off by a whole unit in the last place of
    `x`, which at mean 1e4 and deviation 1 is a thousandth of the result."""
    x = t.elements["x"].astype(t.dtype)
    if not t.centered:
        return {"squares": _sum(jnp.square(_real(t, x)))}
    # All uses of the pivot must round it alike, so keep its product out of fused multiply-adds.
    pivot = lax.stop_gradient(jnp.minimum(_mean(t, _real(t, x)), jnp.finfo(t.dtype).max))
    shift = _mean(t, _real(t, x - pivot))
    return {
        "pivot": pivot,
        "shift": shift,
        "squares": _sum(jnp.square(_real(t, x - pivot - shift))),
    }


def statistics(t: Tile) -> dict[str, Array]:
    if "rstd" in t.rows:
        return t.rows
    found = moments(t)
    return found | {"rstd": lax.rsqrt(found["squares"] * _share(t) + t.eps)}


def standardised(t: Tile) -> tuple[Array, Array]:
    """`x` at mean 0 and deviation 1, and the factor that made it so."""
    x, found = t.elements["x"].astype(t.dtype), statistics(t)
    deviation = x - found["pivot"] - found["shift"] if t.centered else x
    return _real(t, deviation) * found["rstd"], found["rstd"]


def output(t: Tile) -> Array:
    y = standardised(t)[0] * t.columns["gamma"]
    return y + t.columns["beta"] if "beta" in t.columns else y


def sums(t: Tile) -> dict[str, Array]:
    u = _weighted(t)
    return {"along_x": _sum(u * standardised(t)[0])} | ({"along_1": _sum(u)} if t.centered else {})


def project(t: Tile) -> Array:
    """The Jacobian of `standardised`, times `u * gamma`. It is symmetric, so with `gamma` this is
    the gradient of `x`, and without it the tangent."""
    (x, rstd), u = standardised(t), _weighted(t)
    means = t.rows if "along_x" in t.rows else {k: v * _share(t) for k, v in sums(t).items()}
    return ((u - means["along_1"] if t.centered else u) - x * means["along_x"]) * rstd


def gamma_terms(t: Tile) -> Array:
    return beta_terms(t) * standardised(t)[0]


def beta_terms(t: Tile) -> Array:
    return t.elements["u"].astype(t.dtype)


def _weighted(t: Tile) -> Array:
    u = t.elements["u"].astype(t.dtype)
    return u * t.columns["gamma"] if "gamma" in t.columns else u


def _real(t: Tile, x: Array) -> Array:
    return jnp.where(t.columns["real"] > 0, x, 0) if "real" in t.columns else x


def _share(t: Tile) -> Any:
    if "real" in t.columns:
        return 1 / jnp.maximum(_sum(t.columns["real"]), 1)
    return 1 / t.elements["x"].shape[-1]


def _sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def _mean(t: Tile, x: Array) -> Array:
    return _sum(x) * _share(t)
