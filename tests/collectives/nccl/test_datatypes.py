"""The plan names the types that NCCL 2.28.9 logged for 24 elements on 4 ranks of an H200."""

import jax
import pytest
from jax import lax
from jax.sharding import AbstractMesh

import collectives
from collectives import nccl
from tests.collectives.nccl.cases import mapped

MOVES = ("all_gather", "pbroadcast", "all_to_all", "ppermute")
ARGUMENTS = {"pbroadcast": (1,), "all_to_all": (0, 0), "ppermute": ([(0, 1), (1, 0)],)}


@pytest.mark.whole
@pytest.mark.parametrize(
    ("by", "names", "dtype", "datatype"),
    [
        (collectives, MOVES, "int16", "ncclFloat16"),
        (collectives, MOVES, "int4", "ncclInt8"),
        (collectives, MOVES, "bool", "ncclUint8"),
        (collectives, MOVES, "float8_e4m3fn", "ncclUint8"),
        (collectives, ["pbroadcast"], "bfloat16", "ncclFloat16"),
        (collectives, ["psum", "pmax"], "int16", "ncclInt32"),
        (collectives, ["pmax"], "float8_e4m3fn", "ncclInt32"),
        (lax, MOVES, "bfloat16", "ncclBfloat16"),
        (lax, [*MOVES, "psum", "pmax"], "float8_e4m3fn", "ncclFloat8e4m3"),
    ],
)
def test_the_datatype_and_the_count(by, names, dtype, datatype):
    def body(x):
        return [getattr(by, name)(x, "i", *ARGUMENTS.get(name, ())) for name in names]

    plan = nccl.plan(mapped(body, AbstractMesh((4,), ("i",))), jax.ShapeDtypeStruct((4, 6), dtype))
    expected = [(datatype, 6 if name == "all_to_all" else 24) for name in names]
    assert [(call.datatype, call.count) for call in plan] == expected


def test_a_mean_is_a_sum_and_a_division_in_both_mappings():
    f = mapped(lambda x: collectives.pmean(x, "i"), AbstractMesh((3,), ("i",)))
    plan = nccl.plan(f, jax.ShapeDtypeStruct((4,), "float32"))
    for (call,) in (plan, plan.direct()):
        assert (call.reduction, *map(str, call.after)) == (
            "ncclSum",
            "divide by the number of ranks",
        )
