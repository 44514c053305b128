"""The estimate agrees with measured times, and follows the physics where there are none."""

import dataclasses
import itertools

import numpy as np
import pytest

from collectives.nccl import Call, Communicator, Network
from collectives.nccl._call import SEND_RECV
from collectives.nccl._cost import seconds

MIB, GIB = 2**20, 2**30
#: A rank's larger buffer, in each column of `MEASURED`.
SIZES = (4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, GIB)
#: Microseconds on one node of 8 Hopper GPUs, by function and ranks in a group. From OpenXLA's
#: default_collective_perf_table.txtpb (Apache 2.0). The groups of 4 took no part in the fit.
MEASURED = {
    ("ncclAllGather", 2): (30.7, 60.4, 161.1, 549.3, 1996.6),
    ("ncclAllGather", 4): (42.2, 70.0, 195.8, 666.3, 2473.0),
    ("ncclAllGather", 8): (47.1, 82.2, 213.6, 729.3, 2730.3),
    ("ncclAllReduce", 2): (43.1, 101.1, 330.3, 1181.5, 4432.5),
    ("ncclAllReduce", 4): (59.2, 152.8, 394.7, 1419.6, 5415.0),
    ("ncclAllReduce", 8): (68.7, 145.3, 379.8, 1262.2, 4720.9),
    ("ncclAlltoAll", 2): (55.8, 79.4, 169.5, 517.1, 1721.2),
    ("ncclAlltoAll", 4): (53.1, 87.7, 232.6, 670.7, 2383.6),
    ("ncclAlltoAll", 8): (37.4, 105.6, 218.7, 759.0, 2796.5),
    ("ncclReduceScatter", 2): (31.7, 68.0, 220.9, 772.7, 2756.3),
    ("ncclReduceScatter", 4): (42.4, 69.8, 224.4, 774.1, 2892.4),
    ("ncclReduceScatter", 8): (35.6, 86.6, 218.6, 771.1, 2920.9),
}
FUNCTIONS = [
    *("ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclAlltoAll"),
    *("ncclBroadcast", "ncclReduce", "permute"),
]
#: Only bytes take time here: 100 a second within a node of 4, and 10 through a card.
PLAIN = Network(4, 0, 100, 0, 10, 0, 0)


def call_on(groups, function, count, **fields):
    communicator = Communicator(tuple(map(tuple, groups)))
    return Call(None, function, count, np.dtype("uint8"), communicator, **fields)


def estimate(function, devices, nbytes, network=None):
    """The seconds for one group, where `nbytes` is a rank's larger buffer."""
    n, fields = len(devices), {}
    if function == "permute":
        function, fields = SEND_RECV, {"pairs": tuple((i, (i + 1) % n) for i in range(n))}
    elif function in ("ncclBroadcast", "ncclReduce"):
        fields = {"root": 0}
    elif function != "ncclAllReduce":
        nbytes //= n
    return seconds(call_on([devices], function, nbytes, **fields), network or Network())


@pytest.mark.whole
@pytest.mark.parametrize(("function", "ranks"), MEASURED)
def test_within_a_node_the_estimate_is_within_one_and_a_half_times(function, ranks):
    for nbytes, microseconds in zip(SIZES, MEASURED[function, ranks], strict=True):
        assert 1 / 1.5 < estimate(function, range(ranks), nbytes) * 1e6 / microseconds < 1.5


def test_across_two_nodes_the_estimate_is_within_one_and_a_half_times():
    # A run of nccl-tests on 16 H100s, published in lessizzmore/create-a3mega-ztan-fork.
    assert 1 / 1.5 < estimate("ncclAllReduce", range(16), GIB) / 6.76e-3 < 1.5


