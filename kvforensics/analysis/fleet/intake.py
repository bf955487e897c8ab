"""From the paths that a user gives to the segments that can be read, and why the rest cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import folder, manifest
from kvforensics.store.damage import Vanished
from kvforensics.store.reader import Segment


@dataclass
class Intake:
    segments: list[Segment] = field(default_factory=list)
    refusals: list[BadInput] = field(default_factory=list)
    sealed: dict[Path, str] = field(default_factory=dict)  # what its folder's manifest has for a file


def rotated_away(error: BadInput) -> bool:
    """A recorder may have removed its oldest segments since they were listed. What is left says where it starts."""
    return isinstance(error, Vanished) and (error.path.parent / folder.PINNED).exists()


def take(paths: Sequence[Path]) -> Intake:
    intake, files = Intake(), dict[Path, Path]()
    for path in paths:
        try:
            for file in folder.segments(path):
                # Someone else's archive may have a link to a capture of the user's own.
                if file != path and file.is_symlink():
                    intake.refusals.append(BadInput(f"{file} is a link; if you made it, give it as a path of its own"))
                else:
                    files[file.resolve()] = file
        except BadInput as error:
            intake.refusals.append(error)
    for file in files.values():
        try:
            intake.segments.append(Segment(file))
        except BadInput as error:
            if not rotated_away(error):
                intake.refusals.append(error)
    for home in dict.fromkeys(file.parent for file in files.values()):
        if (home / manifest.NAME).is_file():
            _read_manifest(intake, home, whole=home in paths)
    return intake


def _read_manifest(intake: Intake, home: Path, whole: bool) -> None:
    try:
        listed = manifest.listed_in(home / manifest.NAME)
    except OSError as error:
        intake.refusals.append(BadInput(f"cannot read {home / manifest.NAME}: {error.strerror}; restore it"))
    except BadInput as error:
        intake.refusals.append(error)
    else:
        intake.sealed |= {home / name: digest for name, digest in listed.items()}
        lost = [name for name in listed if not (home / name).exists()]
        if lost and whole and not (home / folder.PINNED).exists():
            more = f" and {len(lost) - 1:,} more are" if len(lost) > 1 else " is"
            intake.refusals.append(BadInput(f"{home / lost[0]}{more} in the manifest but missing; copy it again"))
