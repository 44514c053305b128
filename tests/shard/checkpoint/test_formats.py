"""Orbax reads what we write, and we read what Orbax and format 1 wrote."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import shard
from shard import checkpoint
from tests.shard.checkpoint.trees import assert_identical, bits, blank, mixed, weights
from tests.shard.helpers import rows
from tests.support import assert_same_bits, normal

FORMAT_1 = Path(__file__).parent / "format_1"


def test_format_1_opens_whole_beside_format_2(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    assert_identical(checkpoint.restore(tmp_path, blank(mixed())), mixed())
    with pytest.raises(FileExistsError):
        checkpoint.save(tmp_path, 3, 0)
    checkpoint.save(tmp_path, 4, weights())
    assert_identical(checkpoint.restore(tmp_path, weights(0)), weights())
    assert_identical(checkpoint.restore(tmp_path, blank(mixed()), 3), mixed())


def test_format_2_opens_whole_as_it_was_released(tmp_path):
    shutil.copytree(FORMAT_1.with_name("format_2"), tmp_path, dirs_exist_ok=True)
    assert_identical(checkpoint.restore(tmp_path, blank(mixed())), mixed())
    checkpoint.save(tmp_path, 5, mixed())
    for file in (tmp_path / "4").rglob("*"):
        new = tmp_path / "5" / file.relative_to(tmp_path / "4")
        assert new.is_dir() if file.is_dir() else new.read_bytes() == file.read_bytes()


def test_format_1_gives_numbers_for_their_abstract_values():
    like = mixed() | {"numbers": jax.eval_shape(lambda: (0, 0.0, False, 0j, 0.0))}
    assert checkpoint.restore(FORMAT_1, like)["numbers"] == (7, 0.1, True, 1j, 0.5)


def test_format_1_refuses_a_like_that_differs():
    with pytest.raises(ValueError, match=r"lacks tree\['split'\]"):
        checkpoint.restore(FORMAT_1, mixed() | {"split": None})
    with pytest.raises(ValueError, match=r"\['empty'\] was saved as int8\[0, 2\]"):
        checkpoint.restore(FORMAT_1, mixed() | {"empty": np.zeros((0, 3), np.int8)})


def test_two_leaves_that_orbax_gave_one_name_are_not_returned(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "3/default/_METADATA"
    file.write_text(file.read_text().replace('"key": "split"', '"key": "numbers.0"'))
    with pytest.raises(ValueError, match=r"also written as 'tree\.numbers\.0'"):
        checkpoint.restore(tmp_path, mixed())


def test_orbax_alone_reads_the_tree_at_its_true_shapes(tmp_path):
    checkpoint.save(tmp_path, 5, tree := mixed())
    with ocp.CheckpointManager(tmp_path) as manager:
        managed = manager.restore(manager.latest_step())
    for read in (managed, ocp.PyTreeCheckpointer().restore(tmp_path / "5/default")):
        assert_same_bits(read["tree"]["split"], tree["split"])
        assert_same_bits(read["tree"]["adam"][0]["mu"]["layer/half"], np.zeros(3, jnp.bfloat16))
        assert_same_bits(read["tree"]["nested"][3]["4"], bits(tree["nested"][3][4]))
        assert_same_bits(read["tree"]["empty"], tree["empty"])
        assert read["tree"]["numbers"] == [7, 0.1, True, 1j, 0.5]


def test_orbax_alone_reads_a_list_where_it_cannot_name_the_leaves(tmp_path):
    odd = np.arange(3).astype(jnp.uint4)
    checkpoint.save(tmp_path, 0, {"a": {"b": normal(2)}, "a.b": odd})
    first, second = ocp.PyTreeCheckpointer().restore(tmp_path / "0/default")["tree"]
    assert_same_bits(first, normal(2))
    assert_same_bits(second, np.uint8([0, 1, 2]))


def plain():
    return {
        "w": jax.device_put(normal(8, 3), rows(4)),
        "more": [jax.random.key(1, impl="rbg"), np.arange(3.0), 7, None, jnp.zeros(2, "bfloat16")],
    }


def by_standard_checkpointer(directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, plain())


def by_zarr3(directory):
    ocp.PyTreeCheckpointer(use_ocdbt=False, use_zarr3=True).save(directory, plain())


def by_manager(directory):
    with ocp.CheckpointManager(directory) as manager:
        manager.save(3, args=ocp.args.StandardSave(plain()))


def by_manager_with_items(directory):
    options = ocp.CheckpointManagerOptions(step_format_fixed_length=4)
    items = {"state": ocp.args.StandardSave(plain()), "config": ocp.args.JsonSave({})}
    with ocp.CheckpointManager(directory, options=options) as manager:
        manager.save(3, args=ocp.args.Composite(**items))


@pytest.mark.parametrize(
    "write", [by_standard_checkpointer, by_zarr3, by_manager, by_manager_with_items]
)
def test_a_plain_orbax_checkpoint_restores_onto_uneven_pieces(tmp_path, write):
    write(directory := tmp_path / "run")
    assert_identical(checkpoint.restore(directory, blank(plain())), plain())
    wanted = plain() | {"w": shard.put(normal(8, 3), rows(5))}
    assert_identical(checkpoint.restore(directory, blank(wanted)), wanted)
    wanted["more"][0] = jax.random.key(1, impl="unsafe_rbg")
    with pytest.raises(ValueError, match=r"\['more'\]\[0\] was saved as key<rbg>"):
        checkpoint.restore(directory, wanted)


def test_a_chunk_missing_from_a_plain_checkpoint_is_not_read_as_zeros(tmp_path):
    by_zarr3(tmp_path / "run")
    (tmp_path / "run/w/c/1/0").unlink()
    with pytest.raises(ValueError, match=r"\['w'\] is damaged"):
        checkpoint.restore(tmp_path / "run", plain())
