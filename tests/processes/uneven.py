"""Run by every process: uneven arrays, their gradients and a checkpoint across all of them."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shard
from shard import checkpoint
from tests.support import assert_close, normal

mesh = jax.make_mesh((jax.device_count(),), ("i",))
rows, me = NamedSharding(mesh, P("i")), jax.process_index()


def read(a):
    return np.asarray(shard.reshard(a, NamedSharding(mesh, P())))


x = normal(5, 2)
cuts = {2: [0, 3, 5], 3: [0, 3, 3, 5]}[jax.process_count()]
a = shard.from_local(x[cuts[me] : cuts[me + 1]], rows)
assert a.shape == (5, 2)
assert a.splits == {0: shard.Sizes({2: [2, 1, 1, 1], 3: [3, 0, 2]}[jax.process_count()])}
assert_close(read(a), x)
with pytest.raises(ValueError, match="Other processes hold part"):
    np.asarray(a)
with pytest.raises(ValueError, match="may differ only along axis=0"):
    shard.from_local(np.zeros((1, 1 + me)), rows)


def loss(x):
    return (jax.nn.softmax(x, 0) * jnp.cumsum(x, 0)).sum()


local = shard.shard_map(
    lambda b: shard.sum(shard.softmax(b, 0) * shard.cumsum(b, 0)), mesh, P("i"), P()
)
for placed in (a, shard.put(x, rows, fill=np.nan)):
    for f in (loss, local):
        value, gradient = shard.value_and_grad(f)(placed)
        assert_close((value, read(gradient)), jax.value_and_grad(loss)(x))

checkpoint.save(sys.argv[1], 1, {"a": a})
like = {"a": shard.put(np.zeros_like(x), rows)}
assert_close(read(checkpoint.restore(sys.argv[1], like)["a"]), x)
