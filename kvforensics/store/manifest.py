"""A finished capture's SHA-256 manifest, in the format of `sha256sum`."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvforensics.errors import BadInput
from kvforensics.store import listing

NAME = "MANIFEST.sha256"
_MAX_BYTES = 1 << 24
_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *](?:\./)?([^/]+)")


def digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; captures are private to whoever made them") from None


def write(folder: Path, known: Mapping[str, str] | None = None) -> None:
    """The file appears whole or not at all. `known` has digests that were computed earlier, by file name."""
    known = known or {}
    lines = [f"{known.get(file.name) or digest(file)}  {file.name}\n" for file in listing.evidence_files(folder)]
    partial = folder / f"{NAME}.partial"
    try:
        with open(os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "w", encoding="utf-8") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(folder / NAME)
    finally:
        partial.unlink(missing_ok=True)


def listed_in(path: Path) -> dict[str, str]:
    if path.stat().st_size > _MAX_BYTES:
        raise BadInput(f"{path} is larger than any manifest; restore it from a copy")
    lines = [line for line in path.read_bytes().decode("utf-8-sig", errors="replace").splitlines() if line.strip()]
    matches = [_LINE.fullmatch(line) for line in lines]
    if not matches:
        raise BadInput(f"{path} is damaged: it is empty; restore it from a copy")
    if None in matches:
        problem = f"line {matches.index(None) + 1} is not a SHA-256 digest and a file's name"
        raise BadInput(f"{path} is damaged: {problem}; restore it from a copy")
    return {match[2]: match[1].lower() for match in matches if match}


def read(folder: Path) -> dict[str, str]:
    """The digests in a folder's manifest, by file name. Empty if it has no manifest."""
    if not (folder / NAME).is_file():
        return {}
    try:
        return listed_in(folder / NAME)
    except OSError as error:
        raise BadInput(f"cannot read {folder / NAME}: {error.strerror}; restore it") from None


def missing_files(folder: Path, listed: Iterable[str], may_rotate: bool) -> list[str]:
    """The listed names that the folder lacks, other than segments that rotation may have removed."""
    missing = [name for name in listed if not (folder / name).exists()]
    return [name for name in missing if name.endswith(listing.FINDINGS_SUFFIX)] if may_rotate else missing


def missing_last_segments(folder: Path, listed: Iterable[str]) -> list[str]:
    """The listed segments that are newer than any that the folder has. Rotation never removes those."""
    newest = max((file.name for file in listing.segment_files(folder)), default="")
    return [name for name in listed if name.endswith(listing.SEGMENT_SUFFIX) and name > newest]


def verify(folder: str | os.PathLike[str], expected: str | None = None) -> dict[str, Any]:
    """`expected` is the manifest's own digest, as noted elsewhere. The files in `others` are never analysed."""
    if expected is not None and not re.fullmatch("[0-9a-fA-F]{64}", expected):
        raise BadInput("a manifest's digest has 64 hexadecimal digits; copy the whole of it")
    folder = Path(folder).expanduser()
    if not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        raise BadInput(f"{folder} is no folder that this user may read; give the folder of a capture")
    manifest = folder / NAME
    evidence = {file.name for file in listing.evidence_files(folder)}
    if not manifest.is_file() and not expected and not evidence:
        raise BadInput(f"{folder} holds no manifest and no .h5 file; give the folder of a capture")
    actual = digest(manifest) if manifest.is_file() else None
    others = {entry.name for entry in folder.iterdir()} - evidence - {NAME}
    changed = []
    removed = []
    added = []
    if expected and not actual:
        removed = [NAME]
    elif expected and actual != expected.lower():
        changed = [NAME]
    elif actual:
        listed = listed_in(manifest)
        present = [name for name in sorted(listed) if (folder / name).is_file()]
        changed = [name for name in present if digest(folder / name) != listed[name]]
        removed = sorted(listed.keys() - present)
        added = sorted(evidence - listed.keys())
        others -= listed.keys()
    state = "intact" if actual else "unsealed"
    return {
        "state": "altered" if changed or removed or added else state,
        "folder": str(folder),
        "manifest": actual,
        "changed": changed,
        "removed": removed,
        "added": added,
        "others": sorted(others),
    }
