"""Saves the results of checking a large capture, so that a question about one request need not check it again."""

import contextlib
import hashlib
import os
import pickle
import tempfile
from pathlib import Path

import kvforensics
from kvforensics.analysis.loading.checking import LoadedCapture
from kvforensics.analysis.loading.files import CaptureFiles
from kvforensics.store.kept_findings import KeptFindings

SWITCH = "KVFORENSICS_CACHE"
LEAST_BYTES = 64 << 20
_MAX_FILES = 8


def file_for(files: CaptureFiles) -> Path | None:
    """Named by a digest of these files' states and of our own code. None if they are small or may still change."""
    segments = files.segments
    if os.environ.get(SWITCH) == "off" or sum(segment.size for segment in segments) < LEAST_BYTES:
        return None
    if files.refusals or any(segment.file.held or not segment.closed for segment in segments):
        return None
    try:
        code = sorted(Path(kvforensics.__file__).parent.rglob("*.py"))
        states = [_state(path) for path in (*(segment.file.location for segment in segments), *code)]
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvforensics"
    except (OSError, RuntimeError):
        return None
    extents = [
        (segment.path, segment.file.location, segment.length, segment.until, segment.limited) for segment in segments
    ]
    findings = [hashlib.sha256(segment.data).digest() for segment in segments if isinstance(segment, KeptFindings)]
    digest = hashlib.sha256(repr((states, extents, findings, files.sealed)).encode())
    return folder / f"{digest.hexdigest()}.checked"


def _state(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_private(path: Path) -> bool:
    status = path.stat()
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)


def recall(path: Path) -> LoadedCapture | None:
    with contextlib.suppress(Exception):
        # Unpickling runs code, so load only what nobody else can have written.
        if _is_private(path.parent) and _is_private(path):
            loaded: LoadedCapture = pickle.loads(path.read_bytes())
            return loaded
    return None


def keep(path: Path, loaded: LoadedCapture) -> None:
    if loaded.unread or not all(stream.stored.closed for stream in loaded.streams):
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                pickle.dump(loaded, file)
            draft.replace(path)
        for old in sorted(path.parent.glob("*.checked"), key=os.path.getmtime)[:-_MAX_FILES]:
            old.unlink()
