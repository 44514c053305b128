"""The reference's values and gradients, each with the error that rounding can explain."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shard._reduce import wide
from shard.testing._run import is_float, pull_back

#: How often the reference runs again, on arguments that are one rounding away.
_NUDGES = 4


@dataclasses.dataclass(frozen=True)
class Expected:
    #: Such as "The result" or "The gradient of args[0]".
    name: str
    value: np.ndarray
    tolerance: float

    def differs(self, actual: np.ndarray, expected: np.ndarray | None = None) -> np.ndarray:
        expected = self.value if expected is None else expected
        with np.errstate(invalid="ignore"):
            return ~np.isclose(exact(actual), exact(expected), 0, self.tolerance, equal_nan=True)

    def matches(self, actual: np.ndarray, expected: np.ndarray | None = None) -> bool:
        return not self.differs(actual, expected).any()


class Reference:
    def __init__(
        self, f: Callable[..., Any], args: Any, gradients: bool, tolerance: float | None
    ) -> None:
        rng, compiled = np.random.default_rng(0), jax.jit(f)
        self.tree: Any
        results, self.tree = jax.tree.flatten_with_path(jax.device_get(compiled(*args)))
        if not results:
            raise ValueError("shard.testing.check: reference_fn returns no array.\nReturn one.")
        arrays = [*jax.tree.leaves(args), *(y for _, y in results)]
        self._tolerance, self._terms = tolerance, max(x.size for x in arrays)
        floats = [x.dtype for x in arrays if is_float(x)] or [np.dtype(np.float32)]
        self._dtype = max(floats, key=lambda dtype: float(jnp.finfo(dtype).eps))
        self._runs = [args] + [
            jax.tree.map(functools.partial(_nudge, rng), args) for _ in range(_NUDGES)
        ]

        names = [f"The result{jax.tree_util.keystr(path)}" for path, _ in results]
        self.values = self._expect(names, lambda args: jax.tree.leaves(compiled(*args)))
        self.cotangents = [
            rng.standard_normal(y.shape).astype(y.dtype) if is_float(y) else None
            for _, y in results
        ]
        self.gradients: list[Any] = []
        if gradients and any(ct is not None for ct in self.cotangents):
            paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(args)]
            backward = jax.jit(functools.partial(pull_back, f, cotangents=self.cotangents))
            self.gradients = self._expect([f"The gradient of args{p}" for p in paths], backward)

    def _expect(self, names: list[str], f: Callable[[Any], Any]) -> list[Any]:
        runs = zip(*(jax.device_get(f(args)) for args in self._runs), strict=True)
        return [
            None if value is None else Expected(name, value, self._allowance(value, nudged))
            for name, (value, *nudged) in zip(names, runs, strict=True)
        ]

    def _allowance(self, value: np.ndarray, nudged: list[np.ndarray]) -> float:
        """A few roundings of the result and of the arguments, and more for long sums."""
        if not is_float(value):
            return 0.0
        if self._tolerance is not None:
            return self._tolerance * _largest(exact(value))
        eps, eps_of_sums = (float(jnp.finfo(d).eps) for d in (self._dtype, wide(self._dtype)))
        with np.errstate(invalid="ignore"):
            noise = max(_largest(exact(other) - exact(value)) for other in nudged)
        roundings = 2 + (8 + math.sqrt(self._terms)) * eps_of_sums / eps
        return roundings * (noise + eps * _largest(exact(value)))


def exact(x: np.ndarray) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _nudge(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """Equal elements stay equal, so that ties do."""
    if not is_float(x):
        return x
    values, places = np.unique(exact(x), return_inverse=True)
    factors = 1 + float(jnp.finfo(x.dtype).eps) * rng.uniform(-1, 1, len(values))
    return np.asarray((values * factors)[places]).reshape(x.shape).astype(x.dtype)
