"""Run by every rank: the parts that were asked for, each leaving a file of outcomes."""

import json
import os
import sys
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from collectives import _compat
from tests.gpu import generated_c, nccl_log, values
from tests.support import make_mesh


def main(directory, platform, only, *parts):
    directory = Path(directory)
    log = directory / f"nccl.{os.getpid()}.log"
    # `launch` has joined the processes and chosen the CPU, but that choice can still be changed.
    assert not _compat.backend_has_started()
    if platform == "gpu":
        # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_DEBUG_FILE=str(log))
        jax.config.update("jax_platforms", "cuda,cpu")
        jax.config.update("jax_cuda_visible_devices", "0")
    mesh, (device,) = make_mesh(i=jax.process_count()), jax.local_devices()
    assert device.platform == platform, f"JAX chose {device}, which is no {platform}."
    rank = list(mesh.devices.flat).index(device)
    if rank == 0:
        library = "NCCL, sharing one" if platform == "gpu" else "Gloo, on the"
        print(f"{mesh.size} ranks of {library} {device.device_kind}", flush=True)

    checks = {
        "collectives": lambda: values.check_collectives(mesh, rank, only),
        "strategies": lambda: values.check_strategies(mesh, rank, only),
        "log": lambda: nccl_log.check(mesh, log, only),
        "c": lambda: generated_c.check(mesh, rank, directory / f"c.{rank}", only),
    }
    for part in parts:
        outcomes = list(checks[part]())
        assert len(dict(outcomes)) == len(outcomes), "Two cases share a name, so one would be lost."
        # The file appears whole or not at all, even if the rank is ended here.
        unfinished = directory / f"{part}.{rank}.unfinished"
        unfinished.write_text(json.dumps(dict(outcomes), indent=1))
        unfinished.rename(unfinished.with_suffix(".json"))
    # A rank that is done waits only a few seconds for the others at its exit.
    multihost_utils.sync_global_devices("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
