"""Run by every process: one sum, and then the end that is named."""

import sys
import time

import jax
import pytest

import collectives
from collectives._lowering.mpi import job
from shard.checkpoint import _manifest, save
from tests.support import make_mesh

collectives.set_options(transport="mpi")
body = lambda: collectives.psum(collectives.axis_index("i"), "i")  # noqa: E731
step = jax.jit(jax.shard_map(body, mesh=make_mesh(i=2), in_specs=(), out_specs=jax.P()))
assert step() == 1
if sys.argv[1] == "finalises":
    from mpi4py import MPI

    job._job()._calls[tuple(range(4096))] += 1  # The last message must not grow with the job.
    MPI.Finalize()
    with pytest.raises(RuntimeError, match="MPI has been finalised"):
        step()
else:
    write = _manifest.write
    _manifest.write = lambda *args: (time.sleep(3), write(*args))
    save(sys.argv[2], 1, 7, background=True)
    if jax.process_index() == 1:
        raise BaseException("on purpose")  # The launcher would catch an `Exception`.
