"""For each node: when it was recorded, and the interruptions in which whole requests may have gone unrecorded."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.store import holes
from kvforensics.store.joined import JoinedStream
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun
from kvforensics.store.spans import Span


class Instant(NamedTuple):
    """Where times are equal or missing, the order of events decides."""

    time: float
    event: float


EARLIEST = Instant(-math.inf, 0)
LATEST = Instant(math.inf, 0)


class Interval(NamedTuple):
    first: Instant
    last: Instant


@dataclass
class NodeRecording:
    """Consecutive segments of one collector's run."""

    part: CheckedStream
    node: "Node"
    sources: set[int]
    last_event: int
    start: float = 0.0
    stop: float = 0.0
    starts_at_checkpoint: bool = False
    is_cut: bool = False
    arrivals: list[Instant] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    """One collector's folder, with the windows that were exported from it."""

    folders: set[Path]
    recordings: list[NodeRecording] = field(default_factory=list)  # in order
    interruptions: list[Interval] = field(default_factory=list)  # in order and apart, after `merge_interruptions`

    def merge_interruptions(self) -> None:
        merged: list[Interval] = []
        for each in sorted(self.interruptions):
            if merged and each.first <= merged[-1].last:
                merged[-1] = Interval(merged[-1].first, max(merged[-1].last, each.last))
            else:
                merged.append(each)
        self.interruptions = merged

    def uninterrupted_around(self, interval: Interval) -> Interval | None:
        """From the interruption before it to the one after. None if one falls into it."""
        index = bisect.bisect_left(self.interruptions, interval.first, key=lambda each: each.last)
        following = self.interruptions[index].first if index < len(self.interruptions) else LATEST
        if following <= interval.last:
            return None
        return Interval(self.interruptions[index - 1].last if index else EARLIEST, following)

    @property
    def window(self) -> Span:
        """Outside it the node was recorded too, but that is not here."""
        first = self.recordings[0]
        last = self.recordings[-1]
        return Span(first.start if first.starts_at_checkpoint else -math.inf, last.stop if last.is_cut else math.inf)

    @property
    def recorded(self) -> list[Span]:
        return merge_spans([Span(each.start, each.stop) for each in self.recordings if each.start])

    @property
    def observed(self) -> list[Span]:
        starts = [-math.inf, *(each.last.time for each in self.interruptions)]
        stops = [*(each.first.time for each in self.interruptions), math.inf]
        return [span for limits in map(Span, starts, stops) for span in clipped(self.recorded, limits)]


def merge_spans(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = Span(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def clipped(spans: list[Span], limits: Span) -> list[Span]:
    inside = (Span(max(each.start, limits.start), min(each.stop, limits.stop)) for each in spans)
    return [each for each in inside if each.start <= each.stop]


def observes(part: CheckedStream) -> bool:
    """A file of findings that outlived their segments shows harm, and clears nobody."""
    return not part.has_only_findings


class Nodes:
    def __init__(self, parts: Sequence[CheckedStream]) -> None:
        observing = [part for part in parts if observes(part)]
        self.all: list[Node] = []
        self._of_segment: dict[Segment, NodeRecording] = {}
        self._of_source: dict[tuple[CheckedStream, int], NodeRecording] = {}
        # By request: where it was recorded, and from its arrival to the last moment that it may have been missed.
        self.places: dict[int, tuple[NodeRecording, Interval]] = {}
        node_of: dict[Segment, Node] = {}
        order: dict[Segment, int] = {}
        for segments in holes.by_node(segment for part in observing for segment in part.stored.segments):
            self.all.append(Node({each.path.parent for each in segments}))
            node_of |= dict.fromkeys(segments, self.all[-1])
            order |= {segment: index for index, segment in enumerate(segments)}
        found = [pair for part in observing for pair in self._recordings(part, node_of)]
        for _, recording in sorted(found, key=lambda pair: order[pair[0]]):
            recording.node.recordings.append(recording)

    def at(self, part: CheckedStream, event: int) -> NodeRecording:
        return self._of_segment[part.stored.locate(event)[0]]

    def of_source(self, part: CheckedStream, source: int) -> NodeRecording | None:
        return self._of_source.get((part, source))

    def of_part(self, part: CheckedStream) -> list[Node]:
        """A findings file belongs to the node of its folder."""
        folders = {each.path.parent for each in part.stored.segments}
        return [node for node in self.all if not folders.isdisjoint(node.folders)]

    def _recordings(self, part: CheckedStream, node_of: dict[Segment, Node]) -> list[tuple[Segment, NodeRecording]]:
        """Each with its first segment."""
        results = part.results
        streams: list[tuple[Segment | SegmentRun, set[int], list[int], int]] = []
        if isinstance(part.stored, JoinedStream):
            for member in part.stored.members:
                last_event = int(member.ours(np.array(member.stream.length)))
                sources = set(member.sources.values()) - {0}
                streams.append((member.stream, sources, member.requests[1:].tolist(), last_event))
        else:
            streams.append((part.stored, set(results.sources), list(results.requests), part.stored.length))
        found = []
        for stream, sources, _, last_event in streams:
            recording = NodeRecording(part, node_of[stream.segments[0]], sources, last_event)
            self._of_segment |= dict.fromkeys(stream.segments, recording)
            self._of_source |= {(part, source): recording for source in sources}
            found.append((stream.segments[0], recording))
        for event, time in results.checkpoints.items():
            recording = self.at(part, event)
            recording.start = max(recording.start, time)
            recording.starts_at_checkpoint = True
        for event, time in results.cuts.items():
            recording = self.at(part, event)
            recording.stop = min(recording.stop or time, time)
            recording.is_cut = True
        for (_, recording), (_, _, requests, _) in zip(found, streams, strict=True):
            self._place_requests(recording, requests)
        return found

    def _place_requests(self, recording: NodeRecording, requests: list[int]) -> None:
        part = recording.part
        own = {number: part.results.requests[number] for number in requests}
        own = {number: each for number, each in own.items() if not each.info.get("remote")}
        arrivals = [each.arrived for each in own.values() if each.arrived]
        if not recording.starts_at_checkpoint:
            recording.start = min(arrivals, default=0.0)
        if not recording.is_cut:
            last_heard = [part.results.source_times.get(source, 0.0) for source in recording.sources]
            recording.stop = max([recording.start, *arrivals, *last_heard])
        time = 0.0
        for number, request in own.items():
            time = request.arrived or time
            arrival = Instant(time, request.first_event)
            recording.arrivals.append(arrival)
            # One that a checkpoint remembers had KV in a pool until then.
            last = max(arrival, Instant(recording.start, request.first_event)) if request.carried else arrival
            self.places[number + part.offset] = recording, Interval(arrival, last)
