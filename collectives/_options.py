"""Settings that a collective reads once, when it is traced."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax

Lowering = Literal["auto", "native"]


@dataclasses.dataclass(frozen=True)
class Options:
    deterministic: bool = False
    lowering: Lowering = "auto"


# A user context is part of the cache key of `jit`, `scan` and the rest, so they trace again.
_context = jax.make_user_context(Options())


def current() -> Options:
    return _context.value


@contextlib.contextmanager
def options(
    *, deterministic: bool | None = None, lowering: Lowering | None = None
) -> Iterator[None]:
    """Set how the collectives traced in this block, and their gradients, are computed.

    The settings belong to the current thread. One that is left out keeps its value.

    Args:
        deterministic: Add floats in rank order, so that a sum has the same bits in every
            context. This takes precedence over `lowering`.
        lowering: `"auto"` picks the fastest known strategy. `"native"` emits the op that
            `jax.lax` would, with XLA's own rounding and NaN handling, wherever XLA can run it.

    Example:
        >>> from collectives import psum
        >>> x = jnp.array([1e8, 1.0, -1e8, 1.0])
        >>> with options(deterministic=True):
        ...     print(jax.vmap(lambda v: psum(v, "i"), axis_name="i")(x))
        [1. 1. 1. 1.]
    """
    if deterministic not in (None, True, False):
        raise TypeError(f"options: deterministic={deterministic!r} is not a bool. Pass a bool.")
    if lowering not in (None, "auto", "native"):
        raise ValueError(f"options: lowering={lowering!r} is unknown. Pass 'auto' or 'native'.")
    outer = current()
    deterministic = outer.deterministic if deterministic is None else bool(deterministic)
    with _context(Options(deterministic, lowering or outer.lowering)):
        yield
