"""Which strategy lowers which call. The first row that applies wins.

A row looks only at what all processes agree on: the call, the operand's type and the target.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from collectives import _dtypes
from collectives._description import EXTREMA, MOVES, SUMS
from collectives._lowering import strategies
from collectives._lowering.case import Case
from collectives._lowering.native import native

#: Below this many bytes a collective costs its latency, so one beats two.
LARGE = 1024 * 1024


class Row(NamedTuple):
    strategy: Callable[[Case], Array]
    kinds: tuple[str, ...]
    when: Callable[[Case], bool]
    #: Whether the row holds under `lowering="native"` too.
    required: bool = False


def _ordered(case: Case) -> bool:
    return case.op.in_order(case.dtype)


def _narrow(case: Case) -> bool:
    return _dtypes.is_narrow_float(case.dtype)


def _emulated(case: Case) -> bool:
    return _dtypes.is_emulated(case.dtype)


def _large_on_cpu(case: Case) -> bool:
    return case.cpu and case.divisible and case.nbytes >= LARGE


def _pairs(case: Case) -> bool:
    return case.op.equal_groups and case.op.group_size == 2


def _over_sockets(case: Case) -> bool:
    return case.target.over_sockets


def _natively_ordered(case: Case) -> bool:
    """Within one process, XLA:CPU's own sum is the ordered one. The tests hold it to that."""
    several = case.op.equal_groups and case.op.group_size > 1
    return _ordered(case) and case.cpu and case.target.processes == 1 and several


def _lacks_broadcast(case: Case) -> bool:
    return case.target.platform != "gpu" or not case.op.equal_groups


_BROADCAST = ("collective_broadcast",)
_REDUCTIONS = (*SUMS, *EXTREMA)

# Ratios are speed-ups over `jax.lax` at 4 MiB a rank; docs/performance.md has the figures.
TABLE = (
    # XLA has no collective on keys. On types under a byte it refuses, aborts or garbles.
    Row(
        strategies.bits,
        MOVES,
        lambda c: _dtypes.is_key(c.dtype) or _dtypes.is_sub_byte(c.dtype),
        required=True,
    ),
    Row(strategies.widen, _REDUCTIONS, lambda c: _dtypes.is_sub_byte(c.dtype), required=True),
    # XLA has no complex minimum or maximum.
    Row(strategies.gather_all, EXTREMA, lambda c: _dtypes.is_complex(c.dtype), required=True),
    # An ordered sum costs nothing extra here, where an exchange takes 2 to 3 times as long.
    Row(native, SUMS, lambda c: _natively_ordered(c) and not _narrow(c), required=True),
    Row(
        strategies.widen,
        SUMS,
        lambda c: _natively_ordered(c) and not _large_on_cpu(c),
        required=True,
    ),
    # NCCL and Gloo add in an order that depends on the size and the position in the buffer.
    Row(strategies.swap, SUMS, lambda c: _ordered(c) and c.cpu and _pairs(c), required=True),
    Row(strategies.exchange, SUMS, lambda c: _ordered(c) and c.op.equal_groups, required=True),
    Row(strategies.gather_all, SUMS, _ordered, required=True),
    # XLA:CPU aborts on a bf16 reduction under a partly manual mesh.
    Row(
        strategies.widen,
        _REDUCTIONS,
        lambda c: c.cpu and c.target.partly_manual and _emulated(c),
        required=True,
    ),
    # Over Gloo, which copies the operand of a reduce-scatter first: 1.0 to 1.4 times in f32.
    Row(strategies.swap, SUMS, lambda c: _over_sockets(c) and _pairs(c)),
    Row(strategies.exchange, ("reduce_scatter",), lambda c: _over_sockets(c) and c.divisible),
    # XLA:CPU sends bf16 as f32: 1.7 to 2.5 times between two ranks.
    Row(strategies.swap, SUMS, lambda c: _narrow(c) and _large_on_cpu(c) and _pairs(c)),
    # It adds f16 and fp8 one element at a time: 3 to 6 times. In bf16 only an all-reduce gains.
    Row(strategies.widen, ("reduce_scatter",), lambda c: c.dtype == jnp.bfloat16),
    Row(strategies.exchange, SUMS, lambda c: _narrow(c) and _large_on_cpu(c)),
    # Narrow floats accumulate in f32 on every platform.
    Row(strategies.widen, SUMS, _narrow),
    # XLA:CPU and NCCL skip NaN. The fp8 types each encode it differently, so they compare as f32.
    Row(strategies.widen, EXTREMA, lambda c: _narrow(c) and c.dtype.itemsize == 1),
    # A pair compares while it swaps, which saves two passes: 0.85 times in f32, against 0.65.
    Row(
        strategies.swap,
        EXTREMA,
        lambda c: _dtypes.is_float(c.dtype) and _large_on_cpu(c) and _pairs(c),
    ),
    Row(strategies.ordered_integers, EXTREMA, lambda c: _dtypes.is_float(c.dtype)),
    # 1.7 times a masked sum in f32, where adding the bits gives 0.8; over Gloo, 1.7 to 3 times.
    Row(strategies.tree, _BROADCAST, lambda c: _over_sockets(c) or (c.cpu and _pairs(c))),
    # 0.9 times in f32 on 8 devices, where `masked_sum` gives 0.7.
    Row(
        strategies.masked_scatter,
        _BROADCAST,
        lambda c: _large_on_cpu(c) and _dtypes.is_float(c.dtype) and not _emulated(c),
    ),
    # Only XLA:GPU has the op, and only for groups of one size.
    Row(strategies.masked_sum, _BROADCAST, _lacks_broadcast, required=True),
    # XLA:CPU widens bf16 and fp8 to move them: 1.5 to 3 times. It leaves f16 alone. XLA:GPU is
    # not known to keep narrow floats narrow in a broadcast, nor every fp8 type in any op.
    Row(strategies.bits, _BROADCAST, _narrow),
    Row(strategies.bits, MOVES, lambda c: _emulated(c) and (c.cpu or c.dtype.itemsize == 1)),
)


def choose(case: Case) -> Callable[[Case], Array]:
    tuned = case.op.options.lowering == "auto"
    for row in TABLE:
        if case.op.kind in row.kinds and (tuned or row.required) and row.when(case):
            return row.strategy
    return native
