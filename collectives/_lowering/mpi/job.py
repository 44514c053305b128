"""This process's part in the MPI job: joining it, its communicators, and ending it on a failure."""

import atexit
import collections
import functools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from collectives import _hooks
from collectives._description import Groups

#: Takes a communicator, the flat result and the flat operand.
Routine = Callable[[Any, np.ndarray, np.ndarray], None]
#: MPI's ranks of one group's processes, in the group's order.
Members = tuple[int, ...]

#: A call may take as long as one of Gloo's: this flag's value, or else XLA's default.
_LIMIT_FLAG, _DEFAULT_LIMIT = "xla_cpu_collective_timeout_seconds", 30 * 60
_SECONDS_BETWEEN_LOOKS = 0.5
#: How long a process that exits keeps trying to tell the others so.
_SECONDS_FOR_FAREWELLS = 10
_first_thread = threading.Lock()
_this_thread = threading.local()


def prepare(devices: Sequence[Any]) -> None:
    """Get ready for a program on these devices. Called by the thread that starts it."""
    if not hasattr(_this_thread, "is_first"):
        _this_thread.is_first = _first_thread.acquire(blocking=False)
    if not _this_thread.is_first:
        raise RuntimeError(
            f"transport='mpi': thread {threading.current_thread().name!r} started a program, and "
            "another thread has before. The ranks could not agree on their order.\nRun all such "
            "programs from one thread, or use transport='xla'."
        )
    _job().place(devices)


def run(routine: Routine, groups: Groups, result: Any, operand: Any) -> None:
    """What XLA calls back. If that raised, the other ranks would wait for this one for ever."""
    try:
        _job().run(routine, groups, np.asarray(result).ravel(), np.asarray(operand).ravel())
    except BaseException:
        _job().abort(traceback.format_exc())


class _Job:
    def __init__(self) -> None:
        try:
            from mpi4py import MPI  # This starts MPI.
        except RuntimeError as error:
            raise RuntimeError(
                f"transport='mpi': mpi4py found no MPI library: {error}\nLoad your cluster's MPI, "
                "or install the extra 'openmpi'."
            ) from error
        if MPI.Is_finalized():
            raise _finalized()
        if MPI.COMM_WORLD.size != jax.process_count():
            raise RuntimeError(
                f"transport='mpi': MPI has {MPI.COMM_WORLD.size} ranks, and JAX has "
                f"{jax.process_count()} processes.\nStart them all with one `mpirun -n "
                f"{jax.process_count()}`, of the MPI that mpi4py loads; or use transport='xla'."
            )
        if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            raise RuntimeError(
                f"transport='mpi': MPI was started at thread level {MPI.Query_thread()}, and XLA "
                "calls it from threads of its own.\nLeave mpi4py.rc.thread_level at 'multiple'."
            )
        # Our own communicators never meet the user's messages. A rank in this is a process index.
        self._world: Any = MPI.COMM_WORLD.Split(0, jax.process_index())
        self._farewells = self._world.Dup()
        self._processes: Members = ()
        self._own_group: dict[Groups, Members] = {}
        self._communicators: dict[Members, Any] = {}
        self._calls = collections.Counter[Members]()
        #: The group of the call in progress, and when it began.
        self._current: tuple[Members, float] | None = None
        self._is_leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="mpi-watcher", daemon=True)
        self._watcher.start()
        sys.excepthook = functools.partial(self._on_uncaught, sys.excepthook)
        atexit.register(self._leave)
        # `MPI.Finalize` begins by deleting the attributes of COMM_SELF, while MPI still works.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)

    def place(self, devices: Sequence[Any]) -> None:
        if self._is_leaving.is_set():
            raise _finalized()
        processes = tuple(device.process_index for device in devices)
        if processes != self._processes:
            jax.effects_barrier()  # Earlier programs still need the earlier order.
            self._processes, self._own_group = processes, {}

    def run(self, routine: Routine, groups: Groups, y: np.ndarray, x: np.ndarray) -> None:
        if (members := self._own_group.get(groups)) is None:
            each = (tuple(self._processes[device] for device in group) for group in groups)
            members = self._own_group[groups] = next(g for g in each if self._world.rank in g)
        self._calls[members] += 1
        self._current = members, time.monotonic()
        if members not in self._communicators:  # Only the members take part in this.
            group = self._world.group.Incl(members)
            self._communicators[members] = self._world.Create_group(group)
        with np.errstate(all="ignore"):
            routine(self._communicators[members], y, x)
        self._current = None

    def abort(self, reason: str) -> None:
        sys.stdout.flush()
        print(f"transport='mpi', process {self._world.rank}: {reason}", file=sys.stderr, flush=True)
        _hooks.finish_before_abort()
        self._world.Abort(1)

    def _on_uncaught(self, report: Callable[..., Any], *error: Any) -> None:
        """An orderly exit would wait for peers that are waiting for this process."""
        report(*error)
        if not self._is_leaving.is_set():
            self.abort("ending all processes, after the error above.")

    def _leave(self) -> None:
        """Tell each peer how many calls this process made with it, so that none waits for more."""
        if self._is_leaving.is_set():
            return
        jax.effects_barrier()
        self._is_leaving.set()
        self._watcher.join()
        self._told = self._calls_with_each()  # MPI may read it until it is finalised.
        peers = (peer for peer in range(self._world.size) if peer != self._world.rank)
        sends = [self._farewells.Isend(self._told[peer : peer + 1], peer) for peer in peers]
        # A peer receives this only if it is waiting, and MPI need not buffer it meanwhile.
        deadline = time.monotonic() + _SECONDS_FOR_FAREWELLS
        while (
            sends := [send for send in sends if not send.Test()]
        ) and time.monotonic() < deadline:
            time.sleep(0.01)
        for send in sends:
            send.Free()

    def _calls_with_each(self) -> np.ndarray:
        counts = np.zeros(self._world.size, np.int64)
        for members, count in self._calls.copy().items():
            counts += count * np.isin(np.arange(len(counts)), members)
        return counts

    def _watch(self) -> None:
        from mpi4py import MPI

        given = re.findall(rf"--{_LIMIT_FLAG}=(\d+)", os.environ.get("XLA_FLAGS", ""))
        limit = int(given[-1]) if given else _DEFAULT_LIMIT
        gone: dict[int, int] = {}  # The calls that each process that has left made with this one.
        status, count = MPI.Status(), np.empty(1, np.int64)
        while not self._is_leaving.wait(_SECONDS_BETWEEN_LOOKS):
            if (current := self._current) is None:
                continue
            members, start = current
            while message := self._farewells.Improbe(status=status):
                message.Recv(count)
                gone[status.source] = int(count[0])
            begun = self._calls_with_each()
            for peer in gone.keys() & set(members):
                if gone[peer] < begun[peer]:
                    self.abort(f"process {peer} has exited, and this one waits for it.")
            if time.monotonic() - start > limit:
                self.abort(
                    f"a collective among processes {members} has taken over {limit} s.\nCheck that "
                    f"all make the same calls, or raise --{_LIMIT_FLAG} in XLA_FLAGS."
                )


def _finalized() -> RuntimeError:
    return RuntimeError(
        "transport='mpi': MPI has been finalised.\nCall MPI.Finalize after the last collective."
    )


_job = functools.cache(_Job)
