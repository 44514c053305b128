"""Test parallel code on a laptop: fake devices, real compilers, and assertions on what it sends.

`collectives.testing.strategies` has Hypothesis strategies, and `collectives.testing.plugin` is a
pytest plugin. Neither is loaded unless you ask for it.
"""

from collectives.testing._communication import assert_communication
from collectives.testing._compilers import compile_only_mesh
from collectives.testing._devices import fake_devices, make_mesh

__all__ = ["assert_communication", "compile_only_mesh", "fake_devices", "make_mesh"]
