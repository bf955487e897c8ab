"""The files that a result rests on: their digests, and whether they are as they were sealed."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvforensics.analysis.capture import Capture
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.store import listing, manifest
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment

ALTERED, UNSEALED, INTACT = _WORST_FIRST = ("altered", "unsealed", "intact")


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
    manifest: str | None  # its own digest
    problems: list[str]
    exhibits: list[EvidenceFile]
    unread: int  # .h5 files that were not opened


def folders(capture: Capture) -> list[EvidenceFolder]:
    # Also those of which nothing could be read.
    sealed = [path for path in capture.paths if os.path.isfile(path / manifest.NAME)]
    homes = dict.fromkeys([*(file.parent for file in capture._files), *sealed])
    return [_folder(home, [file for file in capture._files if file.parent == home]) for home in homes]


def state(evidence: list[EvidenceFolder]) -> str:
    return min((each.state for each in evidence), key=_WORST_FIRST.index)


def _folder(path: Path, files: list[Path]) -> EvidenceFolder:
    exhibits = list(map(_exhibit, files))
    unread = len(set(listing.segment_files(path)) - set(files))
    if not (path / manifest.NAME).is_file():
        return EvidenceFolder(path, UNSEALED, None, [], exhibits, unread)
    try:
        result = manifest.verify(path)
    except BadInput as error:
        return EvidenceFolder(path, ALTERED, None, [str(error)], exhibits, unread)
    # A file under another suffix is analysed if it is named, though no manifest covers it.
    result["added"] += [file.name for file in files if file.name in result["others"]]
    problems = [f"{name} was {how}" for how in ("changed", "removed", "added") for name in result[how]]
    return EvidenceFolder(path, ALTERED if problems else INTACT, result["manifest"], problems, exhibits, unread)


def _exhibit(file: Path) -> EvidenceFile:
    segment = KeptFindings(file) if file.suffix == listing.FINDINGS_SUFFIX else Segment(file)
    return EvidenceFile(file, file.stat().st_size, manifest.digest(file), segment.info)
