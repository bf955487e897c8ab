"""Times that are missing from one node's files, and that no GAP event in them reports."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from kvforensics.events.gap_reasons import GapReason, gap_info, read_gap
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store import folder, manifest
from kvforensics.store.errors import SegmentError
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, row_blocks, span_of
from kvforensics.store.writer import SegmentWriter

_GAPS_ONLY = "gaps_only"
# After losing events, the probe sends these again before it reports the gap. So they do not show that none follows.
_SENT_BEFORE_A_GAP = (Kind.SOURCE, Kind.POOL, Kind.REQUEST, Kind.LABEL, Kind.DEVICE, Kind.OUTPUT)
_LATEST_TIME = 2**34  # a file may hold any number, and a date must be printable


@dataclass(frozen=True)
class Hole:
    why: str
    since: float
    until: float
    folder: Path
    reported_by: Segment | None = None  # the segment before it, if checking that one reports this gap too

    @property
    def span(self) -> Span:
        return Span(self.since, self.until)


def by_node(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Segments that share a folder or a run belong to one node. Each node's come in the order of their recording."""
    runs: dict[object, list[Segment]] = defaultdict(list)
    for segment in segments:
        runs[segment.info.get("run") or segment].append(segment)
    nodes: list[tuple[set[Path], list[list[Segment]]]] = []
    for run in runs.values():
        folders = {segment.path.parent.absolute() for segment in run}
        node_runs = [sorted(run, key=lambda segment: segment.info.get("segment", 0))]
        for other_folders, other_runs in [node for node in nodes if not folders.isdisjoint(node[0])]:
            nodes.remove((other_folders, other_runs))
            folders |= other_folders
            node_runs = other_runs + node_runs
        nodes.append((folders, node_runs))
    return [list(chain.from_iterable(sorted(node_runs, key=_run_order))) for _, node_runs in nodes]


def _run_order(run: list[Segment]) -> tuple[int, float]:
    return _number_in_folder(run[0]), run[0].info.get("began", 0.0)


def _number_in_folder(segment: Segment) -> int:
    """Before format 5, only the file's name had it."""
    match = re.fullmatch(r"segment-(\d+)\.h5", segment.path.name)
    return int(segment.info.get("number") or (match[1] if match else 0))


def between(node: list[Segment]) -> Iterator[Hole]:
    for earlier, later in pairwise(segment for segment in node if "run" in segment.info):
        with contextlib.suppress(SegmentError):  # checking reports it
            if hole := _between(earlier, later):
                yield hole


def _between(earlier: Segment, later: Segment) -> Hole | None:
    if not earlier.length:
        return None
    is_continued = earlier.is_continued()
    same_run = later.info["run"] == earlier.info["run"]
    if same_run and is_continued and later.info.get("segment") == earlier.info.get("segment", 0) + 1:
        return None
    before = span_of(earlier)
    after = span_of(later)
    if before is None or after is None:
        return None
    if not same_run and after.start < before.stop and _number_in_folder(later) <= _number_in_folder(earlier):
        return None  # two servers' files in one folder
    missing = Hole(GapReason.SEGMENTS_MISSING.message(), before.stop, after.start, later.path.parent)
    if is_continued or not earlier.closed:
        return replace(missing, reported_by=earlier)
    is_next_run = (
        earlier.last_event().kind != Kind.BOUNDARY
        and later.info.get("segment") == 1
        and _number_in_folder(later) <= _number_in_folder(earlier) + 1
        and later.info.get("previous_run", earlier.info["run"]) == earlier.info["run"]
    )
    return after_stop(earlier, after.start) if is_next_run else missing


def after_stop(segment: Segment, until: float) -> Hole | None:
    """The time up to `until`, if the engine ran on after the recording was stopped in this segment."""
    events = list(segment.skim((Kind.SOURCE, Kind.CLOSE), 1, segment.length, ["info"]))
    if not events or not events[-1].info.get("left_running") or events[-1].time >= until:
        return None
    reported_by = segment if "why" in events[-1].info or not segment.closed else None
    return Hole(GapReason.NOT_RECORDING.message(), events[-1].time, until, segment.path.parent, reported_by)


