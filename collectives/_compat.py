"""Everything that reaches into JAX's private modules."""

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

import jax
from jax._src import config, core, distributed, source_info_util, xla_bridge
from jax._src import mesh as mesh_lib
from jax._src.lib import _jax
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def bound_axes() -> dict[Hashable, int]:
    """The size of each axis name in scope, whether a mesh or a `vmap` bound it."""
    return dict(core.get_axis_env().axis_sizes)


def rebinding(axes: Iterable[tuple[Hashable, int]]) -> Any:
    """A context in which these axes are bound. JAX traces the rule of a `custom_jvp` late, and by
    then a `vmap` around it may have returned, though it will still batch what the rule does."""
    return core.extend_axis_env_nd([(a, n) for a, n in axes if a not in bound_axes()])


def is_tracing() -> bool:
    """Whether any transformation is in progress."""
    return not core.trace_state_clean()


def backend_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def concrete_mesh() -> Any:
    """The mesh of `jax.set_mesh`, or an empty one. `jax.sharding.get_mesh` refuses under `jit`."""
    return mesh_lib.get_concrete_mesh()


def is_compile_only(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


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


def lower_untyped(f: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    """Lower `f` with no types for varying axes or for shardings. They have done their work by
    now, and with them `jax.lax` refuses groups and some reshapes, and Pallas cannot interpret."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

    def erase(aval: Any) -> Any:
        invariant = aval.mat.update(varying=frozenset())
        return aval.update(
            manual_axis_type=invariant, sharding=NamedSharding(mesh, PartitionSpec())
        )

    with config._check_vma(False), jax.sharding.use_abstract_mesh(mesh):
        ctx = ctx.replace(
            avals_in=[*map(erase, ctx.avals_in)], avals_out=[*map(erase, ctx.avals_out)]
        )
        return mlir.lower_fun(f)(ctx, *args)


def axis_effects(axes: Iterable[Hashable]) -> set[Any]:
    """The effects by which JAX knows that a jaxpr uses these axis names."""
    return {core.NamedAxisEffect(axis) for axis in axes}


def has_axis_effects(effects: Iterable[Any]) -> bool:
    return any(isinstance(effect, core.NamedAxisEffect) for effect in effects)


def hide_from_source_lines(module_file: str) -> None:
    """Have equations name the user's line, and not one in this module's package."""
    source_info_util.register_exclusion(os.path.dirname(module_file) + os.sep)


def bind_gloo_to(hostname: str) -> None:
    """Have the CPU backend listen here, and not on the address of the machine's name."""

    def make_client() -> Any:
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=hostname))

    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)
