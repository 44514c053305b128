"""Find the communication in a function: its collectives in order, and whatever cannot be seen."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding

from collectives import _compat, _dtypes
from collectives._description import Collective, Mesh, Needs
from collectives._primitives import PRIMITIVES
from collectives.nccl import _lax, _partitioner
from collectives.nccl._call import Site

#: These run their one jaxpr once, on their own operands.
_CALLS = ("jit", "closed_call", "remat2", "remat3", "custom_jvp_call", "custom_vjp_call")
#: These run code that is not in the jaxpr.
_OPAQUE = (
    "ffi_call",
    "custom_partitioning",
    "call_exported",
    "call_hi_primitive",
    "pure_callback",
    "io_callback",
)


class Unseen(NamedTuple):
    """Communication that a plan cannot list, or cannot count."""

    source: str
    reason: str


def trace(f: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Site], list[Unseen]]:
    if hasattr(f, "_on_storage"):  # A function of `shard` runs otherwise under an outer trace.
        f, args = f._on_storage(*args) or (f, args)
    leaves, tree = jax.tree.flatten(tuple(args))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = [x for x in leaves if isinstance(x, kinds)]

    def on_arrays(*traced: Any) -> Any:
        given = iter(traced)
        return f(
            *jax.tree.unflatten(tree, (next(given) if isinstance(x, kinds) else x for x in leaves))
        )

    closed = jax.make_jaxpr(on_arrays)(*arrays)
    # JAX drops what no result needs, such as the last sum of a loss under `grad`.
    used = [True] * len(closed.jaxpr.outvars)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    walk = _Walk()
    for var, x in zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arrays], strict=True):
        walk.watch.has(
            var, None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
        )
    walk.jaxpr(jaxpr, _Scope())
    return walk.sites, [*dict.fromkeys(walk.unseen), *walk.partitioned()]


@dataclasses.dataclass(frozen=True)
class _Scope:
    #: That of the enclosing `shard_map`. Empty outside any.
    mesh: Mesh = ()
    within: tuple[str, ...] = ()
    repeats: int | None = 1

    def enter(self, label: str, trips: int | None = 1) -> "_Scope":
        repeats = None if trips is None or self.repeats is None else trips * self.repeats
        return _Scope(self.mesh, (*self.within, label), repeats)


class _Walk:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.unseen: list[Unseen] = []
        self.watch = _partitioner.Watch()

    def jaxpr(self, jaxpr: Any, scope: _Scope) -> None:
        jaxpr, readers = getattr(jaxpr, "jaxpr", jaxpr), collections.defaultdict(list)
        for eqn in [*jaxpr.eqns, None]:
            for var in filter(_is_var, eqn.invars if eqn else jaxpr.outvars):
                readers[var].append(eqn)
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            if name in _OPAQUE:
                self._report(eqn, f"{name} runs code that the plan cannot see.")
            if name == "shard_map":
                self._shard_map(eqn, scope)
            elif name in _CALLS:
                self._call(eqn, scope)
            else:
                if scope.mesh:
                    self._local(eqn, scope, readers)
                else:
                    self.watch.sees(eqn)
                for body, inner in _bodies(eqn, scope):
                    self._body(eqn, body, inner)

    def partitioned(self) -> list[Unseen]:
        if not (suspects := self.watch.suspects):
            return []
        names = list(dict.fromkeys(eqn.primitive.name for eqn in suspects))
        listed = ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
        reason = f"XLA's partitioner may add communication outside shard_map, for: {listed}."
        return [Unseen(_source(suspects[0]), reason)]

    def _shard_map(self, eqn: Any, scope: _Scope) -> None:
        mesh, params = eqn.params["mesh"], eqn.params
        manual = {
            *params.get("newly_manual_axes", params.get("manual_axes", ())),
            *mesh.manual_axes,
        }
        if spread := [axis for axis, n in mesh.shape.items() if n > 1 and axis not in manual]:
            self._report(
                eqn,
                f"XLA's partitioner handles the axes {spread}: it may add communication, and "
                "divide the counts shown.",
            )
        if not scope.mesh:
            for var, spec in zip(eqn.invars, params["in_specs"], strict=True):
                self.watch.wants(eqn, var, NamedSharding(mesh, spec))
            for var, spec in zip(eqn.outvars, params["out_specs"], strict=True):
                self.watch.has(var, NamedSharding(mesh, spec))
        self.jaxpr(params["jaxpr"], dataclasses.replace(scope, mesh=tuple(mesh.shape.items())))

    def _call(self, eqn: Any, scope: _Scope) -> None:
        (body,) = core.jaxprs_in_params(eqn.params)
        self.watch.hands_on(eqn, eqn.invars, body.invars, eqn.params.get("in_shardings"))
        self.jaxpr(body, scope)
        self.watch.hands_on(eqn, body.outvars, eqn.outvars, eqn.params.get("out_shardings"))

    def _body(self, eqn: Any, body: Any, scope: _Scope) -> None:
        before = len(self.sites)
        self.jaxpr(body, scope)
        if len(self.sites) > before and eqn.primitive.name != "scan":
            what = "which branch runs" if eqn.primitive.name == "cond" else "how often it runs"
            reason = (
                f"{eqn.primitive.name}: only run time tells {what}. Totals count each part once."
            )
            self._report(eqn, reason)

    def _local(self, eqn: Any, scope: _Scope, readers: Any) -> None:
        name = eqn.primitive.name
        ours = eqn.primitive is PRIMITIVES.get(name)
        if name.startswith(_lax.SILENT) or not (ours or _uses_an_axis(eqn, scope.mesh)):
            return
        op = eqn.params["op"] if ours else _lax.describe(eqn, scope.mesh)
        if op is None:
            self._report(eqn, f"{name} is a collective that the plan does not know.")
            return
        called = name if ours else f"lax.{name}"
        for operand, result in zip(eqn.invars, eqn.outvars, strict=True):
            self._add(called, _with_root(op, readers[result]), operand.aval, eqn, scope)

    def _add(self, name: str, op: Collective, aval: Any, eqn: Any, scope: _Scope) -> None:
        op = op.for_ndim(aval.ndim)
        if _dtypes.is_key(aval.dtype):
            aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        if aval.size and op.perm != () and scope.repeats != 0:
            place = scope.within, scope.repeats
            self.sites.append(
                Site(name, _source(eqn), aval.shape, aval.dtype, *place, op, scope.mesh)
            )

    def _report(self, eqn: Any, reason: str) -> None:
        self.unseen.append(Unseen(_source(eqn), reason))


def _uses_an_axis(eqn: Any, mesh: Mesh) -> bool:
    """Itself, and not through a jaxpr that it holds."""
    has_bodies = any(True for _ in core.jaxprs_in_params(eqn.params))
    return bool(_lax.named_axes(eqn, mesh)) or (
        _compat.has_axis_effects(eqn.effects) and not has_bodies
    )


def _bodies(eqn: Any, scope: _Scope) -> Iterator[tuple[Any, _Scope]]:
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        yield params["jaxpr"], scope.enter(f"scan of {params['length']}", params["length"])
    elif name == "cond":
        for index, branch in enumerate(params["branches"]):
            yield branch, scope.enter(f"cond, branch {index}")
    elif name == "while":
        yield params["cond_jaxpr"], scope.enter("while, test", None)
        yield params["body_jaxpr"], scope.enter("while, body", None)
    elif name == "custom_linear_solve":  # Its other jaxprs serve only its derivatives.
        yield params["jaxprs"].solve, scope
    else:
        for body in core.jaxprs_in_params(params):
            yield body, scope.enter(name, None)


def _with_root(op: Collective, readers: list[Any]) -> Collective:
    """Under `check_vma`, a broadcast's transpose is a sum, and then a cast that names the root."""
    cast = readers[0].params.get("op") if len(readers) == 1 and readers[0] else None
    if op.kind != "psum" or op.groups or not isinstance(cast, Collective):
        return op
    if cast.kind != "pvary" or cast.needs.root is None or set(cast.axes) != set(op.axes):
        return op
    index = dict(zip(cast.axes, np.unravel_index(cast.needs.root, cast.sizes), strict=True))
    root = np.ravel_multi_index([index[axis] for axis in op.axes], op.sizes)
    return op.replace(needs=Needs(root=int(root)))


def _source(eqn: Any) -> str:
    return source_info_util.summarize(eqn.source_info) or "an unknown line"


def _is_var(x: Any) -> bool:
    return isinstance(x, core.Var)
