"""Paths on a disk and in a bucket, and the few operations in which the two differ."""

import contextlib
import errno
import glob
import os
import pathlib
import re
import shutil
import urllib.parse
from typing import Any, TypeAlias

from etils import epath
from etils.epath import backend

Directory = str | os.PathLike[str]
#: Only a URL is an `epath.Path`, because `epath` takes the local "/gs/a" for "gs://a".
Path: TypeAlias = pathlib.Path | epath.Path
_DRIVERS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}


def as_path(caller: str, directory: Any) -> Path:
    """A URL as it is, or a path that no later change of the working directory can move."""
    text = os.fspath(directory) if isinstance(directory, os.PathLike) else directory
    if not isinstance(text, str):
        raise TypeError(f"{caller}: directory={directory!r} is not a path.\nPass a str or a Path.")
    if local := re.fullmatch(r"file://(?:localhost)?(/.*)", text, re.DOTALL):
        return pathlib.Path(urllib.parse.unquote(local[1]))
    if not re.match(r"[A-Za-z][\w+.-]+:/", text):
        return pathlib.Path(text).absolute()
    if text.partition("://")[0] in _DRIVERS:
        return epath.Path(text)
    raise ValueError(
        f"{caller}: directory={text!r} is not a URL that a checkpoint can have.\n"
        "Pass a local path, or a str that starts with file:///, gs://, s3:// or az://."
    )


def scheme(path: Path) -> str | None:
    """The scheme of a bucket's URL, such as "gs". A local path has none."""
    return os.fspath(path).partition("://")[0] if isinstance(path, epath.Path) else None


def _bucket_client(path: Path) -> Any:
    try:
        return backend.fsspec_backend.fs(os.fspath(path))
    except ImportError as error:
        raise ImportError(
            f"shard.checkpoint: {path} needs a driver that is not installed.\n"
            f"Run pip install {_DRIVERS[str(scheme(path))]}."
        ) from error


def refresh(path: Path) -> None:
    """Forget a bucket's cached listings, which lack what other processes have written since."""
    if scheme(path):
        _bucket_client(path).invalidate_cache()


def names_in(folder: Path) -> set[str]:
    """What `folder` holds now. That is nothing if it is missing or is a file."""
    refresh(folder)
    try:
        return {path.name for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def write(path: Path, data: Any) -> None:
    """Write a file whose contents survive a power cut. Its name does once its folder is flushed."""
    with path.open("wb") as file:
        file.write(data)
        if not scheme(path):
            file.flush()
            os.fsync(file.fileno())


def flush(folder: Path) -> None:
    """Make the names in `folder` survive a power cut."""
    if scheme(folder):
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network mounts cannot flush one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def make_folder(folder: Path) -> None:
    """Make `folder` and the parents that it lacks, so that they survive a power cut."""
    missing = [] if scheme(folder) else [p for p in (folder, *folder.parents) if not p.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in missing:
        flush(made.parent)


def is_link(path: Path) -> bool:
    return not scheme(path) and os.path.islink(path)


def remove(path: Path) -> None:
    """Remove a file, or a folder with all that it holds. A link goes, and its target stays."""
    url = os.fspath(path)
    with contextlib.suppress(FileNotFoundError):
        if not scheme(path):
            (shutil.rmtree if path.is_dir() and not is_link(path) else os.unlink)(path)
        elif glob.escape(url) == url:
            _bucket_client(path).rm(url, recursive=True)
        else:  # `rm` would take a name such as "lr=[0.1]" for a pattern, and remove other runs.
            for file in _bucket_client(path).find(url):
                _bucket_client(path).rm_file(file)
    refresh(path)
