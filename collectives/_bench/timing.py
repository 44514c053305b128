"""Time rival functions side by side."""

import os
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


def peak_bytes(compiled: Any) -> int:
    """What one device holds during a call: arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def conditions() -> str:
    """A header line with what the figures depend on."""
    allocator = " ".join(f"{k}={v}" for k, v in os.environ.items() if k.startswith("MALLOC_"))
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return f"# JAX {jax.__version__} on {devices}; {allocator or 'default allocator'}"
