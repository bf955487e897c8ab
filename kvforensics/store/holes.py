"""Stretches of one node's recording that its files do not have, and which no event in them reports."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from kvforensics.events.model import GOES_ON, Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store import manifest
from kvforensics.store.errors import SegmentError
from kvforensics.store.folder import PINNED
from kvforensics.store.reader import Segment
from kvforensics.store.spans import row_blocks, span_of
from kvforensics.store.writer import SegmentWriter

SEGMENTS_MISSING = "segments from the middle of the recording are not here: they were rotated away, or left out"
LAST_SEGMENTS_MISSING = "the last segments are in the manifest, but not here"
NOTHING_WRITTEN = "a later run of the recorder wrote no segment: the disk was full, or its collector was killed"
NOT_RECORDING = "the recording had stopped, and the engine went on"
_GAPS_ONLY = "gaps_only"
# After a loss, the probe repeats its pools and requests before it reports the gap.
_SAYS_NOTHING_OF_A_GAP = (Kind.SOURCE, Kind.POOL, Kind.REQUEST, Kind.LABEL, Kind.DEVICE)
_LATEST_TIME = 2**34  # a file may say anything, and a date must be printable


@dataclass(frozen=True)
class Hole:
    why: str
    since: float
    until: float
    folder: Path
    reported_by: Segment | None = None  # the one before it, if that ends with a gap of its own


def by_node(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Segments that share a folder or a run are one node's. Each node's are in the order of their recording."""
    runs: dict[object, list[Segment]] = defaultdict(list)
    for segment in segments:
        runs[segment.info.get("run") or segment].append(segment)
    nodes: list[tuple[set[Path], list[list[Segment]]]] = []
    for run in runs.values():
        folders = {each.path.parent.absolute() for each in run}
        its_runs = [sorted(run, key=lambda each: each.info.get("segment", 0))]
        for node in [node for node in nodes if not folders.isdisjoint(node[0])]:
            nodes.remove(node)
            folders |= node[0]
            its_runs = [*node[1], *its_runs]
        nodes.append((folders, its_runs))
    return [list(chain.from_iterable(sorted(its_runs, key=_order))) for _, its_runs in nodes]


def _order(run: list[Segment]) -> tuple[int, float]:
    return _number(run[0]), run[0].info.get("began", 0.0)


def _number(segment: Segment) -> int:
    """Its place in its recorder's folder. Before format 5, only its name told that."""
    named = re.fullmatch(r"segment-(\d+)\.h5", segment.path.name)
    return int(segment.info.get("number") or (named[1] if named else 0))


def between(node: list[Segment]) -> Iterator[Hole]:
    for earlier, later in pairwise(each for each in node if "run" in each.info):
        with contextlib.suppress(SegmentError):  # checking reports it
            if hole := _between(earlier, later):
                yield hole


def _between(earlier: Segment, later: Segment) -> Hole | None:
    if not earlier.length:
        return None
    last = earlier.event(earlier.length)
    goes_on = (last.kind, last.ref) == (Kind.BOUNDARY, GOES_ON)
    same_run = later.info["run"] == earlier.info["run"]
    if same_run and goes_on and later.info.get("segment") == earlier.info.get("segment", 0) + 1:
        return None
    before = span_of(earlier)
    after = span_of(later)
    if before is None or after is None:
        return None
    if not same_run and after.start < before.stop and _number(later) <= _number(earlier):
        return None  # two servers' files in one folder
    if goes_on or not earlier.closed:
        return Hole(SEGMENTS_MISSING, before.stop, after.start, later.path.parent, reported_by=earlier)
    is_next_run = (
        last.kind != Kind.BOUNDARY
        and later.info.get("segment") == 1
        and _number(later) <= _number(earlier) + 1
        and later.info.get("previous_run", earlier.info["run"]) == earlier.info["run"]
    )
    if is_next_run:
        return after_stop(earlier, after.start)
    return Hole(SEGMENTS_MISSING, before.stop, after.start, later.path.parent)


