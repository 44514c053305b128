"""Everything that reaches into JAX's private modules."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import jax
from jax._src import config, core, distributed, xla_bridge
from jax._src.lib import _jax


def bound_axes() -> dict[Hashable, int]:
    """The size of each axis name in scope, whether a mesh or a `vmap` bound it."""
    return dict(core.get_axis_env().axis_sizes)


def is_tracing() -> bool:
    """Whether any transformation is in progress."""
    return not core.trace_state_clean()


def refuse_as_array(cls: type, message: Callable[[Any], str]) -> None:
    """Have JAX raise this `TypeError` when it is asked for the type of an instance of `cls`."""

    def refuse(x: Any) -> NoReturn:
        raise TypeError(message(x))

    core.pytype_aval_mappings[cls] = refuse


def typed_axes(axes: Iterable[Hashable]) -> frozenset[Hashable]:
    """Those of `axes` over which types say whether a value varies: mesh axes, under `check_vma`."""
    if not config._check_vma.value:
        return frozenset()
    return frozenset(axes) & frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def untyped() -> AbstractContextManager[Any]:
    """A context in which varying-axes types are not checked."""
    return config._check_vma(False)


def axis_effects(axes: Iterable[Hashable]) -> set[Any]:
    """The effects by which JAX knows that a jaxpr uses these axis names."""
    return {core.NamedAxisEffect(axis) for axis in axes}


def bind_gloo_to(hostname: str) -> None:
    """Have the CPU backend listen here, and not on the address of the machine's name."""

    def make_client() -> Any:
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=hostname))

    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)
