"""The key of a collector that has no key file. It outlives a killed collector, but not one that exits.

A successor needs the same key to compare fingerprints and context ids with those on record. The key is derived from two
random halves. One is beside the socket, where the engine can read it. The other is in shared memory, so that it is on
no disk and in no volume. The engine's process imports this, so it uses only the standard library.
"""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

_MEMORY_FOLDER = Path("/dev/shm")
_FILE_NAME = "key-half"
_HALF_BYTES = 32


def load(socket_folder: Path, capture_folder: Path) -> bytes:
    """A dead collector's key, or else a new one. The socket folder must be locked."""
    try:
        first = _read(socket_folder / _FILE_NAME)
        second = _read(_path_in_memory(first))
    except OSError:
        forget(socket_folder)
        first = secrets.token_bytes(_HALF_BYTES)
        second = secrets.token_bytes(_HALF_BYTES)
        # If they cannot be kept, a successor draws a new key and regains nothing.
        with contextlib.suppress(OSError):
            _write(socket_folder / _FILE_NAME, first)
            _write(_path_in_memory(first), second)
    # A capture in another folder must not be comparable with this one.
    return hashlib.blake2b(os.fsencode(capture_folder.resolve()), key=first + second, digest_size=32).digest()


def forget(socket_folder: Path) -> None:
    with contextlib.suppress(OSError):
        _path_in_memory(_read(socket_folder / _FILE_NAME)).unlink()
    with contextlib.suppress(OSError):
        (socket_folder / _FILE_NAME).unlink()


def _path_in_memory(first_half: bytes) -> Path:
    return _MEMORY_FOLDER / f"kvforensics-key-{hashlib.blake2b(first_half, digest_size=16).hexdigest()}"


def _read(path: Path) -> bytes:
    """Any user can create files in shared memory, so the owner is checked."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
        half = file.read(_HALF_BYTES + 1) if is_ours else b""
    if len(half) != _HALF_BYTES:
        raise OSError("not a half of this user's key")
    return half


def _write(path: Path, half: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(half)
