"""Fake devices and a `mesh` fixture, for `pytest -p collectives.testing.plugin`."""

import jax
import pytest
from jax.sharding import Mesh

from collectives.testing._devices import fake_devices, make_mesh


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--fake-devices", type=int, default=8, metavar="N", help="CPU devices for JAX (default: 8)"
    )


def pytest_configure(config: pytest.Config) -> None:
    try:
        fake_devices(config.getoption("--fake-devices"))
    except (RuntimeError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture
def mesh(request: pytest.FixtureRequest) -> Mesh:
    """All devices along the axis "i"; or, parametrized indirectly, a dict of axis sizes."""
    return make_mesh(**getattr(request, "param", {"i": jax.device_count()}))
