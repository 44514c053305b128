"""Run by every process. One start serves both modules."""

from tests.processes import collectives_across, uneven  # noqa: F401
