"""Estimate a call's time, as that of the fastest schedule for it."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from collectives.nccl import schedules
from collectives.nccl._call import SEND_RECV, Call
from collectives.nccl.schedules import Network, Schedule, Sends

#: The depths of pipeline to try.
_CHUNKS = (1, 4, 16, 64)


def seconds(call: Call, network: Network) -> float:
    """That of the slowest group. Groups that lie on their nodes alike take equally long."""
    placements = {}
    for devices in call.communicator.groups:
        nodes: dict[int, int] = {}
        shape = tuple(nodes.setdefault(d // network.devices_per_node, len(nodes)) for d in devices)
        placements[shape] = devices
    # Where and why a call is made does not change its time.
    fields = call.function, call.count * call.dtype.itemsize, call.root, call.pairs, _exact(call)
    return max(_fastest(network, devices, *fields) for devices in placements.values())


def _exact(call: Call) -> tuple[Any, ...] | None:
    return (call.by_sender, call.by_receiver, call.dtype.itemsize) if call.exact else None


@functools.lru_cache(maxsize=1024)
def _fastest(network: Network, devices: tuple[int, ...], *fields: Any) -> float:
    candidates = _candidates(len(devices), *fields)
    return min(schedule.seconds(sizes, network, devices) for schedule, sizes in candidates)


def _candidates(
    n: int, function: str, nbytes: int, root: Any, pairs: Any, exact: Any
) -> Iterator[tuple[Schedule, Any]]:
    """Schedules that would do, each with the bytes of its chunks."""
    sizes = np.outer(exact[0] or 1, exact[1] or 1).ravel() * exact[2] if exact else nbytes
    if pairs:
        source, target = np.array(pairs).T
        yield Schedule(n, 1, (Sends(source, target, np.zeros_like(source), False),)), nbytes
    elif function in ("ncclAlltoAll", SEND_RECV):
        yield schedules.pairwise_all_to_all(n), sizes
    elif function == "ncclAllReduce":
        yield schedules.ring_all_reduce(n), nbytes / n
        yield from ((schedules.tree_all_reduce(n, chunks), nbytes / chunks) for chunks in _CHUNKS)
    elif root is not None:
        ring = schedules.ring_broadcast if function == "ncclBroadcast" else schedules.ring_reduce
        yield from ((ring(n, root, chunks), nbytes / chunks) for chunks in _CHUNKS)
    elif function in ("ncclAllGather", "ncclBroadcast"):
        yield schedules.ring_all_gather(n), sizes
    else:
        yield schedules.ring_reduce_scatter(n), sizes
