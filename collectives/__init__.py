"""Named-axis collectives that mean the same under `shard_map` and `vmap`, on any backend."""

import importlib
from types import ModuleType

# `_lowering` and `_rules` are imported for the rules that they register.
from collectives import _compat, _lowering, _rules  # noqa: F401
from collectives import reference as reference
from collectives._api import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    collective_broadcast,
    pbroadcast,
    pcast,
    pmax,
    pmean,
    pmin,
    ppermute,
    pshuffle,
    psum,
    pswapaxes,
    pvary,
    reduce_scatter,
)
from collectives._options import options, set_options
from collectives._ragged import ragged_all_to_all

__version__ = "0.2.0"

psum_scatter = reduce_scatter
_compat.hide_from_source_lines(__file__)

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "collective_broadcast",
    "options",
    "pbroadcast",
    "pcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
    "pvary",
    "ragged_all_to_all",
    "reduce_scatter",
    "reference",
    "set_options",
]


def __getattr__(name: str) -> ModuleType:
    """The tools load on first use, so that the core imports none of them."""
    if name in ("nccl", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
