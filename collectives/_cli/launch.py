"""Run a module in several local processes that share one CPU mesh, on the loopback interface."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Sequence

import jax

from collectives import _compat, _hooks

HOST = "127.0.0.1"
#: How long a process waits for a silent peer before it ends with an error. JAX's default is 100.
HEARTBEAT_SECONDS = 10
#: How long one Gloo call may take. XLA's default is 30 minutes.
COLLECTIVE_SECONDS = 60
#: How long the others get to report their own errors once a process has failed.
GRACE_SECONDS = 2.0


def launch(
    command: Sequence[str],
    processes: int,
    devices: int,
    grace: float = GRACE_SECONDS,
    mpirun: Sequence[str] = (),
) -> list[int]:
    """Run `python -m *command` in each process, and return their exit codes.

    Given `mpirun`, that command starts them instead, and there is only its exit code.
    """
    with socket.create_server((HOST, 0)) as probe:
        address = f"{HOST}:{probe.getsockname()[1]}"
    flags = f"--xla_cpu_collective_timeout_seconds={COLLECTIVE_SECONDS}"
    environment = os.environ | {"XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}"}
    children: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as cleanup:
        for rank in ["mpi"] if mpirun else range(processes):
            place = map(str, (address, processes, rank, devices))
            argv = [*mpirun, sys.executable, "-m", __name__, *place, *command]
            child = subprocess.Popen(argv, stdin=subprocess.PIPE, env=environment)
            children.append(cleanup.enter_context(child))
            # `mpirun` has to live long enough to end its ranks.
            cleanup.callback(child.terminate if mpirun else child.kill)
        deadline = float("inf")
        while None in (codes := [child.poll() for child in children]):
            if any(codes):
                deadline = min(deadline, time.monotonic() + grace)
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
    return [child.returncode for child in children]


def _end_with_the_launcher() -> None:
    """Its end of the pipe closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _join(address: str, processes: str, rank: str, devices: str, *command: str) -> None:
    # `mpirun` passes the pipe on to its first rank alone, and ends the others when that one fails.
    if rank != "mpi" or (rank := os.environ["OMPI_COMM_WORLD_RANK"]) == "0":
        threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    jax.distributed.initialize(
        address,
        int(processes),
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=COLLECTIVE_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=HEARTBEAT_SECONDS,
    )
    _compat.bind_gloo_to(HOST)
    sys.argv[:] = command
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except Exception:  # An orderly exit would wait for peers that are waiting for this process.
        traceback.print_exc()
        sys.stdout.flush()
        _hooks.finish_before_abort()
        os._exit(1)


if __name__ == "__main__":
    _join(*sys.argv[1:])
