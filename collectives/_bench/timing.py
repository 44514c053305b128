"""Time rival functions side by side."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax


def interleaved(rivals: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Each rival's median time, over about `seconds` of taking turns."""
    samples: list[list[float]] = [[] for _ in rivals]
    turns = list(zip(rivals, samples, strict=True))
    for rival in [*rivals, *rivals]:
        jax.block_until_ready(rival())
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < 6 or time.perf_counter() < deadline:
        for rival, times in turns:
            start = time.perf_counter()
            # JAX 0.10 deadlocks on a long queue of collectives that nobody waits for.
            jax.block_until_ready(rival())
            times.append(time.perf_counter() - start)
        turns.reverse()  # What ran just before decides what the caches and the allocator hold.
    return [statistics.median(times) for times in samples]
