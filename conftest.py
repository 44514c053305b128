"""Eight fake CPU devices, seeded Hypothesis profiles, and a way to share cases among runs."""

import collections
import gc
import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import collectives
import shard
from collectives.testing import fake_devices

fake_devices(8)

# These are run by other processes, and `--doctest-modules` would import them.
collect_ignore_glob = ["tests/processes/[!t]*.py"]

settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")

# The suite's time goes to compiling thousands of tiny programs. `XLA_FLAGS= pytest` has LLVM
# optimise them as usual.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        choices=("1", "2"),
        help="run only this half of the cases of each parametrized test not marked `whole`",
    )


def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--share"):
        cases = collections.defaultdict(list)
        for item in items:
            if not item.get_closest_marker("whole"):
                cases[item.nodeid.partition("[")[0]].append(item)
        others = set()
        for group in (group for group in cases.values() if len(group) > 1):
            # Shuffled, so that neither half misses a whole value of one parameter.
            group.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
            others.update(group[int(share) % 2 :: 2])
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Each one maps memory, and a process may hold only so many maps."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, shard=shard, collectives=collectives)
