"""Lists the files under the paths that a user gives, and reads their manifests. No segment is opened here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import folder, heartbeat, listing, manifest
from kvforensics.store.heartbeat import CommitProgress


@dataclass
class Inventory:
    recorders: dict[Path, CommitProgress]  # of the folders that are being recorded
    files: list[Path] = field(default_factory=list)  # segments, and then findings files
    refusals: list[BadInput] = field(default_factory=list)  # why some paths cannot be used
    sealed: dict[Path, str] = field(default_factory=dict)  # the digest that a manifest has for each file
    manifest_problems: list[BadInput] = field(default_factory=list)
    false_ends: list[Path] = field(default_factory=list)  # a folder's newest segment, if its manifest has newer


def take_inventory(paths: Sequence[Path], until: float) -> Inventory:
    """First waits for running collectors to commit what they received before `until`."""
    inventory = Inventory(heartbeat.await_recorders(paths, until))
    files: dict[Path, Path] = {}  # by real path, so that a file which is given twice counts once
    for path in paths:
        try:
            found = [*folder.find_segments(path), *listing.findings_files(path)]
        except BadInput as error:
            inventory.refusals.append(error)
            continue
        for file in found:
            # Someone else's archive may have a link to a capture of the user's own.
            if file != path and file.is_symlink():
                inventory.refusals.append(BadInput(f"{file} is a link; if you made it, give it as a path of its own"))
            else:
                files[file.resolve()] = file
    # A recorder writes a findings file before it removes a segment, so reading them last misses nothing.
    inventory.files = sorted(files.values(), key=lambda file: file.suffix == listing.FINDINGS_SUFFIX)

    last_segments = {file.parent: file for file in sorted(files.values()) if file.suffix == listing.SEGMENT_SUFFIX}
    for home in dict.fromkeys(file.parent for file in files.values()):
        try:
            digests = manifest.read(home)
        except BadInput as error:
            inventory.manifest_problems.append(error)
            continue
        inventory.sealed |= {home / name: digest for name, digest in digests.items()}
        if home not in paths:  # the user named single files, so the others may be absent
            continue
        may_rotate = folder.rotates(home)
        if missing := manifest.missing_files(home, digests, may_rotate):
            more = f" and {len(missing) - 1:,} more are" if len(missing) > 1 else " is"
            problem = f"{home / missing[0]}{more} in the manifest but missing; copy it again"
            inventory.manifest_problems.append(BadInput(problem))
        if may_rotate and home in last_segments and manifest.missing_last_segments(home, digests):
            inventory.false_ends.append(last_segments[home])
    return inventory
