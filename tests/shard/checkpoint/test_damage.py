"""A kill, a full disk or a damaged file gives a clear error, and leaves earlier steps whole."""

import json
import signal
import subprocess
import sys

import pytest

from shard import checkpoint
from shard.checkpoint import _chunks
from tests.shard.checkpoint.trees import assert_identical, weights


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGE = {
    "flipped": lambda file: file.write_bytes(flip(file.read_bytes(), file.stat().st_size // 2)),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_any_file_is_noticed_and_names_its_leaf(tmp_path, damage):
    checkpoint.save(tmp_path, 1, weights())
    checkpoint.save(tmp_path, 2, like := weights(2))
    files = [path for path in (tmp_path / "2").rglob("*") if path.is_file()]
    assert {"tree.w", "tree.count", "default", "2"} == {file.parent.name for file in files}
    for file in files:
        data, leaf = file.read_bytes(), file.parent.name.partition(".")[2]
        damage(file)
        with pytest.raises(ValueError, match=rf"\['{leaf}'\] is damaged" if leaf else "is damaged"):
            checkpoint.restore(tmp_path, like)
        assert_identical(checkpoint.restore(tmp_path, like, 1), weights())
        file.write_bytes(data)
    assert_identical(checkpoint.restore(tmp_path, weights(0)), like)


def test_a_flipped_bit_anywhere_in_the_manifest_is_noticed(tmp_path):
    checkpoint.save(tmp_path, 1, 1.0)
    data = (file := tmp_path / "1/manifest.json").read_bytes()
    for position in range(len(data)):
        file.write_bytes(flip(data, position))
        with pytest.raises(ValueError, match=r"manifest\.json"):
            checkpoint.restore(tmp_path, 0.0, 1)


def test_chunks_that_change_places_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_BYTES", 32)
    checkpoint.save(tmp_path, 1, weights())
    folder = tmp_path / "1/default/tree.w"
    (folder / "0.0").write_bytes((folder / "1.0").read_bytes())
    with pytest.raises(ValueError, match=r"\['w'\] is damaged"):
        checkpoint.restore(tmp_path, weights())


def test_a_later_format_is_refused(tmp_path):
    checkpoint.save(tmp_path, 1, 1.0)
    file = tmp_path / "1/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    with pytest.raises(ValueError, match=r"format 3.*\nUpgrade"):
        checkpoint.restore(tmp_path, 0.0)


def run(code, directory):
    head = "import sys, numpy as np\nfrom shard import checkpoint\ndirectory = sys.argv[1]\n"
    command = [sys.executable, "-c", head + code, directory]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


KILLED = """
import itertools, os, signal
files, fsync = itertools.count(), os.fsync
os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL) if next(files) == 9 else fsync(fd)
checkpoint.save(directory, 2, [np.ones(100)] * 10)
"""


@pytest.mark.slow
def test_a_killed_save_leaves_earlier_steps_whole_and_can_be_repeated(tmp_path):
    checkpoint.save(tmp_path, 1, weights())
    assert run(KILLED, tmp_path).returncode == -signal.SIGKILL
    assert [*tmp_path.glob("2*/default/*/0")]
    assert_identical(checkpoint.restore(tmp_path, weights(0)), weights())
    with pytest.raises(FileNotFoundError, match="no checkpoint with step=2"):
        checkpoint.restore(tmp_path, weights(0), 2)
    checkpoint.save(tmp_path, 2, weights(2))
    assert_identical(checkpoint.restore(tmp_path, weights(0)), weights(2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


NO_ROOM = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
tree = {"small": 1, "large": np.ones(10_000)}
try:
    checkpoint.save(directory, 2, tree)
except OSError as error:
    print(error)
checkpoint.save(directory, 3, tree, background=True)
"""


@pytest.mark.slow
def test_a_full_disk_is_an_error_even_in_a_save_that_nobody_waits_for(tmp_path):
    checkpoint.save(tmp_path, 1, weights())
    child = run(NO_ROOM, tmp_path)
    assert "could not write tree['large']" in child.stdout
    assert "could not write tree['large']" in child.stderr and child.returncode == 1
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    assert_identical(checkpoint.restore(tmp_path, weights(0)), weights())


ENDS_FIRST = """
import os, time
fsync = os.fsync
os.fsync = lambda fd: time.sleep(0.1) or fsync(fd)
checkpoint.save(directory, 1, 7, background=True)
"""


@pytest.mark.slow
def test_the_end_of_the_program_waits_for_a_background_save(tmp_path):
    assert run(ENDS_FIRST, tmp_path).returncode == 0
    assert checkpoint.restore(tmp_path, 0) == 7


LATE = {
    "handler": "import atexit\natexit.register(save)",
    "thread": "import threading as t\nt.Timer(0, lambda: t.main_thread().join() or save()).start()",
}


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("late", LATE.values(), ids=LATE)
def test_a_save_after_the_main_thread_is_written_or_fails_the_job(tmp_path, late, background):
    save = f"save = lambda: checkpoint.save(directory, 1, [7] * 9, background={background})\n"
    assert run(save + late, tmp_path).returncode == 0
    assert checkpoint.restore(tmp_path, [0] * 9) == [7] * 9
    child = run(save + late, tmp_path / "1/manifest.json/run")
    assert child.returncode == 1 and "could not write" in child.stderr


FROM_A_DAEMON = """
import os, threading, time
fsync = os.fsync
os.fsync = lambda fd: time.sleep(0.05) or fsync(fd)
save = lambda: checkpoint.save(directory, 1, 7, background=True)
(thread := threading.Thread(target=save, daemon=True)).start()
thread.join()
"""


@pytest.mark.slow
def test_a_background_save_outlives_the_daemon_thread_that_began_it(tmp_path):
    assert run(FROM_A_DAEMON, tmp_path).returncode == 0
    assert checkpoint.restore(tmp_path, 0) == 7
