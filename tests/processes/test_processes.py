"""Meshes that span real processes. The modules beside this one are what each process runs."""

import numpy as np
import pytest

import shard
from collectives._launch import launch
from shard import checkpoint
from tests.shard.helpers import rows
from tests.support import assert_close, normal

LAYOUTS = pytest.mark.parametrize(("processes", "devices"), [(2, 2), (3, 1)])


@pytest.fixture(autouse=True)
def _from_the_root(monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)


@LAYOUTS
def test_uneven_arrays_and_a_checkpoint(processes, devices, tmp_path):
    assert launch(["tests.processes.uneven", str(tmp_path)], processes, devices) == [0] * processes
    like = {"a": shard.put(np.zeros((5, 2)), rows())}
    assert_close(checkpoint.restore(tmp_path, like)["a"], normal(5, 2))
