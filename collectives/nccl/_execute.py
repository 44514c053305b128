"""Run calls on flat buffers of bytes, knowing only what NCCL's functions do."""

import functools
from collections.abc import Sequence

import numpy as np

from collectives.nccl._call import Call, Operation
from collectives.nccl._steps import Step

# NCCL's extrema skip NaN.
_COMBINE = {"ncclSum": np.add, "ncclProd": np.multiply, "ncclMax": np.fmax, "ncclMin": np.fmin}
#: What a receive buffer starts with, so that reading what nobody wrote shows.
_STALE = 0xA5


def run(call: Call, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each device's bytes after `call`."""
    results = list(buffers)
    with np.errstate(all="ignore"):
        for devices in call.communicator.groups:
            sent = _apply(call.before, [buffers[device] for device in devices])
            received = _apply(call.after, _communicate(call, sent))
            for device, data in zip(devices, received, strict=True):
                results[device] = data
    return results


def _apply(steps: Sequence[Step], buffers: list[np.ndarray]) -> list[np.ndarray]:
    for step in steps:
        buffers = [step.run(data, rank, len(buffers)) for rank, data in enumerate(buffers)]
    return buffers


def _communicate(call: Call, buffers: list[np.ndarray]) -> list[np.ndarray]:
    n, nbytes = len(buffers), call.pieces[1] * call.count * call.dtype.itemsize
    send = [np.ascontiguousarray(data).view(call.dtype) for data in buffers]
    recv = [np.full(nbytes, _STALE, np.uint8).view(call.dtype) for _ in buffers]
    issued = [call.operations(rank) for rank in range(n)]

    def read(rank: int, op: Operation, pieces: int = 1) -> np.ndarray:
        return send[rank][op.send_offset : op.send_offset + pieces * op.count].reshape(pieces, -1)

    def write(rank: int, op: Operation, values: np.ndarray, pieces: int = 1) -> None:
        recv[rank][op.recv_offset :][np.arange(pieces * op.count)] = values.reshape(-1)

    def combine(op: Operation, pieces: int = 1) -> np.ndarray:
        terms = [read(rank, op, pieces) for rank in range(n)]
        return functools.reduce(_COMBINE[str(call.reduction)], terms)

    messages = {
        (rank, op.rank): read(rank, op)
        for rank, ops in enumerate(issued)
        for op in ops
        if op.function == "ncclSend"
    }
    for rank, ops in enumerate(issued):
        for op in ops:
            match op.function, op.rank:
                case "ncclAllReduce", _:
                    write(rank, op, combine(op))
                case "ncclReduce", root if root == rank:
                    write(rank, op, combine(op))
                case "ncclReduceScatter", _:
                    write(rank, op, combine(op, n)[rank])
                case "ncclBroadcast", int(root):
                    write(rank, op, read(root, op))
                case "ncclAllGather", _:
                    write(rank, op, np.stack([read(peer, op) for peer in range(n)]), n)
                case "ncclAlltoAll", _:
                    write(rank, op, np.stack([read(peer, op, n)[rank] for peer in range(n)]), n)
                case "ncclRecv", int(peer):
                    write(rank, op, messages.pop((peer, rank)))
    assert not messages, "NCCL would wait forever for these sends to be received."
    return [data.view(np.uint8) for data in recv]
