"""Wherever a save stops, a whole newest step is left, and `keep` deletes only what we wrote."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

from shard import checkpoint
from shard.checkpoint import _files, _paths
from shard.checkpoint._commit import Draft


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_only_the_newest_steps_are_kept(place):
    directory, folder = place
    for step in (1, 2, 3):
        checkpoint.save(directory, step, step)
    checkpoint.save(directory, 9, 9, keep=3)
    assert checkpoint.steps(directory) == [2, 3, 9]
    checkpoint.save(directory, 10, 10, keep=2, background=True).wait()
    assert names(folder) == ["10", "9"] and checkpoint.restore(directory, 0, 9) == 9


@pytest.mark.parametrize("keep", [0, -1, True, 1.0, "2"])
def test_keep_is_a_positive_integer(tmp_path, keep):
    with pytest.raises((TypeError, ValueError), match="keep="):
        checkpoint.save(tmp_path, 1, 1, keep=keep)
    assert not names(tmp_path)


def test_what_others_wrote_is_never_deleted(tmp_path):
    run, best = tmp_path / "run", tmp_path / "best"
    shutil.copytree(Path(__file__).parent / "format_1", run)
    checkpoint.save(best, 4, 4)
    (run / "4").symlink_to(best / "4")
    checkpoint.save(run, 5, 5)
    (run / "5/notes.txt").write_text("mine")
    (run / "6").mkdir()
    (run / "6/manifest.json").write_text("{}")
    (run / "2.orbax-checkpoint-tmp-1700000000").mkdir()
    checkpoint.save(run, 7, 7, keep=1)
    assert names(run) == ["2.orbax-checkpoint-tmp-1700000000", "3", "4", "5", "6", "7"]
    assert checkpoint.steps(run) == [3, 4, 7] and checkpoint.restore(best, 0) == 4
    assert (names(run / "5"), names(run / "6")) == (["notes.txt"], ["manifest.json"])


def test_a_step_that_cannot_be_deleted_does_not_end_the_run(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError("It is in use.")

    checkpoint.save(tmp_path, 1, 1)
    with monkeypatch.context() as patch, pytest.warns(match="could not delete.*in use"):
        patch.setattr(shutil, "rmtree", refuse)
        checkpoint.save(tmp_path, 2, 2, keep=1)
    checkpoint.save(tmp_path, 3, 3, keep=2)
    assert names(tmp_path) == ["2", "3"]


class Killed(BaseException):
    pass


def test_a_save_that_stops_at_any_change_leaves_whole_steps_and_can_go_on(place, monkeypatch):
    directory, folder = place
    monkeypatch.setattr(_files, "THREADS", 1)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    outcomes = set()
    for fatal in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        checkpoint.save(directory, 1, [1, 1])
        changes = itertools.count()

        def or_killed(change, changes=changes, fatal=fatal):
            def call(*arguments, **options):
                if next(changes) >= fatal:
                    raise Killed
                return change(*arguments, **options)

            return call

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(Draft, "discard", lambda _: None)
            for owner, name in [
                (_paths, "write"),
                (_paths, "remove"),
                (os, "unlink"),
                (os, "rename"),
            ]:
                patch.setattr(owner, name, or_killed(getattr(owner, name)))
            checkpoint.save(directory, 2, [2, 2], keep=1)
            break
        found = checkpoint.steps(directory)
        outcomes.add(tuple(found))
        assert [checkpoint.restore(directory, [0, 0], n) for n in found] == [[n, n] for n in found]
        checkpoint.save(directory, found[-1] + 1, [3, 3], keep=1)
        assert [path.name for path in folder.iterdir() if names(path)] == [str(found[-1] + 1)]
    assert outcomes == {(1,), (1, 2), (2,)}


def test_a_rename_that_stops_half_way_leaves_no_step(tmp_path, monkeypatch):
    def file_by_file(draft, final):
        shutil.copytree(draft, final, ignore=shutil.ignore_patterns("0", "unfinished"))
        raise Killed

    checkpoint.save(tmp_path, 1, 1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "rename", file_by_file)
        checkpoint.save(tmp_path, 2, 2)
    assert checkpoint.steps(tmp_path) == [1]
    checkpoint.save(tmp_path, 2, 3)
    assert checkpoint.restore(tmp_path, 0) == 3


def test_every_name_is_flushed_before_the_save_returns(tmp_path, monkeypatch):
    """A power cut leaves a file as it was at its last fsync, and a folder's names likewise."""
    durable, fsync = {}, os.fsync

    def record(descriptor):
        listing = None
        with contextlib.suppress(NotADirectoryError):
            listing = sorted(os.listdir(descriptor))
        durable[os.fstat(descriptor).st_ino] = listing
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    checkpoint.save(tmp_path / "new/run", 1, {"a/b": 1, "c": 2})
    for path in (tmp_path, *tmp_path.rglob("*")):
        assert durable[path.stat().st_ino] == (names(path) if path.is_dir() else None), path
