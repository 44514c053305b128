"""Rules for JAX's tools, which know only the collectives of `jax.lax`: show them those."""

from typing import Any

from jax.extend.core import Primitive

from collectives import _compat
from collectives._description import Collective
from collectives._kinds import SUMS, Kind, one_for_each
from collectives._primitives import PRIMITIVES

#: For each kind, the primitive that `jax.lax` binds, and the one if the result is typed invariant.
_LAX_NAMES = one_for_each(
    Kind,
    "the counterpart in jax.lax",
    {
        "psum": ("psum", "psum_invariant"),
        "pmean": ("psum", "psum_invariant"),
        "pmax": ("pmax", "pmax"),
        "pmin": ("pmin", "pmin"),
        "all_gather": ("all_gather", "all_gather_invariant"),
        "reduce_scatter": ("reduce_scatter", "reduce_scatter"),
        "all_to_all": ("all_to_all", "all_to_all"),
        "collective_broadcast": ("pbroadcast", "pbroadcast"),
        "ppermute": ("ppermute", "ppermute"),
        "pvary": ("pvary", "pvary"),
        "axis_index": ("axis_index", "axis_index"),
    },
)


def as_lax(op: Collective, ndim: int) -> tuple[Primitive, dict[str, Any]]:
    """The primitive that `jax.lax` would bind for this call, and its parameters.

    Some of those call their axes `axes` and some `axis_name`. Here all have both.
    """
    op = op.for_ndim(ndim)
    params: dict[str, Any] = {"axes": op.axes, "axis_name": op.axes, "axis_index_groups": op.groups}
    tiling = {"axis_size": op.group_size, "tiled": op.tiled}
    by_route: dict[str, dict[str, Any]] = {
        "gather": {"all_gather_dimension": op.concat_dim, **tiling},
        "scatter": {"scatter_dimension": op.split_dim, **tiling},
        "exchange": {"split_axis": op.split_dim, "concat_axis": op.concat_dim, "tiled": op.tiled},
        "source": {"source": op.source},
        "pairs": {"perm": op.perm},
    }
    name = _LAX_NAMES[op.kind][op.invariant and bool(op.typed)]
    return _compat.lax_primitive(name), params | by_route.get(op.traits.route, {})


def _roofline(ctx: Any, *shapes: Any, op: Collective) -> Any:
    """JAX's model of the traffic. It lacks some primitives, which a sum stands in for."""
    rules = _compat.roofline_rules()
    if not (op.traits.sends and op.unmapped_axes):
        return rules[_compat.lax_primitive("axis_index")](ctx)
    plain = op.over(op.unmapped_axes).replace(invariant=False)
    primitive, params = as_lax(plain, ctx.avals_in[0].ndim)
    rule = rules.get(primitive) or rules[_compat.lax_primitive("psum_invariant")]
    del params["axis_name" if op.traits.route in ("everyone", "source") else "axes"]
    return rule(ctx, *shapes, **params)


_compat.count_in_roofline(PRIMITIVES.values(), _roofline)
_compat.check_for_nan([PRIMITIVES[kind] for kind in SUMS])
