"""Steer a program so that XLA's partitioner gives the answer of one device.

- `restrict` lets an operation run split only where `proven` knows that to be right.
- `rewrite` gives the remaining faults in `faults` their remedies.
- `reshards` keeps XLA from a reshard on which it aborts.
"""

from shard._global.steering.reshards import without_aborting_reshards
from shard._global.steering.restrict import Gather, recording_gathers, restrict
from shard._global.steering.rewrite import steer

__all__ = ["Gather", "recording_gathers", "restrict", "steer", "without_aborting_reshards"]
