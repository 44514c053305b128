"""Which backend computes the norms."""

import dataclasses
import functools
import os
from typing import Any, Literal

import jax

from shard._partition import integer

_VARIABLE = "SHARD_NORM_PALLAS"


@dataclasses.dataclass(frozen=True)
class Pallas:
    """The backend `"pallas"`, a fused GPU kernel, with its settings.

    Args:
        block_rows: How many rows the kernel holds at once: a power of two.
        num_warps: Triton's setting of that name: a power of two.
        interpret: Run the kernel in Pallas's interpreter, on any device. This is for tests.
    """

    block_rows: int = 4
    num_warps: int = 4
    interpret: bool = False

    def __post_init__(self) -> None:
        for name in ("block_rows", "num_warps"):
            value = integer("shard.nn.Pallas", name, getattr(self, name))
            if value < 1 or value & (value - 1):
                raise ValueError(
                    f"shard.nn.Pallas: {name}={value} will not do.\nPass a power of two."
                )


Backend = Literal["xla", "pallas"] | Pallas

# A user context is part of the cache key of `jit`, so a switch has functions traced again.
_setting = jax.make_user_context(None)


def set_norm_backend(backend: Backend | None) -> None:
    """Set the backend of the norms that name none, for the process and all jitted functions.

    `None` restores the first value: `"pallas"` if `SHARD_NORM_PALLAS` is on, else `"xla"`.
    """
    _setting.set_global(None if backend is None else choose("shard.nn.set_norm_backend", backend))


def choose(caller: str, backend: Any) -> Literal["xla"] | Pallas:
    if backend is None:
        backend = _setting.value or _from_environment()
    if not isinstance(backend, Pallas) and backend not in ("xla", "pallas"):
        raise ValueError(
            f"{caller}: backend={backend!r} is unknown.\n"
            "Pass 'xla', 'pallas' or shard.nn.Pallas(...)."
        )
    return Pallas() if backend == "pallas" else backend


@functools.cache
def _from_environment() -> str:
    value = os.environ.get(_VARIABLE, "")
    if value.lower() not in ("1", "true", "on", "", "0", "false", "off"):
        raise ValueError(
            f"{_VARIABLE}={value!r} is neither on nor off.\n"
            "Set it to 1, true or on; or to 0, false or off; or unset it."
        )
    return "pallas" if value.lower() in ("1", "true", "on") else "xla"
