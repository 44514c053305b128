"""Laws that hold for any call in any context."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import collectives
from collectives.testing.strategies import groups, permutations
from tests.collectives.contexts import Call, Context
from tests.support import assert_close, normal

REDUCTIONS = ["psum", "pmean", "pmax", "pmin"]
SHAPED = ["all_gather", "reduce_scatter", "all_to_all"]
ALL = [*REDUCTIONS, *SHAPED, "collective_broadcast", "ppermute"]


@st.composite
def contexts(draw):
    maps = draw(
        st.sampled_from(
            ["mesh:x", "mesh:x,y", "vmap:x", "vmap:x vmap:y", "mesh:x vmap:y", "vmap:y mesh:x"]
        )
    )
    pairs = [(2, 3), (3, 2), (4, 2), (1, 3), (2, 2)]
    shape = draw(st.sampled_from(pairs if "y" in maps else [(3,), (4,), (6,), (8,), (2,), (1,)]))
    sizes = draw(st.permutations(list(zip("xy", shape, strict=False))))
    return Context(maps, dict(sizes), check=draw(st.booleans()))


@st.composite
def any_call(draw, size, names, grouped=True):
    name = draw(st.sampled_from(names))
    shape = draw(st.lists(st.integers(1, 3), min_size=name in SHAPED, max_size=3))
    if name == "ppermute":
        return Call(name, tuple(shape), {"perm": draw(permutations(size))})
    kwargs = {"axis_index_groups": draw(st.none() | groups(size)) if grouped else None}
    width = len(kwargs["axis_index_groups"][0]) if kwargs["axis_index_groups"] else size
    dims = st.integers(-len(shape), len(shape) - 1)
    if name == "collective_broadcast":
        kwargs["source"] = draw(st.integers(0, width - 1))
    if name in SHAPED:
        kwargs["tiled"] = draw(st.booleans())
    if name == "all_gather":
        ndim = len(shape) + (not kwargs["tiled"])
        kwargs["axis"] = draw(st.integers(-ndim, ndim - 1))
    if name in ("reduce_scatter", "all_to_all"):
        split = draw(dims)
        shape[split] = width * (shape[split] if kwargs["tiled"] else 1)
        if name == "all_to_all":
            kwargs |= {"split_axis": split, "concat_axis": draw(dims)}
        else:
            kwargs["scatter_dimension"] = split
    return Call(name, tuple(shape), kwargs)


def cases(names):
    return contexts().flatmap(lambda c: st.tuples(st.just(c), any_call(c.size, names)))


@given(cases(ALL), st.sampled_from(["float32", "int32", "bfloat16", "int8"]), st.booleans())
def test_any_call_equals_the_oracle(case, dtype, deterministic):
    context, call = case
    x = np.round(4 * normal(context.size, *call.shape)).astype(dtype)
    with collectives.options(deterministic=deterministic):
        results = context.map(call.ours(context.axes))([x, -x])
    assert_close(results, [call.oracle(x), call.oracle(-x)])


@given(st.sampled_from([3, 4, 6]), st.booleans(), st.data())
def test_values_and_gradients_equal_jax_lax(size, check, data):
    # `jax.lax` has no broadcast on CPU, no derivative of an extremum, and few groups when checked.
    context = Context("mesh:x", {"x": size}, check=check)
    names = [name for name in ALL if name != "collective_broadcast"]
    call = data.draw(any_call(size, names, grouped=not check))
    theirs = getattr(lax, "psum_scatter" if call.name == "reduce_scatter" else call.name)
    kwargs = dict(call.kwargs)
    for key in kwargs.keys() & {"scatter_dimension", "split_axis", "concat_axis"}:
        kwargs[key] %= len(call.shape)

    def observe(f):
        inside = jax.grad(lambda x: (f(x) ** 2).sum())
        outside = jax.grad(lambda x: (context.map(f)(x) ** 2).sum())
        if call.name in ("pmax", "pmin"):
            return context.map(f)
        return jax.jit(lambda x: (context.map(f)(x), context.map(inside)(x), outside(x)))

    x = normal(size, *call.shape)
    assert_close(observe(call.ours("x"))(x), observe(lambda x: theirs(x, "x", **kwargs))(x))


@given(cases(["reduce_scatter"]))
def test_a_gather_of_a_reduce_scatter_is_a_sum(case):
    context, call = case
    kwargs = dict(call.kwargs)
    kwargs["axis"] = kwargs.pop("scatter_dimension")

    def body(x):
        gathered = collectives.all_gather(call.ours(context.axes)(x), context.axes, **kwargs)
        groups = kwargs["axis_index_groups"]
        return gathered, collectives.psum(x, context.axes, axis_index_groups=groups)

    assert_close(*context.map(body)(normal(context.size, *call.shape)))


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("pmax", "pmin")])
@given(data=st.data())
def test_each_linear_collective_is_adjoint_to_its_transpose(name, data):
    context, call = data.draw(cases([name]))
    f, x = context.map(call.ours(context.axes)), normal(context.size, *call.shape)
    y = normal(*jax.eval_shape(f, x).shape, seed=1)
    image, (preimage,) = jax.jit(lambda x, y: (f(x), jax.linear_transpose(f, x)(y)))(x, y)
    assert math.isclose(np.vdot(image, y), np.vdot(x, preimage), rel_tol=1e-5, abs_tol=1e-4)
