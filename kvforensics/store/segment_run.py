"""Consecutive segments of one collector run, read as one stream. Only the first one's checkpoint is read."""

import bisect
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from kvforensics.events.carried import renumber
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, expand
from kvforensics.store.errors import DamagedFile
from kvforensics.store.event_block import NUMBERS, EventBlock
from kvforensics.store.layout import ROW
from kvforensics.store.reader import WITHOUT_DIGESTS, Segment

_UNKNOWN_REQUEST = "an event names a request that it does not have"


class _PlacedSegment(NamedTuple):
    segment: Segment
    skipped: int  # the events of its checkpoint
    last: int  # its last event that is used
    shift: int  # is added to its event numbers
    requests: Array  # the run's number for each of its requests

    def renumbered(self, event: Event) -> Event:
        if self.skipped:
            try:
                renumber(event, self.requests)
            except IndexError:
                raise DamagedFile(self.segment.path, _UNKNOWN_REQUEST, event.seq - 1) from None
        event.seq += self.shift
        return event

    def renumbered_blocks(self, block: EventBlock) -> Iterator[EventBlock]:
        """The block, whose arrays are changed in place. If an event is bad, those before it come first."""
        rows = block.rows
        numbers = block.heaps[NUMBERS]
        starts = block.bounds[:-1, NUMBERS]
        is_arrival = rows["kind"] == Kind.REQUEST
        counts = np.zeros(len(rows), np.int64)
        counts[rows["kind"] == Kind.DECODE] = rows["stop"][rows["kind"] == Kind.DECODE]
        counts[rows["kind"] == Kind.GROW] = np.diff(block.bounds[:, NUMBERS])[rows["kind"] == Kind.GROW]
        places = expand(np.column_stack([starts, starts + counts]))
        highest = max(rows["request"].max(), rows["ref"][is_arrival].max(initial=0), numbers[places].max(initial=0))
        has_other_numbers = (np.diff(block.bounds[:, NUMBERS]) > 0) & (rows["kind"] > Kind.DEVICE)
        if self.skipped and (highest >= len(self.requests) or numbers[places].min(initial=0) < 0):
            if len(rows) == 1:
                raise DamagedFile(self.segment.path, _UNKNOWN_REQUEST, block.before)
            yield from self.renumbered_blocks(block.part(0, len(rows) // 2))
            yield from self.renumbered_blocks(block.part(len(rows) // 2, len(rows)))
            return
        if self.skipped:
            for index in np.flatnonzero(has_other_numbers).tolist():
                stored = numbers[starts[index] : block.bounds[index + 1, NUMBERS]]
                kind, ref, stop = rows[["kind", "ref", "stop"]][index].item()
                event = Event(kind, ref=ref, stop=stop, numbers=stored, seq=block.before + index + 1)
                stored[:] = self.renumbered(event).numbers
            rows["request"] = self.requests[rows["request"]]
            rows["ref"][is_arrival] = self.requests[rows["ref"][is_arrival]]
            numbers[places] = self.requests[numbers[places]]
        yield block._replace(before=block.before + self.shift)


class SegmentRun:
    """Reads like a `Segment`."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.path = segments[0].path
        self.info = segments[0].info
        self.closed = segments[-1].closed
        self.unfinished = segments[-1].unfinished
        self.until = segments[-1].until
        self.length = 0
        self._placed: list[_PlacedSegment] = []
        request_count = 0
        for segment in segments:
            skipped, carried = self._read_checkpoint(segment) if self._placed else (0, np.zeros(0, np.int64))
            last = segment.length
            most_requests = last
            if segment is not segments[-1]:
                last -= 1  # its BOUNDARY, which says how many requests it declared
                most_requests = min(last, segment.last_event().stop)
            new = request_count + 1 + np.arange(max(most_requests - len(carried), 0))
            requests = np.concatenate([[0], carried, new])
            self._placed.append(_PlacedSegment(segment, skipped, last, self.length - skipped, requests))
            self.length += last - skipped
            request_count += len(new)

    def _read_checkpoint(self, segment: Segment) -> tuple[int, Array]:
        """The checkpoint's last event, and the run's numbers for the requests that it carries over."""
        event = segment.event(min(2, segment.length))
        previous = self._placed[-1].requests
        all_known = ((event.numbers > 0) & (event.numbers < len(previous))).all()
        if event.kind != Kind.CHECKPOINT or not 2 <= event.stop <= segment.length or not all_known:
            raise DamagedFile(segment.path, "its checkpoint does not follow from the segment before", 0)
        return event.stop, previous[event.numbers]

    def events(self) -> Generator[Event, None, None]:
        for placed in self._placed:
            with closing(placed.segment.events(placed.skipped, placed.last)) as events:
                yield from map(placed.renumbered, events)

    def blocks(self) -> Generator[EventBlock, None, None]:
        for placed in self._placed:
            with closing(placed.segment.blocks(placed.skipped, placed.last)) as blocks:
                for block in blocks:
                    yield from placed.renumbered_blocks(block)

    def skim(
        self, kinds: Collection[int], first: int, last: int, heaps: Collection[str] = WITHOUT_DIGESTS
    ) -> Iterator[Event]:
        for placed in self._placed:
            own_first = max(first - placed.shift, placed.skipped + 1)
            own_last = min(last - placed.shift, placed.last)
            if own_first <= own_last:
                yield from map(placed.renumbered, placed.segment.skim(kinds, own_first, own_last, heaps))

    def _find(self, seq: int) -> _PlacedSegment:
        return self._placed[bisect.bisect_left(self._placed, seq, key=lambda placed: placed.last + placed.shift)]

    def locate(self, seq: int) -> tuple[Segment, int]:
        placed = self._find(seq)
        return placed.segment, seq - placed.shift

    def node_stream(self, seq: int) -> "SegmentRun":
        return self

    def event(self, seq: int) -> Event:
        placed = self._find(seq)
        return placed.renumbered(placed.segment.event(seq - placed.shift))

    def rows(self, seqs: Array) -> Array:
        rows = np.empty(len(seqs), ROW)
        for placed in self._placed:
            inside = (placed.skipped + placed.shift < seqs) & (seqs <= placed.last + placed.shift)
            if inside.any():
                own_rows = placed.segment.rows(seqs[inside] - placed.shift)
                own_rows["request"] = placed.requests[own_rows["request"]]
                rows[inside] = own_rows
        return rows


def stitch_runs(segments: list[Segment]) -> list[Segment | SegmentRun]:
    """Keeps the order given. A segment with no neighbour stays as it is."""
    if len(segments) < 2:
        return list(segments)
    by_position: dict[tuple[str, int], Segment] = {}
    for segment in segments:
        run = segment.info.get("run")
        index = segment.info.get("segment")
        if run is not None and index is not None:
            by_position.setdefault((run, index), segment)
    next_segment = {
        segment: by_position[run, index + 1]
        for (run, index), segment in by_position.items()
        if (run, index + 1) in by_position and segment.is_continued()
    }
    continuations = set(next_segment.values())
    chains = [[segment] for segment in segments if segment not in continuations]
    for chain in chains:
        while chain[-1] in next_segment:
            chain.append(next_segment[chain[-1]])
    return [SegmentRun(chain) if len(chain) > 1 else chain[0] for chain in chains]
