"""Collective x context x (value, gradient), against the oracle."""

import jax
import numpy as np
import pytest

import collectives
from tests.collectives.contexts import CONTEXTS, calls
from tests.support import assert_close, normal

CASES = [
    pytest.param(context, call, id=f"{where}{'-groups' * grouped}-{what}")
    for where, context in CONTEXTS.items()
    for grouped in (False, True)
    for what, call in calls(context.size, grouped).items()
]


@pytest.mark.whole
@pytest.mark.parametrize(("context", "call"), CASES)
def test_value_and_gradient_equal_the_oracle(context, call):
    x = normal(context.size, *call.shape)
    expected = call.oracle(x)
    cotangent = normal(*expected.shape, seed=1)
    f = context.map(call.ours(context.axes))

    def both(x):
        gradient = jax.grad(lambda x: (f(x) * cotangent).sum())
        return f(x), gradient(x)

    value, gradient = jax.block_until_ready((jax.jit(both) if context.jit else both)(x))
    assert_close(value, expected)
    assert_close(gradient, call.oracle_vjp(x, cotangent))


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_ranks_are_row_major_in_the_order_given(context):
    def body(_):
        assert collectives.axis_size(context.axes) == context.size
        return collectives.axis_index(context.axes)

    assert_close(context.map(body)(normal(context.size)), np.arange(context.size, dtype=np.int32))
