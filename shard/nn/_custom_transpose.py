"""A backward pass written by hand, for a function that keeps its forward mode.

`jax.custom_vjp` would forbid `jvp`, and under a named `vmap` its rule cannot call collectives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from collectives._extend import compat


def transposed_by(
    backward: Callable[[Any, Array], Sequence[Array]],
    result: Array,
    inputs: Sequence[Array],
    residuals: Any,
) -> Array:
    """`result`, which is linear in `inputs`. `backward(residuals, cotangent)` is its transpose."""
    leaves, tree = jax.tree.flatten(residuals)

    def flat(cotangent: Array, *leaves: Array) -> Sequence[Array]:
        return backward(jax.tree.unflatten(tree, leaves), cotangent)

    return _primitive.bind(result, *inputs, *leaves, count=len(inputs), backward=flat)


def _first(result: Any, *_: Any, **__: Any) -> Any:
    return result


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return primals[0], tangents[0]


def _transpose(cotangent: Any, _: Any, *rest: Any, count: int, backward: Any) -> list[Any]:
    inputs, residuals = rest[:count], rest[count:]
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(rest))
    pairs = zip(inputs, backward(cotangent, *residuals), strict=True)
    gradients = [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]
    return [None, *gradients, *[None] * len(residuals)]


def _batch(axis: Any, xs: Any, dims: Any, *, count: int, backward: Any) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _primitive.bind(*xs, count=count, backward=backward), None
    size, spread = axis.size, axis.explicit_mesh_axis
    xs = [batching.bdim_at_front(x, dim, size, spread) for x, dim in zip(xs, dims, strict=True)]
    mapped = jax.vmap(backward, axis_name=axis.name, spmd_axis_name=axis.spmd_name)
    return _primitive.bind(*xs, count=count, backward=mapped), 0


_primitive = Primitive("transposed_by")
_primitive.def_impl(_first)
_primitive.def_abstract_eval(_first)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, lambda ctx, result, *_, **__: [result])
compat.SAFE_ON_ANY_SPLIT.ours.add(_primitive)
