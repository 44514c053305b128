"""Run by one distributed process with 8 devices, between which XLA sends through Gloo."""

import jax
import numpy as np

import collectives
from tests.support import assert_same_bits, communication, make_mesh, normal


def scattered(x):
    return collectives.reduce_scatter(x, "i", scatter_dimension=1, tiled=True)


# The race is in pieces of several MiB.
x = np.random.default_rng(0).integers(100, size=(8, 1 << 21), dtype=np.int8).astype(np.float32)
specs = {"in_specs": jax.P(("g", "i")), "out_specs": jax.P("g", "i")}
for options in ({}, {"lowering": "native"}, {"deterministic": True}):
    with collectives.options(**options):
        f = jax.jit(jax.shard_map(scattered, mesh=make_mesh(g=4, i=2), **specs))
        if jax.__version_info__ < (0, 12, 1):
            assert "reduce-scatter" not in communication(f.lower(x))
        for _ in range(3):
            assert np.array_equal(f(x), x[::2] + x[1::2])

# Gloo's ring does not add in the order of the ranks.
x, specs = normal(8, 1000), {"in_specs": jax.P("i"), "out_specs": jax.P()}
total = jax.shard_map(lambda x: collectives.psum(x[0], "i"), mesh=make_mesh(i=8), **specs)
with collectives.options(deterministic=True):
    assert_same_bits(jax.jit(total)(x), sum(x[1:], x[0]))
