"""Consecutive segments of one collector's run, read as one: only the first one's checkpoint is needed."""

import bisect
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from kvforensics.events.carried import renumber
from kvforensics.events.model import GOES_ON, Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store.errors import DamagedFile
from kvforensics.store.layout import ROW
from kvforensics.store.reader import WITHOUT_DIGESTS, Segment


class _Member(NamedTuple):
    segment: Segment
    skipped: int  # events at its start
    last: int
    shift: int  # from its events' numbers to ours
    requests: Array  # our number for each of its own


def stitch_runs(segments: list[Segment]) -> "list[Segment | SegmentRun]":
    """In the order given. Segments with no neighbour stay as they are."""
    if len(segments) < 2:
        return list(segments)
    places = {segment: place for segment in segments if (place := _place(segment))}
    by_place = {place: segment for segment, place in reversed(places.items())}
    following = {
        segment: by_place[run, index + 1]
        for segment, (run, index) in places.items()
        if by_place[run, index] is segment and (run, index + 1) in by_place and _goes_on(segment)
    }
    chains, later = [], set(following.values())
    for chain in ([segment] for segment in segments if segment not in later):
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        chains.append(chain)
    return [SegmentRun(chain) if len(chain) > 1 else chain[0] for chain in chains]


def _place(segment: Segment) -> tuple[str, int] | None:
    run, index = segment.info.get("run"), segment.info.get("segment")
    return (run, index) if isinstance(run, str) and isinstance(index, int) else None


def _goes_on(segment: Segment) -> bool:
    last = segment.event(segment.length)
    return (last.kind, last.ref) == (Kind.BOUNDARY, GOES_ON)


class SegmentRun:
    """Stands in for a segment."""

    def __init__(self, segments: list[Segment]) -> None:
        self.path, self.info, self.closed = segments[0].path, segments[0].info, segments[-1].closed
        self.segments, self.unfinished, self.until = segments, segments[-1].unfinished, segments[-1].until
        self._members: list[_Member] = []
        self.length = requests = 0
        for segment in segments:
            skipped, carried = self._checkpoint(segment) if self._members else (0, np.zeros(0, np.int64))
            last = segment.length - (segment is not segments[-1])
            declared = last if segment is segments[-1] else min(last, segment.event(segment.length).stop)
            fresh = requests + 1 + np.arange(max(declared - len(carried), 0))
            numbers = np.concatenate([[0], carried, fresh])
            self._members.append(_Member(segment, skipped, last, self.length - skipped, numbers))
            self.length, requests = self.length + last - skipped, requests + len(fresh)

    def _checkpoint(self, segment: Segment) -> tuple[int, Array]:
        event, before = segment.event(min(2, segment.length)), self._members[-1].requests
        known = ((event.numbers > 0) & (event.numbers < len(before))).all()
        if event.kind != Kind.CHECKPOINT or not 2 <= event.stop <= segment.length or not known:
            raise DamagedFile(segment.path, "its checkpoint does not follow from the segment before", 0)
        return event.stop, before[event.numbers]

    def events(self) -> Generator[Event, None, None]:
        for member in self._members:
            with closing(member.segment.events(member.skipped, member.last)) as events:
                for event in events:
                    yield _ours(member, event)

    def skim(
        self, kinds: Collection[int], first: int, last: int, heaps: Collection[str] = WITHOUT_DIGESTS
    ) -> Iterator[Event]:
        for member in self._members:
            start, stop = max(first - member.shift, member.skipped + 1), min(last - member.shift, member.last)
            for event in member.segment.skim(kinds, start, stop, heaps) if start <= stop else ():
                yield _ours(member, event)

    def _member(self, seq: int) -> _Member:
        return self._members[bisect.bisect_left(self._members, seq, key=lambda each: each.last + each.shift)]

    def locate(self, seq: int) -> tuple[Segment, int]:
        member = self._member(seq)
        return member.segment, seq - member.shift

    def home(self, seq: int) -> "SegmentRun":
        return self

    def event(self, seq: int) -> Event:
        member = self._member(seq)
        return _ours(member, member.segment.event(seq - member.shift))

    def rows(self, seqs: Array) -> Array:
        rows = np.empty(len(seqs), ROW)
        for member in self._members:
            if (its := (member.skipped + member.shift < seqs) & (seqs <= member.last + member.shift)).any():
                own = member.segment.rows(seqs[its] - member.shift)
                own["request"] = member.requests[own["request"]]
                rows[its] = own
        return rows


def _ours(member: _Member, event: Event) -> Event:
    event.seq += member.shift
    if member.skipped:
        try:
            renumber(event, member.requests)
        except IndexError:
            sound = event.seq - member.shift - 1
            raise DamagedFile(member.segment.path, "an event names a request that it does not have", sound) from None
    return event
