"""Doubles of a bucket and of a mount. Nothing here reaches a network."""

import errno
import os

import pytest
from etils.epath import backend, gpath
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem


class Bucket(LocalFileSystem):
    """A bucket in a local folder, with the habits of the real drivers.

    A listing stays cached until this client writes, and `rm` takes its path for a pattern.
    """

    cachable = False

    def __init__(self, root):
        super().__init__()
        self._strip_protocol = lambda path: str(path).replace("az:/", str(root)).rstrip("/")

    def ls(self, path, detail=False, **_):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            self.dircache[path] = super().ls(path, detail=True)
        return [entry if detail else entry["name"] for entry in self.dircache[path]]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def makedirs(self, path, exist_ok=False):
        pass

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self.invalidate_cache()
            os.makedirs(os.path.dirname(self._strip_protocol(path)), exist_ok=True)
        return super()._open(path, mode, **options)

    def rm(self, path, recursive=False, maxdepth=None):
        super().rm(AbstractFileSystem.expand_path(self, path), recursive)
        self.invalidate_cache()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A directory's URL, and the folder behind it. Every URL leads to the double."""
    double = Bucket(tmp_path)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: double)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    return "az://double/run", tmp_path / "double/run"


@pytest.fixture(params=["disk", "bucket", "mount"])
def place(request, tmp_path, monkeypatch):
    """A directory of each kind, and the folder behind it. The mount can rename nothing."""

    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    if request.param == "bucket":
        return request.getfixturevalue("bucket")
    if request.param == "mount":
        monkeypatch.setattr(os, "rename", refuse)
    return tmp_path / "run", tmp_path / "run"
