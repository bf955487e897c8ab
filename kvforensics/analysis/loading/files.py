"""Opens a capture's files, and keeps the segments of a window of time."""

import math

from kvforensics.errors import BadInput
from kvforensics.events.gap_reasons import GapReason
from kvforensics.store import folder, kept_findings, listing
from kvforensics.store.errors import FileGone
from kvforensics.store.holes import Hole
from kvforensics.store.inventory import Inventory
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, span_of
from kvforensics.store.window import select


def rotated_away(error: BadInput) -> bool:
    """A recorder may have removed its oldest segments since they were listed. What is left says where it starts."""
    return isinstance(error, FileGone) and folder.rotates(error.path.parent)


class CaptureFiles:
    """Raises unless at least one file can be read. `refusals` says why the others cannot."""

    def __init__(self, inventory: Inventory, window: Span) -> None:
        self.sealed = inventory.sealed
        self.refusals = list(inventory.refusals)
        self._window = window
        self._findings: list[KeptFindings] = []
        recorded: list[Segment] = []
        for file in inventory.files:
            try:
                if file.suffix == listing.FINDINGS_SUFFIX:
                    self._findings.append(KeptFindings(file))
                else:
                    recorded.append(Segment(file))
            except BadInput as error:
                if not rotated_away(error):
                    self.refusals.append(error)
        opened = [*recorded, *self._findings_beyond(recorded)]
        self.refusals += inventory.manifest_problems

        missing_ends = []
        for file in inventory.false_ends:
            span = next((span_of(segment) for segment in recorded if segment.path == file), None)
            since = span.stop if span else 0.0
            missing_ends.append(Hole(GapReason.LAST_SEGMENTS_MISSING.message(), since, math.inf, file.parent))
        selection = select(opened, window, inventory.recorders)
        self.segments = selection.segments  # with as much of each findings file as they do not show themselves
        self.holes = [*selection.holes, *(hole for hole in missing_ends if hole.since < window.stop)]
        if not self.segments and self.refusals:
            raise self.refusals[0]
        if not self.segments:
            raise BadInput("no capture has events from that time; leave out --since and --until to see what they cover")

    def _findings_beyond(self, segments: list[Segment]) -> list[KeptFindings]:
        """The kept findings whose own segments are not among these, or end too early."""
        lengths = kept_findings.segment_lengths(segments) if self._findings else {}
        needed = []
        for file in list(self._findings):
            try:
                if beyond := file.beyond(lengths):
                    needed.append(beyond)
            except BadInput as error:
                self._findings.remove(file)
                self.refusals.append(error)
        return needed

    def add_findings_of_damaged_segments(self) -> bool:
        """A check may have cut a damaged segment short. Returns whether that calls for more kept findings."""
        recorded = [segment for segment in self.segments if not isinstance(segment, KeptFindings)]
        if not any(segment.damage for segment in recorded):
            return False
        in_use = [segment.data for segment in self.segments if isinstance(segment, KeptFindings)]
        in_window = (file.within(*self._window) for file in self._findings_beyond(recorded))
        needed = [file for file in in_window if file]
        if [file.data for file in needed] == in_use:
            return False
        self.refusals += [segment.damage for segment in recorded if segment.damage and not segment.length]
        self.segments = [*(segment for segment in recorded if segment.length), *needed]
        return True
