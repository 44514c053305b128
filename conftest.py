"""Eight fake CPU devices, and seeded Hypothesis profiles: `--hypothesis-profile=long` for more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import shard

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# These are run by other processes, and `--doctest-modules` would import them.
collect_ignore_glob = ["tests/processes/[!t]*.py"]

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Each one maps memory, and a process may hold only so many maps."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, shard=shard)
