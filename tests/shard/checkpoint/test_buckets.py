"""A bucket caches its listings, cannot rename, and takes some characters for a pattern."""

import shutil
from pathlib import Path

import pytest
import tensorstore

from shard import checkpoint
from shard.checkpoint import _from_orbax, _paths
from tests.shard.checkpoint.trees import assert_identical, blank, mixed, weights


def test_what_another_job_saved_is_seen_and_never_overwritten(bucket):
    url, behind = bucket
    checkpoint.save(url, 1, weights())
    assert checkpoint.latest_step(url) == 1
    checkpoint.save(behind, 2, weights(2))
    with pytest.raises(FileExistsError, match="step=2 already"):
        checkpoint.save(url, 2, weights(3))
    checkpoint.save(behind, 3, weights(3))
    assert_identical(checkpoint.restore(url, weights(0)), weights(3))
    assert_identical(checkpoint.restore(url, weights(0), 2), weights(2))


@pytest.mark.parametrize("name", ["lr=[1]", "lr=?", "lr*"])
def test_deleting_a_step_spares_a_run_whose_name_matches_as_a_pattern(bucket, name):
    url, _ = bucket
    for step in (1, 2):
        checkpoint.save(f"{url}/lr=1", step, 0)
        checkpoint.save(f"{url}/{name}", step, step, keep=1)
    assert checkpoint.steps(f"{url}/{name}") == [2] and checkpoint.restore(f"{url}/{name}", 0) == 2
    assert checkpoint.steps(f"{url}/lr=1") == [1, 2]


def test_format_1_opens_in_a_bucket_that_tensorstore_cannot_reach(bucket):
    url, behind = bucket
    shutil.copytree(Path(__file__).parent / "format_1", behind)
    assert_identical(checkpoint.restore(url, blank(mixed())), mixed())


@pytest.mark.parametrize("name", ["run#1", "lr%3D1", "a?b c"])
def test_tensorstore_is_given_the_folder_that_was_named(name):
    store = _from_orbax._store(_paths.as_path("restore", f"s3://double/{name}"))
    assert tensorstore.KvStore.Spec(store).path == name  # A spec opens nothing.
