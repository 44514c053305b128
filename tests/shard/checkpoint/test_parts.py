"""Listing the leaves of a step, and restoring some of them."""

import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from shard import checkpoint
from tests.shard.checkpoint.trees import assert_identical, bits, blank, mixed
from tests.support import assert_same_bits

EACH_FORMAT = pytest.mark.parametrize(
    "directory", [Path(__file__).parent / f"format_{n}" for n in (1, 2)], ids=["1", "2"]
)


def test_describe_gives_each_leaf_at_its_true_shape(tmp_path):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    checkpoint.save(tmp_path, 1, tree := mixed() | {"keys": keys, "numbers": None})
    checkpoint.save(tmp_path, 2, {"n": 7})
    assert checkpoint.describe(tmp_path, 1) == {
        "tree" + jax.tree_util.keystr(path): jax.ShapeDtypeStruct(x.shape, x.dtype)
        for path, x in jax.tree.leaves_with_path(tree)
    }
    assert checkpoint.describe(tmp_path) == {"tree['n']": jax.ShapeDtypeStruct((), np.int64)}
    with pytest.raises(FileNotFoundError, match=r"describe: .* step=3"):
        checkpoint.describe(tmp_path, 3)


@EACH_FORMAT
def test_what_describe_gives_can_be_restored(directory):
    leaves = checkpoint.restore(directory, checkpoint.describe(directory))
    assert len(leaves) == len(jax.tree.leaves(mixed()))
    for key in ("split", "empty"):
        assert_same_bits(leaves[f"tree['{key}']"], bits(mixed()[key]))


@EACH_FORMAT
def test_a_part_of_the_tree_is_restored_only_on_request(directory):
    part = {key: mixed()[key] for key in ("split", "adam")}
    assert_identical(checkpoint.restore(directory, blank(part), partial=True), part)
    with pytest.raises(ValueError, match=r"lacks tree\['empty'\].*\n.*partial=True"):
        checkpoint.restore(directory, part)
    with pytest.raises(ValueError, match=r"has tree\['typo'\]"):
        checkpoint.restore(directory, part | {"typo": 0}, partial=True)


def test_the_files_of_other_leaves_are_not_read(tmp_path):
    checkpoint.save(tmp_path, 1, {"weights": 1, "optimizer": 2})
    shutil.rmtree(tmp_path / "1/default/tree.optimizer")
    assert checkpoint.restore(tmp_path, {"weights": 0}, partial=True) == {"weights": 1}


def test_a_plain_checkpoint_whose_only_key_is_tree_is_not_taken_for_format_1(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "run", {"tree": {"a": 1, "b": "text"}})
    assert checkpoint.restore(tmp_path / "run", {"tree": {"a": 0}}, partial=True) == {
        "tree": {"a": 1}
    }
    described = checkpoint.describe(tmp_path / "run")
    assert [*checkpoint.restore(tmp_path / "run", described).values()] == [1, "text"]
