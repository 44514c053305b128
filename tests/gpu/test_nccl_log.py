"""The reading of NCCL's log, and its comparison with a plan, on lines written in NCCL's format."""

import mmap
import re
import sys

import jax
import pytest

from collectives import nccl
from tests.collectives.contexts import Call
from tests.collectives.nccl.cases import mapped
from tests.collectives.nccl.double import nvidia
from tests.gpu import cases, nccl_log
from tests.support import make_mesh

FORMAT = (
    "%s: opCount %lx sendbuff %p recvbuff %p count %zu datatype %d op %d root %d comm %p "
    "[nranks=%d] stream %p"
)


def line(name, count, datatype, op=0, ranks=4):
    fields = name, 26, "(nil)", "0x7f51760", count, datatype, op, 0, "0x7f5128e", ranks, "0x55f1de7"
    text = FORMAT.replace("%p", "%s").replace("%zu", "%d") % fields
    return f"host:71:96 [0] NCCL INFO {text}\nhost:71:96 [0] NCCL INFO Something else\n"


def plan(name, dtype, deterministic=False, **kwargs):
    case = cases.even(4, Call(name, (4, 6), kwargs), dtype, deterministic)
    return nccl.plan(mapped(case.body, case.mesh), case.argument)


@pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA has wheels for Linux only")
def test_the_format_and_the_numbers_are_those_of_the_installed_nccl():
    with nvidia("nccl", "lib", "libnccl.so.2").open("rb") as file:
        assert mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).find(FORMAT.encode()) >= 0
    header = nvidia("nccl", "include", "nccl.h").read_text()
    for names in (nccl_log.DATATYPES, nccl_log.REDUCTIONS):
        numbers = [int(re.search(rf"\b{name} += (\d+)", header)[1]) for name in names]
        assert numbers == list(range(len(names)))


@pytest.mark.whole
@pytest.mark.parametrize(
    "wrong",
    [
        line("Reduce", 24, 2, op=2),
        line("AllReduce", 25, 2, op=2),
        line("AllReduce", 24, 7, op=2),
        line("AllReduce", 24, 2, op=3),
        line("AllReduce", 24, 2, op=2, ranks=2),
        line("AllReduce", 24, 2, op=2) * 2,
        "",
    ],
    ids=["function", "count", "datatype", "reduction", "ranks", "one too many", "none"],
)
def test_any_mismatch_is_caught(wrong):
    pmax = plan("pmax", "float32")
    assert nccl_log.difference(pmax, 0, line("AllReduce", 24, 2, op=2)) is None
    found = nccl_log.difference(pmax, 0, wrong)
    assert found.startswith("The plan has ncclAllReduce 24 ncclInt32 ncclMax of 4. NCCL logged")


def test_order_matters_except_among_the_messages_of_a_group():
    exchange, steps = (
        plan("psum", "bfloat16", True),
        [line("AlltoAll", 6, 9), line("AllGather", 6, 9)],
    )
    assert nccl_log.difference(exchange, 0, "".join(steps)) is None
    assert nccl_log.difference(exchange, 0, "".join(reversed(steps)))
    shift = plan("ppermute", "float32", perm=[(0, 1), (1, 2), (2, 3)])
    assert nccl_log.difference(shift, 1, line("Recv", 24, 7) + line("Send", 24, 7)) is None


def test_each_rank_is_held_to_its_own_calls():
    unequal = plan("psum", "float32", axis_index_groups=[[0, 1, 3], [2]])
    text = line("AllReduce", 24, 7, ranks=3)
    agrees = [nccl_log.difference(unequal, device, text) is None for device in range(4)]
    assert agrees == [True, True, False, True]


def test_both_plans_are_compared_with_only_what_the_run_logged(monkeypatch, tmp_path):
    log, case = tmp_path / "log", cases.even(4, Call("psum", (4, 6)), "float32")
    mesh, run = make_mesh(i=4), jax.block_until_ready
    log.write_text(line("Broadcast", 1, 1))

    def logging(results):
        log.write_text(log.read_text() + line("AllReduce", 24, 7))
        return run(results)

    assert all(wrong.endswith("logged nothing.") for _, wrong in nccl_log.compare(mesh, case, log))
    monkeypatch.setattr(jax, "block_until_ready", logging)
    expected = {f"traced {case}": None, f"compiled {case}": None}
    assert dict(nccl_log.compare(mesh, case, log)) == expected
