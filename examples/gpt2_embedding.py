"""GPT-2's embedding, whose 50,257 rows 8 does not divide, split over 8 fake CPU devices.

One training step of a tied embedding (lookup, logits, cross-entropy, gradient) runs three ways:
on one device, with this library, and by hand with `jax.lax` and padding.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import SafetensorError, safe_open

import shard

MODEL, SHAPE = "openai-community/gpt2", (50257, 768)
#: The largest relative difference that f32 rounding explains, in sums of 50,257 terms.
TOLERANCE = 2e-5


def one_device_loss(table: jax.Array, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    logits = table[tokens] @ table.T
    return jnp.mean(jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(labels)), labels])


def library_loss(table: shard.Block, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    hidden, target = shard.take(table, jnp.stack([tokens, labels]), axis=0)
    logits = shard.einsum("th,vh->tv", hidden, table)
    return jnp.mean(shard.logsumexp(logits, -1) - (hidden * target).sum(-1))


def by_hand_loss(table: jax.Array, tokens: jax.Array, labels: jax.Array, size: int) -> jax.Array:
    """`table` is one device's rows, and must be padded with zeros."""
    first = lax.axis_index("vocab") * len(table)
    local = jnp.stack([tokens, labels]) - first
    owned = (local >= 0) & (local < len(table))
    rows = jnp.where(owned[..., None], jnp.take(table, local, 0, mode="clip"), 0)
    hidden, target = lax.psum(rows, "vocab")
    logits = jnp.where(first + jnp.arange(len(table)) < size, hidden @ table.T, -jnp.inf)
    top = lax.pmax(lax.stop_gradient(logits).max(-1), "vocab")
    total = lax.psum(jnp.exp(logits - top[:, None]).sum(-1), "vocab")
    return jnp.mean(jnp.log(total) + top - (hidden * target).sum(-1))


def load(path: str | None) -> np.ndarray:
    if path is None:
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(MODEL, "model.safetensors")
        except Exception as error:  # Each HTTP client has its own ways to say "offline".
            print(f"Could not get {MODEL} ({type(error).__name__}), and no --weights was given.")
            print(f"Using seeded random weights of the same shape, {SHAPE}.")
            return 0.14 * np.random.default_rng(0).standard_normal(SHAPE, np.float32)
        print(f"Weights: {MODEL}")
    try:
        with safe_open(path, "numpy") as file:
            names = [name for name in list(file.keys()) if name.endswith("wte.weight")]
            table = file.get_tensor(names[0]) if names else None
    except (OSError, SafetensorError) as error:
        sys.exit(f"--weights {path}: {error}. Pass a safetensors file.")
    if table is None or table.ndim != 2 or not table.size:
        sys.exit(f"--weights {path} has no matrix named wte.weight. Pass a GPT-2 checkpoint.")
    return table.astype(np.float32)


def median_times(*steps: Callable[[], Any], repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats):
        for step, samples in zip(steps, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(step())
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help=f"a safetensors file (default: download {MODEL})")
    parser.add_argument("--repeats", type=int, default=9, help="timed steps (default: 9)")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error(f"--repeats {args.repeats}: pass 1 or more")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    weights = load(args.weights)
    size = len(weights)
    text = np.random.default_rng(0).integers(size, size=65, dtype=np.int32)
    text[1] = size - 1  # The row next to the padding.
    batch = text[:-1], text[1:]

    mesh = Mesh(np.array(jax.devices()), ("vocab",), (AxisType.Auto,))
    rows = NamedSharding(mesh, P("vocab"))
    specs: dict[str, Any] = {"mesh": mesh, "in_specs": (P("vocab"), P(), P()), "out_specs": P()}

    # NaN in the padding shows that nothing reads it.
    table = shard.put(weights, rows, fill=np.nan)
    shard.visualize(table)
    library = shard.value_and_grad(shard.shard_map(library_loss, **specs))

    padded = jax.device_put(np.pad(weights, [(0, -size % 8), (0, 0)]), rows)
    by_hand = jax.jit(jax.value_and_grad(jax.shard_map(lambda *a: by_hand_loss(*a, size), **specs)))

    want_loss, want_gradient = jax.jit(jax.value_and_grad(one_device_loss))(weights, *batch)
    print(f"\nLoss on one device, for {len(batch[0])} random tokens: {want_loss:.6f}")
    print("Largest difference from one device, relative to the largest value:")
    worst = []
    for name, step, argument in (("this library", library, table), ("by hand", by_hand, padded)):
        loss, gradient = step(argument, *batch)
        pairs = (loss, want_loss), (np.asarray(gradient)[:size], want_gradient)
        errors = [np.abs(got - np.asarray(want)).max() / np.abs(want).max() for got, want in pairs]
        print(f"  {name:<14}loss {errors[0]:.1e}   gradient {errors[1]:.1e}")
        worst += errors

    steps = lambda: library(table, *batch), lambda: by_hand(padded, *batch)
    ours, theirs = median_times(*steps, repeats=args.repeats)
    print(f"Time for a step: this library {ours * 1e3:.0f} ms, by hand {theirs * 1e3:.0f} ms")
    matches = bool(np.max(worst) <= TOLERANCE)
    print("8 devices match one device." if matches else "8 devices DO NOT match one device.")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
