"""From the paths that a user gives to the segments that can be read, and why the rest cannot."""

from collections.abc import Sequence
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import folder, holes, kept_findings, listing, manifest
from kvforensics.store.errors import FileGone
from kvforensics.store.holes import Hole
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span
from kvforensics.store.window import ALL_TIME, await_recorders, select


def rotated_away(error: BadInput) -> bool:
    """A recorder may have removed its oldest segments since they were listed. What is left says where it starts."""
    return isinstance(error, FileGone) and folder.rotates(error.path.parent)


class CaptureFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.segments: list[Segment] = []  # with as much of each findings file as they do not show themselves
        self.findings: list[KeptFindings] = []  # whole
        self.refusals: list[BadInput] = []
        self.sealed: dict[Path, str] = {}  # the digest that a manifest has for each file
        self.window = ALL_TIME
        self.holes: list[Hole] = []

        files = {file.resolve(): file for path in paths for file in self._list(path)}.values()
        # Findings files come last: a recorder writes them before it removes a segment.
        for file in sorted(files, key=lambda file: file.suffix == listing.FINDINGS_SUFFIX):
            self._open(file)
        self.segments += self._findings_beyond(self.segments)
        for home in dict.fromkeys(file.parent for file in files):
            if (home / manifest.NAME).is_file():
                self._read_manifest(home, is_given_whole=home in paths)

    def _list(self, path: Path) -> list[Path]:
        try:
            files = [*folder.find_segments(path), *listing.findings_files(path)]
        except BadInput as error:
            self.refusals.append(error)
            return []
        # Someone else's archive may have a link to a capture of the user's own.
        links = [file for file in files if file != path and file.is_symlink()]
        self.refusals += [BadInput(f"{link} is a link; if you made it, give it as a path of its own") for link in links]
        return [file for file in files if file not in links]

    def _open(self, file: Path) -> None:
        try:
            if file.suffix == listing.FINDINGS_SUFFIX:
                self.findings.append(KeptFindings(file))
            else:
                self.segments.append(Segment(file))
        except BadInput as error:
            if not rotated_away(error):
                self.refusals.append(error)

    def _read_manifest(self, home: Path, is_given_whole: bool) -> None:
        try:
            digests = manifest.listed_in(home / manifest.NAME)
        except OSError as error:
            self.refusals.append(BadInput(f"cannot read {home / manifest.NAME}: {error.strerror}; restore it"))
            return
        except BadInput as error:
            self.refusals.append(error)
            return
        self.sealed |= {home / name: digest for name, digest in digests.items()}
        missing = folder.missing_files(home, digests)
        if missing and is_given_whole:
            more = f" and {len(missing) - 1:,} more are" if len(missing) > 1 else " is"
            self.refusals.append(BadInput(f"{home / missing[0]}{more} in the manifest but missing; copy it again"))

    def _findings_beyond(self, segments: list[Segment]) -> list[KeptFindings]:
        """The kept findings whose own segments are not among these, or end too early."""
        lengths = kept_findings.segment_lengths(segments) if self.findings else {}
        needed = []
        for file in list(self.findings):
            try:
                if beyond := file.beyond(lengths):
                    needed.append(beyond)
            except BadInput as error:
                self.findings.remove(file)
                self.refusals.append(error)
        return needed

    def add_findings_of_damaged_segments(self) -> bool:
        """A check may have cut a damaged segment short. Returns whether that calls for more kept findings."""
        recorded = [segment for segment in self.segments if not isinstance(segment, KeptFindings)]
        if not any(segment.damage for segment in recorded):
            return False
        in_use = [segment.data for segment in self.segments if isinstance(segment, KeptFindings)]
        in_window = (file.within(*self.window) for file in self._findings_beyond(recorded))
        needed = [file for file in in_window if file]
        if [file.data for file in needed] == in_use:
            return False
        self.refusals += [segment.damage for segment in recorded if segment.damage and not segment.length]
        self.segments = [*(segment for segment in recorded if segment.length), *needed]
        return True


def open_files(paths: Sequence[Path], window: Span) -> CaptureFiles:
    """The segments of this window of time, and the holes in it. At least one segment can be read."""
    recorders = await_recorders(paths, window.stop)
    files = CaptureFiles(paths)
    missing_ends = holes.missing_ends(paths, files.sealed, files.segments)
    selection = select(files.segments, window, recorders)
    files.window = window
    files.segments = selection.segments
    files.holes = [*selection.holes, *(hole for hole in missing_ends if hole.since < window.stop)]
    if not files.segments and files.refusals:
        raise files.refusals[0]
    if not files.segments:
        raise BadInput("no capture has events from that time; leave out --since and --until to see what they cover")
    return files
