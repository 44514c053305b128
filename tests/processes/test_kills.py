"""Kills at random moments of saves that delete old steps. Set KILLS for more than the few here."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collectives._cli.launch import launch
from shard import checkpoint
from tests.processes.watching import wait_for


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 3])
def test_a_kill_always_leaves_a_whole_newest_step(tmp_path, monkeypatch, request, processes):
    monkeypatch.chdir(request.config.rootpath)
    run, chance = tmp_path / "run", random.Random(processes)
    for kill in range(int(os.environ.get("KILLS", 1))):
        (notes := tmp_path / str(kill)).mkdir()

        def saved(column, notes=notes):
            """The processes (0) and the steps (1) of the saves that have returned."""
            return sorted({int(name.split()[column]) for name in os.listdir(notes)})

        with ThreadPoolExecutor() as pool:
            command = ["tests.processes.saving", str(run), str(notes)]
            job = pool.submit(launch, command, processes, 1, grace=0.2)
            wait_for(lambda job=job: len(saved(0)) == processes or job.done())
            time.sleep(chance.uniform(0, 0.3))
            os.kill(chance.choice(saved(0)), signal.SIGKILL)
        assert -signal.SIGKILL in job.result()
        steps = checkpoint.steps(run)
        assert steps[-1] >= saved(1)[-1] and len(steps) <= 3
        for step in steps:
            state = checkpoint.restore(run, [np.zeros((13, 50), np.int32)] * 3, step)
            np.testing.assert_array_equal(state, np.full((3, 13, 50), step))
