"""Trees to save, and a comparison that misses no difference between two leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import shard
from tests.shard.helpers import rows
from tests.support import assert_same_bits, normal


def bits(x):
    """The values of a leaf on the host, with a key as its words."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = shard.jit(jax.random.key_data)(x) if isinstance(x, shard.Array) else x
        return np.asarray(x if x.dtype == np.uint32 else jax.random.key_data(x))
    return np.asarray(x)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(got) is type(want)
        if not hasattr(want, "dtype"):
            assert repr(got) == repr(want)
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert_same_bits(bits(got), bits(want))
        got, want = (x.padded if isinstance(x, shard.Array) else x for x in (got, want))
        if isinstance(want, jax.Array):
            assert jax.typeof(got).weak_type == jax.typeof(want).weak_type
            assert got.sharding.is_equivalent_to(want.sharding, want.ndim)


def blank(tree):
    """The same tree with other values, so that a restore cannot pass by returning `like`."""

    def other(x):
        if isinstance(x, shard.Array):
            return shard.put(other(bits(x)), x.sharding, splits=x.splits or None)
        if isinstance(x, jax.Array):
            return jnp.zeros_like(x)
        return np.zeros_like(x) if isinstance(x, np.ndarray) else type(x)(0)

    return jax.tree.map(other, tree)


def mixed():
    """A leaf of each kind.

    `format_1/3` is this tree as commit 8ddca47 saved it, and `format_2/4` as commit f14f583 did.
    """
    half = jnp.asarray([1.5, -2, 3], jnp.bfloat16)
    return {
        "split": shard.put(np.arange(26, dtype=np.float32).reshape(13, 2), rows(), fill=np.nan),
        "adam": optax.adam(1).init({"layer/half": half}),
        "nested": [half, None, (np.arange(3.0), {}), {4: jax.random.key(5)}],
        "empty": np.zeros((0, 2), np.int8),
        "numbers": (7, 0.1, True, 1j, jnp.asarray(0.5)),
    }


def weights(scale=1):
    return {"w": shard.put(scale * normal(13, 2), rows(3)), "count": scale}
