"""Refuses a new capture on a full disk up front, because HDF5 cannot fail cleanly while it writes a header."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvforensics.store import atomic_files

ADVICE = "choose another folder"


@contextlib.contextmanager
def removed_on_failure(folder: Path) -> Iterator[None]:
    """If the block raises, remove the folder and its parents, as far as the block created them and they are empty."""
    missing: list[Path] = []
    with contextlib.suppress(OSError):
        missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def require(folder: Path, size: int) -> None:
    """Test by writing `size` bytes, as quotas and file size limits do not show in the free space."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(size))
    except OSError as error:
        # Other errors are reported by the code that goes on to use the folder.
        if error.errno in atomic_files.NO_ROOM:
            raise atomic_files.cannot_write(folder, error, ADVICE) from None
