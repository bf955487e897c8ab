"""A little preallocated disk space, so that a finding can still be written when the disk is full."""

import contextlib
import os
from pathlib import Path

from kvforensics.store import sealing
from kvforensics.store.folder import private_opener

NAME = "RESERVE"
_MIN_BYTES = 1 << 12


class DiskReserve:
    def __init__(self, folder: Path, size: int) -> None:
        self._path = folder / NAME
        self.size = size

    def fill(self) -> None:
        """Allocate as much of `size` as the disk has."""
        with contextlib.suppress(OSError), open(self._path, "ab", opener=private_opener) as file:
            size = self.size
            while size >= _MIN_BYTES:
                try:
                    return os.posix_fallocate(file.fileno(), 0, size)
                except OSError:
                    size //= 2

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def write(self, path: Path, data: bytes) -> bool:
        """Replace a file atomically, giving up the reserve if need be. Returns whether it was written."""
        if _replace(path, data):
            return True
        self.release()
        written = _replace(path, data)
        self.fill()
        return written


def _replace(path: Path, data: bytes) -> bool:
    draft = sealing.partial_path(path)
    try:
        with open(draft, "wb", opener=private_opener) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True
