"""Opening an HDF5 file safely. Captures come from other people, and may be damaged or crafted."""

import contextlib
import ctypes
import io
import os
import stat
import weakref
import zlib
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from kvforensics.errors import BadInput
from kvforensics.store import manifest
from kvforensics.store.errors import DamagedFile, FileBusy, FileGone
from kvforensics.store.folder import rotates
from kvforensics.store.layout import DATASETS, FORMAT, VERSION

_FILTERS = [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_FLETCHER32]  # in this order
MAX_COMPRESSION_RATIO = 1100  # deflate cannot pass 1032 to 1
_MAX_CHUNK_BYTES = 1 << 26
_CHECKSUM_BYTES = 4
# The layout of HDF5's superblock.
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_VERSION = 3
_SUPERBLOCK_BYTES = 48
_FLAGS_OFFSET = 11
_END_OFFSET = 28
_WRITE_FLAG = 1
_SWMR_WRITE_FLAG = 4
_READ_ATTEMPTS = 28  # each waits twice as long as the last, from 1 ns: a quarter of a second in all
_SNIFFED_BYTES = 512
# Each with the offset and the value of its magic bytes.
_ARCHIVES = {
    "a zip archive": (0, b"PK\x03\x04"),
    "a tar archive": (257, b"ustar"),
    "a 7z archive": (0, b"7z\xbc\xaf\x27\x1c"),
    "a rar archive": (0, b"Rar!\x1a\x07"),
    "compressed with gzip": (0, b"\x1f\x8b"),
    "compressed with bzip2": (0, b"BZh"),
    "compressed with xz": (0, b"\xfd7zXZ\x00"),
    "compressed with zstd": (0, b"\x28\xb5\x2f\xfd"),
    "compressed with lz4": (0, b"\x04\x22\x4d\x18"),
}
_APPLE_DOUBLE = b"\x00\x05\x16\x07"


def _not_hdf5(path: Path, start: bytes) -> BadInput:
    for archive, (offset, magic) in _ARCHIVES.items():
        if start.startswith(magic, offset):
            return BadInput(f"{path} is {archive}; unpack it, and give the capture's folder")
    if start.startswith(_APPLE_DOUBLE):
        return BadInput(f"{path} holds only the attributes that macOS keeps of another file; give the capture's folder")
    return BadInput(f"{path} is not an HDF5 file; if it is a list of events, run `kvforensics import` on it first")


def _open(path: Path, location: Path) -> h5py.File:
    """A file that is being written, or whose writer was killed, opens only in SWMR mode.

    That mode reads zeros past a file's end and waits for a bad checksum to come right, so no other file gets it.
    """
    with location.open("rb") as raw:
        start = raw.read(_SNIFFED_BYTES)
    superblock = start[:_SUPERBLOCK_BYTES]
    if not superblock.startswith(_SIGNATURE):
        raise _not_hdf5(path, start)
    if len(superblock) < _SUPERBLOCK_BYTES:
        raise DamagedFile(path, "it is cut off")
    if superblock[len(_SIGNATURE)] != _SUPERBLOCK_VERSION:
        # Without checksums on its structure, a flipped bit can crash or hang HDF5.
        raise BadInput(
            f"{path} is an HDF5 file but not a capture, or another tool has rewritten it without checksums; give "
            "what `kvforensics capture` or `import` wrote"
        )
    if not superblock[_FLAGS_OFFSET] & _SWMR_WRITE_FLAG:
        declared = int.from_bytes(superblock[_END_OFFSET : _END_OFFSET + 8], "little")
        if location.stat().st_size < declared < 2**62:
            return _open_file_object(_ZeroPaddedFile(location, declared))
        if superblock[_FLAGS_OFFSET] & _WRITE_FLAG:
            raise FileBusy(path, valid_events=0)
        return _open_for_reading(location, h5py.h5f.ACC_RDONLY)
    return _open_for_reading(location, h5py.h5f.ACC_RDONLY | h5py.h5f.ACC_SWMR_READ)