def after_stop(last: Segment, until: float) -> Hole | None:
    """The time up to `until`, if the engine ran on after this segment's recording of it was stopped."""
    events = list(last.skim((Kind.SOURCE, Kind.CLOSE), 1, last.length, ["info"]))
    if not events or not events[-1].info.get("left_running") or events[-1].time >= until:
        return None
    reported = "why" in events[-1].info or not last.closed
    return Hole(NOT_RECORDING, events[-1].time, until, last.path.parent, last if reported else None)


def across_cut(segment: Segment, uncut_length: int, following: Segment | None) -> Iterator[Hole]:
    """A gap is reported when it ends. So one that began before a window was cut shows only after the cut."""
    running, last_heard = _sources_at_end(segment)
    # With no engine connected at the cut, the next to connect says whether it served meanwhile.
    takes_any = not running
    for home, seq, source, kind in _first_events(segment, uncut_length, following):
        if source not in running and not takes_any:
            continue
        info = home.event(seq).info if kind in (Kind.GAP, Kind.CLOSE) else {}
        if "why" in info and not info.get("lasting"):
            since = last_heard.get(source, max(last_heard.values(), default=0.0))
            yield Hole(info["why"], min(since, segment.until), segment.until, segment.path.parent)
        running.discard(source)
        if not running:
            return


def _sources_at_end(segment: Segment) -> tuple[set[int], dict[int, float]]:
    """Those still connected, and when each was last heard from."""
    running: set[int] = set()
    last_heard: dict[int, float] = {}
    for _, rows in row_blocks(segment, 0, segment.length):
        running.update(rows["source"][rows["kind"] == Kind.SOURCE].tolist())
        running.difference_update(rows["source"][rows["kind"] == Kind.CLOSE].tolist())
        telling = rows[_is_telling(rows) & (rows["time"] > 0)]
        last_heard.update(zip(telling["source"].tolist(), telling["time"].tolist(), strict=True))
    return running, last_heard


def _is_telling(rows: Array) -> Array:
    telling: Array = ~np.isin(rows["kind"], _SAYS_NOTHING_OF_A_GAP) & (rows["source"] != 0)
    return telling


def _first_events(
    segment: Segment, uncut_length: int, following: Segment | None
) -> Iterator[tuple[Segment, int, int, int]]:
    """Each source's first event after the cut: its segment, number, source and kind."""
    stretches = [(segment, segment.length, uncut_length)]
    if following and following.length > 1 and (checkpoint := following.event(2)).kind == Kind.CHECKPOINT:
        stretches.append((following, checkpoint.stop, following.length))
    seen = set()
    for home, skipped, last in stretches:
        for start, rows in row_blocks(home, skipped, last):
            telling = np.flatnonzero(_is_telling(rows))
            _, firsts = np.unique(rows["source"][telling], return_index=True)
            for index in np.sort(telling[firsts]).tolist():
                if (source := int(rows["source"][index])) not in seen:
                    seen.add(source)
                    yield home, start + index + 1, source, int(rows["kind"][index])


def of_unwritten_run(newest: Segment) -> Hole | None:
    """A flight recorder removes its folder's manifest when a run begins, and writes it when one ends."""
    home = newest.path.parent
    if not newest.closed or not (home / PINNED).exists() or (home / manifest.NAME).exists():
        return None
    span = span_of(newest)
    if span is None or newest.event(newest.length).kind == Kind.BOUNDARY:
        return None
    return Hole(NOTHING_WRITTEN, span.stop, math.inf, home)


def has_only_gaps(segment: Segment) -> bool:
    return bool(segment.info.get(_GAPS_ONLY))


def write(path: Path, holes: list[Hole]) -> None:
    """As a segment of its own, so that the others can be copied byte for byte."""
    writer = SegmentWriter(path)
    writer.append(Event(Kind.CAPTURE, info={_GAPS_ONLY: True}))
    for hole in holes:
        until = None if math.isinf(hole.until) else hole.until
        writer.append(Event(Kind.GAP, time=hole.since, info={"why": hole.why, "until": until}))
    writer.close()


def read(segment: Segment) -> Iterator[Hole]:
    for event in segment.events():
        if event.kind == Kind.GAP:
            until = event.info.get("until")
            if not isinstance(until, int | float) or not event.time <= until < _LATEST_TIME:
                until = math.inf
            yield Hole(event.info["why"], event.time, until, segment.path.parent)
