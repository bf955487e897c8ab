"""The results of checking large captures, kept so that a question about one request need not check them again."""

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
_KEPT = 8


def place(intake: CaptureFiles) -> Path | None:
    """Where the results of just these files, by just this code, belong. Nowhere, if they are small or may change."""
    segments = intake.segments
    if os.environ.get(SWITCH) == "off" or sum(each.size for each in segments) < LEAST_BYTES or intake.refusals:
        return None
    try:
        files = [*(each.location for each in segments), *sorted(Path(kvforensics.__file__).parent.rglob("*.py"))]
        states = [(it.st_dev, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in map(os.stat, files)]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvforensics"
    except (OSError, RuntimeError):
        return None
    if any(each.held or not each.closed for each in segments):
        return None
    asked = [(each.path, each.location, each.length, each.until, each.limited) for each in segments]
    findings = [hashlib.sha256(each.data).digest() for each in segments if isinstance(each, KeptFindings)]
    return home / f"{hashlib.sha256(repr((states, asked, findings, intake.sealed)).encode()).hexdigest()}.checked"


def _is_private(path: Path) -> bool:
    status = path.stat()
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)


def recall(path: Path) -> LoadedCapture | None:
    # Unpickling runs code, so only what nobody else can have written.
    with contextlib.suppress(Exception):
        if _is_private(path.parent) and _is_private(path):
            checked: LoadedCapture = pickle.loads(path.read_bytes())
            return checked
    return None


def keep(path: Path, checked: LoadedCapture) -> None:
    if checked.unread or not all(part.stored.closed for part in checked.streams):
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with open(os.open(draft := Path(scratch, "draft"), os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file:
                pickle.dump(checked, file)
            draft.replace(path)
        for old in sorted(path.parent.glob("*.checked"), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()