def _open_for_reading(location: Path, flags: int) -> h5py.File:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    # HDF5 shares a file that this process has open with the same driver: it then demands the same flags, and serves
    # that handle's stale cache. With nothing to log, this driver reads as the default one does.
    access.set_fapl_log(os.fsencode(os.devnull), 0, 0)
    # h5py does not wrap this call. Without it, damage is reported only after a minute or more.
    if flags & h5py.h5f.ACC_SWMR_READ:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(h5py.defs.__file__).H5Pset_metadata_read_attempts(ctypes.c_int64(access.id), _READ_ATTEMPTS)
    return h5py.File(h5py.h5f.open(os.fsencode(location), flags, access))


class _ZeroPaddedFile(io.FileIO):
    """A file that was cut off, with zeros for its rest. HDF5 would refuse all of it."""

    def __init__(self, path: Path, declared: int) -> None:
        super().__init__(path)
        self._declared = declared
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._declared}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        super().seek(min(self._position, os.fstat(self.fileno()).st_size))
        read = super().readinto(view) or 0
        view[read:] = bytes(len(view) - read)
        self._position += len(view)
        return len(view)


def _open_file_object(raw: IO[bytes]) -> h5py.File:
    try:
        file = h5py.File(raw, "r")
    except BaseException:
        raw.close()
        raise
    weakref.finalize(file, raw.close)
    return file


def _require_plain_file(path: Path, location: Path) -> None:
    if not stat.S_ISREG(location.stat().st_mode):
        raise BadInput(f"{path} is not an HDF5 file, nor any plain file; give a capture folder or one .h5 file")


