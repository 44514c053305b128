"""The one step of Python's shutdown that has no public hook."""

import contextlib
import importlib
import threading
from collections.abc import Callable


def before_thread_pools_close(f: Callable[[], None]) -> None:
    """Call `f` when the main thread ends, while a `ThreadPoolExecutor` still takes work.

    An `atexit` handler is too late for that. The pools close by a private hook of `threading`,
    which their module registers on import, and such hooks run last to first.
    """
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(f)  # type: ignore[attr-defined]
