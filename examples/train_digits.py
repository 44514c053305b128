"""Train an ordinary Flax NNX model with fully sharded parameters and optimizer state.

No size suits the mesh: the layers are 64 x 101 x 10, and scikit-learn's 1,797 digits (the UCI set
by Alpaydin and Kaynak) leave a last batch of 5. With --checkpoints, a run resumes where the last
one stopped, on any number of devices.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import shard
from shard import checkpoint

BATCH = 128
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.hidden = nnx.Linear(64, 101, rngs=rngs)
        self.norm = nnx.LayerNorm(101, rngs=rngs)
        self.out = nnx.Linear(101, 10, rngs=rngs)

    def __call__(self, images):
        return self.out(nnx.gelu(self.norm(self.hidden(images))))


def train(devices: int, epochs: int, directory: str | None = None) -> list[float]:
    """Train until `epochs` are done, and return the loss of each step taken."""
    rows = NamedSharding(jax.make_mesh((devices,), ("data",)), P("data"))
    structure = nnx.graphdef(nnx.eval_shape(lambda: Classifier(nnx.Rngs(0))))

    @shard.jit(donate_argnums=0)
    def step(state, images, labels):
        def loss(params):
            logits = nnx.merge(structure, params)(images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        params, moments = state
        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    # Both are born split: no device ever holds a whole matrix.
    params = shard.jit(lambda: nnx.state(Classifier(nnx.Rngs(0))), out_shardings=rows)()
    state = params, shard.jit(OPTIMIZER.init)(params)
    done = (checkpoint.latest_step(directory) or 0) if directory else 0
    if directory and done:
        state = checkpoint.restore(directory, state)
        print(f"Resumed after epoch {done}")
    print(f"Output layer: {state[0]['out']['kernel'].get_value()}")

    images, labels = load_digits(return_X_y=True)
    losses = []
    for epoch in range(done + 1, epochs + 1):
        order = np.random.default_rng(epoch).permutation(len(images))
        batches = np.split(order, range(BATCH, len(order), BATCH))
        for batch in batches:
            state, loss = step(state, *shard.put((images[batch] / 16, labels[batch]), rows))
            losses.append(float(loss))
        print(f"epoch {epoch}  mean loss {np.mean(losses[-len(batches) :]):.5f}")
        if directory:
            checkpoint.save(directory, epoch, state)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=8, help="default: 8, fake on a CPU")
    parser.add_argument("--epochs", type=int, default=5, help="default: 5")
    parser.add_argument("--checkpoints", metavar="DIRECTORY")
    args = parser.parse_args()
    if args.devices < 1:
        parser.error(f"--devices {args.devices}: pass 1 or more")
    jax.config.update("jax_num_cpu_devices", args.devices)
    train(args.devices, args.epochs, args.checkpoints)
