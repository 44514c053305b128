"""Run by each of 3 processes with 2 devices: checkpoints that no process could write alone."""

import errno
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from safetensors import safe_open

import shard
from examples import export_safetensors
from shard import checkpoint
from shard.checkpoint import _chunks, _files
from tests.support import assert_same_bits, normal

root, me = Path(sys.argv[1]), jax.process_index()
mesh, x = jax.make_mesh((3, 2), ("i", "j")), normal(13, 5)
_chunks.CHUNK_BYTES = 48


def put(x, *spec, splits=None):
    return shard.put(x, NamedSharding(mesh, jax.P(*spec)), np.nan, splits=splits)


def layouts(x):
    return [
        put(x, "i", "j", splits={0: shard.Sizes([9, 0, 4])}),
        put(x, ("j", "i"), splits={0: shard.Balanced()}),
        put(x, None, ("i", "j")),
        put(x, "j"),
        put(x),
    ]


def assert_holds(a, x):
    for piece in a.padded.addressable_shards:
        box = a._layout.boxes()[piece.device]
        assert_same_bits(piece.data[tuple(slice(len(r)) for r in box)], x[np.ix_(*box)])


# Any partition restores onto any other, in the background too, while the devices communicate.
saving = checkpoint.save(root / "all", 1, layouts(x), background=True)
assert float(shard.jit(jnp.sum)(put(np.ones(7), "i"))) == 7
saving.wait()
for like in layouts(0 * x):
    for restored in checkpoint.restore(root / "all", [like] * 5):
        assert_holds(restored, x)
assert not [*root.rglob("*fragment*")]
assert_same_bits(ocp.PyTreeCheckpointer().restore(root / "all/1/default")["tree"][1], x)

# Keys, weak types and what every process has whole.
keys = put(jax.random.split(jax.random.key(0), 4), "i")
weak = jax.jit(lambda: jnp.asarray(0.5), out_shardings=NamedSharding(mesh, jax.P()))()
checkpoint.save(root / "kinds", 1, tree := [keys, weak, jnp.arange(3), x, 7])
restored = checkpoint.restore(root / "kinds", tree)
assert_holds(
    shard.jit(jax.random.key_data)(restored[0]),
    np.asarray(jax.random.key_data(jax.random.split(jax.random.key(0), 4))),
)
assert restored[1].weak_type and float(restored[1]) == 0.5 and restored[4] == 7

# A process touches the chunks of its own rows, and no others.
a = put(normal(12, 3), "i")
with mock.patch.object(_files, "write", wraps=_files.write) as write:
    checkpoint.save(root / "own", 1, a)
with mock.patch.object(_files, "read", wraps=_files.read) as read:
    checkpoint.restore(root / "own", a)
for calls in (write.call_args_list, read.call_args_list):
    assert [c.args[1].name for c in calls if c.args[1].name[0].isdigit()] == [f"{me}.0"]

# Damage that only one process reads is an error on all.
if me == 2:
    (root / "own/1/default/tree/2.0").write_bytes(bytes(48))
with pytest.raises(ValueError, match="tree is damaged"):
    checkpoint.restore(root / "own", a)

# What differs between processes is refused on all of them, before anything is written.
last = me == 2


def drifted(a):
    """`a`, with the copies on the last process changed behind JAX's back."""
    pieces = [piece.data + last for piece in a.padded.addressable_shards]
    data = jax.make_array_from_single_device_arrays(a.padded.shape, a.padded.sharding, pieces)
    return shard.Array(data, a._layout)


for leaf in (int(last), x + last, jnp.asarray(x + last), drifted(put(x)), drifted(put(x, "j"))):
    with pytest.raises(ValueError, match=r"tree\['odd'\] differs between processes 0 and 2"):
        checkpoint.save(root / "never", 1, {"odd": leaf})
for leaf in (np.zeros(1 + last), 1.0 if last else 1, None if last else 1, "text" if last else 1):
    with pytest.raises((TypeError, ValueError), match=r"tree\['odd'\]"):
        checkpoint.save(root / "never", 1, {"odd": leaf})
with pytest.raises(ValueError, match="step is 0 on process 0, but 1 on process 1"):
    checkpoint.save(root / "never", me, 1)
with pytest.raises(ValueError, match="directory is"):
    checkpoint.save(root / "never" / str(me), 1, 1)
assert not (root / "never").exists()

# One process's full disk is an error on all, and leaves the earlier step as the latest.
full = OSError(errno.ENOSPC, "No space left on device")
with mock.patch.object(os, "fsync", side_effect=full if last else None):
    with pytest.raises(OSError, match="No space left"):
        checkpoint.save(root / "all", 2, a)
    with pytest.raises(OSError, match="No space left"):
        checkpoint.save(root / "all", 2, a, background=True).wait()
assert checkpoint.latest_step(root / "all") == 1

# Old steps go on request, and a step before the newest is refused on all.
for step in (1, 2, 3):
    checkpoint.save(root / "kept", step, a, keep=2)
assert checkpoint.steps(root / "kept") == [2, 3]
with pytest.raises(ValueError, match="the steps 2, 3"):
    checkpoint.save(root / "kept", 1, a)

# An export gives each process one file at a time.
half = x.astype(jnp.bfloat16)
checkpoint.save(root / "model", 1, {"params": [*layouts(x), {"b": put(half, "i")}], "adam": keys})
with mock.patch.object(export_safetensors, "save_file", wraps=export_safetensors.save_file) as spy:
    export_safetensors.export(root / "model", root / "out", "['params']", file_bytes=400)
assert [sorted(call.args[0]) for call in spy.call_args_list] == [
    [["0"], ["3"]],
    [["1"], ["4", "5.b"]],
    [["2"]],
][me]
index = json.loads((root / "out/model.safetensors.index.json").read_text())["weight_map"]
for name, expected in (dict.fromkeys("01234", x) | {"5.b": half}).items():
    with safe_open(root / "out" / index[name], "numpy") as file:
        assert_same_bits(file.get_tensor(name), expected)

# Nobody waits for this one.
checkpoint.save(root / "last", 1, layouts(x)[1], background=True)
