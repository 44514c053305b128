"""Check parallel code against its one-device reference, and say what looks wrong.

`shard.testing.strategies` has Hypothesis strategies.
"""

from shard.testing._check import check

__all__ = ["check"]
