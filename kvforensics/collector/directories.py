"""The two folders that a collector holds: the capture's, and the private one with its sockets."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from kvforensics.errors import BadInput


def lock(folder: Path, advice: str) -> int:
    """Held until the descriptor is closed or the process dies."""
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
        pass  # a file system with no locks is no reason to go unrecorded
    return descriptor


def hold_private(folder: Path) -> int:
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
    """In the private folder, once it is held: whatever lies there is a dead collector's."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX, kind)
    listener.bind(path)
    os.chmod(path, 0o600)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener
