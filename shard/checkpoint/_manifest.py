"""The manifest of format 2: each leaf's place and type, and the checksum of every other file."""

import functools
import hashlib
import json
import zlib
from typing import Any

import numpy as np

from shard._layout.layout import Box
from shard.checkpoint import _files, _for_orbax, _leaves
from shard.checkpoint._chunks import Grid
from shard.checkpoint._paths import Path

FILE = "manifest.json"
FORMAT = 2
_WHAT = "the manifest"


def write(folder: Path, leaves: list[dict[str, Any]], metadata: dict[str, bytes]) -> None:
    """Write the manifest, and Orbax's `metadata` but for the seals, which the commit writes."""
    checksums = {file: zlib.crc32(data) for file, data in metadata.items()}
    contents = {"format": FORMAT, "leaves": leaves, "checksums": checksums}
    _files.write(_WHAT, folder / FILE, _sealed(contents))
    for file, data in metadata.items():
        if file not in _for_orbax.SEALS:
            _files.write("Orbax's metadata", folder / file, data)


def is_in(folder: Path) -> bool:
    """Whether `folder` has a manifest of ours, and not some other program's file of that name."""
    if not (folder / FILE).exists():
        return False
    with (folder / FILE).open("rb") as file:
        return file.read(64).startswith(f'{{"format": {FORMAT}, "leaves": '.encode())


def _sealed(contents: dict[str, Any]) -> bytes:
    digest = hashlib.sha256(json.dumps(contents).encode()).hexdigest()
    return json.dumps(contents | {"sha256": digest}).encode()


def read(folder: Path) -> dict[tuple[str, ...], _leaves.Saved]:
    """The leaves of the step in `folder`, by address."""
    data = _files.read(_WHAT, folder / FILE)
    try:
        contents = {key: value for key, value in json.loads(data).items() if key != "sha256"}
    except (ValueError, AttributeError):
        raise _files.damaged(_WHAT, f"{folder / FILE} is not a JSON object") from None
    if isinstance(version := contents.get("format"), int) and version > FORMAT:
        raise ValueError(
            f"shard.checkpoint.restore: {folder / FILE} says format {version}, and this version "
            f"reads up to {FORMAT}.\nUpgrade this package."
        )
    if _sealed(contents) != data:
        raise _files.damaged(_WHAT, f"{folder / FILE} does not match its checksum")
    for file, checksum in contents["checksums"].items():
        _files.read("Orbax's metadata", folder / file, checksum)
    return {tuple(entry["address"]): _saved(folder, entry) for entry in contents["leaves"]}


def _saved(folder: Path, entry: dict[str, Any]) -> _leaves.Saved:
    name, checksums, shape = entry["name"], entry["checksums"], entry["shape"]
    grid = Grid(name, folder / entry["folder"], np.dtype(entry["dtype"]), shape, entry["chunks"])

    @functools.cache
    def check_header() -> None:
        _files.read(name, grid.folder / ".zarray", checksums[".zarray"])

    def read_box(box: Box) -> np.ndarray:
        check_header()
        return grid.read(checksums, box)

    def number() -> _leaves.Number:
        return _leaves.decode_number(read_box(_leaves.whole(shape)))

    value = number if entry["python"] else None
    return _leaves.Saved(name, entry["type"], read_box, value, entry["weak"])
