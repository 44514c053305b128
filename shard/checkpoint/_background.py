"""Saves that run behind the program or at its end, and the duty to report their failure."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from collectives._extend import before_abort, compat


class _ExitStatus:
    """Fails the program if a save failed and no caller was left to hear of it.

    It acts when Python clears this module. That is after every exit handler, any of which may save.
    """

    def __init__(self) -> None:
        self.errors: dict[object, str] = {}
        self._sys, self._exit = sys, os._exit  # The module's own names are gone by then.

    def __del__(self) -> None:
        if self.errors:
            try:
                self._sys.stderr.write("".join(self.errors.values()))
                self._sys.stderr.flush()
                self._sys.stdout.flush()
            finally:
                self._exit(1)  # Python has no other way to change the status this late.


_exit_status = _ExitStatus()
#: The background saves that are running, or whose errors have not been raised yet.
_open_saves: list["BackgroundSave"] = []


class BackgroundSave:
    """A save that is being written by another thread. `save(..., background=True)` returns one.

    If it fails and nobody waits, the next `save` or `restore` raises its error. If there is none,
    the program prints the error as it ends, and exits with status 1.

    Args:
        write: What the thread runs. `save` supplies it.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     saving = shard.checkpoint.save(directory, 7, np.arange(3), background=True)
        ...     saving.wait()
        ...     print(shard.checkpoint.latest_step(directory))
        7
    """

    __module__ = "shard.checkpoint"

    def __init__(self, write: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        if is_ending():  # Python would not wait for a new thread.
            write()
            return
        # A thread that a daemon starts is a daemon by default, and Python would not wait for it.
        self._thread = threading.Thread(None, self._run, "shard.checkpoint", [write], daemon=False)
        self._thread.start()
        _open_saves.append(self)

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            error.add_note("This save ran in the background.")
            self._error = error
            _exit_status.errors[self] = traceback.format_exc()

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def wait(self) -> None:
        """Return once the step is whole, or raise the error that ended the save.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     shard.checkpoint.save(directory, 7, 0.5, background=True).wait()
            ...     print(shard.checkpoint.restore(directory, 0.0))
            0.5
        """
        self._join()
        with contextlib.suppress(ValueError):
            _open_saves.remove(self)
        if self._error is not None:
            _exit_status.errors.pop(self, None)
            raise self._error


def join() -> None:
    """Wait for the background saves to end."""
    for save in [*_open_saves]:
        save._join()


def raise_unreported() -> None:
    for save in [*_open_saves]:
        save.wait()


def is_ending() -> bool:
    """Whether the main thread has ended, so that only exit handlers and late threads still run."""
    return not threading.main_thread().is_alive()


@contextlib.contextmanager
def failing_the_program_if_late() -> Iterator[None]:
    """Python exits with status 0 after an error in an exit handler or a late thread. We do not.

    A later save that succeeds makes up for the failure, and a step that exists is not lost.
    """
    try:
        yield
    except BaseException as error:
        if is_ending() and not isinstance(error, FileExistsError):
            _exit_status.errors["late"] = f"A save at the end of the program failed: {error}\n"
        raise
    _exit_status.errors.pop("late", None)


before_abort.append(join)
compat.before_thread_pools_close(join)  # The drivers of buckets use such pools.
