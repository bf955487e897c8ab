"""Each gap's bounds in time, and the nodes on which it may hide whole requests."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kvforensics.analysis.coverage.nodes import EARLIEST, LATEST, Instant, Interval, Node, NodeRecording, Nodes
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Gap, Moment, Runs
from kvforensics.check.results import BlindSpot, Extent
from kvforensics.events.gap_reasons import GapReason, reason_of
from kvforensics.store.holes import Hole

ALWAYS = Interval(EARLIEST, LATEST)
_NO_EVENT = Moment(0)


@dataclass
class BoundedGap:
    why: str
    bounds: Interval = ALWAYS
    interrupts: list[Node] = field(default_factory=list)  # the nodes on which it may hide whole requests
    when: Moment = _NO_EVENT
    pool: str | None = None
    slots: Runs = field(default_factory=list)

    def describe(self) -> Gap:
        since, until = (bound.time if 0 < bound.time < math.inf else None for bound in self.bounds)
        return Gap(str(self.why), self.pool, self.slots, self.when, since, until)


def of_hole(hole: Hole, nodes: Nodes) -> BoundedGap:
    affected = [node for node in nodes.all if hole.folder in node.folders]
    bounds = Interval(Instant(hole.since, math.inf), Instant(hole.until, 0))
    return BoundedGap(hole.why, bounds, affected or nodes.all, Moment(0, hole.since or None))


def of_stream(stream: CheckedStream, nodes: Nodes) -> Iterator[BoundedGap]:
    results = stream.results
    spots = {spot.seq: spot for spot in results.blind_spots if spot.extent != Extent.EDGE}
    seqs = np.array([raw.seq for raw in results.gaps], np.int64)
    sources_with_pools = {pool.source for pool in results.pools.values()}
    for raw, row in zip(results.gaps, stream.stored.rows(seqs.clip(1)), strict=True):
        when = Moment(raw.seq, float(row["time"]) or None, int(row["step"]) or None)
        gap = BoundedGap(raw.why, when=when, pool=stream.pool_names.get(raw.pool), slots=raw.slots.tolist())
        if stream.has_only_findings:
            # Findings were lost, and could have named anyone who had arrived by then.
            gap.bounds = Interval(EARLIEST, Instant(when.time or math.inf, math.inf))
            gap.interrupts = nodes.of_stream(stream)
        else:
            _set_bounds(gap, spots.get(raw.seq), nodes.at(stream, raw.seq), sources_with_pools)
        yield gap
    yield from _after_stops(stream, nodes)
    if not stream.has_only_findings and not results.sources and stream.stored.closed:
        yield BoundedGap(GapReason.NO_ENGINE.message(), interrupts=nodes.of_stream(stream))


def _after_stops(stream: CheckedStream, nodes: Nodes) -> Iterator[BoundedGap]:
    """Gaps between a `stop` and later requests. An engine reports that itself, unless it was restarted meanwhile."""
    last_gap = max((gap.seq for gap in stream.results.gaps), default=0)
    for spot in stream.results.blind_spots:
        is_stop = spot.extent == Extent.EDGE and spot.seq not in stream.results.cuts
        if not is_stop or not spot.requests or spot.seq <= last_gap:
            continue
        recording = nodes.at(stream, spot.seq)
        if recording.arrivals and recording.arrivals[-1].event > spot.seq:
            bounds = Interval(Instant(spot.since, spot.seq), Instant(_next_arrival(recording, spot.seq), spot.seq))
            when = Moment(spot.seq, spot.since or None)
            yield BoundedGap(GapReason.NOT_RECORDING.message(), bounds, [recording.node], when)


def _set_bounds(
    gap: BoundedGap, spot: BlindSpot | None, recording: NodeRecording, sources_with_pools: set[int]
) -> None:
    node = recording.node
    index = next(index for index, other in enumerate(node.recordings) if other is recording)
    reason = reason_of(gap.why)
    if reason is GapReason.STILL_RECORDING:
        gap.bounds = Interval(Instant(recording.stop, math.inf), LATEST)
        return
    gap.interrupts = [node]
    if reason is GapReason.NOT_WRITTEN:
        before = Instant(node.recordings[index - 1].stop, math.inf) if index else EARLIEST
        gap.bounds = Interval(before, Instant(max(before.time, recording.start), 0))
        return
    if spot is None or _is_of_an_unrecorded_engine(spot, recording, sources_with_pools):
        return
    time = gap.when.time
    first = Instant(spot.since, spot.seq)
    last = Instant(max(spot.since, time or _next_arrival(recording, spot.seq)), spot.seq)
    if time and not spot.since:
        first = _last_heard_before(node, time)  # the engine was serving before it connected
    if spot.extent == Extent.REST and spot.seq == recording.last_event:
        following = node.recordings[index + 1 : index + 2]
        last = max(last, Instant(following[0].start, 0)) if following else LATEST
    if spot.extent == Extent.MODE:
        last = LATEST
    if spot.extent not in (Extent.EVENTS, Extent.REST):
        gap.interrupts = []  # each request is still on record
    gap.bounds = Interval(first, last)


def _is_of_an_unrecorded_engine(spot: BlindSpot, recording: NodeRecording, sources_with_pools: set[int]) -> bool:
    # A checkpoint that had no room for its slots says so in a gap with no source.
    is_in_checkpoint = spot.sources == {0} and spot.extent == Extent.EVENTS and recording.starts_at_checkpoint
    return sources_with_pools.isdisjoint(spot.sources) and not is_in_checkpoint


def _next_arrival(recording: NodeRecording, event: int) -> float:
    """The end of a gap that has no time of its own."""
    if not recording.stop:
        return 0.0
    index = bisect.bisect(recording.arrivals, float(event), key=lambda arrival: arrival.event)
    return recording.arrivals[index].time if index < len(recording.arrivals) else recording.stop


def _last_heard_before(node: Node, time: float) -> Instant:
    earlier = [heard for recording in node.recordings for heard in recording.last_heard if 0 < heard <= time]
    return Instant(max(earlier), math.inf) if earlier else EARLIEST
