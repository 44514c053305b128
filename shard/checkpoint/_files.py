"""Write files and read them back against a checksum, with errors that say what a file was for."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shard.checkpoint import _paths
from shard.checkpoint._paths import Path

#: Enough to hide the wait for a disk or a bucket. Each holds one chunk in memory.
THREADS = 4


def in_threads(f: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`map`. It returns or raises only once no call is running.

    A `ThreadPoolExecutor` would not do: it takes no work once the main thread has ended, which is
    when an exit handler saves.
    """
    results = list(items)
    indices, errors = iter(range(len(results))), list[BaseException]()

    def work() -> None:
        try:
            while not errors and (i := next(indices, None)) is not None:
                results[i] = f(results[i])
        except BaseException as error:
            errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it shuts down.
        for _ in range(min(THREADS, len(results)) - 1):
            helper = threading.Thread(target=work)
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results


@contextlib.contextmanager
def writing(what: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if str(error).startswith("shard.checkpoint"):
            raise
        message = (
            f"shard.checkpoint.save: could not write {what} to {path}: {error.strerror or error}.\n"
            "Earlier steps are whole. Make room or mend the directory, and save again."
        )
        raise (OSError(error.errno, message) if error.errno else type(error)(message)) from error


def write(what: str, path: Path, data: Any) -> int:
    """Returns the checksum."""
    with writing(what, path):
        _paths.write(path, data)
    return zlib.crc32(data)


def read(what: str, path: Path, checksum: int | None = None) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        # Not a FileNotFoundError, which a caller takes to mean that it should start from nothing.
        raise damaged(what, f"{path} is missing") from None
    except OSError as error:
        raise OSError(
            f"shard.checkpoint.restore: could not read {what} from {path}: {error}.\n"
            "Mend the directory, or restore an earlier step."
        ) from error
    if checksum is not None and zlib.crc32(data) != checksum:
        raise damaged(what, f"{path} does not match its checksum")
    return data


def damaged(what: str, evidence: str) -> ValueError:
    return ValueError(
        f"shard.checkpoint.restore: {what} is damaged: {evidence}.\nRestore an earlier step."
    )
