"""Writing files that appear whole or not at all, and that only their owner can read."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kvforensics.errors import BadInput

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def errno_of(error: Exception) -> int | None:
    """h5py reports a failed flush as a RuntimeError, with the number only in its text."""
    if isinstance(error, RuntimeError) and (match := re.search(r"write failed.*errno = (\d+)", str(error), re.DOTALL)):
        return int(match[1])
    return error.errno if isinstance(error, OSError) else None


def cannot_write(what: Path | str, error: Exception, elsewhere: str = "choose another place") -> BadInput:
    code = errno_of(error)
    cause = os.strerror(code) if code else "a write failed"
    advice = f"make room, or {elsewhere}" if code in (*NO_ROOM, None) else elsewhere
    return BadInput(f"cannot write {what}: {cause}; {advice}")


def write(files: Mapping[Path, bytes], elsewhere: str = "choose another place") -> None:
    """No file is replaced until all are on the disk. They are then put in place in the order given."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            if not _is_stream(path):
                drafts[path] = _new_draft(path)
                with drafts[path].open("wb") as draft:
                    draft.write(content)
                    draft.flush()
                    os.fsync(draft.fileno())  # NFS and quotas may refuse only now
        for path, content in files.items():
            if path in drafts:
                drafts[path].replace(os.path.realpath(path))
            else:
                with path.open("ab") as stream:
                    stream.write(content)
    except OSError as error:
        raise cannot_write(path, error, elsewhere) from None
    finally:
        for leftover in drafts.values():
            with contextlib.suppress(OSError):
                leftover.unlink()


def _is_stream(path: Path) -> bool:
    """A pipe or a device is written to, and never replaced."""
    return str(path).startswith(_STREAMS) or (path.exists() and not path.is_file() and not path.is_dir())


def _new_draft(path: Path) -> Path:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", ".kvforensics-", os.path.dirname(os.path.realpath(path)))
    os.close(descriptor)
    return Path(name)
