"""Every dtype that JAX has, and data with the special values of each."""

import jax
import jax.numpy as jnp
import numpy as np

from collectives._dtypes import is_complex, is_float

_NAMED = {jnp.dtype(each) for each in vars(jnp).values() if isinstance(each, type(jnp.float32))}
EVERY_DTYPE = sorted(_NAMED, key=lambda dtype: (dtype.itemsize, dtype.name))


def needs_x64(dtype):
    with jax.enable_x64(False):
        return jax.dtypes.canonicalize_dtype(dtype) != dtype


def special(rng, shape, dtype, share=0.15, huge=False):
    """Small whole numbers, whose sums are exact in any order, and a `share` of special values.

    Those are NaN, the infinities and the zeros. With `huge`, they include the dtype's ends.
    """
    dtype = np.dtype(dtype)
    if is_complex(dtype):
        x = np.empty(shape, np.complex128)
        x.real, x.imag = (special(rng, shape, np.float32, share / 2) for _ in "ri")
        return x.astype(dtype)
    x = rng.integers(-3, 4, shape)
    if dtype == np.bool_:
        return x > rng.integers(-4, 4)
    if not is_float(dtype):
        ends = np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
        return np.where(rng.random(shape) < share, rng.choice(ends, shape), x.astype(dtype))
    info = jnp.finfo(dtype)
    odd = [np.nan, -np.nan, np.inf, -np.inf, -0.0, -0.0, 0.0, *[info.min, info.max] * huge]
    x = np.where(rng.random(shape) < share, rng.choice(np.float64(odd), shape), x)
    if not info.min < 0:
        x = np.where(x == 0, 1, np.abs(x))
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def wide(x):
    x = np.asarray(x)
    if is_float(x.dtype) or is_complex(x.dtype):
        return x.astype(np.complex128 if is_complex(x.dtype) else np.float64)
    return x.astype(np.uint64 if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else np.int64)


def difference(got, want, exact):
    """What differs, or `None`. Unless `exact`, floats may differ in rounding and a zero's sign."""
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape} in place of {want.dtype}{want.shape}"
    a, b = wide(got), wide(want)
    if is_complex(want.dtype) and exact:
        a, b = (np.stack([x.real, x.imag], -1) for x in (a, b))
    with np.errstate(all="ignore"):
        same = (a == b) | ((a != a) & (b != b))
        if a.dtype.kind == "f" and exact:
            same &= (np.signbit(a) == np.signbit(b)) | (b != b)
        elif a.dtype.kind in "fc":
            # A complex product of infinities is NaN or infinite by the order of its factors.
            same |= is_complex(want.dtype) & ~np.isfinite(a) & ~np.isfinite(b)
            largest = np.abs(b[np.isfinite(b)]).max(initial=1)
            same |= (
                np.abs(a - b)
                <= min(max(4 * float(jnp.finfo(want.dtype).eps), 1e-4), 0.13) * largest
            )
    if same.all():
        return None
    first = np.argwhere(~same)[0].tolist()
    return f"{(~same).sum()} wrong from {first}: {a[~same][:4]} in place of {b[~same][:4]}"
