"""The schedules compute the collectives, in the steps and bytes that the textbooks give."""

import numpy as np
import pytest
from jax.sharding import AbstractMesh

import collectives
from collectives import nccl, reference
from collectives.nccl import Network, schedules
from tests.collectives.nccl.cases import mapped

RANKS = pytest.mark.parametrize("n", [1, 2, 3, 7, 8])
equal = np.testing.assert_array_equal


@pytest.mark.whole
@RANKS
def test_each_schedule_equals_the_oracle(n):
    x, own, root = np.random.default_rng(0).integers(999, size=(n, n, 2)), np.arange(n), n // 2
    equal(schedules.ring_all_reduce(n).run(x), reference.psum(x))
    equal(schedules.tree_all_reduce(n, chunks=n).run(x), reference.psum(x))
    equal(schedules.ring_reduce_scatter(n).run(x)[own, own], reference.reduce_scatter(x))
    equal(schedules.ring_all_gather(n).run(x), reference.all_gather(x[own, own]))
    equal(schedules.ring_broadcast(n, root, n).run(x), reference.collective_broadcast(x, root))
    equal(schedules.ring_reduce(n, root, n).run(x)[root], x.sum(0))
    everyones = np.zeros((n, n, n, 2), int)
    everyones[own, own] = x
    received = schedules.pairwise_all_to_all(n).run(everyones.reshape(n, -1, 2))
    equal(received.reshape(n, n, n, 2)[own, :, own], reference.all_to_all(x, 0, 0))


@pytest.mark.parametrize("n", [2, 7, 8])
def test_the_bytes_on_a_link_are_the_bus_factor_of_nccl_tests(n):
    for schedule, steps, factor in (
        (schedules.ring_all_reduce(n), 2 * (n - 1), 2 * (n - 1) / n),
        (schedules.ring_all_gather(n), n - 1, (n - 1) / n),
        (schedules.ring_reduce_scatter(n), n - 1, (n - 1) / n),
        (schedules.ring_broadcast(n, chunks=n), 2 * n - 2, 1),
        (schedules.tree_all_reduce(n), 2 * int(np.log2(n)), 1),
    ):
        assert len(schedule.steps) == steps
        assert set(schedule.link_bytes(560 // schedule.chunks).values()) == {round(560 * factor)}


def test_an_estimate_follows_the_slowest_link_and_the_better_schedule():
    network = Network(4, 1e-6, 100e9, 1e-5, 10e9, latency_per_call=0, ranks_at_half_bandwidth=0)

    def estimate(axis, count):
        f = mapped(lambda x: collectives.psum(x, axis), AbstractMesh((16, 4), ("far", "near")))
        return nccl.plan(f, np.broadcast_to(np.float32(0), count)).estimate(network)

    assert estimate("near", 10**6) == pytest.approx(6 * (1e-6 + 1e6 / 100e9))
    assert estimate("far", 10**7) == pytest.approx(30 * (1e-5 + 2.5e6 / 10e9))
    assert estimate("far", 1) == pytest.approx(8 * 1e-5, rel=1e-3)


def test_a_schedule_takes_the_time_of_its_busiest_link_at_each_step():
    ring, network = schedules.ring_all_reduce(4), Network(4, 1e-6, 100e9, 1e-5, 10e9)
    assert ring.seconds(1e6, network) == pytest.approx(6 * (1e-6 + 1e6 / 100e9))
    assert ring.seconds(1e6, network, [0, 1, 4, 5]) == pytest.approx(6 * (1e-5 + 1e6 / 10e9))
