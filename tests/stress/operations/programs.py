"""Compare one case with one device, on a generated mesh, partition and data.

A recipe is a seed, a case, a mode and the names of some dtypes. One program has them all.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np

import shard
from tests.stress import values
from tests.stress.operations.cases import CASES, EXACT, SMOOTH
from tests.stress.whole.programs import MESHES
from tests.stress.whole.steps import Draw
from tests.support import make_mesh

MODES = "value", "value", "value outside", "vmap outside", "grad inside", "grad outside"
#: JAX names these dtypes, but XLA:CPU cannot move or convert them even on one device.
UNUSABLE = (
    "int1",
    "uint1",
    "int2",
    "uint2",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "bcomplex32",
    "complex32",
)
DTYPES = [dtype.name for dtype in values.EVERY_DTYPE if dtype.name not in UNUSABLE]
DIFFERENTIABLE = ["float32", "bfloat16", "float16", "complex64"]


def dtypes_for(case, mode):
    return ["float32"] if case in SMOOTH else DIFFERENTIABLE if "grad" in mode else DTYPES


def recipe(seed):
    r = random.Random(seed)
    case, mode = r.choice([*CASES]), r.choice(MODES)
    every = dtypes_for(case, mode)
    return {"seed": seed, "case": case, "mode": mode, "dtypes": r.sample(every, min(6, len(every)))}


def simpler(recipe):
    if len(recipe["dtypes"]) > 1:
        yield from (recipe | {"dtypes": [dtype]} for dtype in recipe["dtypes"])


def gradient(f):
    def loss(x, at):
        ys = [y for y in jax.tree.leaves(f(x, at)) if jnp.issubdtype(y.dtype, jnp.inexact)]
        weights = [np.arange(y.size, dtype=np.float32).reshape(y.shape) % 3 - 1 for y in ys]
        return sum(
            ((y.real.astype("float32") * w).sum() for y, w in zip(ys, weights, strict=True)), 0.0
        )

    return jax.grad(loss)


def on_one_device(f, x, at):
    """The result, or `None` if JAX or XLA has no such operation or derivative in this dtype."""
    try:
        return jax.block_until_ready(jax.jit(f)(x, at))
    except (TypeError, ValueError, NotImplementedError, OverflowError, jax.errors.JaxRuntimeError):
        return None


def run(recipe, show=False):
    """Give "passed", or "unsupported" if one device takes none of the dtypes, or raise."""
    with jax.enable_x64(any(map(values.needs_x64, map(jnp.dtype, recipe["dtypes"])))):
        return _run(recipe["seed"], recipe["case"], recipe["mode"], recipe["dtypes"], show)


def _run(seed, case, mode, dtypes, show):
    r, rng, f = Draw(seed), np.random.default_rng(seed), CASES[case]
    r.sizes = r.choice(MESHES)
    mesh, rows = make_mesh(**r.sizes), r.choice([2, 3, 5, 7, 8, 13])
    spec = r.choice([jax.P("i"), jax.P(tuple(r.sizes)), jax.P(*r.sizes)])
    rules, sharding = r.rules((rows, 3), spec), jax.NamedSharding(mesh, spec)
    of_rows, out = sharding.update(spec=jax.P(spec[0])), sharding.update(spec=jax.P())
    # A derivative's rule multiplies by zeros, so where NaN ends up depends on the rule's form.
    share = (
        0 if case in SMOOTH or ("grad" in mode and case not in EXACT) else r.choice([0.05, 0.3, 1])
    )
    data = {
        name: values.special(rng, (rows, 3), jnp.dtype(name), share, case in EXACT)
        for name in dtypes
    }
    at, alone = rng.integers(-1, rows + 1, rows, np.int32), gradient(f) if "grad" in mode else f
    if mode == "vmap outside":
        data, alone = (
            {name: np.stack([x, x[::-1]]) for name, x in data.items()},
            jax.vmap(f, (0, None)),
        )
    expected = {
        name: y for name, x in data.items() if (y := on_one_device(alone, x, at)) is not None
    }
    if not expected:
        return "unsupported"
    data = {name: data[name] for name in expected}

    if show:
        print(data, at, expected, sep="\n", flush=True)

    def each(f, data, at):
        return {name: f(x, at) for name, x in data.items()}

    if "outside" in mode:
        split = shard.jit(
            f, (sharding, of_rows), r.choice([None, out]), splits=(rules, {0: rules[0]})
        )
        split = jax.vmap(split, (0, None)) if mode == "vmap outside" else split
        actual = jax.jit(functools.partial(each, gradient(split) if "grad" in mode else split))(
            data, at
        )
    else:
        placed = shard.put(data, sharding, r.choice([np.nan, np.inf, 5]), splits=rules)
        placed_at = shard.put(at, of_rows, 1, splits={0: rules[0]})
        actual = shard.jit(functools.partial(each, alone), None, r.choice([None, out]))(
            placed, placed_at
        )
    wrong = [
        f"{name}, result {i}: {found}"
        for name in expected
        for i, pair in enumerate(
            zip(*map(jax.tree.leaves, (actual[name], expected[name])), strict=True)
        )
        if (found := values.difference(*pair, exact=case in EXACT and "grad" not in mode))
    ]
    assert not wrong, "\n".join([f"mesh {r.sizes}, {rows} rows, {spec}, {rules}", *wrong])
    return "passed"
