"""Selecting the segments that cover a window of time, and finding the parts of the window that they lack."""

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import Kind
from kvforensics.store import holes, listing
from kvforensics.store.duplicates import without_duplicates
from kvforensics.store.errors import SegmentError
from kvforensics.store.heartbeat import CommitProgress
from kvforensics.store.holes import Hole
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, row_blocks, span_of

ALL_TIME = Span(-math.inf, math.inf)


@dataclass
class WindowSelection:
    segments: list[Segment]
    holes: list[Hole]


def select(segments: list[Segment], window: Span, recorders: Mapping[Path, CommitProgress]) -> WindowSelection:
    """A segment is taken from its start, where its checkpoint is, and is cut where the window ends."""
    recordings = []
    chosen: set[Segment] = set()
    missing: list[Hole] = []
    for segment in without_duplicates([segment for segment in segments if not isinstance(segment, KeptFindings)]):
        try:
            if holes.has_only_gaps(segment):
                missing += [hole for hole in holes.read(segment) if _overlaps(hole, window)]
            elif segment.info.get("findings_only"):  # a redacted copy of a findings file
                chosen.update(_cut_to_window([segment], window))
            else:
                recordings.append(segment)
        except SegmentError:
            chosen.add(segment)  # checking reports it
    for node in holes.by_node(recordings):
        of_node = _select_in_node(node, window, recorders.get(node[-1].path.parent))
        chosen.update(of_node.segments)
        missing += of_node.holes
    selected = [segment for segment in segments if segment in chosen]
    findings_files = {segment.data: segment for segment in segments if isinstance(segment, KeptFindings)}
    for file in findings_files.values():
        in_window = file if window == ALL_TIME else file.within(*window)
        if in_window:
            selected.append(in_window)
    # An export records its holes, and its segments show the same ones again.
    unique_holes = {(hole.folder, hole.since): hole for hole in missing}
    return WindowSelection(selected, list(unique_holes.values()))


def _select_in_node(node: list[Segment], window: Span, recorder: CommitProgress | None) -> WindowSelection:
    missing = [hole for hole in holes.between(node) if _overlaps(hole, window)]
    newest = node[-1]
    if newest.path in listing.segment_files(newest.path.parent)[-1:]:
        with contextlib.suppress(SegmentError):
            unwritten = holes.of_unwritten_run(newest)
            if unwritten and _overlaps(unwritten, window):
                missing.append(unwritten)
    uncut_lengths = [segment.length for segment in node]
    chosen = _cut_to_window(node, window)
    for segment, uncut_length, following in zip(node, uncut_lengths, [*node[1:], None], strict=True):
        if segment.until:
            with contextlib.suppress(SegmentError):
                missing += holes.across_cut(segment, uncut_length, following)
    if recorder and newest.length and not newest.until:
        if not chosen and window.stop >= newest.info.get("began", 0.0):
            chosen = [newest]  # nothing has happened since the window began, or nothing was written
        if recorder.keeps_up and newest in chosen and not newest.damage:
            _cut_at_last_commit(newest, min(window.stop, recorder.until), window)
    if chosen and window != ALL_TIME:
        with contextlib.suppress(SegmentError):
            if stopped := holes.after_stop(chosen[-1], min(window.stop, time.time())):
                missing.append(stopped)
    unreported = [
        replace(hole, until=min(hole.until, window.stop), reported_by=None)
        for hole in missing
        if hole.reported_by not in chosen or hole.reported_by.until
    ]
    return WindowSelection(chosen, unreported)


def _overlaps(hole: Hole, window: Span) -> bool:
    return hole.since < window.stop and window.start < hole.until


def _cut_to_window(segments: list[Segment], window: Span) -> list[Segment]:
    """Of a segment outside the window, only the first and last rows are read."""
    if window == ALL_TIME:
        return segments
    chosen: list[Segment] = []
    to_cut: dict[object, Segment] = {}  # by run: the last chosen segment that goes on past the window
    for segment in segments:
        with contextlib.suppress(SegmentError):  # a damaged one may be of that time, and checking reports it
            span = span_of(segment)
            run = segment.info.get("run") or segment
            if span is None or span.stop < window.start:
                continue
            # A collector that lags puts reads from within the window into a segment that began after it.
            if span.start > window.stop and not (run in to_cut and _last_read_until(segment, window.stop)):
                if run in to_cut:
                    _cut(to_cut.pop(run), window.stop)
                continue
            if span.stop > window.stop:
                to_cut[run] = segment
        chosen.append(segment)
    for segment in to_cut.values():
        with contextlib.suppress(SegmentError):
            _cut(segment, window.stop)
    return chosen


def _cut_at_last_commit(segment: Segment, until: float, window: Span) -> None:
    span = span_of(segment)
    _cut(segment, max(until, span.stop) if span else until)
    if window == ALL_TIME:
        # All of the recording was asked for, and it has no end yet.
        segment.unfinished = GapReason.STILL_RECORDING.message()


def _cut(segment: Segment, until: float) -> None:
    segment.length = _count_events_until(segment, until)
    segment.until = until
    segment.unfinished = None


def _header_length(segment: Segment) -> int:
    """Its CAPTURE and its checkpoint, which may repeat the last reads of the segment before."""
    second = segment.event(min(2, segment.length))
    return second.stop if second.kind == Kind.CHECKPOINT else 1


def _last_read_until(segment: Segment, until: float) -> int:
    """The number of the last read up to that time, or 0. Times need not ascend: engines interleave, clocks step."""
    last = 0
    for start, rows in row_blocks(segment, _header_length(segment), segment.length):
        is_read = np.isin(rows["kind"], (Kind.READ, Kind.DECODE))
        in_time = np.flatnonzero(is_read & (rows["time"] > 0) & (rows["time"] <= until))
        if len(in_time):
            last = start + int(in_time[-1]) + 1
        elif is_read.any() and rows["time"][is_read].min() > until:
            break  # thousands of events in a row are all later
    return last


def _count_events_until(segment: Segment, until: float) -> int:
    at_least = max(_header_length(segment), _last_read_until(segment, until))
    for start, rows in row_blocks(segment, at_least, segment.length):
        later = np.flatnonzero((rows["time"] > until) | (rows["kind"] == Kind.BOUNDARY))
        if len(later):
            length = start + int(later[0])
            # A SOURCE has no time, and belongs with its engine's first event.
            while length > at_least and segment.event(length).kind == Kind.SOURCE:
                length -= 1
            return length
    return segment.length
