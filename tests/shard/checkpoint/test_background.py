"""A background save is as safe as one that is waited for."""

import errno
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shard import checkpoint
from shard.checkpoint._commit import Draft
from tests.shard.checkpoint.trees import assert_identical


@pytest.fixture
def gate(monkeypatch):
    """No save writes until this is set."""
    event, begin = threading.Event(), Draft.begin
    monkeypatch.setattr(Draft, "begin", lambda draft: event.wait(60) and begin(draft))
    yield event
    event.set()


@pytest.fixture
def full_disk(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    return monkeypatch


def test_the_arrays_may_be_changed_and_donated_while_they_are_written(tmp_path, gate):
    host, device = tree = [np.arange(1000.0), jnp.arange(1000.0)]
    saving = checkpoint.save(tmp_path, 1, tree, background=True)
    host[:] = 0
    tree[1] = jax.jit(lambda x: x * 0, donate_argnums=0)(device).block_until_ready()
    assert device.is_deleted() and checkpoint.latest_step(tmp_path) is None
    gate.set()
    saving.wait()
    assert_identical(checkpoint.restore(tmp_path, tree), [np.arange(1000.0), jnp.arange(1000.0)])


def test_the_next_save_and_restore_wait(tmp_path, gate):
    checkpoint.save(tmp_path, 1, 1, background=True)
    threading.Timer(0.1, gate.set).start()
    with pytest.raises(FileExistsError):
        checkpoint.save(tmp_path, 1, 0, background=True)
    checkpoint.save(tmp_path, 2, 2, background=True)
    assert checkpoint.restore(tmp_path, 0) == 2


@pytest.mark.parametrize(
    "then",
    [
        lambda saving, _: saving.wait(),
        lambda _, directory: checkpoint.save(directory, 2, 2),
        lambda _, directory: checkpoint.restore(directory, 0),
    ],
    ids=["wait", "save", "restore"],
)
def test_the_next_call_reports_a_failure_once(tmp_path, full_disk, then):
    saving = checkpoint.save(tmp_path, 1, 1, background=True)
    with pytest.raises(OSError, match="ran in the background") as caught:
        then(saving, tmp_path)
    assert caught.value.errno == errno.ENOSPC
    full_disk.undo()
    checkpoint.save(tmp_path, 1, 1)
    assert checkpoint.restore(tmp_path, 0) == 1
