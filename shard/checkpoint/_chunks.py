"""An array as a folder of equal chunks, which is Zarr's layout, written by many processes.

Uneven pieces do not line up with equal chunks. Where no process holds all of a chunk, the holders
write their parts as fragments, and one of them then joins those.

TensorStore can write Zarr too, and is not used for it. It gives no checksum of each file, which
format 2 records. It cannot reach az://. And where processes share a chunk, it relies on file locks
that many cluster file systems do not honour between hosts.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np

from shard._layout.layout import Box, overlap
from shard.checkpoint import _files, _paths
from shard.checkpoint._leaves import part_of
from shard.checkpoint._paths import Path
from shard.checkpoint._pieces import Holders

#: The most bytes in a chunk. A reader takes whole chunks, since each has one checksum.
CHUNK_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True)
class Grid:
    """How the leaf `name` is cut into the files of `folder`."""

    name: str
    folder: Path
    dtype: np.dtype
    shape: Sequence[int]
    chunk_shape: Sequence[int]

    @classmethod
    def fitted(
        cls, name: str, folder: Path, dtype: np.dtype, shape: Sequence[int], holders: Holders
    ) -> Self:
        """Chunks the size of the largest piece, halved until they are small enough."""
        chunk = [max((len(box[d]) for box in holders), default=1) for d in range(len(shape))]
        if len(set(map(tuple, holders.values()))) == 1:
            chunk = list(shape)  # No process needs another's help, so take fewer, larger files.
        while math.prod(chunk) * dtype.itemsize > CHUNK_BYTES:
            longest = chunk.index(max(chunk))
            chunk[longest] -= chunk[longest] // 2
        return cls(name, folder, dtype, shape, chunk)

    def chunks_in(self, box: Box) -> Iterator[tuple[str, Box]]:
        """The file name and the extent of each chunk that has part of `box`, which is not empty.

        The last chunk along a dimension may reach beyond the array.
        """
        sizes = self.chunk_shape
        spans = [range(r.start // n, -(-r.stop // n)) for r, n in zip(box, sizes, strict=True)]
        for index in itertools.product(*spans):
            extent = tuple(range(i * n, (i + 1) * n) for i, n in zip(index, sizes, strict=True))
            yield ".".join(map(str, index)) or "0", extent

    def read(self, checksums: dict[str, int], box: Box) -> np.ndarray:
        result = np.empty([len(r) for r in box], self.dtype)

        def read_chunk(chunk: tuple[str, Box]) -> None:
            file, extent = chunk
            data = _files.read(self.name, self.folder / file, checksums[file])
            _copy(_view(data, self.dtype, extent), extent, result, box)

        if result.size:
            _files.in_threads(read_chunk, self.chunks_in(box))
        return result


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One file to write, and who supplies each piece that it overlaps."""

    grid: Grid
    file: str
    extent: Box
    suppliers: dict[Box, int]
    #: The pieces that this process holds.
    pieces: dict[Box, np.ndarray]

    @property
    def writer(self) -> int:
        return next(iter(self.suppliers.values()))

    def _fragments(self) -> dict[Box, Path]:
        return {
            box: self.grid.folder / f"{self.file}.fragment{i}"
            for i, (box, process) in enumerate(self.suppliers.items())
            if process != self.writer
        }

    def write_fragments(self) -> dict[str, int]:
        """Write what this process owes the chunk's writer. Returns the checksums, by path."""
        checksums = {}
        for box, path in self._fragments().items():
            if self.suppliers[box] == jax.process_index():
                part = part_of(self.pieces[box], overlap(box, self.extent), box)
                checksums[str(path)] = _files.write(self.grid.name, path, part.tobytes())
        return checksums

    def write(self, fragment_checksums: dict[str, int]) -> int:
        """Returns the checksum."""
        grid, fragments = self.grid, self._fragments()
        chunk = np.zeros(grid.chunk_shape, grid.dtype)
        for box in self.suppliers:
            if path := fragments.get(box):
                part = overlap(box, self.extent)
                data = _files.read(grid.name, path, fragment_checksums[str(path)])
                _copy(_view(data, grid.dtype, part), part, chunk, self.extent)
                _paths.remove(path)
            else:
                _copy(self.pieces[box], box, chunk, self.extent)
        return _files.write(grid.name, grid.folder / self.file, chunk.ravel().view(np.uint8).data)


def own_chunks(
    grid: Grid, holders: Holders, pieces: dict[Box, np.ndarray], turn: int
) -> list[Chunk]:
    """The chunks to which this process supplies something. Replicas take turns, from `turn` on."""
    overlapping = collections.defaultdict(list)
    for box in holders:
        for chunk in grid.chunks_in(box):
            overlapping[chunk].append(box)
    chunks = []
    for i, ((file, extent), boxes) in enumerate(overlapping.items(), turn):
        suppliers = {box: holders[box][i % len(holders[box])] for box in boxes}
        if jax.process_index() in suppliers.values():
            chunks.append(Chunk(grid, file, extent, suppliers, pieces))
    return chunks


def _view(data: bytes, dtype: np.dtype, box: Box) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape([len(r) for r in box])


def _copy(source: np.ndarray, source_box: Box, target: np.ndarray, target_box: Box) -> None:
    part = overlap(source_box, target_box)
    np.copyto(part_of(target, part, target_box), part_of(source, part, source_box))
