"""A seeded run of each case. `run.py stress --family operations` and `bodies` run many more."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from collectives._extend import compat, equations
from shard._global.steering import proven
from tests.stress.bodies import programs as bodies
from tests.stress.operations import cases, programs
from tests.stress.whole import programs as whole

#: A dtype of each family: with no zero, no NaN, no infinity, no order, little range, and few bits.
FAMILIES = [
    *("float32", "bfloat16", "float16", "complex64", "bool", "int8", "int4"),
    *("float8_e8m0fnu", "float8_e4m3fnuz", "float4_e2m1fn"),
]
#: The primitives of `jax.lax` that no generated program of whole arrays has, and why.
NEVER_MADE = {
    "collectives, which need a map": "all_gather all_to_all axis_index pmax pmin ppermute psum "
    "ragged_all_to_all",
    "no array in or out": "after_all create_token dce_sink",
    "random by design, even on one device": "rng_uniform",
    "made only on a mesh, by the step `constrain`": "sharding_constraint",
    "JAX 0.10 cannot compile it for several devices": "mulhi" * compat.is_older_than((0, 11)),
    "JAX traces it away": "stage",
    "made only by lowering rules": "select_and_scatter",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.CASES)
def test_an_operation_along_a_split_dimension_equals_one_device(case):
    seed = [*cases.CASES].index(case)
    dtypes = (
        ["float32"] if case in cases.SMOOTH else ["float32", "int8", *FAMILIES[1 + seed % 3 :: 3]]
    )
    assert programs.run({"seed": seed, "case": case, "mode": "value", "dtypes": dtypes}) == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["slice", "concatenate", "gather", "scatter_add", "reduce_max", "dot_general"]
)
@pytest.mark.parametrize("mode", ["value outside", "grad inside", "grad outside"])
def test_so_does_a_proven_operation_under_a_transformation(case, mode):
    recipe = {"seed": 7, "case": case, "mode": mode, "dtypes": ["float32", "float16"]}
    assert programs.run(recipe) == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("case", bodies.CASES)
def test_an_operation_on_blocks_equals_numpy_in_every_family_of_dtypes(case):
    assert bodies.run({"seed": 5, "case": case, "dtypes": FAMILIES}) == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_vmap_and_shard_map_agree_on_a_body_with_gradients(seed):
    assert bodies.run({"seed": seed, "case": "gradients"}) in ("passed", "refused by both")


def made_by(f, *args):
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        jaxpr = compat.open_jaxpr(jax.make_jaxpr(f)(*args))
        return {eqn.primitive for eqn in equations(jaxpr.eqns)}
    return set()


@pytest.mark.slow
def test_the_generator_makes_every_primitive_and_a_case_for_every_proven_one():
    made, at = set(), np.zeros(4, np.int32)
    for f in cases.CASES.values():
        for dtype in (np.float32, np.int32):
            made |= made_by(f, jnp.ones((4, 3), dtype), at)
    for row in proven.TABLE:
        assert set(getattr(row.primitives, "members", row.primitives)) <= made
    for name in ("max pool", "gamma", "special functions"):
        made |= made_by(programs.gradient(cases.CASES[name]), jnp.ones((4, 3)), at)
    for step, wrapper in [("solve", "cond"), ("noise", "switch")]:
        _, alone, args, _ = whole.build(
            {"seed": 0, "mode": "value", "steps": [[step, 0, [wrapper]]]}
        )
        made |= made_by(alone, *args)
    every = {
        p for module in (lax, lax.linalg) for p in vars(module).values() if isinstance(p, Primitive)
    }
    excused = {name for names in NEVER_MADE.values() for name in names.split()}
    assert not sorted({p.name for p in every - made} - excused)
