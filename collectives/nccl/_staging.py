"""Take a function and its arguments to a jaxpr, and on to a compiled program."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from collectives import _compat
from collectives._lowering.case import Target

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Staged(NamedTuple):
    f: Callable[..., Any]
    args: Sequence[Any]
    closed: Any
    #: The constants of `closed`, and then the arrays among `args`.
    inputs: list[Any]


class Compiled(NamedTuple):
    text: str
    target: Target
    #: The devices that it is for, in words.
    compiler: str


def stage(f: Callable[..., Any], args: Sequence[Any], to_compile: bool) -> Staged:
    """Trace `f` on the arrays among `args`. Everything else is passed as it is."""
    # A function of `shard` runs otherwise under an outer trace, so ask it what a call would run.
    hook = getattr(f, "_on_storage", getattr(f, "_as_compiled", None) if to_compile else None)
    if hook:
        f, args = hook(*args) or (f.__call__, args)  # type: ignore[operator]
    leaves, tree = jax.tree.flatten(tuple(args))
    arrays = [x for x in leaves if isinstance(x, _ARRAYS)]

    def on_arrays(*traced: Any) -> Any:
        given = iter(traced)
        filled = (next(given) if isinstance(x, _ARRAYS) else x for x in leaves)
        return f(*jax.tree.unflatten(tree, filled))

    closed = jax.make_jaxpr(on_arrays)(*arrays)
    return Staged(f, args, closed, [*closed.consts, *arrays])


def sharding_of(x: Any) -> Any:
    return None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)


def compile(staged: Staged) -> Compiled:
    """Compile it as a call would, or as `jax.jit` would if it is not jitted."""
    f: Any = staged.f
    args = staged.args
    if not hasattr(f, "lower"):
        # Constants become arguments, or XLA would not know how they are split.
        count, jaxpr = len(staged.closed.consts), staged.closed.jaxpr
        f = jax.jit(lambda *xs: jax.core.eval_jaxpr(jaxpr, xs[:count], *xs[count:]))
        args = staged.inputs
    shardings = [s for s in map(sharding_of, staged.inputs) if isinstance(s, NamedSharding)]
    named = [*(s.mesh for s in shardings), *_meshes(staged.closed.jaxpr), _compat.concrete_mesh()]
    named = [mesh for mesh in named if not mesh.empty]
    concrete = [mesh for mesh in named if isinstance(mesh, Mesh)]
    mesh = concrete[0] if concrete else _at_hand(named[0] if named else AbstractMesh((1,), ("i",)))

    def on_devices(x: Any) -> Any:
        sharding = sharding_of(x)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
            return x.update(sharding=sharding.update(mesh=mesh))
        return x

    with jax.set_mesh(mesh) if named and not concrete else contextlib.nullcontext():
        program = f.lower(*jax.tree.map(on_devices, args)).compile()
    device = mesh.devices.flat[0]
    where = "by its compiler alone" if _compat.is_compile_only(device) else "the devices at hand"
    target = Target(device.platform, tuple(mesh.shape.items()))
    return Compiled(program.as_text(), target, f"{mesh.size} x {device.device_kind}, {where}")


def _at_hand(wanted: Mesh | AbstractMesh) -> Mesh:
    if wanted.size > jax.device_count():
        raise ValueError(
            f"plan: compiled=True needs devices for the mesh {dict(wanted.shape)}, and JAX has "
            f"{jax.device_count()}.\nUse collectives.testing.compile_only_mesh, or call "
            f"collectives.testing.fake_devices({wanted.size}) before anything makes an array."
        )
    devices = np.reshape(jax.devices()[: wanted.size], wanted.axis_sizes)
    return Mesh(devices, wanted.axis_names, axis_types=wanted.axis_types)


def _meshes(jaxpr: Any) -> Iterator[Any]:
    """Those that its equations name, outside any `shard_map`."""
    for eqn in jaxpr.eqns:
        for value in jax.tree.leaves(list(eqn.params.values())):
            if isinstance(value, Mesh | AbstractMesh | NamedSharding):
                yield value.mesh if isinstance(value, NamedSharding) else value
        if eqn.primitive.name != "shard_map":
            for body in core.jaxprs_in_params(eqn.params):
                yield from _meshes(body)
