"""What a GPU or a TPU would be given, run on CPU devices."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import collectives
from collectives import _compat, nccl
from collectives._call import uneven_call
from collectives._lowering import nodes, strategies
from tests.collectives._lowering.accelerators import PLACEMENTS, lower_as
from tests.collectives.contexts import REDUCTIONS, Call, Context, all_calls, calls, run
from tests.collectives.nccl.cases import mapped
from tests.collectives.operands import random_bits
from tests.support import assert_close, assert_same_bits, normal

MESH = Context("mesh:x", {"x": 8})
UNEQUAL = {"axis_index_groups": [[4, 1], [0, 5, 2, 3, 7], [6]]}


def terms(call, dtype):
    """Multiples of 2**-6 add exactly in f32, in any order, and not in a narrow float."""
    x = np.round(normal(8, 37, *call.shape) * 2**7) / 2**6
    if call.name in ("pmax", "pmin"):
        x[3, 0], x[6, 1], x[:, 2] = np.nan, -np.nan, -np.abs(x[:, 2])
    return x.astype(dtype)


@pytest.mark.bits
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2fnuz"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_narrow_reductions_round_once_however_the_ranks_lie(monkeypatch, placement, dtype):
    chosen = lower_as(monkeypatch, "gpu", PLACEMENTS[placement])
    table = {name: call for name, call in all_calls(8).items() if call.name in REDUCTIONS}
    xs = {name: terms(call, dtype) for name, call in table.items()}
    for name, result in run(MESH, table, xs).items():
        assert_close(result, table[name].oracle(xs[name]), 0)
    flat = placement in ("one node", "a node each")
    assert (strategies.exchange if flat else strategies.exchange_by_node) in chosen
    assert flat == (strategies.exchange_by_node not in chosen)


@pytest.mark.bits
@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
)
def test_every_pair_of_fp8_codes_has_the_oracles_extrema(monkeypatch, dtype):
    chosen = lower_as(monkeypatch, "gpu", PLACEMENTS["one node"])
    x = np.uint8(np.divmod(np.arange(2**16), 2**8)).view(jnp.dtype(dtype))
    table = {name: Call(name, ()) for name in ("pmax", "pmin")}
    for name, result in run(Context("mesh:x", {"x": 2}), table, dict.fromkeys(table, x)).items():
        assert_close(result, table[name].oracle(x), 0)
    nan_is_the_largest_magnitude = dtype in ("float8_e4m3fn", "float8_e5m2")
    expected = strategies.ordered_integers if nan_is_the_largest_magnitude else strategies.exchange
    assert expected in chosen and strategies.widen not in chosen


@pytest.mark.bits
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_pair_adds_as_it_is_but_its_mean_does_not_overflow(monkeypatch, dtype):
    chosen, pair = lower_as(monkeypatch, "gpu", PLACEMENTS["one node"]), Context("mesh:x", {"x": 2})
    x = (normal(2, 999) ** 3).astype(dtype)
    assert_close(pair.map(lambda x: collectives.psum(x, "x"))(x), collectives.reference.psum(x), 0)
    assert [strategy.__name__ for strategy in chosen] == ["native"]
    large = np.full((2, 4), 6e4, dtype)
    assert_close(pair.map(lambda x: collectives.pmean(x, "x"))(large), large, 0)


@pytest.mark.bits
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "complex64"])
def test_a_tpu_gets_unequal_groups_by_slots(monkeypatch, dtype):
    chosen = lower_as(monkeypatch, "tpu", PLACEMENTS["one node"])
    table = {name: Call(name, (), UNEQUAL) for name in ("psum", "pmean", "pmax", "pmin")}
    xs = {name: np.round(4 * normal(8, 9)).astype(dtype) for name in table}
    table["broadcast"] = Call("collective_broadcast", (), {"source": 0, **UNEQUAL})
    xs["broadcast"] = random_bits((8, 9), dtype)
    for name, result in run(MESH, table, xs).items():
        check = assert_same_bits if name == "broadcast" else assert_close
        check(result, table[name].oracle(xs[name]))
    assert strategies.slots in chosen


@pytest.mark.bits
@pytest.mark.parametrize("shape", [(16, 3), (2, 4, 3), (3, 8), (5,)], ids=str)
def test_a_tpu_cuts_leading_dimensions_where_it_can(monkeypatch, shape):
    call = Call("psum", shape)
    chosen, x = lower_as(monkeypatch, "tpu", PLACEMENTS["two nodes"]), normal(8, *shape)
    x = (np.round(x * 2**7) / 2**6).astype(jnp.bfloat16)
    assert_close(MESH.map(call.ours("x"))(x), call.oracle(x), 0)
    assert strategies.exchange in chosen


@pytest.mark.parametrize("name", ["psum", "pmax", "reduce_scatter", "all_to_all"])
def test_packed_leaves_keep_their_values(monkeypatch, name):
    chosen = lower_as(monkeypatch, "gpu", PLACEMENTS["two nodes"])
    call = calls(8)[name]
    tree = [np.round(9 * normal(8, *call.shape, seed=i)).astype(jnp.bfloat16) for i in range(3)]
    f = MESH.map(call.ours("x"))
    assert_close(f(tree), [call.oracle(leaf) for leaf in tree], 0)
    assert f.lower(tree).as_text().count("stablehlo.all_to_all") == 1 + (name == "pmax")
    assert (strategies.exchange_by_node in chosen) == (name != "all_to_all")


def test_only_a_lookups_own_terms_count_as_disjoint():
    def both_ways(x):
        y, pull_back = jax.vjp(lambda x: uneven_call("psum", x, "i", disjoint=True), x)
        return y, pull_back(y)

    plan = nccl.plan(mapped(both_ways, AbstractMesh((4,), ("i",))), np.ones(3, jnp.bfloat16))
    assert [(c.datatype, c.nbytes) for c in plan] == [("ncclUint8", 6), ("ncclFloat32", 12)]


@pytest.mark.parametrize("domain", ["slice_index", "partition_index"])
def test_a_node_is_an_nvlink_domain_and_not_a_process(monkeypatch, domain):
    monkeypatch.setattr(_compat, "is_compile_only", lambda _: False)
    devices = [
        types.SimpleNamespace(platform="gpu", process_index=i, **{domain: i // 4}) for i in range(8)
    ]
    backend, mesh = types.SimpleNamespace(devices=lambda: devices), AbstractMesh((8,), ("i",))
    assert nodes.of_mesh("gpu", mesh, backend) == PLACEMENTS["two nodes"]
    assert nodes.of_mesh("gpu", AbstractMesh((16,), ("i",)), backend) == (0,) * 8 + (1,) * 8
