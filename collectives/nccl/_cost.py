"""Estimate a call's time: a fixed cost, a latency for each hop, and the bytes of its busiest link.

NCCL pipelines a message in small pieces, so the links within and between nodes work at once, and
the slower kind sets the pace. It also orders a ring by node, whatever the order of the ranks.
"""

import functools

import numpy as np

from collectives._description import Groups
from collectives.nccl._call import SEND_RECV, Call
from collectives.nccl.schedules import Network

#: The node of each rank of a group. Nodes are numbered from 0, with no gaps.
Placement = tuple[int, ...]


def seconds(call: Call, network: Network) -> float:
    """An estimate of one run of `call` on `network`, which lasts as long as its slowest group."""
    placements = _placements(call.communicator.groups, network.devices_per_node)
    return max(_group_seconds(call, np.array(nodes), network) for nodes in placements)


@functools.lru_cache(maxsize=64)
def _placements(groups: Groups, devices_per_node: int) -> frozenset[Placement]:
    """The distinct ways in which the groups lie on nodes. A regular mesh has few."""

    def placement(devices: tuple[int, ...]) -> Placement:
        numbers: dict[int, int] = {}
        return tuple(numbers.setdefault(d // devices_per_node, len(numbers)) for d in devices)

    return frozenset(map(placement, groups))


def _group_seconds(call: Call, nodes: np.ndarray, network: Network) -> float:
    if len(nodes) == 1:
        return 0.0  # Only a local copy is left, and local steps are not counted.
    if call.pairs:
        model = _permutation
    elif call.function in ("ncclAlltoAll", SEND_RECV):
        model = _all_to_all
    elif call.function == "ncclAllReduce":
        model = _all_reduce
    else:
        model = _one_pass
    return float(network.latency_per_call + model(call, nodes, network))


def _all_reduce(call: Call, nodes: np.ndarray, network: Network) -> float:
    """The faster of a ring and a tree. Each makes one pass to add and another to share the sum."""
    n, ranks_on = len(nodes), _ranks_on_each_node(nodes)
    bandwidth = _ring_bandwidth(ranks_on, network)
    ring = _ring_latency(ranks_on, network) + call.nbytes * (n - 1) / n / bandwidth
    # NCCL's tree is a chain within each node, and a binary tree of the nodes.
    depth = len(ranks_on).bit_length() - 1
    tree = _latency(max(ranks_on) - 1, depth, network) + call.nbytes / bandwidth
    return 2 * min(ring, tree)


def _one_pass(call: Call, nodes: np.ndarray, network: Network) -> float:
    """Once round a ring: a gather, a scatter, a broadcast, a reduce, or an exact group of those."""
    ranks_on, nbytes = _ranks_on_each_node(nodes), call.nbytes
    if call.root is None:
        # Each link carries every piece but one, so the busiest is spared only the smallest.
        nbytes -= min(call.by_sender or call.by_receiver or [call.count]) * call.dtype.itemsize
    return _ring_latency(ranks_on, network) + nbytes / _ring_bandwidth(ranks_on, network)


def _all_to_all(call: Call, nodes: np.ndarray, network: Network) -> float:
    """Every piece goes straight to its rank: through the sender's own card, if to another node."""
    n, ranks_on = len(nodes), _ranks_on_each_node(nodes)
    # Rank i sends sent[i] * received[j] bytes to rank j.
    sent = np.array(call.by_sender or [call.count] * n, float) * call.dtype.itemsize
    received = np.array(call.by_receiver or [1] * n, float)
    near = far = 0.0
    for own, peers in ((sent, received), (received, sent)):
        on_node = np.bincount(nodes, peers)[nodes]
        near = max(near, (own * (on_node - peers)).max())
        far = max(far, (own * (peers.sum() - on_node)).max())
    # A rank takes the peers on its node in turn, and then the other nodes.
    return _latency(max(ranks_on) - 1, len(ranks_on) - 1, network) + max(
        near / _bandwidth_within(max(ranks_on), network), far / network.bandwidth_between
    )


def _permutation(call: Call, nodes: np.ndarray, network: Network) -> float:
    """All pairs send at once, each as a group of two."""
    source, target = np.array(call.pairs).T
    far, times = nodes[source] != nodes[target], [0.0]
    if far.any():
        times.append(network.latency_between + call.nbytes / network.bandwidth_between)
    if (~far & (source != target)).any():
        times.append(network.latency_within + call.nbytes / _bandwidth_within(2, network))
    return max(times)


def _ranks_on_each_node(nodes: np.ndarray) -> list[int]:
    return np.bincount(nodes).tolist()


def _ring_latency(ranks_on: list[int], network: Network) -> float:
    """The latency of a path through all ranks, given how many are on each node."""
    return _latency(sum(ranks_on) - len(ranks_on), len(ranks_on) - 1, network)


def _ring_bandwidth(ranks_on: list[int], network: Network) -> float:
    """The bytes a second of all of a group's rings together, given the ranks on each node."""
    within = _bandwidth_within(max(ranks_on), network) if max(ranks_on) > 1 else np.inf
    # Each ring leaves a node by another rank's card, so the node with the fewest sets the limit.
    between = min(ranks_on) * network.bandwidth_between if len(ranks_on) > 1 else np.inf
    return min(within, between)


def _bandwidth_within(ranks: int, network: Network) -> float:
    """The bytes a second that this many ranks of one node get from a link."""
    return network.bandwidth_within * ranks / (ranks + network.ranks_at_half_bandwidth)


def _latency(hops_within: int, hops_between: int, network: Network) -> float:
    return hops_within * network.latency_within + hops_between * network.latency_between
