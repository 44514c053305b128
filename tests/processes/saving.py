"""Run by every process: go on from the latest step, and save until it is killed."""

import itertools
import os
import sys
from pathlib import Path

import jax
import numpy as np

import shard
from shard import checkpoint

run, pids = Path(sys.argv[1]), Path(sys.argv[2])
rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("i",)), jax.P("i"))
for step in itertools.count((checkpoint.latest_step(run) or 0) + 1):
    state = [shard.put(np.full((13, 50), step), rows)] * 3
    checkpoint.save(run, step, state, keep=1 + step % 2, background=step % 3 == 0)
    if step % 3:
        (pids / f"{os.getpid()} {step}").touch()
