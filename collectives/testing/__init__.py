"""Test parallel code on a laptop: fake devices, and assertions on what a function sends.

`collectives.testing.strategies` has Hypothesis strategies, and `collectives.testing.plugin` is a
pytest plugin. Neither is loaded unless you ask for it.
"""

from collectives.testing._communication import assert_communication
from collectives.testing._devices import fake_devices, make_mesh

__all__ = ["assert_communication", "fake_devices", "make_mesh"]
