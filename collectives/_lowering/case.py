"""What a strategy is given: one call, on one array, for one target."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from collectives._description import Collective, Mesh


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    mesh: Mesh
    #: Whether XLA may split an operand over other axes, so that flattening it would move data.
    partly_manual: bool = False
    #: How many the job has. `None` in an export, which may run anywhere.
    processes: int | None = None

    @property
    def over_sockets(self) -> bool:
        return self.platform == "cpu" and (self.processes or 1) > 1


@dataclasses.dataclass(frozen=True)
class Case:
    op: Collective
    x: Array
    target: Target
    choose: Callable[["Case"], Callable[["Case"], Array]]

    @property
    def dtype(self) -> Any:
        return self.x.dtype

    @property
    def nbytes(self) -> int:
        return self.x.size * self.dtype.itemsize

    @property
    def cpu(self) -> bool:
        return self.target.platform == "cpu"

    @property
    def divisible(self) -> bool:
        """Whether the operand can be flattened and cut into equal pieces, one per rank."""
        return self.op.equal_groups and not self.target.partly_manual

    def rank(self) -> Array:
        return lax.axis_index(self.op.axes)

    def run(self) -> Array:
        return self.choose(self)(self)

    def step(self, op: Collective, x: Array) -> Array:
        """Run a collective that is one step of a strategy, by the best strategy for that."""
        return dataclasses.replace(self, op=op, x=x).run()
