"""How a step appears all at once, and how old ones go, wherever a kill or a power cut may fall.

A folder is hidden by the file `unfinished` from before its first change until after its last. So a
commit is the removal of one file, which is atomic on a disk, on a mount and in a bucket.
"""

import contextlib
import dataclasses
import os
import pathlib
import re
import shutil

from shard.checkpoint import _files, _for_orbax, _manifest, _paths, _steps
from shard.checkpoint._paths import Path
from shard.checkpoint._pieces import CALLER
from shard.checkpoint._steps import UNFINISHED

#: Orbax, too, passes over a folder that has this in its name.
_DRAFT_SUFFIX = ".orbax-checkpoint-tmp-"
_DRAFT_NAME = re.compile(rf"([0-9]+){re.escape(_DRAFT_SUFFIX)}[0-9a-f]{{8}}")
#: All that a save puts in a step's folder, in the order of deletion.
_OUR_NAMES = (_for_orbax.SEAL, _for_orbax.STEP_METADATA, _for_orbax.ITEM, _manifest.FILE)


@dataclasses.dataclass(frozen=True)
class Draft:
    """A step that is being written."""

    directory: Path
    step: int
    #: Eight hexadecimal digits that tell this save from another job's save of the same step.
    token: str

    @property
    def final(self) -> Path:
        return self.directory / str(self.step)

    @property
    def folder(self) -> Path:
        """Where the files go. A bucket renames by copying, so there they go in place."""
        if _paths.scheme(self.directory):
            return self.final
        return self.directory / f"{self.step}{_DRAFT_SUFFIX}{self.token}"

    def begin(self) -> None:
        _steps.check_is_newest(CALLER, self.directory, self.step)
        if UNFINISHED in _paths.names_in(self.final):
            _delete(self.final)
        self._claim(self.folder)

    def commit(self) -> None:
        _steps.check_is_newest(CALLER, self.directory, self.step)
        if self.folder != self.final:
            self._move_into_place()
        self._check_claim()
        # These come after the move, because a mount may rename a folder one file at a time.
        for seal in _for_orbax.SEALS:
            _paths.write(self.final / seal, _for_orbax.SEAL_TEXT)
            _paths.flush((self.final / seal).parent)
        self._check_claim()
        _paths.remove(self.final / UNFINISHED)
        _paths.flush(self.final)

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # The error to report is the one that ended the save.
            if self.folder != self.final:
                _paths.remove(self.folder)
            if self._holds_claim():
                _delete(self.final)

    def _move_into_place(self) -> None:
        draft, final = pathlib.Path(self.folder), pathlib.Path(self.final)
        _flush_all(draft)
        try:
            draft.rename(final)
        except OSError:  # The mount cannot rename folders, or `final` holds some files.
            _steps.check_is_newest(CALLER, self.directory, self.step)
            if UNFINISHED in _paths.names_in(final):
                self._check_claim()
            else:
                self._claim(final)
            for file in [p for p in draft.rglob("*") if p.is_file() and p != draft / UNFINISHED]:
                target = final / file.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, target, copy_function=_copy_file)
            _flush_all(final)
        _paths.flush(self.directory)

    def _claim(self, folder: Path) -> None:
        _paths.make_folder(folder)
        _paths.write(folder / UNFINISHED, self.token.encode())
        _paths.flush(folder)

    def _holds_claim(self) -> bool:
        is_hidden = UNFINISHED in _paths.names_in(self.final)
        return is_hidden and (self.final / UNFINISHED).read_bytes() == self.token.encode()

    def _check_claim(self) -> None:
        if not self._holds_claim():
            raise FileExistsError(
                f"{CALLER}: another job is already saving step={self.step} in {self.directory}.\n"
                "Give each job its own directory."
            )


def _flush_all(folder: pathlib.Path) -> None:
    _files.in_threads(_paths.flush, [pathlib.Path(path) for path, _, _ in os.walk(folder)])


def _copy_file(source: str, target: str) -> None:
    _paths.write(pathlib.Path(target), pathlib.Path(source).read_bytes())


def tidy(directory: Path, step: int, keep: int | None) -> list[str]:
    """With `step` committed, delete what killed saves left, and all but the newest `keep` steps.

    The result has the error of each folder that could not be deleted.
    """
    errors = []
    names = map(_DRAFT_NAME.fullmatch, _paths.names_in(directory))
    drafts = [directory / name[0] for name in names if name and int(name[1]) <= step]
    for folder in (*drafts, *_unwanted_steps(directory, step, keep)):
        try:
            (_paths.remove if folder in drafts else _delete)(folder)
        except OSError as error:
            errors.append(f"{folder}: {error}")
    return errors


def _unwanted_steps(directory: Path, step: int, keep: int | None) -> list[Path]:
    if keep is None:
        return []
    kept, unwanted = 1, []
    for number, folder in _steps.numbered_folders(directory):
        if number >= step:
            continue
        is_committed = _steps.is_committed(folder)
        if is_committed and kept < keep:
            kept += 1
        elif not _paths.is_link(folder) and (
            _manifest.is_in(folder) if is_committed else (folder / UNFINISHED).exists()
        ):
            unwanted.append(folder)
    return unwanted


def _delete(folder: Path) -> None:
    """Delete what a save wrote in `folder`. Files that others put there stay."""
    _paths.write(folder / UNFINISHED, b"")
    _paths.flush(folder)
    for name in _OUR_NAMES:
        _paths.remove(folder / name)
    _paths.flush(folder)
    _paths.remove(folder / UNFINISHED)
    if not _paths.names_in(folder) and not _paths.is_link(folder):
        _paths.remove(folder)
