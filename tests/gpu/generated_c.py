"""Build the C of plans against NCCL and CUDA, run it on a real communicator, and compare."""

import contextlib
import ctypes
import dataclasses
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from jax.experimental import multihost_utils

from collectives import nccl
from tests.collectives.nccl.cases import mapped
from tests.collectives.nccl.double import cc, nvidia
from tests.gpu.cases import DTYPES, failure, large, matching, placed_on, placements, spread, uneven

HERE = Path(__file__).parent
#: What a result holds before the run, in every byte.
UNWRITTEN = 0x05
#: For each way to call a plan's C, whether it is in steps. Those get a non-blocking world.
ENTRY_POINTS = {"run_plan": False, "_init, _run, _destroy": True}


class Array(ctypes.Structure):
    """`array` of driver.c."""

    _fields_ = (("host", c_void_p), ("bytes", c_size_t))


@dataclasses.dataclass
class Job:
    """The C of one plan with the driver appended, and the case of each of its sites."""

    name: str
    cases: list
    sites: tuple
    source: str

    def outcomes(self, library, rank, world, stream, in_steps):
        """Run on this rank. Yields (name, failure) for each case."""
        # A mean of integers and a sum of bools convert their operand before the site.
        operands = [
            np.ascontiguousarray(case.operand()[rank], site.dtype).reshape(site.shape)
            for case, site in zip(self.cases, self.sites, strict=True)
        ]
        results = [np.empty(site.result_shape, site.dtype) for site in self.sites]
        for result in results:
            ctypes.memset(result.ctypes.data, UNWRITTEN, result.nbytes)
        arrays = [Array(x.ctypes.data, x.nbytes) for x in (*operands, *results)]
        table = (Array * len(arrays))(*arrays)
        succeed(self.name, library.drive(world, stream, in_steps, len(results), table))
        for case, result in zip(self.cases, results, strict=True):
            yield f"{self.name}: {case}", failure(case.verify_rank, rank, result)


def succeed(name, status):
    if status != 0:
        raise RuntimeError(f"{name} returned the ncclResult_t {status}. NCCL's log may say why.")


def jobs(ranks, only):
    """Each group of cases as XLA is asked for it, and as its direct mapping."""

    def both(name, cases, plan):
        assert len(plan.sites) == len(cases)
        driver = (HERE / "driver.c").read_text()
        return [
            Job(f"{name}, {label}", cases, plan.sites, each.to_c() + driver)
            for label, each in (("asked", plan), ("direct", plan.direct()))
        ]

    def of_even(name, cases, **settings):
        if not (cases := matching(only, cases)):
            return []
        f = mapped(lambda xs: [c.body(x) for c, x in zip(cases, xs, strict=True)], cases[0].mesh)
        return both(name, cases, nccl.plan(f, [case.argument for case in cases], **settings))

    yield from of_even("small", [case for dtype in DTYPES for case in spread(ranks, dtype)])
    yield from of_even("without ncclAlltoAll", spread(ranks, "float32"), nccl_version=(2, 27))
    if moves := matching(only, uneven(ranks)):
        plan = nccl.plan(lambda x: [case.function()(x) for case in moves], moves[0].argument)
        yield from both("uneven", moves, plan)
    for name, placement in placements(ranks).items():
        cases = [case for where, case, _ in large(ranks) if where == name]
        with placed_on(placement):
            found = of_even(f"large on {name}", cases)
        yield from found


def build(source, path):
    """Compile `source` to the library `path`, link it with NVIDIA's own, and load it."""
    path.with_suffix(".c").write_text(source)
    real = nvidia("nccl", "lib", "libnccl.so.2"), nvidia("cuda_runtime", "lib", "libcudart.so.12")
    search = [f"-Wl,-rpath,{library.parent}" for library in real]
    cc("-shared", "-Wl,--no-undefined", path.with_suffix(".c"), *real, *search, "-lm", "-o", path)
    return ctypes.CDLL(path)


@contextlib.contextmanager
def joined(library, rank, ranks, blocking):
    """A new communicator of all ranks, and a stream. `library` is built from world.c."""
    unique = np.zeros(c_int.in_dll(library, "id_bytes").value, np.uint8)
    if rank == 0:
        succeed("ncclGetUniqueId", library.ncclGetUniqueId(c_void_p(unique.ctypes.data)))
    unique = np.array(multihost_utils.broadcast_one_to_all(unique, rank == 0), np.uint8)
    world, stream = c_void_p(), c_void_p()
    place = c_void_p(unique.ctypes.data), rank, ranks
    succeed("join_world", library.join_world(*place, blocking, byref(world), byref(stream)))
    yield world, stream
    # Not after an error, when this could wait for peers that never come.
    succeed("leave_world", library.leave_world(world, stream))


def check(mesh, rank, directory, only):
    """Yields (name, failure) for each case, mapping and entry point."""
    directory.mkdir()
    worlds = build((HERE / "world.c").read_text(), directory / "world.so")
    built = [
        (job, build(job.source, directory / f"plan{i}.so"))
        for i, job in enumerate(jobs(mesh.size, only))
    ]
    for entry, in_steps in ENTRY_POINTS.items():
        with joined(worlds, rank, mesh.size, blocking=not in_steps) as (world, stream):
            for job, library in built:
                for name, wrong in job.outcomes(library, rank, world, stream, in_steps):
                    yield f"{entry}, {name}", wrong
