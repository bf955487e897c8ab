"""The files that a result rests on: their digests, and whether they still match their manifest."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvforensics.analysis.core import Analysis
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.store import listing, manifest
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment

ALTERED = "altered"
UNSEALED = "unsealed"
INTACT = "intact"


@dataclass(frozen=True)
class EvidenceFile:
    path: Path
    size: int
    digest: str
    recorded: Record  # the release, options and devices that it was recorded with


@dataclass(frozen=True)
class EvidenceFolder:
    path: Path
    state: str
    manifest: str | None  # the manifest's own digest
    problems: list[str]
    files: list[EvidenceFile]
    unread: int  # how many of its .h5 files were not opened


def folders(analysis: Analysis) -> list[EvidenceFolder]:
    files_by_folder: dict[Path, list[Path]] = {}
    for file in analysis.files:
        files_by_folder.setdefault(file.parent, []).append(file)
    for path in analysis.paths:
        if os.path.isfile(path / manifest.NAME):
            files_by_folder.setdefault(path, [])  # even if nothing in it could be read
    return [_verify(folder, files) for folder, files in files_by_folder.items()]


def state(evidence: list[EvidenceFolder]) -> str:
    """The worst of the folders' states."""
    return min((folder.state for folder in evidence), key=(ALTERED, UNSEALED, INTACT).index)


def _verify(folder: Path, paths: list[Path]) -> EvidenceFolder:
    files = [_describe(path) for path in paths]
    unread = len(set(listing.segment_files(folder)) - set(paths))
    if not (folder / manifest.NAME).is_file():
        return EvidenceFolder(folder, UNSEALED, None, [], files, unread)
    try:
        result = manifest.verify(folder)
    except BadInput as error:
        return EvidenceFolder(folder, ALTERED, None, [str(error)], files, unread)
    # A file with another suffix is analysed if the user names it, though no manifest covers it.
    result["added"] += [path.name for path in paths if path.name in result["others"]]
    problems = [f"{name} was {how}" for how in ("changed", "removed", "added") for name in result[how]]
    return EvidenceFolder(folder, ALTERED if problems else INTACT, result["manifest"], problems, files, unread)


def _describe(path: Path) -> EvidenceFile:
    segment = KeptFindings(path) if path.suffix == listing.FINDINGS_SUFFIX else Segment(path)
    return EvidenceFile(path, path.stat().st_size, manifest.digest(path), segment.info)
