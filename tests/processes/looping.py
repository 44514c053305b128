"""Run by every process: sum forever. Given "die", the last process is killed on the way."""

import os
import signal
import sys
from pathlib import Path

import jax

import collectives
from tests.support import make_mesh

directory, *die = sys.argv[1:]
body = lambda: collectives.psum(collectives.axis_index("i"), "i")  # noqa: E731
step = jax.jit(
    jax.shard_map(body, mesh=make_mesh(i=jax.device_count()), in_specs=(), out_specs=jax.P())
)
step().block_until_ready()
Path(directory, str(os.getpid())).touch()
while True:
    step().block_until_ready()
    if die and jax.process_index() == jax.process_count() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
