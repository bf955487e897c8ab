"""The record of who revealed what. It never holds the text."""

import getpass
import json
import os
import stat
from datetime import datetime, timezone
from pathlib import Path

from kvforensics.analysis.results import Finding
from kvforensics.errors import BadInput
from kvforensics.store.folder import private_opener

NAME = "reveals.jsonl"


def case_folder(case: Path, captures: list[Path]) -> Path:
    """The case folder's real path. It may not lie inside this capture, or any other."""
    folder = Path(os.path.realpath(case.expanduser()))
    evidence = {path.resolve() for path in captures}
    for outer in (folder, *folder.parents):
        if outer in evidence or any(outer.glob("segment-*.h5")):
            raise BadInput(f"{case} is in the capture {outer}, which is never written to; choose a case folder outside")
    return folder


def append(folder: Path, captures: list[Path], finding: Finding, model: str, tokens: int) -> None:
    entry = {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "user": _user(),
        "captures": [str(path.resolve()) for path in captures],
        "finding": finding.id,
        "reader": finding.reader.to_dict(),
        "writer": finding.writer.to_dict() if finding.writer else None,
        "model": model,
        "tokens": tokens,
    }
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _append_line(folder / NAME, json.dumps(entry).encode())
    except OSError as error:
        raise BadInput(
            f"cannot write {folder / NAME} ({error.strerror}), so nothing is revealed; choose another case folder"
        ) from None


def _append_line(path: Path, line: bytes) -> None:
    # Through a link, the line could go nowhere, or into evidence.
    if os.path.lexists(path):
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise OSError(0, "it is a link, or not a file")
    with open(path, "a+b", opener=private_opener) as file:
        status = os.fstat(file.fileno())
        if status.st_mode & 0o077:
            path.chmod(0o600)
        file.seek(max(status.st_size - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # a full disk cut the last line short
            line = b"\n" + line
        file.write(line + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _user() -> str:
    """The user's name from the password database, where there is one, since $USER can be forged."""
    try:
        import pwd

        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
    except ImportError:
        return getpass.getuser()
