"""Layer norm at (8192, 768) in f32, by each backend, beside a copy and Flax's."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from collectives._bench import timing
from shard import nn

SHAPE = 8192, 768
_ROW = "{:<10}{:<24}{:>8}{:>8}{:>9}{:>10}{:>19}"


def _rivals() -> dict[str, Any]:
    try:
        from flax import linen
    except ImportError:
        sys.exit("This benchmark compares with Flax. Install it, or the extra 'bench'.")

    def flax(x: Any, gamma: Any, beta: Any) -> Any:
        return linen.LayerNorm(epsilon=1e-5).apply({"params": {"scale": gamma, "bias": beta}}, x)

    backends: dict[str, Any] = {"xla": "xla"}
    if jax.default_backend() == "gpu":
        backends |= {f"pallas, block_rows={n}": nn.Pallas(n) for n in (1, 2, 4, 8, 16)}
    else:
        print("# The backend 'pallas' needs a GPU, so it is not timed.")
    ours = {name: functools.partial(nn.layer_norm, backend=b) for name, b in backends.items()}
    return {"flax.linen.LayerNorm": flax, **ours}


def _both_ways(f: Any, cotangent: Any, *args: Any) -> Any:
    y, pull_back = jax.vjp(f, *args)
    return y, pull_back(cotangent)


def run(seconds: float) -> None:
    print(timing.conditions())
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    dy, x, gamma, beta = (jnp.asarray(normal(s)) for s in (SHAPE, SHAPE, SHAPE[1:], SHAPE[1:]))
    # Each row has the arrays' worth of traffic that it cannot do without.
    rows: list[Any] = [("", "copy", 2, jnp.negative, (x,))]
    rivals = _rivals()
    rows += [("forward", name, 2, f, (x, gamma, beta)) for name, f in rivals.items()]
    for name, f in rivals.items():
        rows.append(("both ways", name, 5, functools.partial(_both_ways, f), (dy, x, gamma, beta)))
    compiled: list[Any] = [jax.jit(f).lower(*args).compile() for *_, f, args in rows]
    calls = [functools.partial(f, *row[-1]) for f, row in zip(compiled, rows, strict=True)]
    times = timing.interleaved(calls, seconds)

    print(_ROW.format("pass", "by", "ms", "GB/s", "copies", "vs Flax", "temporaries (MiB)"))
    flax: dict[str, float] = {}
    for (direction, name, traffic, *_), f, time in zip(rows, compiled, times, strict=True):
        speed_up = flax.setdefault(direction, time) / time
        figures = time * 1e3, traffic * x.nbytes / time / 1e9, time / times[0], speed_up
        spare = f.memory_analysis().temp_size_in_bytes / 2**20
        print(_ROW.format(direction, name, *(f"{v:.2f}" for v in figures), f"{spare:.1f}"))
