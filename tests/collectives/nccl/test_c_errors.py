"""A plan's C follows NCCL's rules for errors. Time here is the stand-in's, not the machine's."""

import itertools
import math
import sys

import numpy as np
import pytest

from collectives.nccl import Call, _c
from collectives.nccl._call import SEND_RECV
from collectives.nccl._steps import Transpose
from tests.collectives.nccl import double
from tests.collectives.nccl.by_hand import ALL, COLUMNS, INT32, ROWS, new_site
from tests.collectives.nccl.double import SUCCESS, CProgram, Fault

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA has wheels for Linux only")
X = np.arange(16, dtype=INT32).reshape(4, 4)
OPERANDS, RESULTS = [X, X], [((4,), INT32)] * 2
#: Every function that the plan calls and that can fail, apart from the two that it polls.
FUNCTIONS = [
    *("ncclCommSplit", "ncclCommUserRank", "ncclCommCount", "ncclCommFinalize", "ncclCommDestroy"),
    *("ncclReduceScatter", "ncclAllReduce", "ncclAllGather"),
    *("ncclGroupStart", "ncclSend", "ncclRecv", "ncclGroupEnd"),
    *("cudaMalloc", "cudaFree", "cudaMemcpyAsync", "calloc"),
]
WORLDS = pytest.mark.parametrize("blocking", [False, True])


def source():
    """A sum in three calls with steps at its ends, and an all-to-all by sends and receives."""
    total, step = new_site(4), (Transpose((2, 2), (1, 0), 4),)
    calls = [
        Call(total, "ncclReduceScatter", 2, INT32, ROWS, "ncclSum", before=step),
        Call(total, "ncclAllReduce", 2, INT32, COLUMNS, "ncclSum"),
        Call(total, "ncclAllGather", 2, INT32, ROWS, after=step),
        Call(new_site(4), SEND_RECV, 1, INT32, ALL),
    ]
    return _c.source(calls, (), "run_plan")


def is_right(rank, scale=1):
    return np.array_equal(rank.results(), [scale * X.sum(0), scale * X[:, rank.index]])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return CProgram(source(), tmp_path_factory.mktemp("c"))


def life(timeout):
    """A caller that keeps the contract. It gives the first error, and the seconds waited."""

    def body(rank):
        status = rank.init(timeout) or rank.run()
        if status:
            rank.end_world()
        else:
            assert is_right(rank)
        destroyed = rank.destroy()
        return status or destroyed, rank.c.seconds_waited()

    return body


def outcomes(program, fault, timeout, blocking=False):
    found = program.on_each_rank(life(timeout), OPERANDS, RESULTS, fault, blocking)
    program.assert_clean()
    return found


@WORLDS
def test_the_single_entry_point_works_on_either_kind_of_world(program, blocking):
    results = program.execute(OPERANDS, RESULTS, blocking)
    np.testing.assert_array_equal(results, [[X.sum(0)] * 4, X.T])


@WORLDS
def test_running_again_makes_no_new_communicator(program, blocking):
    def body(rank):
        assert rank.init() == SUCCESS
        for scale in (1, 2, 3):
            rank.write([scale * X[rank.index]] * 2)
            assert rank.run() == SUCCESS and is_right(rank, scale)
        splits = rank.c.splits_of(rank.world)
        rank.end_world()
        return splits, rank.destroy()

    assert program.on_each_rank(body, OPERANDS, RESULTS, blocking=blocking) == [(3, SUCCESS)] * 4
    program.assert_clean()


@pytest.mark.whole
@pytest.mark.parametrize("news", [double.NOWHERE, double.ON_THE_WORLD])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_failure_at_any_call_ends_every_rank_in_time_and_leaks_nothing(program, function, news):
    own_error = double.CUDA_ERROR if function.startswith("cuda") else double.SYSTEM_ERROR
    for nth in itertools.count(1):
        found = outcomes(program, Fault(1, function, nth, news), 20)
        if not program.c.fault_happened():
            break
        assert found[1][0] == own_error
        # Rank 0 shares the first communicator with rank 1, and that is the last to be destroyed.
        assert found[0][0] != SUCCESS or (function, nth) == ("ncclCommDestroy", 3)
        # The waits that succeed take a few seconds each.
        assert max(seconds for _, seconds in found) < 200
    assert nth > 1


