"""Each route in MPI. A routine takes the call, its group's communicator, and two flat arrays."""

import itertools
from typing import Any

import numpy as np

from collectives._description import Collective
from collectives._kinds import SendingRoute, one_for_each

#: MPI is given unsigned integers of at most this size, so a complex128 counts as two.
WORD_BYTES = 8
#: Up to this many bytes from all ranks together, one round of messages beats two.
_ONE_ROUND = 256 * 1024
#: Terms arrive in runs of this many bytes, which bounds the memory that they need.
_RUN = 8 * 1024 * 1024
#: The arithmetic is NumPy's, so that no result depends on the MPI library. Open MPI's own sum of
#: small integers saturates on some processors.
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _words(x: np.ndarray) -> np.ndarray:
    """The same memory, in a type that MPI has."""
    return x.view(f"u{min(x.itemsize, WORD_BYTES)}")


def _wait(requests: list[Any]) -> None:
    if requests:
        type(requests[0]).Waitall(requests)


def _peers(comm: Any) -> list[int]:
    """The other ranks, from the next one on, so that not all ranks send to the same one first."""
    return [(comm.rank + step) % comm.size for step in range(1, comm.size)]


def _reduce(op: Collective, comm: Any, y: np.ndarray, pieces: list[np.ndarray]) -> None:
    """Send each peer its piece, and combine in `y` the terms of this rank's own."""
    peers, own, step = _peers(comm), pieces[comm.rank], _RUN // y.itemsize
    if not peers:
        y[:] = own
        return
    combine = _COMBINE[op.traits.reduction]
    spare = np.empty((len(peers) - 1, min(step, len(y))), y.dtype)
    sends = [
        comm.Isend(_words(pieces[peer][start : start + step]), peer)
        for start in range(0, max(map(len, pieces)), step)
        for peer in peers
        if start < len(pieces[peer])
    ]
    for start in range(0, len(y), step):
        total = y[start : start + step]
        terms = [total, *spare[:, : len(total)]]  # The first lands in the result itself.
        _wait([comm.Irecv(_words(term), peer) for term, peer in zip(terms, peers, strict=True)])
        for term in (own[start : start + step], *terms[1:]):
            combine(total, term, out=total)
    _wait(sends)


def _to_everyone(op: Collective, comm: Any, y: np.ndarray, x: np.ndarray) -> None:
    if x.nbytes * comm.size <= _ONE_ROUND:
        terms = np.empty((comm.size, len(x)), x.dtype)
        comm.Allgather(_words(x), _words(terms))
        _COMBINE[op.traits.reduction].reduce(terms, dtype=y.dtype, out=y)
        return
    ends = [len(x) * rank // comm.size for rank in range(comm.size + 1)]
    pieces, totals = ([a[i:j] for i, j in itertools.pairwise(ends)] for a in (x, y))
    _reduce(op, comm, totals[comm.rank], pieces)
    receives = [comm.Irecv(_words(totals[peer]), peer) for peer in _peers(comm)]
    _wait(receives + [comm.Isend(_words(totals[comm.rank]), peer) for peer in _peers(comm)])


def from_peers(op: Collective, comm: Any, y: np.ndarray, x: np.ndarray) -> None:
    """An all-to-all that leaves out each rank's own piece."""
    pieces, peers = x.reshape(comm.size, -1), _peers(comm)
    terms = y.reshape(len(peers), -1)
    receives = [comm.Irecv(_words(term), peer) for term, peer in zip(terms, peers, strict=True)]
    _wait(receives + [comm.Isend(_words(pieces[peer]), peer) for peer in peers])


def _from_source(op: Collective, comm: Any, y: np.ndarray, x: np.ndarray) -> None:
    is_source = comm.rank == op.source
    request = comm.Ibcast(_words(x if is_source else y), op.source)
    if is_source:  # Over shared memory, the others read the operand meanwhile.
        y[:] = x
    request.Wait()


def _in_pairs(op: Collective, comm: Any, y: np.ndarray, x: np.ndarray) -> None:
    receives = [comm.Irecv(_words(y), source) for source, to in op.perm if to == comm.rank]
    if not receives:
        _words(y)[:] = 0
    _wait(receives + [comm.Isend(_words(x), to) for source, to in op.perm if source == comm.rank])


BY_ROUTE = one_for_each(
    SendingRoute,
    "MPI's routine",
    {
        "everyone": _to_everyone,
        "scatter": lambda op, comm, y, x: _reduce(op, comm, y, [*x.reshape(comm.size, -1)]),
        "gather": lambda op, comm, y, x: comm.Allgather(_words(x), _words(y)),
        "exchange": lambda op, comm, y, x: comm.Alltoall(_words(x), _words(y)),
        "source": _from_source,
        "pairs": _in_pairs,
    },
)
