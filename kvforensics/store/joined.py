"""Segments that share a key, read as one, with each transfer sent before it is received. Clocks decide nothing."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kvforensics.events.carried import renumber
from kvforensics.events.model import ABANDONED, WITH_SOURCE_POOL, Event, Kind
from kvforensics.events.runs import Array, grown
from kvforensics.store.layout import ROW
from kvforensics.store.reader import Segment
from kvforensics.store.runs import Run, stitched

_TRANSFERS = (Kind.SEND, Kind.RECEIVE, Kind.TRANSFER_START)
_POOL_IN_REF = (*WITH_SOURCE_POOL, Kind.PAST)


@dataclass(eq=False)
class _Member:
    segment: Segment | Run
    transfers: list[Event]
    clock_offset: float = 0.0
    requests: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    pools: dict[int, int] = field(default_factory=lambda: {0: 0})
    sources: dict[int, int] = field(default_factory=lambda: {0: 0})

    def __post_init__(self) -> None:
        self.sent = {event.info["transfer"] for event in self.transfers if event.kind == Kind.SEND}
        self.reserved = {event.info["transfer"] for event in self.transfers if event.kind == Kind.TRANSFER_START}

    def feeds(self, other: "_Member") -> bool:
        return self is not other and not self.sent.isdisjoint(other.reserved)


def grouped(segments: list[Segment]) -> "list[Stream]":
    """Those that share a key and a transfer are joined. Digests under different keys cannot be compared."""
    by_key: dict[object, list[Segment | Run]] = {}
    for segment in stitched(segments):
        by_key.setdefault((len(segments) > 1 and segment.info.get("key")) or segment, []).append(segment)
    groups: list[Stream] = []
    for sharing in by_key.values():
        members = [_Member(each, each.outline(_TRANSFERS) if len(sharing) > 1 else []) for each in sharing]
        linked = [each for each in members if any(each.feeds(other) or other.feeds(each) for other in members)]
        groups += [each.segment for each in members if each not in linked] + ([Joined(linked)] if linked else [])
    return groups


def _clock_offset(sender: _Member, members: list[_Member]) -> float:
    """For display: the least shift that puts each send between its reservation and its receipt."""
    sent = {event.info["transfer"]: event.time for event in sender.transfers if event.kind == Kind.SEND}
    leads: dict[int, list[float]] = {Kind.TRANSFER_START: [0.0], Kind.RECEIVE: [], Kind.SEND: []}
    for event in (event for member in members if member is not sender for event in member.transfers):
        if event.info["transfer"] in sent:
            leads[event.kind].append(event.time - sent[event.info["transfer"]])
    return min([max(leads[Kind.TRANSFER_START]), *leads[Kind.RECEIVE]])


class Joined:
    """Stands in for a segment. Events, requests, pools and sources are numbered in the order they come."""

    def __init__(self, members: list[_Member]) -> None:
        # Receivers lead, and pull their senders along, so that little is ever on its way.
        self._members = sorted(members, key=lambda each: not any(other.feeds(each) for other in members))
        self.path = members[0].segment.path
        self.length = sum(member.segment.length for member in members)
        self.closed = all(member.segment.closed for member in members)
        self._stretches: list[tuple[int, int, int]] = []  # our first event, a member, its first event
        for member in members:
            if not any(other.feeds(member) for other in members):
                member.clock_offset = _clock_offset(member, members)

    def _in_order(self) -> Iterator[tuple[_Member, Event]]:
        streams = {member: member.segment.events() for member in self._members}
        sends: dict[str, list[tuple[_Member, int]]] = {}
        for member in self._members:
            for event in member.transfers:
                if event.kind == Kind.SEND:
                    sends.setdefault(event.info["transfer"], []).append(
                        (member, event.seq if event.ref else -event.seq)
                    )
        reached, pulling = dict.fromkeys(streams, 0), set()

        def pull(member: _Member, until: int) -> Iterator[tuple[_Member, Event]]:
            pulling.add(member)
            while reached[member] < until:
                event = next(streams[member])
                reached[member] = event.seq
                if _awaits_its_sender(event):
                    yield from catch_up(sends.get(event.info["transfer"], []))
                yield member, event
            pulling.remove(member)

        def catch_up(pieces: list[tuple[_Member, int]]) -> Iterator[tuple[_Member, Event]]:
            """Up to the next last piece: an id may be used again."""
            while pieces:
                sender, seq = pieces.pop(0)
                if sender not in pulling:
                    yield from pull(sender, abs(seq))
                if seq > 0:
                    return

        try:
            for member in self._members:
                yield from pull(member, member.segment.length)
        finally:
            # Each holds a reading thread. Left to the garbage collector, joining it can deadlock.
            for stream in streams.values():
                stream.close()

    def events(self) -> Iterator[Event]:
        counts, stretches, names = dict.fromkeys((Kind.REQUEST, Kind.POOL, Kind.SOURCE), 0), [], set()
        previous = None
        for seq, (member, event) in enumerate(self._in_order(), 1):
            if member is not previous:
                stretches.append((seq, self._members.index(member), event.seq))
                previous = member
            if event.kind in counts:
                counts[Kind(event.kind)] += 1
            if event.kind == Kind.REQUEST:
                member.requests = grown(member.requests, min(event.request, seq) + 1)
                member.requests[event.request] = counts[Kind.REQUEST]
            elif event.kind == Kind.SOURCE:
                member.sources[event.source] = counts[Kind.SOURCE]
            elif event.kind == Kind.POOL:
                member.pools[event.pool] = counts[Kind.POOL]
                event.info["name"] += f"-{counts[Kind.POOL]}" if event.info["name"] in names else ""
                names.add(event.info["name"])
            yield _renumbered(member, event, seq)
        self._stretches = stretches

    def _locate(self, seq: int) -> tuple[_Member, int]:
        first, index, own_first = self._stretches[bisect.bisect(self._stretches, seq, key=lambda each: each[0]) - 1]
        return self._members[index], own_first + seq - first

    def event(self, seq: int) -> Event:
        member, own = self._locate(seq)
        return _renumbered(member, member.segment.event(own), seq)

    def rows(self, seqs: Array) -> Array:
        places, rows = [self._locate(seq) for seq in seqs.tolist()], np.empty(len(seqs), ROW)
        for member in self._members:
            its = [index for index, (owner, _) in enumerate(places) if owner is member]
            own = member.segment.rows(np.array([places[index][1] for index in its], np.int64))
            own["request"], copies = member.requests[own["request"]], np.isin(own["kind"], _POOL_IN_REF)
            own["ref"][copies] = [member.pools[pool] for pool in own["ref"][copies].tolist()]
            own["time"][own["time"] > 0] += member.clock_offset
            rows[its] = own
        return rows


Stream = Segment | Run | Joined


def _awaits_its_sender(event: Event) -> bool:
    if event.kind == Kind.TRANSFER_START:
        return bool(event.info.get("abandoned"))
    return event.kind == Kind.RECEIVE or (event.kind == Kind.TRANSFER_END and event.ref == ABANDONED)


def _renumbered(member: _Member, event: Event, seq: int) -> Event:
    renumber(event, member.requests)
    event.seq, event.pool, event.source = seq, member.pools[event.pool], member.sources[event.source]
    event.time += member.clock_offset if event.time else 0
    if event.kind in _POOL_IN_REF:
        event.ref = member.pools[event.ref]
    return event
