"""Run by every process. One start serves both modules, and the example."""

import jax
import pytest

from examples.several_processes import mean_of_all_rows
from tests.processes import collectives_across, replicas, uneven  # noqa: F401

assert float(mean_of_all_rows()) == pytest.approx({2: 1, 3: 5 / 3}[jax.process_count()])
