"""The folder of a capture: making one, and finding its segments."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import listing, manifest

PINNED = "PINNED"  # only a flight recorder's folder has this file


def private_opener(path: str, flags: int) -> int:
    """An `opener` for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def rotates(folder: Path) -> bool:
    """Whether it was recorded with --keep (a flight recorder), which removes the oldest segments."""
    return (folder / PINNED).exists()


def create(folder: Path, resume: bool = False) -> None:
    """Make a private folder for a new capture, or accept one that holds no capture.

    With `resume` (for --keep), it may also hold earlier --keep recordings. Other captures are never added to.
    """
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        taken = listing.evidence_files(folder) or any(folder.glob("*.h5.partial")) or (folder / manifest.NAME).exists()
    except FileExistsError:
        raise BadInput(f"{folder} is a file; name a folder for the capture") from None
    except OSError as error:
        raise BadInput(f"cannot create {folder}: {error.strerror}; choose another folder") from None
    if taken and not (resume and rotates(folder)):
        raise BadInput(f"{folder} already holds a capture, and none is ever overwritten; choose a new folder")
    if not os.access(folder, os.W_OK):
        raise BadInput(f"cannot write to {folder}; choose another folder")
    try:
        if resume:
            (folder / PINNED).touch(mode=0o600)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}; choose another folder") from None


def is_recording(folder: Path) -> bool:
    """Whether a collector holds its lock on the folder."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        descriptor = os.open(folder if folder.is_dir() else folder.parent, os.O_RDONLY)
    except OSError:
        return False  # `find_segments` reports a folder that cannot be read
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def each_capture(paths: Iterable[Path]) -> list[Path]:
    """With each folder of captures replaced by those. The servers of a deployment are only conclusive together."""
    found = []
    for path in paths:
        inner = listing.captures_in(path) if os.path.isdir(path) and not listing.evidence_files(path) else []
        # Someone else's archive may have a link to a capture of the user's own.
        if link := next(filter(Path.is_symlink, inner), None):
            raise BadInput(f"{link} is a link; if you made it, give each capture as a path of its own")
        found += inner or [path]
    return found


def find_captures(path: Path) -> list[Path]:
    """As `each_capture`, but raises if there is none."""
    found = each_capture([path])
    if found == [path]:
        find_segments(path)
    return found


def find_segments(path: Path) -> list[Path]:
    """Empty only for a folder that has nothing but findings files."""
    if path.suffix == ".h5" and rotates(path.parent) and is_recording(path.parent):
        return [path]  # its recorder may just have removed it
    if not os.path.exists(path):
        raise BadInput(f"{path} does not exist; give a capture folder or one .h5 file")
    if not path.is_dir():
        return [path]
    if not os.access(path, os.R_OK | os.X_OK):
        raise BadInput(f"{path} may not be read by this user; captures are private to whoever made them")
    found = listing.segment_files(path)
    if found or listing.findings_files(path):
        return found
    raise BadInput(f"{path} holds no .h5 file; give the folder of a capture")
