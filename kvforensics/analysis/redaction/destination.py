"""Checking the folder for a copy, and writing the copy there completely or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import atomic_files, listing, manifest


def _unwritable(folder: Path, error: Exception) -> BadInput:
    return atomic_files.cannot_write(folder, error, "choose another folder")


def require_empty_folder(folder: Path, originals: Iterable[Path]) -> None:
    """The folder will be handed over as it is, so it may hold nothing else."""
    evidence = {path.resolve() for path in originals}
    try:
        for outer in folder.resolve().parents:
            if outer.is_dir() and (outer in evidence or (outer / manifest.NAME).exists()):
                raise BadInput(f"{folder} is inside the capture {outer}, which is evidence; choose a folder outside it")
        if os.path.lexists(folder) and not folder.is_dir():
            raise BadInput(f"{folder} is a file; name a folder for the copy")
        if folder.is_dir() and any(folder.iterdir()):
            raise BadInput(f"{folder} is not empty, and nothing is ever overwritten; choose a new folder")
    except OSError as error:
        raise _unwritable(folder, error) from None


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A private folder for the segments. If all goes well they get a manifest, and move to `folder`."""
    try:
        # An existing folder is not replaced: it may be a mount, or the working directory.
        exists = folder.is_dir()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder if exists else folder.parent) as scratch:
            draft = Path(scratch) / "partial"
            draft.mkdir(mode=0o700)
            yield draft
            manifest.write(draft)
            if exists:
                _move_all([*listing.evidence_files(draft), draft / manifest.NAME], folder)
            else:
                draft.rename(folder)
    except (OSError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not atomic_files.errno_of(error):
            raise
        raise _unwritable(folder, error) from None


def _move_all(files: list[Path], folder: Path) -> None:
    """Move all files or none, since a few segments without their manifest would pass for a whole capture."""
    try:
        for file in files:
            file.rename(folder / file.name)
    except BaseException:
        for file in files:
            (folder / file.name).unlink(missing_ok=True)
        raise
