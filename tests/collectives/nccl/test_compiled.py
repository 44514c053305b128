"""The plan of a program that is compiled for the devices at hand."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import collectives
import shard
from collectives import nccl
from collectives.__main__ import main
from collectives.nccl import _hlo
from collectives.testing import assert_communication
from tests.collectives.contexts import calls
from tests.collectives.nccl.cases import per_group
from tests.support import assert_close, communication, make_mesh, normal

MESH = make_mesh(dp=2, tp=4)
ROWS, X = NamedSharding(MESH, P("tp")), normal(8, 6)


def on_rows(body, mesh=MESH):
    spec = P(mesh.axis_names)
    return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def column_sums(x):
    return x.sum(0)


@pytest.mark.parametrize(
    "wrap",
    [shard.jit, lambda f: lambda a: shard.jit(f)(a), lambda f: shard.grad(lambda a: f(a).var())],
    ids=["shard.jit", "inside a plain function", "shard.grad"],
)
def test_it_sees_what_the_partitioner_adds(wrap):
    plan = nccl.plan(wrap(column_sums), shard.put(normal(13, 6), ROWS), compiled=True)
    (call,) = plan
    assert (call.function, call.count, call.datatype) == ("ncclAllReduce", 6, "ncclFloat32")
    assert (call.site.axes, call.communicator.groups) == (("tp",), ((0, 1, 2, 3), (4, 5, 6, 7)))
    assert f"test_compiled.py:{inspect.getsourcelines(column_sums)[1] + 1}:" in call.source
    assert plan.unseen == () and "8 x cpu, the devices at hand" in str(plan).splitlines()[0]


def test_a_training_step_has_a_call_for_each_collective_in_its_text():
    def step(w, x):
        return jax.grad(lambda w: (jnp.tanh(x @ w[0]) @ w[1])[::-1].cumsum(0).var())(w)

    shardings = [NamedSharding(MESH, spec) for spec in (P("dp", "tp"), P("tp", "dp"))]
    args = shard.put([normal(6, 7), normal(7, 6)], shardings), shard.put(normal(13, 6), ROWS)
    plan = nccl.plan(shard.jit(step), *args, compiled=True)
    names = [site.name for site in plan.sites]
    assert {n: names.count(n) for n in names} == communication(shard.jit(step).lower(*args))
    assert len(plan) > 5 and not nccl.plan(shard.jit(step), *args).calls


@pytest.mark.parametrize("axes", [("tp",), ("tp", "dp")], ids=str)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["psum", "pmax", "all_gather", "reduce_scatter", "all_to_all"])
def test_its_calls_compute_the_collective(name, grouped, axes):
    size = 4 * len(axes)
    call = calls(size, grouped)[name]
    n = len(call.kwargs["axis_index_groups"][0]) if grouped else size
    call.kwargs.update((key, 0) for key in call.kwargs if "axis" in key[-4:] or "dim" in key)
    x = np.int32(99 * normal(8, n))
    plan = nccl.plan(on_rows(call.ours(axes)), x.ravel(), compiled=True)
    (result,) = plan.execute(x.reshape(8, *plan.sites[0].shape))
    assert_close(result.reshape(8, -1), per_group(call.oracle, MESH, axes, x).reshape(8, -1))


def test_a_permutation_and_a_product():
    shift = on_rows(lambda x: collectives.ppermute(x, "tp", [(0, 2), (1, 3)]))
    (call,) = nccl.plan(shift, X, compiled=True)
    assert (call.pairs, call.site.axes) == (((0, 2), (1, 3)), ("tp",))
    plan = nccl.plan(lambda x: x.prod(0), jax.device_put(X, ROWS), compiled=True)
    assert_close(plan.execute(X)[0][0], X[:4].prod(0))


def test_merged_sums_are_one_call_and_an_unused_one_is_none():
    def body(x):
        lax.pmax(x, "tp")
        return lax.psum(x, "tp"), lax.psum(x[:, :2] ** 2, "tp")

    (call,) = nccl.plan(on_rows(body), X, compiled=True)
    assert (call.function, call.count) == ("ncclAllReduce", 8)


def total(x):
    return jnp.sin(collectives.psum(x, "tp"))


def test_loops_count_their_trips_and_the_rest_is_reported():
    def nested(x):
        return lax.fori_loop(0, 5, lambda _, x: lax.fori_loop(0, 3, lambda _, x: total(x), x), x)

    plan = nccl.plan(on_rows(nested), X, compiled=True)
    assert (plan.nbytes, plan.unseen) == (15 * 24, ())
    for reason, body in {
        "while: only run time": lambda x: lax.while_loop(lambda x: x[0, 0] < 9, total, x),
        "cond: only run time": lambda x: lax.cond(x[0, 0] > 0, total, jnp.cos, x),
        "pure_callback runs code": lambda x: total(jax.pure_callback(np.sin, x, x)),
    }.items():
        plan = nccl.plan(on_rows(body), X, compiled=True)
        assert plan.nbytes == 24 and [each.reason[: len(reason)] for each in plan.unseen] == [
            reason
        ]


def test_an_abstract_mesh_gets_the_devices_at_hand_if_there_are_enough():
    def plan(size):
        mesh = AbstractMesh((size,), ("tp",))
        x = jax.ShapeDtypeStruct((size, 3), "float32", sharding=NamedSharding(mesh, P("tp")))
        return nccl.plan(on_rows(total, mesh), x, compiled=True)

    assert plan(4)[0].communicator.size == 4
    with pytest.raises(ValueError, match=r"(?s)\{'tp': 64\}, and JAX has 8.*compile_only_mesh"):
        plan(64)
    with pytest.raises(TypeError, match="compiled='h100' is not a bool"):
        nccl.plan(jnp.sin, X, compiled="h100")
    assert not nccl.plan(jnp.sin, X, compiled=True).calls


@pytest.mark.parametrize("compiled", [False, True])
def test_an_uneven_type_on_explicit_axes(compiled):
    x = jax.ShapeDtypeStruct(
        (13,), "float32", sharding=NamedSharding(jax.make_mesh((8,), ("i",)), P("i"))
    )
    f = shard.shard_map(shard.sum, x.sharding.mesh, P("i"), P())
    assert nccl.plan(f, x, compiled=compiled).nbytes == 4


def on_devices_of_its_own(x):
    return on_rows(total)(x)


def test_a_target_is_refused_for_a_function_that_names_its_devices(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", f"{__name__}:on_devices_of_its_own", "float32[8]", "--target", "h100"])
    assert "the function is on cpu.\nWrite it for a jax.sharding.Abs" in capsys.readouterr().err


def test_the_assertion_and_the_command_can_use_it(capsys):
    f, x = shard.jit(column_sums), shard.put(normal(13, 6), ROWS)
    assert_communication(f, x, counts={"psum": 1}, max_bytes=24, compiled=True)
    with pytest.raises(AssertionError, match="psum runs 1 times, and should run 0"):
        assert_communication(f, x, counts={}, compiled=True)
    main(["explain", "psum", "bfloat16[5]", "--compiled", "--format", "json"])
    record = json.loads(capsys.readouterr().out)
    assert (record["nbytes"], record["compiler"]) == (20, "8 x cpu, the devices at hand")


@pytest.mark.whole
@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", [range(8)]),
        ("{{0,2},{1,3,4,5,6,7}}", [(0, 2), (1, 3, 4, 5, 6, 7)]),
        ("[2,4]<=[8]", [(0, 1, 2, 3), (4, 5, 6, 7)]),
        ("[4,2]<=[2,4]T(1,0)", [(0, 4), (1, 5), (2, 6), (3, 7)]),
        ("mesh['a'=2,'b'=4] {'a'}", [(0, 4), (1, 5), (2, 6), (3, 7)]),
        ("mesh['a'=2,'b'=4] {'b','a'}", [(0, 4, 1, 5, 2, 6, 3, 7)]),
        ("mesh['a'=8] {'a':(2)2}", [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", [(0, 1, 2, 3), (4, 5, 6, 7)]),
    ],
)
def test_each_way_to_write_groups(text, groups):
    module = _hlo.Module(
        "HloModule m, num_partitions=8\n\nENTRY %main (x: f32[]) -> f32[] {\n"
        "  %x = f32[] parameter(0)\n"
        f"  ROOT %y = f32[] all-reduce(%x), replica_groups={text}, to_apply=%add\n}}\n"
    )
    assert module.groups(module.entry.root) == tuple(map(tuple, groups))
