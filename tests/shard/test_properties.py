"""Any chain of operations, on any mesh and partition, gives the unsharded values and gradients."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shard
from tests.shard.helpers import assert_agrees, host, mapped, poison
from tests.support import assert_close, assert_same_bits, make_mesh, normal

MESHES = [(8,), (3,), (2, 3), (5,), (2, 2, 2), (2,), (1,)]
more = settings(max_examples=2 * settings.default.max_examples)


@dataclasses.dataclass
class Case:
    sizes: dict
    shape: tuple
    spec: P
    splits: dict


@st.composite
def cases(draw, shape=None, sizes=None, shortest=1):
    sizes = sizes or dict(zip("ijk", draw(st.sampled_from(MESHES)), strict=False))
    lengths = st.sampled_from([n for n in (13, 3, 7, 8, 2, 1, 0) if n >= shortest])
    shape = shape or tuple(draw(st.lists(lengths, min_size=1, max_size=3)))
    entries = [[] for _ in range(len(shape) + 1)]
    for order, axis in enumerate(draw(st.permutations(list(sizes)))):
        entries[draw(st.integers(0, len(shape) - (order == 0)))].append(axis)
    splits = {}
    for dim, length in enumerate(shape):
        if entries[dim]:
            count = math.prod(sizes[axis] for axis in entries[dim])
            cuts = st.lists(st.integers(0, length), min_size=count - 1, max_size=count - 1)
            given_sizes = cuts.map(lambda c, n=length: shard.Sizes(np.diff([0, *sorted(c), n])))
            units = st.sampled_from([m for m in (1, 2, 4) if length % m == 0]).map(shard.Chunks)
            splits[dim] = draw(units | st.just(shard.Balanced()) | given_sizes)
    return Case(sizes, shape, P(*(tuple(e) or None for e in entries[:-1])), splits)


def windows(x, dim):
    return jnp.stack([jnp.roll(x, shift, dim) for shift in (2, 1, 0, -1)], axis=-1)


def ramp(x, w, dim):
    """Multiply by a plain vector of the whole length."""
    length = getattr(x, "global_shape", x.shape)[dim]
    return (x.swapaxes(dim, -1) * (w + np.float32(np.arange(length) / 9))).swapaxes(dim, -1)


def axes_of(b):
    return [axis for split in b._splits if split for axis in split.axes]


def reduced(name, **options):
    def step(module):
        return lambda x, w, dim: x - w * getattr(module, name)(x, dim, keepdims=True, **options)

    return step(shard), step(jnp)


def same(step):
    return step, step


# Each step keeps the shape: (on a block, on the whole array), of (x, a scalar parameter, dim).
STEPS = {
    "affine": same(lambda x, w, dim: w * x + 1),
    "divide": same(lambda x, w, dim: w / (x * x + 1)),
    "power": same(lambda x, w, dim: (abs(x) + 1) ** w),
    "ramp": same(ramp),
    "map": (
        lambda b, w, dim: b.map(lambda row, w: jnp.log(row**2 + w), w),
        lambda x, w, dim: jnp.log(x**2 + w),
    ),
    "where": (
        lambda b, w, dim: shard.where(b > 0.1234, b, w),
        lambda x, w, dim: jnp.where(x > 0.1234, x, w),
    ),
    **{name: reduced(name) for name in ("sum", "mean", "max", "min", "var")},
    "softmax": (lambda b, w, dim: shard.softmax(b, dim), lambda x, w, dim: jax.nn.softmax(x, dim)),
    "logsumexp": (
        lambda b, w, dim: b - shard.logsumexp(b * w, dim, keepdims=True),
        lambda x, w, dim: x - jax.nn.logsumexp(x * w, dim, keepdims=True),
    ),
    "cumsum": (lambda b, w, dim: shard.cumsum(b, dim), lambda x, w, dim: jnp.cumsum(x, dim)),
    "roll": (lambda b, w, dim: shard.roll(b, 5, dim), lambda x, w, dim: jnp.roll(x, 5, dim)),
    "stencil": (
        lambda b, w, dim: shard.halo(b, 2, 1, dim, wrap=True) @ (w + np.float32([1, -2, 0, 3])) / 4,
        lambda x, w, dim: windows(x, dim) @ (w + np.float32([1, -2, 0, 3])) / 4,
    ),
    "gather": (
        lambda b, w, dim: b * shard.all_gather(b, tuple(axes_of(b))),
        lambda x, w, dim: x * x,
    ),
}
INTEGER_STEPS = ["sum", "max", "min", "cumsum", "roll", "gather", "affine", "where"]


@more
@given(cases(), st.sampled_from(["float32", "float32", "int32"]), st.data())
def test_padding_never_reaches_a_result_or_a_gradient(case, dtype, data):
    names = st.sampled_from(INTEGER_STEPS if dtype == "int32" else list(STEPS))
    dims = st.integers(0, len(case.shape) - 1)
    chain = data.draw(st.lists(st.tuples(names, dims), min_size=1, max_size=4))
    how = data.draw(st.sampled_from(["checked", "unchecked", "vmap"]))

    def run(side):
        def f(x, w):
            for name, dim in chain:
                x = poison(STEPS[name][side](x, w, dim))
            return x

        return f

    options = {"how": shard.vmap} if how == "vmap" else {"check_vma": how == "checked"}
    mesh, specs = make_mesh(**case.sizes), (case.spec, P())
    f = mapped(run(0), specs, case.spec, mesh, splits=case.splits, **options)
    x, w = normal(*case.shape), np.float32(0.75)
    args = (np.int32(4 * x), np.int32(2)) if dtype == "int32" else (x, w)
    assert_agrees(f, run(1), *args, tolerance=2e-4)


@given(cases(shortest=0), st.sampled_from(["float32", "bfloat16", "int8", "bool"]), st.data())
def test_put_and_reshard_keep_the_array(case, dtype, data):
    mesh = make_mesh(data.draw(st.sampled_from([AxisType.Auto, AxisType.Explicit])), **case.sizes)
    x = (9 * normal(*case.shape)).astype(dtype)
    a = shard.put(x, NamedSharding(mesh, case.spec), fill=np.nan, splits=case.splits)
    assert_same_bits(a, x)
    other = data.draw(cases(case.shape, data.draw(st.sampled_from([case.sizes, case.sizes, None]))))
    sharding = NamedSharding(
        mesh if other.sizes == case.sizes else make_mesh(**other.sizes), other.spec
    )
    b = shard.reshard(a, sharding, splits=other.splits)
    assert_same_bits(b, x)
    assert b.splits == shard.put(x, sharding, splits=other.splits).splits
    assert not x.size or b.padded.sharding.is_equivalent_to(sharding, x.ndim)


@given(cases(), st.sampled_from([AxisType.Auto, AxisType.Explicit]))
def test_ordinary_code_under_jit_never_sees_the_padding(case, axis_type):
    def f(x):
        return jax.nn.softmax(x, 0) * x.mean() + jnp.flip(x, -1).max(0)

    def loss(x):
        return (f(x) ** 2).mean()

    x, sharding = normal(*case.shape), NamedSharding(make_mesh(axis_type, **case.sizes), case.spec)
    a = shard.put(x, sharding, fill=np.nan, splits=case.splits)
    y, gradient = shard.jit(f)(a), shard.grad(loss)(a)
    assert_close(host((y, gradient)), jax.jit(lambda x: (f(x), jax.grad(loss)(x)))(x))
    assert y.splits == gradient.splits == a.splits


@given(cases(shortest=0), st.data())
def test_a_gather_over_some_axes_is_the_same_array(case, data):
    axes = [axis for entry in case.spec if entry for axis in np.atleast_1d(entry).tolist()]
    some = data.draw(st.lists(st.sampled_from(axes), min_size=1, unique=True))
    left = [tuple(a for a in np.atleast_1d(e).tolist() if a and a not in some) for e in case.spec]
    mesh, out_spec = make_mesh(**case.sizes), P(*(entry or None for entry in left))
    f = mapped(lambda b: shard.all_gather(b, some), case.spec, out_spec, mesh, splits=case.splits)
    assert_agrees(f, lambda x: x, normal(*case.shape))
