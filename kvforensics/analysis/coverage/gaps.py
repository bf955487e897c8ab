"""Each gap with its bounds in time, and the interruption that it is to its node."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kvforensics.analysis.coverage.nodes import (
    EARLIEST,
    LATEST,
    Instant,
    Interval,
    Node,
    NodeRecording,
    Nodes,
    observes,
)
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Gap, Moment
from kvforensics.check.restore import NOT_WRITTEN
from kvforensics.check.results import BlindSpot, Extent
from kvforensics.check.results import RawGap as CheckedGap
from kvforensics.store.holes import NOT_RECORDING, Hole
from kvforensics.store.window import STILL_RECORDING

NO_ENGINE = (
    "no supported engine ran in the command. Supported: vLLM, SGLang, Transformers' continuous batching "
    "(`generate_batch`, `transformers serve --continuous-batching`) and `kvforensics.Recorder`, in a Python started "
    "without -I, -E or -S"
)
ALWAYS = Interval(EARLIEST, LATEST)


@dataclass
class BoundedGap:
    why: str
    bounds: Interval = ALWAYS
    interrupts: list[Node] = field(default_factory=list)  # those on which it may hide whole requests
    pool: str | None = None
    slots: list[list[int]] = field(default_factory=list)
    event: int = 0
    time: float | None = None
    step: int | None = None

    def describe(self) -> Gap:
        since, until = (bound.time if 0 < bound.time < math.inf else None for bound in self.bounds)
        return Gap(str(self.why), self.pool, self.slots, Moment(self.event, self.time, self.step), since, until)


def of_hole(hole: Hole, nodes: Nodes) -> BoundedGap:
    its = [node for node in nodes.all if hole.folder in node.folders]
    bounds = Interval(Instant(hole.since, math.inf), Instant(hole.until, 0))
    return BoundedGap(hole.why, bounds, its or nodes.all, time=hole.since or None)


def of_part(part: CheckedStream, nodes: Nodes) -> Iterator[BoundedGap]:
    results = part.results
    spots = {spot.seq: spot for spot in results.blind_spots if spot.extent != Extent.EDGE}
    seqs = np.array([gap.seq for gap in results.gaps], np.int64)
    with_pools = {pool.source for pool in results.pools.values()}
    for checked, row in zip(results.gaps, part.stored.rows(seqs.clip(1)), strict=True):
        gap = BoundedGap(checked.why, pool=part.pool_names.get(checked.pool), slots=checked.slots.tolist())
        gap.event = checked.seq
        gap.time = float(row["time"]) or None
        gap.step = int(row["step"]) or None
        if observes(part):
            _bound(gap, checked, spots.get(checked.seq), nodes.at(part, checked.seq), with_pools)
        else:
            # Findings were lost, and could have named anyone who was there by then.
            gap.bounds = Interval(EARLIEST, Instant(gap.time or math.inf, math.inf))
            gap.interrupts = nodes.of_part(part)
        yield gap
    yield from _after_stops(part, nodes)
    if observes(part) and not results.sources and part.stored.closed:
        yield BoundedGap(NO_ENGINE, interrupts=nodes.of_part(part))


def _after_stops(part: CheckedStream, nodes: Nodes) -> Iterator[BoundedGap]:
    """An engine that joins a recording again reports the time between. One that was replaced meanwhile cannot."""
    last_gap = max((gap.seq for gap in part.results.gaps), default=0)
    for spot in part.results.blind_spots:
        if spot.extent == Extent.EDGE and spot.seq not in part.results.cuts and spot.requests and spot.seq > last_gap:
            recording = nodes.at(part, spot.seq)
            if recording.arrivals and recording.arrivals[-1].event > spot.seq:
                bounds = Interval(Instant(spot.since, spot.seq), Instant(_next_arrival(recording, spot.seq), spot.seq))
                yield BoundedGap(NOT_RECORDING, bounds, [recording.node], event=spot.seq, time=spot.since or None)


def _bound(
    gap: BoundedGap, checked: CheckedGap, spot: BlindSpot | None, recording: NodeRecording, with_pools: set[int]
) -> None:
    node = recording.node
    index = next(index for index, each in enumerate(node.recordings) if each is recording)
    if checked.why == STILL_RECORDING:
        gap.bounds = Interval(Instant(recording.stop, math.inf), LATEST)
        return
    gap.interrupts = [node]
    if checked.why == NOT_WRITTEN:
        before = Instant(node.recordings[index - 1].stop, math.inf) if index else EARLIEST
        gap.bounds = Interval(before, Instant(max(before.time, recording.start), 0))
        return
    if spot is None or _is_of_an_unrecorded_engine(spot, recording, with_pools):
        return
    first = Instant(spot.since, spot.seq)
    last = Instant(max(spot.since, gap.time or _next_arrival(recording, spot.seq)), spot.seq)
    if gap.time and not spot.since:
        first = _last_heard_before(node, gap.time)  # the engine served on its own before it joined
    if spot.extent == Extent.REST and spot.seq == recording.last_event:
        following = node.recordings[index + 1 : index + 2]
        last = max(last, Instant(following[0].start, 0)) if following else LATEST
    if spot.extent == Extent.MODE:
        last = LATEST
    if spot.extent not in (Extent.EVENTS, Extent.REST):
        gap.interrupts = []  # each request is still on record
    gap.bounds = Interval(first, last)


def _is_of_an_unrecorded_engine(spot: BlindSpot, recording: NodeRecording, with_pools: set[int]) -> bool:
    # A checkpoint that had no room for the stamps says so with no source.
    in_checkpoint = spot.sources == {0} and spot.extent == Extent.EVENTS and recording.starts_at_checkpoint
    return with_pools.isdisjoint(spot.sources) and not in_checkpoint


def _next_arrival(recording: NodeRecording, event: int) -> float:
    """For a gap that has no time of its own."""
    if not recording.stop:
        return 0.0
    index = bisect.bisect(recording.arrivals, float(event), key=lambda each: each.event)
    return recording.arrivals[index].time if index < len(recording.arrivals) else recording.stop


def _last_heard_before(node: Node, time: float) -> Instant:
    last_heard = [
        recording.part.results.source_times.get(source, 0.0)
        for recording in node.recordings
        for source in recording.sources
    ]
    earlier = [each for each in last_heard if 0 < each <= time]
    return Instant(max(earlier), math.inf) if earlier else EARLIEST
