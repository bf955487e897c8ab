"""Refusing a new capture that has no room, before HDF5 meets the full disk: it cannot fail cleanly in a header."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvforensics.store import atomic_files

ELSEWHERE = "choose another folder"


@contextlib.contextmanager
def removed_on_failure(folder: Path) -> Iterator[None]:
    """Remove the folder and those of its parents that the block made, if it fails and leaves them empty."""
    missing: list[Path] = []
    with contextlib.suppress(OSError):
        missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        yield
    except BaseException:
        for each in missing:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


def require(folder: Path, size: int) -> None:
    """By writing that many bytes, as quotas and file size limits do not show in the free space."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(size))
    except OSError as error:
        # Whatever else is wrong with the folder is told by those who go on to use it.
        if error.errno in atomic_files.NO_ROOM:
            raise atomic_files.cannot_write(folder, error, ELSEWHERE) from None