@WORLDS
@pytest.mark.parametrize("function", ["cudaStreamQuery", "ncclCommGetAsyncError"])
def test_a_poll_that_fails_is_an_error(program, function, blocking):
    for nth in range(1, 16):
        found = outcomes(program, Fault(1, function, nth), 20, blocking)
        assert SUCCESS not in (found[0][0], found[1][0])


@WORLDS
@pytest.mark.parametrize("news", [double.ON_THE_WORLD, double.ON_THE_SPLITS])
def test_an_asynchronous_error_is_returned_with_no_deadline(program, news, blocking):
    found = outcomes(program, Fault(1, "ncclAllGather", 1, news), math.inf, blocking)
    assert [status for status, _ in found] == [double.SYSTEM_ERROR] * 4


@pytest.mark.parametrize(("timeout", "seconds"), [(150, 150), (0, 300)])
@pytest.mark.parametrize(
    "function", ["ncclCommSplit", "ncclReduceScatter", "ncclAllGather", "ncclCommFinalize"]
)
def test_a_silent_peer_is_given_up_at_the_deadline(program, function, timeout, seconds):
    status, waited = outcomes(program, Fault(1, function, 1), timeout)[0]
    assert status == double.REMOTE_ERROR and seconds < waited < seconds + 100


def test_the_single_entry_point_takes_its_deadline_from_a_macro(tmp_path):
    program = CProgram(source(), tmp_path, "-DPLAN_TIMEOUT_SECONDS=50")
    fault = Fault(1, "ncclAllGather", 1)
    status, waited = program.on_each_rank(
        lambda rank: (rank.run_plan(), rank.c.seconds_waited()), OPERANDS, RESULTS, fault, True
    )[0]
    program.assert_clean()
    assert status == double.REMOTE_ERROR and 50 < waited < 150


def test_a_failed_run_keeps_only_its_state_and_fails_again(program):
    def body(rank):
        assert rank.init(math.inf) == SUCCESS
        return rank.run(), rank.run()

    fault = Fault(1, "ncclAllGather", 1, double.ON_THE_SPLITS)
    assert program.on_each_rank(body, OPERANDS, RESULTS, fault) == [(double.SYSTEM_ERROR,) * 2] * 4
    assert program.left() == (0, 0, 4)


def test_the_state_outlives_a_split_that_nccl_has_not_ended(program):
    def body(rank):
        status, early = rank.init(20), rank.destroy()
        rank.end_world()
        return status, early, rank.destroy()

    found = program.on_each_rank(body, OPERANDS, RESULTS, Fault(1, "ncclCommSplit", 2))
    program.assert_clean()
    assert found[0] == (double.REMOTE_ERROR, double.IN_PROGRESS, SUCCESS)


@pytest.mark.parametrize(("ranks", "timeout"), [(3, 0), (4, -1), (4, math.nan)])
def test_a_wrong_world_or_timeout_is_refused(program, ranks, timeout):
    def body(rank):
        return rank.init(timeout), rank.state.value, rank.run(), rank.destroy()

    found = program.on_each_rank(body, [X[:ranks]] * 2, RESULTS)
    program.assert_clean()
    assert set(found) == {(double.INVALID_ARGUMENT, None, double.INVALID_ARGUMENT, SUCCESS)}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("cudaStreamQuery(", "cudaStreamSynchronize(", "cudaStreamSynchronize may block"),
        ("await_collective(w,\n      ncclAllGather", "await_call(w, ncclAllGather", "cudaMemcpy"),
        ("if (w->current) ncclCommAbort(w->current);", "release(w);", "cudaFree may block"),
        ("if (w->current) ncclCommAbort(w->current);", "w->current = NULL;", "ncclCommAbort may"),
        ("config.blocking = 0;", "config.blocking = 1;", "a blocking communicator"),
    ],
)
def test_the_stand_in_fails_a_program_that_could_block(tmp_path, old, new, complaint):
    assert old in source()
    program = CProgram(source().replace(old, new), tmp_path)

    def body(rank):
        rank.init(200)
        # The second run finds the communicators connected, so that its kernels start and stick.
        return rank.run(), rank.run()

    program.on_each_rank(body, OPERANDS, RESULTS, Fault(1, "ncclAllReduce", 2))
    assert complaint in program.c.complaint().decode()


def test_a_deadline_that_nccl_would_overrule_is_refused(program, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    invalid_usage = 5
    assert {status for status, _ in outcomes(program, Fault(), 1)} == {invalid_usage}
    assert {status for status, _ in outcomes(program, Fault(), math.inf)} == {SUCCESS}
