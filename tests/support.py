"""What the tests of both packages share."""

import math
import re
from collections import Counter

import jax
import numpy as np

from collectives.testing import make_mesh as make_mesh


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, tolerance=2e-5):
    """Equal in structure, shape and dtype, and in value to f32 rounding."""

    def check(actual, expected):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), tolerance, tolerance)

    jax.tree.map(check, actual, expected)


def assert_same_bits(actual, expected):
    actual, expected = np.ascontiguousarray(actual), np.ascontiguousarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def instructions(lowered):
    """The (opcode, result type) of each instruction in the optimised program."""
    found = re.findall(r"^\s+(?:ROOT )?\S+ = (.+?) ([a-z-]+)\(", lowered.compile().as_text(), re.M)
    return [(opcode, result) for result, opcode in found]


def communication(lowered):
    """How many of each collective the optimised program has."""
    prefixes = ("all-", "reduce-scatter", "collective-")
    return Counter(op for op, _ in instructions(lowered) if op.startswith(prefixes))


def largest_buffer(program):
    """The most elements in any value that one device computes, given `instructions`."""
    shapes = [shape for _, result in program for shape in re.findall(r"\[([\d,]+)\]", result)]
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)
