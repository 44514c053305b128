"""A mixture of experts, one per device, whose routing is known only at run time.

Each device sends each of its tokens to the expert that the router picks, and gets the results back.
The output and the gradients equal those of the dense computation, which runs every expert on every
token.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import collectives
import shard

EXPERTS, TOKENS, HIDDEN = 8, 61, 16


def expert(token, weights):
    return jnp.tanh(token @ weights)


def route(token, router):
    scores = jax.nn.softmax(token @ router)
    return scores.argmax(), scores.max()


def dense(tokens, router, experts):
    choice, gate = jax.vmap(route, (0, None))(tokens, router)
    every = jax.vmap(expert, (None, 0))(tokens, experts)
    return gate[:, None] * every[choice, jnp.arange(len(tokens))]


def dispatch_and_combine(tokens, router, experts, *, capacity):
    choice, gate = tokens.map(route, router)
    # Padding sorts last, and is counted for no expert.
    destination = choice.filled(collectives.axis_size("expert"))
    order = jnp.argsort(destination)
    counts = jnp.bincount(destination, length=collectives.axis_size("expert"))

    sent = shard.ragged_all_to_all(tokens.filled(0)[order], counts, "expert", capacity=capacity)
    returned = sent.inverse(sent.received.map(expert, experts.data[0]))
    return gate[:, None] * tokens.with_data(returned[jnp.argsort(order)]), sent.overflow


def main() -> int:
    mesh = jax.make_mesh((EXPERTS,), ("expert",))
    rng = np.random.default_rng(0)
    shapes = (TOKENS, HIDDEN), (HIDDEN, EXPERTS), (EXPERTS, HIDDEN, HIDDEN)
    args = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]

    def layer(capacity):
        body = functools.partial(dispatch_and_combine, capacity=capacity)
        return shard.shard_map(body, mesh, (P("expert"), P(), P("expert")), (P("expert"), P()))

    def output_and_gradients(f):
        return f(*args), *shard.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2))(*args)

    roomy = layer(capacity=24)
    print(f"Tokens that overflow a capacity of 24: {roomy(*args)[1]}; of 8: {layer(8)(*args)[1]}")
    ours, expected = output_and_gradients(lambda *a: roomy(*a)[0]), output_and_gradients(dense)
    error = np.max([np.abs(np.asarray(a) - b).max() for a, b in zip(ours, expected, strict=True)])
    print(f"Largest difference from the dense output and gradients: {error:.1e}")
    return 0 if error < 1e-5 else 1


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", EXPERTS)
    sys.exit(main())
