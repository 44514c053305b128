"""Questions that this package asks about objects of a layer above it, which supplies the answers.

Each has an answer that is right for everything else. `_extend` hands them to `shard`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import Primitive


@functools.singledispatch
def check_container(node: Any, kind: str, axes: tuple[Hashable, ...]) -> None:
    """Raise if a collective of this kind over `axes` must not take the leaves of a pytree node."""


@functools.singledispatch
def clear_padding(node: Any) -> Any:
    """A pytree node, with zeros for its padding. Anything else would set a narrow wire's scales."""
    return node


@functools.singledispatch
def as_called(f: Any, args: Sequence[Any], to_compile: bool) -> tuple[Any, Sequence[Any]]:
    """The function that a call of `f(*args)` hands to JAX, and its arguments.

    The NCCL plan traces these, because `f` itself may act otherwise under an outer trace.
    `to_compile` says that the plan will compile them too.
    """
    return f, args


#: For a primitive outside `shard_map`: whether an equation leaves its operand on the same devices.
in_place_rules: dict[Primitive, Callable[[Any], bool]] = {}


def moves_nothing(eqn: Any) -> bool:
    rule = in_place_rules.get(eqn.primitive)
    return rule is not None and rule(eqn)


#: Each waits for work that a failing process must finish before it ends the job, such as a save.
before_abort: list[Callable[[], None]] = []


def finish_before_abort() -> None:
    for wait in before_abort:
        wait()
