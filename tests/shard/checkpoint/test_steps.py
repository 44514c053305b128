"""Which directories and steps are accepted, and that none is lost."""

import os
import pathlib

import jax
import numpy as np
import pytest

import shard
from shard import checkpoint
from shard.checkpoint import _manifest, _paths
from shard.checkpoint._commit import Draft
from tests.shard.checkpoint.trees import assert_identical, weights
from tests.shard.helpers import rows


def test_the_latest_step_is_the_largest_number(tmp_path):
    assert checkpoint.latest_step(tmp_path / "missing") is None
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoint.restore(tmp_path, 0)
    for step in (np.array(2), np.uint8(9), shard.put(np.int32(10), rows().update(spec=jax.P()))):
        checkpoint.save(tmp_path, step, int(np.asarray(step)))
    (tmp_path / "11").write_text("a file is not a step")
    assert checkpoint.latest_step(tmp_path) == checkpoint.restore(tmp_path, 0) == 10
    assert checkpoint.steps(tmp_path) == [2, 9, 10]
    assert checkpoint.restore(tmp_path, 0, np.int64(9)) == 9
    with pytest.raises(FileNotFoundError, match="step=3"):
        checkpoint.restore(tmp_path, 0, 3)


@pytest.mark.parametrize("step", [7.0, "7", None, True, np.array([7]), np.float32(7), -1])
def test_a_step_is_a_natural_number(tmp_path, step):
    with pytest.raises((TypeError, ValueError), match="step="):
        checkpoint.save(tmp_path, step, 1)
    assert not [*tmp_path.iterdir()]


def test_a_step_is_never_overwritten(tmp_path):
    checkpoint.save(tmp_path, 1, 1)
    with pytest.raises(FileExistsError, match="step=1 already"):
        checkpoint.save(tmp_path, 1, 2)
    assert checkpoint.restore(tmp_path, 0) == 1


@pytest.mark.parametrize(("step", "error"), [(15, ValueError), (20, FileExistsError)])
def test_a_save_that_a_restart_would_pass_over_is_refused(tmp_path, step, error):
    for old in (10, 20, 30):
        checkpoint.save(tmp_path, old, old)
    with pytest.raises(error, match=r"resume from step 30.\n.*the steps 20, 30, "):
        checkpoint.save(tmp_path, step, 0, keep=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "20", "30"]


@pytest.mark.parametrize(
    "files",
    [
        [],
        ["notes.txt"],
        ["default/tree/0"],
        ["_CHECKPOINT_METADATA"],
        ["manifest.json", "default/tree/.zarray"],
        ["unfinished", "manifest.json", "commit_success.txt", "default/commit_success.txt"],
    ],
    ids=str,
)
@pytest.mark.parametrize("then", [2, 3])
def test_a_half_written_folder_is_no_step_and_blocks_nothing(place, files, then):
    directory, folder = place
    checkpoint.save(directory, 1, 1)
    (folder / "3").mkdir()
    for file in files:
        (folder / "3" / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / "3" / file).write_text("{")
    assert checkpoint.steps(directory) == [1] and checkpoint.restore(directory, 0) == 1
    checkpoint.save(directory, then, 7)
    assert checkpoint.steps(directory) == [1, then] and checkpoint.restore(directory, 0) == 7
    assert (folder / "3/notes.txt").exists() == ("notes.txt" in files)


@pytest.mark.parametrize(
    "stage", [(_manifest, "write"), (Draft, "commit"), (Draft, "begin")], ids=lambda s: s[1]
)
def test_of_two_jobs_that_save_one_step_the_first_to_finish_keeps_it(tmp_path, monkeypatch, stage):
    original = getattr(*stage)

    def overtaken(*arguments):
        monkeypatch.undo()
        checkpoint.save(tmp_path, 1, 1)
        original(*arguments)

    monkeypatch.setattr(*stage, overtaken)
    with pytest.raises(FileExistsError, match="step=1 already"):
        checkpoint.save(tmp_path, 1, 2)
    assert checkpoint.restore(tmp_path, 0) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


@pytest.mark.parametrize("path", ["/gs/lab/run", "/s3/lab/run", "/az/lab", "file:///gs/lab/run"])
def test_a_local_path_never_becomes_a_url(path):
    step = _paths.as_path("save", path) / "1"  # This opens nothing.
    assert os.fspath(step) == path.removeprefix("file://") + "/1"


@pytest.mark.parametrize("name", ["lr=[0.1]", "a*b?", "50% #1", "é{x}", "run:1", "a%20b"])
def test_any_name_is_the_same_folder_as_a_path_and_as_a_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    checkpoint.save(name, 1, weights())
    checkpoint.save(url := (tmp_path / name).as_uri(), 2, weights(2))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert checkpoint.latest_step(url) == 2
    assert_identical(checkpoint.restore(url, weights(0), 1), weights())
    assert_identical(checkpoint.restore(tmp_path / name, weights(0)), weights(2))


@pytest.mark.parametrize("url", ["unknown://run", "file://run", pathlib.Path("file:///run")])
def test_a_url_that_cannot_be_opened_is_no_local_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="not a URL"):
        checkpoint.save(url, 1, 1)
    with pytest.raises(ValueError, match="not a URL"):
        checkpoint.latest_step(url)
    assert not [*tmp_path.iterdir()]
