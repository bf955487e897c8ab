"""From the paths that a user gives to the segments that can be read, and why the rest cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import folder, kept_findings, listing, manifest
from kvforensics.store.errors import FileGone
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span


@dataclass
class CaptureFiles:
    segments: list[Segment] = field(default_factory=list)
    findings: list[KeptFindings] = field(default_factory=list)  # whole; `segments` has what is needed of them
    refusals: list[BadInput] = field(default_factory=list)
    sealed: dict[Path, str] = field(default_factory=dict)  # what its folder's manifest has for a file


def rotated_away(error: BadInput) -> bool:
    """A recorder may have removed its oldest segments since they were listed. What is left says where it starts."""
    return isinstance(error, FileGone) and (error.path.parent / folder.PINNED).exists()


def take(paths: Sequence[Path]) -> CaptureFiles:
    intake, files = CaptureFiles(), dict[Path, Path]()
    for path in paths:
        try:
            for file in [*folder.find_segments(path), *listing.findings_files(path)]:
                # Someone else's archive may have a link to a capture of the user's own.
                if file != path and file.is_symlink():
                    intake.refusals.append(BadInput(f"{file} is a link; if you made it, give it as a path of its own"))
                else:
                    files[file.resolve()] = file
        except BadInput as error:
            intake.refusals.append(error)
    # Findings files come last: a recorder writes them before it removes a segment.
    for file in sorted(files.values(), key=lambda each: each.suffix == listing.FINDINGS_SUFFIX):
        try:
            if file.suffix == listing.FINDINGS_SUFFIX:
                intake.findings.append(KeptFindings(file))
            else:
                intake.segments.append(Segment(file))
        except BadInput as error:
            if not rotated_away(error):
                intake.refusals.append(error)
    intake.segments += _not_shown(intake, intake.segments)
    for home in dict.fromkeys(file.parent for file in files.values()):
        if (home / manifest.NAME).is_file():
            _read_manifest(intake, home, whole=home in paths)
    return intake


def _not_shown(intake: CaptureFiles, segments: list[Segment]) -> list[KeptFindings]:
    """The kept findings whose own segments are not among these, or end too early."""
    lengths = kept_findings.segment_lengths(segments) if intake.findings else {}
    needed = []
    for file in list(intake.findings):
        try:
            needed.append(file.beyond(lengths))
        except BadInput as error:
            intake.findings.remove(file)
            intake.refusals.append(error)
    return [each for each in needed if each]


def make_up_for_damage(intake: CaptureFiles, window: Span) -> bool:
    """After a check, add the kept findings of what turned out to be damaged. Returns whether to check again."""
    recorded = [each for each in intake.segments if not isinstance(each, KeptFindings)]
    if not any(each.damage for each in recorded):
        return False
    before = [each.data for each in intake.segments if isinstance(each, KeptFindings)]
    needed = [in_window for each in _not_shown(intake, recorded) if (in_window := each.within(*window))]
    if [each.data for each in needed] == before:
        return False
    intake.refusals += [each.damage for each in recorded if each.damage and not each.length]
    intake.segments = [*(each for each in recorded if each.length), *needed]
    return True


def _read_manifest(intake: CaptureFiles, home: Path, whole: bool) -> None:
    try:
        listed = manifest.listed_in(home / manifest.NAME)
    except OSError as error:
        intake.refusals.append(BadInput(f"cannot read {home / manifest.NAME}: {error.strerror}; restore it"))
    except BadInput as error:
        intake.refusals.append(error)
    else:
        intake.sealed |= {home / name: digest for name, digest in listed.items()}
        lost = [name for name in listed if not (home / name).exists()]
        if (home / folder.PINNED).exists():
            lost = [name for name in lost if name.endswith(listing.FINDINGS_SUFFIX)]
        if lost and whole:
            more = f" and {len(lost) - 1:,} more are" if len(lost) > 1 else " is"
            intake.refusals.append(BadInput(f"{home / lost[0]}{more} in the manifest but missing; copy it again"))
