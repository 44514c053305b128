"""Export the arrays of a checkpoint as safetensors files, on one process or on several.

python examples/export_safetensors.py RUN OUTPUT --under "['params']"

The processes take the files in turn, and each holds one file's arrays at a time. In a run on
several processes, call `export` on all of them.
"""

import argparse
import json
import math
import re
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from safetensors.numpy import save_file

from shard import checkpoint


def export(run, output, under="", step=None, file_bytes=2**30):
    """Write the leaves below the key path `under` to the new or empty folder `output`.

    A file holds at most `file_bytes`, unless one array is larger. The files and their index are
    named as on the Hugging Face Hub, and the index comes last, so a folder that has it is whole.
    """
    output, me, processes = Path(output), jax.process_index(), jax.process_count()
    if step is None and (step := checkpoint.latest_step(run)) is not None:
        step = int(multihost_utils.broadcast_one_to_all(np.int32(step)))
    leaves = checkpoint.describe(run, step)
    names = tensor_names(leaves, "tree" + under)
    files = pack({leaf: leaves[leaf] for leaf in names}, file_bytes)
    if output.exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} is not empty. Pass a new folder.")
    multihost_utils.sync_global_devices("export: checked")
    output.mkdir(parents=True, exist_ok=True)

    def write(turn):
        # With NumPy arrays in `like`, a process reads those leaves whole, and no others.
        own = files[turn[me]] if me < len(turn) else []
        like = {n: np.broadcast_to(np.zeros((), leaves[n].dtype), leaves[n].shape) for n in own}
        arrays = checkpoint.restore(run, like, step, partial=True)
        if own:
            save_file({names[leaf]: x for leaf, x in arrays.items()}, output / turn[me])

    for first in range(0, len(files), processes):
        write([*files][first : first + processes])
    multihost_utils.sync_global_devices("export: written")
    if me == 0:
        index = {
            "metadata": {"total_size": sum(size(leaves[leaf]) for leaf in names)},
            "weight_map": {names[leaf]: file for file, own in files.items() for leaf in own},
        }
        (output / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    multihost_utils.sync_global_devices("export: indexed")


def tensor_names(leaves, root):
    """The name of each leaf below `root`: "tree['params']['a'][0]" becomes "a.0"."""
    names = {
        leaf: ".".join(re.findall(r"[^][.']+", leaf.removeprefix(root))) or "value"
        for leaf in leaves
        if re.match(re.escape(root) + r"($|[.[])", leaf)
    }
    if not names:
        raise ValueError(f"No leaf is under {root}. The first leaves are {[*leaves][:3]}.")
    if len(set(names.values())) < len(names):
        raise ValueError("Two leaves have the same keys once they are joined with dots.")
    for leaf in names:
        if not isinstance(leaves[leaf].dtype, np.dtype):
            raise ValueError(f"{leaf} is a random key, which safetensors lacks. Export a subtree.")
    return names


def pack(leaves, file_bytes):
    """The leaves of each file, by its name."""
    groups, room = [], 0
    for leaf, array in leaves.items():
        if not groups or size(array) > room:
            groups.append([])
            room = file_bytes
        groups[-1].append(leaf)
        room -= size(array)
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": g for i, g in enumerate(groups, 1)}


def size(array):
    return math.prod(array.shape) * array.dtype.itemsize


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the directory that holds the steps")
    parser.add_argument("output", help="a new or empty folder")
    parser.add_argument("--under", default="", help="a key path, such as \"['params']\"")
    parser.add_argument("--step", type=int, help="default: the latest")
    try:
        export(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
