"""Compare a plan with the calls that NCCL logs under NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=COLL."""

import itertools
import re
from typing import NamedTuple

import jax

from collectives import nccl
from tests.gpu.cases import DTYPES, large, matching, placed_on, placements, spread
from tests.gpu.values import program

#: What `ncclEnqueueCheck` prints for each call.
LINE = re.compile(
    r"NCCL INFO (\w+): opCount \w+ sendbuff \S+ recvbuff \S+ count (\d+) datatype (\d+) op (\d+) "
    r"root -?\d+ comm \S+ \[nranks=(\d+)\]"
)
#: The names of `ncclDataType_t` and `ncclRedOp_t`, in the order of the numbers that are logged.
DATATYPES = (
    *("ncclInt8", "ncclUint8", "ncclInt32", "ncclUint32", "ncclInt64", "ncclUint64"),
    *("ncclFloat16", "ncclFloat32", "ncclFloat64", "ncclBfloat16"),
    *("ncclFloat8e4m3", "ncclFloat8e5m2"),
)
REDUCTIONS = ("ncclSum", "ncclProd", "ncclMax", "ncclMin", "ncclAvg")
#: The other functions log a sum, which means nothing.
REDUCING = ("AllReduce", "ReduceScatter", "Reduce")


class Entry(NamedTuple):
    """One call of an NCCL function by one rank."""

    function: str
    count: int
    datatype: str
    reduction: str | None
    ranks: int

    def __str__(self):
        what = [self.function, self.count, self.datatype, self.reduction, "of", self.ranks]
        return " ".join(str(word) for word in what if word is not None)


def logged(text):
    """The calls in a piece of NCCL's log, in order."""
    return [
        Entry(
            f"nccl{name}",
            int(count),
            DATATYPES[int(datatype)],
            REDUCTIONS[int(op)] if name in REDUCING else None,
            int(ranks),
        )
        for name, count, datatype, op, ranks in LINE.findall(text)
    ]


def planned(plan, device):
    """The calls that `plan` gives the device at this position of the mesh, in order."""
    entries = []
    for call in plan:
        (group,) = (group for group in call.communicator.groups if device in group)
        entries += [
            Entry(each.function, each.count, call.datatype, call.reduction, len(group))
            for each in call.operations(group.index(device))
        ]
    return entries


def difference(plan, device, text):
    """How the plan and the log differ, or `None`. Every case communicates, so neither is empty."""
    ours, theirs = _messages_sorted(planned(plan, device)), _messages_sorted(logged(text))
    if ours and ours == theirs:
        return None
    ours, theirs = ("; ".join(map(str, entries)) or "nothing" for entries in (ours, theirs))
    return f"The plan has {ours}. NCCL logged {theirs}."


def _messages_sorted(entries):
    """Adjacent sends and receives are one group, within which the order means nothing."""
    runs = itertools.groupby(entries, lambda entry: entry.function in ("ncclSend", "ncclRecv"))
    return [entry for messages, run in runs for entry in (sorted(run) if messages else run)]


def compare(mesh, case, log):
    """Run `case` alone, so that XLA merges nothing, and hold both plans to what that logs."""
    f, xs = program(mesh, [case])
    device = list(mesh.devices.flat).index(jax.local_devices()[0])
    log.touch()  # NCCL makes the file only when it first has something to say.
    start = log.stat().st_size
    jax.block_until_ready(f(xs))
    with log.open("rb") as file:
        file.seek(start)
        text = file.read().decode(errors="replace")
    for label, compiled in (("traced", False), ("compiled", True)):
        yield f"{label} {case}", difference(nccl.plan(f, xs, compiled=compiled), device, text)


def check(mesh, log, only):
    """Yields (name, failure) for each case and kind of plan."""
    for dtype in DTYPES:
        for case in matching(only, spread(mesh.size, dtype)):
            yield from compare(mesh, case, log)
    for placement, case, _ in large(mesh.size, only):
        with placed_on(placements(mesh.size)[placement]):
            outcomes = list(compare(mesh, case, log))
        yield from ((f"{name}, on {placement}", wrong) for name, wrong in outcomes)
