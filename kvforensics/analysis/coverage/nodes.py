"""For each node: when it was recorded, and the interruptions in which whole requests may have gone unrecorded."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.store import holes
from kvforensics.store.joined import node_shares
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span


class Instant(NamedTuple):
    """A point in a recording. Instants sort by time, and where times are equal or missing, by the event's number."""

    time: float
    event: float


EARLIEST = Instant(-math.inf, 0)
LATEST = Instant(math.inf, 0)


class Interval(NamedTuple):
    first: Instant
    last: Instant


Range = TypeVar("Range", Span, Interval)


def merge_overlapping(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for item in sorted(ranges):
        start, stop = item
        if merged and start <= merged[-1][1]:
            previous_start, previous_stop = merged.pop()
            item = type(item)(previous_start, max(previous_stop, stop))
        merged.append(item)
    return merged


def clip(spans: list[Span], limits: Span) -> list[Span]:
    inside = (Span(max(span.start, limits.start), min(span.stop, limits.stop)) for span in spans)
    return [span for span in inside if span.start <= span.stop]


@dataclass
class NodeRecording:
    """Consecutive segments of one collector's run."""

    stream: CheckedStream
    node: "Node"
    sources: set[int]
    last_event: int
    start: float = 0.0
    stop: float = 0.0
    starts_at_checkpoint: bool = False
    is_cut: bool = False  # by --until
    arrivals: list[Instant] = field(default_factory=list)

    @property
    def last_heard(self) -> list[float]:
        """For each source, the time of its last event."""
        return [self.stream.results.source_times.get(source, 0.0) for source in self.sources]


@dataclass(eq=False)
class Node:
    """One collector's folder, with the windows that were exported from it."""

    folders: set[Path]
    recordings: list[NodeRecording] = field(default_factory=list)  # in order
    interruptions: list[Interval] = field(default_factory=list)  # `Coverage` sorts and merges them

    def uninterrupted_around(self, interval: Interval) -> Interval | None:
        """The longest interval without an interruption that contains this one. None if this one has an interruption."""
        index = bisect.bisect_left(self.interruptions, interval.first, key=lambda interruption: interruption.last)
        previous = self.interruptions[index - 1].last if index else EARLIEST
        following = self.interruptions[index].first if index < len(self.interruptions) else LATEST
        return Interval(previous, following) if following > interval.last else None

    @property
    def window(self) -> Span:
        """The part of the node's recording that the capture was cut to. An end that was not cut is infinite."""
        first = self.recordings[0]
        last = self.recordings[-1]
        return Span(first.start if first.starts_at_checkpoint else -math.inf, last.stop if last.is_cut else math.inf)

    @property
    def recorded(self) -> list[Span]:
        return merge_overlapping(Span(part.start, part.stop) for part in self.recordings if part.start)

    @property
    def observed(self) -> list[Span]:
        """When it was recorded without interruption."""
        starts = [-math.inf, *(interruption.last.time for interruption in self.interruptions)]
        stops = [*(interruption.first.time for interruption in self.interruptions), math.inf]
        recorded = self.recorded
        return [span for limits in map(Span, starts, stops) for span in clip(recorded, limits)]


class Nodes:
    """All nodes of a capture. A findings file makes no node of its own: it belongs to that of its folder."""

    def __init__(self, streams: Sequence[CheckedStream]) -> None:
        self.all: list[Node] = []
        # By record: where it was recorded, and when it arrived. For one from a checkpoint, until that checkpoint.
        self.places: dict[int, tuple[NodeRecording, Interval]] = {}
        self._by_segment: dict[Segment, NodeRecording] = {}
        self._by_source: dict[tuple[CheckedStream, int], NodeRecording] = {}
        self._by_first_segment: dict[Segment, NodeRecording] = {}

        node_of: dict[Segment, Node] = {}  # in order within each node
        for segments in holes.by_node(segment for stream in streams for segment in stream.stored.segments):
            node = Node({segment.path.parent for segment in segments})
            self.all.append(node)
            node_of |= dict.fromkeys(segments, node)
        for stream in streams:
            self._add_recordings(stream, node_of)
        for segment, node in node_of.items():
            if segment in self._by_first_segment:
                node.recordings.append(self._by_first_segment[segment])

    def at(self, stream: CheckedStream, event: int) -> NodeRecording:
        segment, _ = stream.stored.locate(event)
        return self._by_segment[segment]

    def of_source(self, stream: CheckedStream, source: int) -> NodeRecording | None:
        return self._by_source.get((stream, source))

    def of_stream(self, stream: CheckedStream) -> list[Node]:
        folders = {segment.path.parent for segment in stream.stored.segments}
        return [node for node in self.all if not folders.isdisjoint(node.folders)]

    def _add_recordings(self, stream: CheckedStream, node_of: dict[Segment, Node]) -> None:
        results = stream.results
        shares = node_shares(stream.stored, results.sources, requests=results.requests)
        for share in shares:
            segments = share.stream.segments
            recording = NodeRecording(stream, node_of[segments[0]], set(share.sources), share.last_event)
            self._by_first_segment[segments[0]] = recording
            self._by_segment |= dict.fromkeys(segments, recording)
            self._by_source |= {(stream, source): recording for source in share.sources}
        for event, time in results.checkpoints.items():
            recording = self.at(stream, event)
            recording.start = max(recording.start, time)
            recording.starts_at_checkpoint = True
        for event, time in results.cuts.items():
            recording = self.at(stream, event)
            recording.stop = min(recording.stop or time, time)
            recording.is_cut = True
        for share in shares:
            self._place_requests(self._by_segment[share.stream.segments[0]], share.requests)

    def _place_requests(self, recording: NodeRecording, numbers: list[int]) -> None:
        stream = recording.stream
        requests = {number: stream.results.requests[number] for number in numbers}
        requests = {number: request for number, request in requests.items() if not request.info.get("remote")}
        # The writer of regained KV names the run that recorded it, and arrived before this recording.
        arrivals = [request.arrived for request in requests.values() if request.arrived and "run" not in request.info]
        if not recording.starts_at_checkpoint:
            recording.start = min(arrivals, default=0.0)
        if not recording.is_cut:
            recording.stop = max([recording.start, *arrivals, *recording.last_heard])
        time = 0.0
        for number, request in requests.items():
            arrival = Instant(request.arrived or time, request.first_event)
            if "run" not in request.info:
                time = arrival.time
                recording.arrivals.append(arrival)
            # A request that a checkpoint remembers had KV in a pool until that checkpoint.
            last = max(arrival, Instant(recording.start, request.first_event)) if request.carried else arrival
            self.places[number + stream.offset] = (recording, Interval(arrival, last))
