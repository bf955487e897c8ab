"""Opening a file that may not be what it says: captures come from other people."""

import contextlib
import ctypes
import os
import stat
import weakref
from pathlib import Path

import h5py
import numpy as np

from kvforensics.errors import BadInput
from kvforensics.store import manifest
from kvforensics.store.folder import PINNED
from kvforensics.store.layout import DATASETS, FORMAT, VERSION

_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_BEST_COMPRESSION = 1100  # deflate cannot pass 1032 to 1
_MAX_CHUNK_BYTES = 1 << 26
_FLAGS_OFFSET, _SWMR_WRITE_FLAG = 11, 4  # in a version 3 superblock
_READ_ATTEMPTS = 28  # each waits twice as long as the last, from 1 ns: a quarter of a second in all


def damaged(path: Path, what: str) -> BadInput:
    return BadInput(f"{path} is damaged ({what}); copy it again from where it was made")


def _open(path: Path) -> h5py.File:
    """A file that is being written, or whose writer was killed, opens only in SWMR mode.

    That mode reads zeros past a file's end and waits for a bad checksum to come right, so no other file gets it.
    """
    with path.open("rb") as raw:
        live = raw.read(_FLAGS_OFFSET + 1)[-1] & _SWMR_WRITE_FLAG
    if not live:
        return h5py.File(path, "r", locking=False)
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    # h5py does not wrap this call. Without it, damage is reported only after a minute or more.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(h5py.defs.__file__).H5Pset_metadata_read_attempts(ctypes.c_int64(access.id), _READ_ATTEMPTS)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY | h5py.h5f.ACC_SWMR_READ, access))


class Vanished(BadInput):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is gone: its recorder has rotated it away, or it was moved; open the capture again, "
            "or keep a copy with `kvforensics export`"
        )


class Held:
    """Keeps a file's bytes after its name is gone."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")


def hold(path: Path) -> Held | None:
    """For a segment that a running recorder may remove."""
    if (path.parent / PINNED).exists() and not (path.parent / manifest.NAME).exists():
        with contextlib.suppress(OSError):
            return Held(path)
    return None


def _open_any(path: Path, held: Held | None) -> tuple[h5py.File, int]:
    """The file, and its size."""
    try:
        if path.exists() and not os.access(path, os.R_OK):
            raise BadInput(f"{path} may not be read by this user; captures are private to whoever made them")
        if not stat.S_ISREG(path.stat().st_mode) or not h5py.is_hdf5(path):
            path.stat()  # it may just have gone
            raise BadInput(
                f"{path} is not an HDF5 file; if it is a list of events, run `kvforensics import` on it first"
            )
        return _open(path), path.stat().st_size
    except OSError:
        if path.exists():
            raise damaged(path, "HDF5 cannot open it") from None
    with contextlib.suppress(OSError):
        if held:
            # HDF5 would follow the link to the name that is gone.
            file = h5py.File(raw := held.path.open("rb"), "r")
            weakref.finalize(file, raw.close)
            return file, held.path.stat().st_size
    raise Vanished(path)


def open_segment(path: Path, held: Held | None = None) -> h5py.File:
    file, size = _open_any(path, held)
    try:
        _check(path, file, size)
    except BadInput:
        file.close()
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError):
        file.close()
        raise damaged(path, "its structure cannot be read") from None
    return file


def _check(path: Path, file: h5py.File, size: int) -> None:
    if not np.array_equal(file.attrs.get("format", b""), FORMAT.encode()):
        raise BadInput(f"{path} is an HDF5 file but not a capture; give what `kvforensics capture` or `import` wrote")
    if not 1 <= (version := int(file.attrs["version"])) <= VERSION:
        raise BadInput(
            f"{path} has format version {version} and this release reads 1 to {VERSION}; upgrade kvforensics"
        )
    for name, dtype in {**DATASETS, "committed": np.dtype("<i8")}.items():
        if not isinstance(file.get(name, getlink=True), h5py.HardLink) or not isinstance(file[name], h5py.Dataset):
            raise damaged(path, f"{name} is missing or a link")
        dataset = file[name]
        properties = dataset.id.get_create_plist()
        filters = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
        if dataset.is_virtual or dataset.external or not filters <= _FILTERS:
            raise damaged(path, f"{name} uses external storage or an unknown filter")
        if dataset.dtype != dtype or dataset.ndim != 1 or (name == "committed" and dataset.shape != (2,)):
            raise damaged(path, f"{name} has the wrong type")
        chunk_bytes = (dataset.chunks or (0,))[0] * dtype.itemsize
        if dataset.nbytes > size * _BEST_COMPRESSION or chunk_bytes > _MAX_CHUNK_BYTES:
            raise damaged(path, f"{name} declares more data than the file can hold")