def across_cut(segment: Segment, uncut_length: int, following: Segment | None) -> Iterator[Hole]:
    """A gap is reported when it ends. So one that began before the end of a window shows only after the cut."""
    connected, last_heard = _sources_at_end(segment)
    # With no engine connected at the cut, the next to connect says whether it served meanwhile.
    any_source_counts = not connected
    for holder, seq, source, kind in _first_events_after_cut(segment, uncut_length, following):
        if source not in connected and not any_source_counts:
            continue
        info = holder.event(seq).info if kind in (Kind.GAP, Kind.CLOSE) else {}
        if "why" in info and not info.get("lasting"):
            since = last_heard.get(source, max(last_heard.values(), default=0.0))
            yield Hole(read_gap(info), min(since, segment.until), segment.until, segment.path.parent)
        connected.discard(source)
        if not connected:
            return


def _sources_at_end(segment: Segment) -> tuple[set[int], dict[int, float]]:
    """The sources that are still connected, and when each source was last heard from."""
    connected: set[int] = set()
    last_heard: dict[int, float] = {}
    for _, rows in row_blocks(segment, 0, segment.length):
        connected.update(rows["source"][rows["kind"] == Kind.SOURCE].tolist())
        connected.difference_update(rows["source"][rows["kind"] == Kind.CLOSE].tolist())
        activity = rows[_is_activity(rows) & (rows["time"] > 0)]
        last_heard.update(zip(activity["source"].tolist(), activity["time"].tolist(), strict=True))
    return connected, last_heard


def _is_activity(rows: Array) -> Array:
    mask: Array = ~np.isin(rows["kind"], _SENT_BEFORE_A_GAP) & (rows["source"] != 0)
    return mask


def _first_events_after_cut(
    segment: Segment, uncut_length: int, following: Segment | None
) -> Iterator[tuple[Segment, int, int, int]]:
    """For each source, its first activity: the segment, the event's number, the source and the kind."""
    stretches = [(segment, segment.length, uncut_length)]
    if following and following.length > 1:
        checkpoint = following.event(2)
        if checkpoint.kind == Kind.CHECKPOINT:
            stretches.append((following, checkpoint.stop, following.length))
    seen = set()
    for holder, skipped, last in stretches:
        for start, rows in row_blocks(holder, skipped, last):
            activity = np.flatnonzero(_is_activity(rows))
            _, firsts = np.unique(rows["source"][activity], return_index=True)
            for index in np.sort(activity[firsts]).tolist():
                source = int(rows["source"][index])
                if source not in seen:
                    seen.add(source)
                    yield holder, start + index + 1, source, int(rows["kind"][index])


def of_unwritten_run(newest: Segment) -> Hole | None:
    """A flight recorder removes its folder's manifest when a run begins, and writes it when the run ends."""
    home = newest.path.parent
    if not newest.closed or not folder.rotates(home) or (home / manifest.NAME).exists():
        return None
    span = span_of(newest)
    if span is None or newest.last_event().kind == Kind.BOUNDARY:
        return None
    return Hole(GapReason.NOTHING_WRITTEN.message(), span.stop, math.inf, home)


def has_only_gaps(segment: Segment) -> bool:
    return bool(segment.info.get(_GAPS_ONLY))


def write(path: Path, holes: list[Hole]) -> None:
    """They get a segment of their own, so that the other segments can be copied byte for byte."""
    writer = SegmentWriter(path)
    writer.append(Event(Kind.CAPTURE, info={_GAPS_ONLY: True}))
    for hole in holes:
        until = None if math.isinf(hole.until) else hole.until
        writer.append(Event(Kind.GAP, time=hole.since, info=gap_info(hole.why, until=until)))
    writer.close()


def read(segment: Segment) -> Iterator[Hole]:
    for event in segment.events():
        if event.kind == Kind.GAP:
            until = event.info.get("until")
            if until is None or not event.time <= until < _LATEST_TIME:
                until = math.inf
            yield Hole(read_gap(event.info), event.time, until, segment.path.parent)