@pytest.mark.parametrize("function", FUNCTIONS)
def test_more_bytes_take_longer(function):
    for devices in (range(2), range(8), range(5, 16), range(0, 1024, 8), range(1024)):
        times = [estimate(function, devices, len(devices) << power) for power in range(24)]
        assert all(a < b for a, b in itertools.pairwise(times))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_more_nodes_are_never_faster(function):
    for nbytes in (MIB, GIB):
        times = [estimate(function, range(8 << power), nbytes) for power in range(12)]
        assert times == sorted(times) and times[0] < times[1]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_group_of_one_takes_no_time(function):
    assert estimate(function, [3], GIB) == 0


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Network)])
def test_every_field_of_the_network_counts(field):
    def total(network):
        return sum(estimate("ncclAllReduce", range(n), 16 * MIB, network) for n in (8, 16))

    doubled = Network(**{field: 2 * getattr(Network(), field)})
    faster = field.startswith(("bandwidth", "devices"))
    assert total(doubled) < total(Network()) if faster else total(doubled) > total(Network())
    with pytest.raises(ValueError, match=f"{field}=-1 is out of range"):
        Network(**{field: -1})


@pytest.mark.parametrize(
    ("devices", "bandwidth"),
    [
        ([0, 1, 2, 3], 100),
        ([0, 4, 8, 12], 10),
        ([0, 1, 4, 5], 20),
        ([0, 4, 1, 5], 20),
        ([0, 1, 2, 4], 10),
    ],
)
def test_rings_use_the_card_of_every_rank_on_the_emptiest_node(devices, bandwidth):
    factors = {"ncclAllReduce": 1.5, "ncclAllGather": 0.75, "ncclReduceScatter": 0.75}
    for function, factor in {**factors, "ncclBroadcast": 1, "ncclReduce": 1}.items():
        assert estimate(function, devices, 400, PLAIN) == pytest.approx(400 * factor / bandwidth)


def test_an_all_to_all_sends_each_far_piece_through_a_card():
    assert estimate("ncclAlltoAll", range(4), 400, PLAIN) == pytest.approx(300 / 100)
    assert estimate("ncclAlltoAll", range(8), 800, PLAIN) == pytest.approx(400 / 10)
    assert seconds(call_on([range(8)], SEND_RECV, 100), PLAIN) == pytest.approx(400 / 10)


def test_a_small_all_reduce_on_128_nodes_takes_the_hops_of_a_tree():
    network = Network(8, 1, 1e30, 100, 1e30, 0.5)
    assert estimate("ncclAllReduce", range(1024), 1, network) == pytest.approx(0.5 + 2 * (7 + 700))


def test_a_permutation_takes_as_long_as_its_slowest_pair():
    def permute(*pairs):
        return seconds(call_on([range(8)], SEND_RECV, 100, pairs=pairs), PLAIN)

    assert [permute((0, 0)), permute((0, 1), (4, 5)), permute((0, 1), (3, 4))] == [0, 1, 10]


def test_an_exact_call_pays_for_no_padding():
    def exact(function, devices, **lengths):
        return seconds(call_on([devices], function, 1000, **lengths), PLAIN)

    lengths = (400, 300, 200, 100)
    assert exact("ncclBroadcast", range(4), by_sender=lengths) == pytest.approx(900 / 100)
    assert exact("ncclReduce", range(4), by_receiver=lengths) == pytest.approx(900 / 100)
    # The first rank is the busiest, whether it sends the long pieces or receives them.
    for sent, received in itertools.permutations([lengths, (1,) * 4]):
        both = {"by_sender": sent, "by_receiver": received}
        assert exact(SEND_RECV, range(4), **both) == pytest.approx(1200 / 100)
        assert exact(SEND_RECV, [0, 1, 4, 5], **both) == pytest.approx(800 / 10)


def test_a_call_lasts_as_long_as_its_slowest_group():
    call = call_on([[0, 1], [2], [3, 4], [5, 6, 7]], "ncclAllReduce", 100)
    assert seconds(call, PLAIN) == pytest.approx(100 / 10)
