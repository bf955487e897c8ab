"""Locks the two folders that a collector uses, the capture's and the one with its sockets, and listens there."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from kvforensics.errors import BadInput


def lock(folder: Path, advice: str) -> int:
    """Returns a descriptor. The lock is held until that is closed or the process dies."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise BadInput(f"cannot open {folder}: {error.strerror}; {advice}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise BadInput(f"another collector is using {folder}; stop that one, or {advice}") from None
    except OSError:
        pass  # record anyway on a file system that has no locks
    return descriptor


def lock_socket_folder(folder: Path) -> int:
    """Create the folder, for this user only, and lock it."""
    advice = "choose another --socket-dir"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
            raise BadInput(f"{folder} is not a folder of this user's; remove it, or {advice}")
        folder.chmod(0o700)
    except OSError as error:
        raise BadInput(f"cannot create {folder}: {error.strerror}; {advice}") from None
    return lock(folder, advice)


def listen(path: str, kind: int = socket.SOCK_SEQPACKET) -> socket.socket:
    """The folder must be locked, so that any socket already at `path` is a dead collector's."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX, kind)
    listener.bind(path)
    os.chmod(path, 0o600)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener
