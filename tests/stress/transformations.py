"""Ways to wrap a function of one array or block that must not change what it computes."""

import jax
import jax.numpy as jnp
from jax import lax


def _scan(f):
    return lambda x: jax.tree.map(lambda y: y[1], lax.scan(lambda c, _: (c, f(c)), x, length=2)[1])


def _cond(f):
    return lambda x: lax.cond(jnp.ones(()) > 0, f, lambda x: -f(x), x)


def _vmap(f):
    return lambda x: jax.vmap(lambda sign: f(x * sign))(jnp.array([-1, 1], x.dtype))[1]


def _jvp(f):
    """`f(x)`, as the derivative of `t * f(x)` by `t`."""

    def wrapped(x):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return f(x)
        return jax.jvp(lambda x, t: f(x) * t, (x, 0.0), (x, 1.0))[1]

    return wrapped


#: Within a map.
INSIDE = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": _scan,
    "cond": _cond,
    "vmap": _vmap,
    "jvp": _jvp,
}
#: Around a map, of a function of several arrays. Both sides of a comparison get these.
OUTSIDE = {
    "plain": lambda f: f,
    "checkpoint": jax.checkpoint,
    "jvp": lambda f: lambda *args: jax.jvp(f, args, tuple(map(jnp.cos, args)))[1],
    "grad": lambda f: jax.grad(lambda *args: jnp.tanh(f(*args) / 8).sum()),
    "vmap": lambda f: (
        lambda x, *rest: jax.vmap(lambda x: f(x, *rest), -1)(jnp.stack([x, x / 2], -1))
    ),
}
