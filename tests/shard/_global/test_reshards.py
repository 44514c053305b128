"""The reshard at which XLA aborts. The programs run in another process, which may."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shard
from tests.stress.whole.child import Child
from tests.support import communication, make_mesh, normal


def look_up():
    mesh, table, ids = make_mesh(i=3, j=2), normal(3, 18), np.int32([[2, 0, 1]] * 3)
    placed = [
        shard.put(x, NamedSharding(mesh, P(None, a))) for x, a in [(table, ("i", "j")), (ids, "i")]
    ]
    rows = shard.jit(
        lambda table, ids: table[ids], None, NamedSharding(mesh, P(None, None, ("i", "j")))
    )
    np.testing.assert_array_equal(rows(*placed), table[ids])
    return "passed"


def run(request):
    if not request:
        return look_up()
    together, apart = (NamedSharding(make_mesh(i=3, j=2), s) for s in (P(("j", "i")), P("i", "j")))
    apart = apart.update(spec=P(None, "i")) if request.get("alone") else apart
    together = together.update(spec=P(("i", "j"))) if request.get("alone") else together
    old, new = (apart, together) if request["merges"] else (together, apart)
    x = normal(request["rows"], 6)
    doubled = shard.jit(lambda x: 2 * x, None, new)(shard.put(x, old, np.nan))
    np.testing.assert_array_equal(doubled, 2 * x)
    assert doubled.sharding.is_equivalent_to(new, 2)
    gradient = jax.grad(lambda x: (shard.jit(lambda x: 2 * x, old, new)(x) ** 2).sum())
    np.testing.assert_array_equal(jax.jit(gradient)(x), 8 * x)
    triple = shard.shard_map(lambda b: 3 * b, new.mesh, new.spec, new.spec)
    np.testing.assert_array_equal(
        shard.jit(lambda x: triple(x + 1))(shard.put(x, old)), 3 * (x + 1)
    )
    return "passed"


@pytest.mark.slow
def test_two_axes_move_between_one_dimension_and_two():
    with Child(__name__) as child:
        for merges in (False, True):
            for rows in (6, 5):
                assert child.run({"merges": merges, "rows": rows}) == ("passed", "")
        assert child.run({"merges": True, "rows": 6, "alone": True}) == ("passed", "")
        assert child.run({}) == ("passed", "")


def test_arrays_that_meet_only_in_a_scalar_stay_as_they_are_split():
    mesh = make_mesh(i=3, j=2)
    specs = P(("j", "i")), P("i", "j")
    tree = [shard.put(normal(13, 6), NamedSharding(mesh, spec)) for spec in specs]
    clip = shard.jit(lambda tree: [x / sum((x * x).sum() for x in tree) for x in tree])
    assert set(communication(clip.lower(tree))) == {"all-reduce"}


def test_arrays_that_meet_only_in_a_shard_map_stay_as_they_are_split():
    mesh, specs = make_mesh(i=3, j=2), (P(("j", "i")), P("i", "j"))
    tree = [shard.put(normal(12, 6), NamedSharding(mesh, spec)) for spec in specs]
    f = shard.shard_map(lambda a, b: (a * shard.sum(b), b * shard.sum(a)), mesh, specs, specs)
    steps = shard.jit(lambda tree: jax.lax.scan(lambda c, _: ([*f(*c)], None), tree, length=2)[0])
    assert set(communication(steps.lower(tree))) == {"all-reduce"}