class SegmentFile:
    """A segment on disk. With `hold`, it stays readable after a running recorder has rotated it away."""

    def __init__(self, path: Path, hold: bool = False) -> None:
        self.path = path  # as the user gave it, for messages
        self.location = path.absolute()  # a worker has another working directory
        self.held: Path | None = None  # leads to the file even after it is deleted
        if hold and rotates(path.parent) and not (path.parent / manifest.NAME).exists():
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, descriptor)
                self.held = Path(f"/proc/self/fd/{descriptor}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": None}  # a descriptor means nothing in another process

    def current_path(self) -> Path:
        return self.held if self.held and not self.location.exists() else self.location

    def size(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return self.location.stat().st_size
        return self.held.stat().st_size if self.held else 0

    def open(self) -> h5py.File:
        size = 0
        try:
            if self.location.exists() and not os.access(self.location, os.R_OK):
                raise BadInput(f"{self.path} may not be read by this user; captures are private to whoever made them")
            _require_plain_file(self.path, self.location)
            size = self.location.stat().st_size
            file = _open(self.path, self.location)
        except (OSError, OverflowError):
            if self.location.exists():
                raise DamagedFile(self.path, "HDF5 cannot open it") from None
            file = self._open_deleted()
        # A running recorder's file may have grown, or been rotated away, while it was being opened.
        return _validated(self.path, file, max(size, self.size()))

    def _open_deleted(self) -> h5py.File:
        with contextlib.suppress(OSError):
            if self.held:
                # Given the link, HDF5 would follow it to the name that is gone.
                return _open_file_object(self.held.open("rb"))
        raise FileGone(self.path, valid_events=0) from None


class InMemoryFile(SegmentFile):
    """A small, closed file that is read whole. If `data` is given, `path` is only its name in messages."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        super().__init__(path)
        try:
            if data is None:
                _require_plain_file(path, path)
                data = path.read_bytes()
        except FileNotFoundError:
            raise FileGone(path, valid_events=0) from None
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}; captures are private to whoever made them") from None
        self.data = data

    def size(self) -> int:
        return len(self.data)

    def open(self) -> h5py.File:
        if not self.data.startswith(_SIGNATURE + bytes([_SUPERBLOCK_VERSION])):
            raise DamagedFile(self.path, "it does not start as an HDF5 file with checksums does")
        try:
            file = h5py.File(io.BytesIO(self.data), "r")
        except (OSError, OverflowError, ValueError):
            raise DamagedFile(self.path, "HDF5 cannot open it") from None
        return _validated(self.path, file, len(self.data))


def _validated(path: Path, file: h5py.File, size: int) -> h5py.File:
    try:
        _check_structure(path, file, size)
    except BadInput:
        file.close()
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError):
        file.close()
        raise DamagedFile(path, "its structure cannot be read") from None
    return file


def _attribute(file: h5py.File, name: str, kinds: str) -> Any:
    """None unless it is a small scalar: HDF5 keeps values of variable length where no checksum covers them."""
    if name not in file.attrs:
        return None
    attribute = file.attrs.get_id(name)
    is_small_scalar = attribute.shape == () and attribute.dtype.kind in kinds and attribute.dtype.itemsize <= 64
    return file.attrs[name] if is_small_scalar else None


def _check_structure(path: Path, file: h5py.File, size: int) -> None:
    if _attribute(file, "format", "S") != FORMAT.encode():
        raise BadInput(f"{path} is an HDF5 file but not a capture; give what `kvforensics capture` or `import` wrote")
    version = int(_attribute(file, "version", "iu"))
    if not 1 <= version <= VERSION:
        raise BadInput(
            f"{path} has format version {version} and this release reads 1 to {VERSION}; upgrade kvforensics"
        )
    for name, dtype in {**DATASETS, "committed": np.dtype("<i8")}.items():
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise DamagedFile(path, f"{name} is missing or a link")
        dataset = file[name]
        if not isinstance(dataset, h5py.Dataset):
            raise DamagedFile(path, f"{name} has the wrong type")
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
        if dataset.is_virtual or dataset.external or filters != [known for known in _FILTERS if known in filters]:
            raise DamagedFile(path, f"{name} uses external storage or an unknown filter")
        if dataset.dtype != dtype or dataset.ndim != 1 or (name == "committed" and (dataset.shape != (2,) or filters)):
            raise DamagedFile(path, f"{name} has the wrong type")
        # A file that was cut off passes here. Its lost chunks are noticed when they are read.
        room = (max(size, file.id.get_filesize()) if filters else size) * MAX_COMPRESSION_RATIO
        if dataset.nbytes > room or (dataset.chunks or (0,))[0] * dtype.itemsize > _MAX_CHUNK_BYTES:
            raise DamagedFile(path, f"{name} declares more data than the file can hold")


def check_chunks(dataset: h5py.Dataset, start: int, stop: int, file_bytes: int, checked: set[tuple[str, int]]) -> None:
    """Raise ValueError unless each chunk with these rows is in the file, and unpacks to its declared size.

    HDF5 would read a missing chunk as zeros, and inflate a crafted one without bound.
    """
    if not (dataset.compression or dataset.fletcher32 or dataset.shuffle):  # as in a file that is being written
        return
    [rows] = dataset.chunks
    name = dataset.name
    declared = rows * dataset.dtype.itemsize
    for first in range(start - start % rows, stop, rows):
        if (name, first) in checked:
            continue
        chunk = dataset.id.get_chunk_info_by_coord((first,))
        if chunk.byte_offset is None or chunk.byte_offset + chunk.size > file_bytes or chunk.filter_mask:
            raise ValueError("part of it is missing")
        unpacked = 0
        if not dataset.compression:
            unpacked = chunk.size - (_CHECKSUM_BYTES if dataset.fletcher32 else 0)
        elif chunk.size < 2 * declared + 64:
            _, packed = dataset.id.read_direct_chunk((first,))
            with contextlib.suppress(zlib.error):
                unpacked = len(zlib.decompressobj().decompress(packed, declared + 1))
        if unpacked != declared:
            raise ValueError("part of it is not of the size that it declares, or fails its checksum")
        checked.add((name, first))
