"""The segments that cover a window of time, and the parts of it that they lack. Analysis and export both start here."""

import contextlib
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kvforensics.events.model import Kind
from kvforensics.store import folder, heartbeat, holes, listing
from kvforensics.store.duplicates import without_duplicates
from kvforensics.store.errors import SegmentError
from kvforensics.store.holes import Hole
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, row_blocks, span_of

ALL_TIME = Span(-math.inf, math.inf)
STILL_RECORDING = "the capture was not closed: it is still recording"
_PATIENCE_SECONDS = 4.0  # a collector commits once a second


@dataclass(frozen=True)
class CommitProgress:
    """How far a running collector has committed."""

    until: float
    keeps_up: bool  # it got as far as was asked. If not it is stopped, behind, on standby or cannot write


@dataclass
class WindowSelection:
    segments: list[Segment] = field(default_factory=list)
    holes: list[Hole] = field(default_factory=list)


def await_recorders(paths: Iterable[Path], until: float) -> dict[Path, CommitProgress]:
    """Let the collectors of these folders commit what they were handed until then. Call it before opening segments."""
    wanted = min(until, time.time())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    progress = {}
    for path in paths:
        while path.is_dir() and folder.is_recording(path):
            reached = heartbeat.observed_until(path) or 0.0
            if reached >= wanted or time.monotonic() > deadline:
                progress[path] = CommitProgress(reached, keeps_up=reached >= wanted)
                break
            time.sleep(0.05)
    return progress


def select(segments: list[Segment], window: Span, recorders: Mapping[Path, CommitProgress]) -> WindowSelection:
    """A segment is taken from its start, as only there is a checkpoint, and is cut where the window ends."""
    recordings: list[Segment] = []
    others: list[Segment] = []
    selection = WindowSelection()
    kept = [each for each in segments if isinstance(each, KeptFindings)]
    for segment in without_duplicates([each for each in segments if not isinstance(each, KeptFindings)]):
        try:
            if holes.has_only_gaps(segment):
                selection.holes += [each for each in holes.read(segment) if _overlaps(each, window)]
            elif segment.info.get("findings_only"):  # a redacted copy of such a file
                others += _narrowed([segment], window)
            else:
                recordings.append(segment)
        except SegmentError:
            others.append(segment)  # checking reports it
    for node in holes.by_node(recordings):
        others += _select_of_node(node, window, recorders.get(node[-1].path.parent), selection.holes)
    chosen = set(others)
    selection.segments = [each for each in segments if each in chosen]
    for each in {each.data: each for each in kept}.values():
        if in_window := each if window == ALL_TIME else each.within(*window):
            selection.segments.append(in_window)
    # An export's own note of a hole, and the same hole as its segments show it.
    selection.holes = list({(each.folder, each.since): each for each in selection.holes}.values())
    return selection


def _select_of_node(
    node: list[Segment], window: Span, recorder: CommitProgress | None, found: list[Hole]
) -> list[Segment]:
    missing = [each for each in holes.between(node) if _overlaps(each, window)]
    newest = node[-1]
    with contextlib.suppress(SegmentError):
        if newest.path in listing.segment_files(newest.path.parent)[-1:] and (hole := holes.of_unwritten_run(newest)):
            missing += [hole] if _overlaps(hole, window) else []
    lengths = [each.length for each in node]
    chosen = _narrowed(node, window)
    for segment, length, following in zip(node, lengths, [*node[1:], None], strict=True):
        if segment.until:
            with contextlib.suppress(SegmentError):
                missing += holes.across_cut(segment, length, following)
    if recorder and newest.length and not newest.until:
        if not chosen and window.stop >= newest.info.get("began", 0.0):
            chosen = [newest]  # nothing has happened since the window began, or nothing was written
        if recorder.keeps_up and newest in chosen and not newest.damage:
            _end_at_last_commit(newest, min(window.stop, recorder.until), window)
    if chosen and window != ALL_TIME:
        with contextlib.suppress(SegmentError):
            stopped = holes.after_stop(chosen[-1], min(window.stop, time.time()))
            missing += [stopped] if stopped else []
    for hole in missing:
        if hole.reported_by not in chosen or hole.reported_by.until:
            found.append(replace(hole, until=min(hole.until, window.stop), reported_by=None))
    return chosen


def _overlaps(hole: Hole, window: Span) -> bool:
    return hole.since < window.stop and window.start < hole.until


def _narrowed(segments: list[Segment], window: Span) -> list[Segment]:
    """Of those outside the window, only the first and last rows are read."""
    if window == ALL_TIME:
        return segments
    chosen: list[Segment] = []
    overlong: dict[object, Segment] = {}  # by run, the last that goes on past the window
    for segment in segments:
        try:
            span = span_of(segment)
            run = segment.info.get("run") or segment
            if span is None or span.stop < window.start:
                continue
            # A collector that lags puts reads of the window into a segment that began after it.
            if span.start > window.stop and not (run in overlong and _last_read_until(segment, window.stop)):
                if run in overlong:
                    _cut(overlong.pop(run), window.stop)
                continue
            if span.stop > window.stop:
                overlong[run] = segment
        except SegmentError:
            pass  # it may be of that time, and checking reports it
        chosen.append(segment)
    for segment in overlong.values():
        with contextlib.suppress(SegmentError):
            _cut(segment, window.stop)
    return chosen


def _end_at_last_commit(segment: Segment, until: float, window: Span) -> None:
    span = span_of(segment)
    _cut(segment, max(until, span.stop) if span else until)
    if window == ALL_TIME:
        # All of the recording was asked for, and it has no end yet.
        segment.unfinished = STILL_RECORDING


def _cut(segment: Segment, until: float) -> None:
    segment.length = _events_until(segment, until)
    segment.until = until
    segment.unfinished = None


def _last_read_until(segment: Segment, until: float) -> int:
    """Times need not ascend: engines' frames interleave, and a clock can step back."""
    last = 0
    for start, rows in row_blocks(segment, 0, segment.length):
        is_read = np.isin(rows["kind"], (Kind.READ, Kind.DECODE))
        if len(inside := np.flatnonzero(is_read & (rows["time"] > 0) & (rows["time"] <= until))):
            last = start + int(inside[-1]) + 1
        elif is_read.any() and rows["time"][is_read].min() > until:
            break  # thousands of events in a row are all later
    return last


def _events_until(segment: Segment, until: float) -> int:
    second = segment.event(min(2, segment.length))
    least = max(second.stop if second.kind == Kind.CHECKPOINT else 1, _last_read_until(segment, until))
    for start, rows in row_blocks(segment, least, segment.length):
        if len(later := np.flatnonzero((rows["time"] > until) | (rows["kind"] == Kind.BOUNDARY))):
            length = start + int(later[0])
            # An engine connects with no time, just before its first event.
            while length > least and segment.event(length).kind == Kind.SOURCE:
                length -= 1
            return length
    return segment.length
