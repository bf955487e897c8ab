"""Streams that share a key, read as one, with each transfer sent before it is received. Clocks decide nothing."""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from kvforensics.events.carried import renumber
from kvforensics.events.model import WITH_SOURCE_POOL, Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store.errors import DamagedFile
from kvforensics.store.layout import ROW
from kvforensics.store.outline import DECLARATIONS, OutlineEvent
from kvforensics.store.reader import WITHOUT_DIGESTS, Segment
from kvforensics.store.segment_run import SegmentRun

_POOL_IN_REF = frozenset((*WITH_SOURCE_POOL, Kind.PAST))
_POOL = Kind.POOL


@dataclass(eq=False)
class JoinedNode:
    """One stream, and how its numbers become those of the whole."""

    stream: Segment | SegmentRun
    clock_offset: float = 0.0
    # Where each of its stretches of the whole starts, in its own numbers and in ours.
    own_starts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    starts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    requests: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    pools: dict[int, int] = field(default_factory=lambda: {0: 0})
    sources: dict[int, int] = field(default_factory=lambda: {0: 0})
    pool_names: dict[int, str] = field(default_factory=dict)  # no two members' alike
    own_pool_names: dict[int, str] = field(default_factory=dict)

    @property
    def lengths(self) -> Array:
        return np.diff(self.own_starts, append=self.stream.length + 1)

    def ours(self, own: Array) -> Array:
        stretches = self.own_starts.searchsorted(own, "right") - 1
        seqs: Array = self.starts[stretches] + own - self.own_starts[stretches]
        return seqs

    def reached(self, seqs: Array) -> Array:
        """How many of its events have come by each of ours."""
        stretches = self.starts.searchsorted(seqs, "right") - 1
        within = np.minimum(seqs - self.starts[stretches], self.lengths[stretches] - 1)
        return np.where(stretches < 0, 0, self.own_starts[stretches] + within)

    def renumbered(self, event: Event, seq: int) -> Event:
        try:
            renumber(event, self.requests)
            event.pool, event.source = self.pools[event.pool], self.sources[event.source]
            event.ref = self.pools[event.ref] if event.kind in _POOL_IN_REF else event.ref
        except LookupError:
            segment, own = self.stream.locate(event.seq)
            raise DamagedFile(segment.path, "an event names a request or pool that it does not have", own - 1) from None
        if event.kind == _POOL:
            event.info["name"] = self.pool_names[event.pool]
        event.seq, event.time = seq, event.time and event.time + self.clock_offset
        return event


class JoinedStream:
    """Stands in for a segment. Events, requests, pools and sources are numbered in the order they come."""

    def __init__(self, members: list[JoinedNode]) -> None:
        self.members, self.path = members, members[0].stream.path
        self.length = sum(member.stream.length for member in members)

    @property
    def closed(self) -> bool:
        return all(member.stream.closed for member in self.members)

    @property
    def segments(self) -> list[Segment]:
        return [segment for member in self.members for segment in member.stream.segments]

    def only(self, members: list[JoinedNode]) -> "JoinedStream":
        """The events of some members, numbered as in the whole."""
        return JoinedStream(members)

    def home(self, seq: int) -> "JoinedStream":
        return self.only([self._member(seq)[0]])

    def _member(self, seq: int) -> tuple[JoinedNode, int]:
        for member in self.members:
            before, own = member.reached(np.array([seq - 1, seq])).tolist()
            if own > before:
                return member, own
        raise IndexError(seq)

    def locate(self, seq: int) -> tuple[Segment, int]:
        member, own = self._member(seq)
        return member.stream.locate(own)

    def events(self) -> Generator[Event, None, None]:
        stretches = (
            zip(member.starts.tolist(), member.lengths.tolist(), itertools.repeat(index))
            for index, member in enumerate(self.members)
        )
        # Each holds a reading thread. Left to the garbage collector, joining it can deadlock.
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(member.stream.events())) for member in self.members]
            for start, length, index in heapq.merge(*stretches):
                for seq, event in enumerate(itertools.islice(streams[index], length), start):
                    yield self.members[index].renumbered(event, seq)

    def skim(
        self, kinds: Collection[int], first: int, last: int, heaps: Collection[str] = WITHOUT_DIGESTS
    ) -> Iterator[Event]:
        def of(member: JoinedNode) -> Iterator[Event]:
            before, until = member.reached(np.array([first - 1, last])).tolist()
            for event in member.stream.skim(kinds, before + 1, until, heaps) if until > before else ():
                yield member.renumbered(event, int(member.ours(np.array(event.seq))))

        return iter(heapq.merge(*map(of, self.members), key=attrgetter("seq")))

    def event(self, seq: int) -> Event:
        member, own = self._member(seq)
        return member.renumbered(member.stream.event(own), seq)

    def rows(self, seqs: Array) -> Array:
        rows = np.empty(len(seqs), ROW)
        for member in self.members:
            reached = member.reached(seqs)
            own = member.stream.rows(reached[its := reached > member.reached(seqs - 1)])
            own["request"], copies = member.requests[own["request"]], np.isin(own["kind"], list(_POOL_IN_REF))
            own["ref"][copies] = [member.pools[pool] for pool in own["ref"][copies].tolist()]
            own["time"][own["time"] > 0] += member.clock_offset
            rows[its] = own
        return rows


Stream = Segment | SegmentRun | JoinedStream
JoinedOutline = list[tuple[JoinedNode, OutlineEvent]]


def join(outlines: Mapping[Segment | SegmentRun, list[OutlineEvent]]) -> tuple[JoinedStream, JoinedOutline] | None:
    """Those of the streams that share a transfer, and their outlines in the order and the numbers of the whole."""
    marks = {JoinedNode(stream): its for stream, its in outlines.items()}
    senders = _by_transfer(marks, Kind.SEND)
    links = {
        (sender, receiver)
        for transfer, receivers in _by_transfer(marks, Kind.TRANSFER_START).items()
        for sender, receiver in itertools.product(senders.get(transfer, ()), receivers)
        if sender is not receiver
    }
    if not links:
        return None
    feeding, fed = ({link[end] for link in links} for end in (0, 1))
    marks = {member: its for member, its in marks.items() if member in feeding or member in fed}
    _set_clocks(marks, senders, feeding - fed)
    joined = JoinedStream(list(marks))
    # Receivers lead, and pull their senders along, so that little is ever on its way.
    _interleave(sorted(marks, key=lambda member: member not in fed), marks)
    return joined, _numbered(marks)


def _by_transfer(
    marks: Mapping[JoinedNode, list[OutlineEvent]], kind: Kind
) -> dict[str, dict[JoinedNode, OutlineEvent]]:
    found: dict[str, dict[JoinedNode, OutlineEvent]] = defaultdict(dict)
    for member, its in marks.items():
        for mark in its:
            if mark.kind == kind:
                found[mark.transfer][member] = mark
    return found


def _set_clocks(
    marks: Mapping[JoinedNode, list[OutlineEvent]],
    senders: Mapping[str, dict[JoinedNode, OutlineEvent]],
    movable: Iterable[JoinedNode],
) -> None:
    """For display: the least shift that puts each send between its reservation and its receipt."""
    leads: dict[tuple[JoinedNode, int], list[float]] = defaultdict(list)
    for member, its in marks.items():
        for mark in its:
            if mark.kind in (Kind.TRANSFER_START, Kind.RECEIVE):
                for sender, sent in senders.get(mark.transfer, {}).items():
                    leads[sender, mark.kind] += [mark.time - sent.time] * (sender is not member)
    for sender in movable:
        sender.clock_offset = min([max([0.0, *leads[sender, Kind.TRANSFER_START]]), *leads[sender, Kind.RECEIVE]])


def _interleave(members: list[JoinedNode], marks: Mapping[JoinedNode, list[OutlineEvent]]) -> None:
    pieces: dict[str, deque[tuple[JoinedNode, OutlineEvent]]] = defaultdict(deque)
    for member in members:
        for mark in marks[member]:
            if mark.kind == Kind.SEND:
                pieces[mark.transfer].append((member, mark))
    waits = {member: deque(mark for mark in marks[member] if mark.awaits_its_sender) for member in members}
    stretches: dict[JoinedNode, list[tuple[int, int]]] = defaultdict(list)
    reached, pulling, total = dict.fromkeys(members, 0), set(), 0

    def advance(member: JoinedNode, until: int) -> None:
        nonlocal total
        if until > reached[member]:
            stretches[member].append((reached[member] + 1, total + 1))
            total, reached[member] = total + until - reached[member], until

    def pull(member: JoinedNode, until: int) -> None:
        pulling.add(member)
        while waits[member] and waits[member][0].seq <= until:
            wait = waits[member].popleft()
            advance(member, wait.seq - 1)
            # Up to the next last piece: an id may be used again.
            while queue := pieces[wait.transfer]:
                sender, piece = queue.popleft()
                if sender not in pulling:
                    pull(sender, piece.seq)
                if piece.ref:
                    break
        advance(member, until)
        pulling.remove(member)

    for member in members:
        pull(member, member.stream.length)
    for member in members:
        member.own_starts, member.starts = np.array(stretches[member], np.int64).T.copy()


def _numbered(marks: Mapping[JoinedNode, list[OutlineEvent]]) -> JoinedOutline:
    placed = [
        (seq, member, mark)
        for member, its in marks.items()
        for seq, mark in zip(member.ours(np.array([each.seq for each in its])).tolist(), its, strict=True)
    ]
    for member, its in marks.items():
        member.requests = np.zeros(sum(each.kind == Kind.REQUEST for each in its) + 1, np.int64)
    counts, names, numbered = Counter[int](), set(), []
    for seq, member, mark in sorted(placed, key=lambda each: each[0]):
        counts[mark.kind] += mark.kind in DECLARATIONS
        number = counts[mark.kind]
        if mark.kind == Kind.REQUEST:
            member.requests[mark.request] = number
        elif mark.kind == Kind.SOURCE:
            member.sources[mark.source] = number
        elif mark.kind == Kind.POOL:
            name = mark.info["name"] + f"-{number}" * (mark.info["name"] in names)
            member.pools[mark.pool], member.pool_names[number] = number, name
            member.own_pool_names[number] = mark.info["name"]
            names.add(name)
        ours = member.requests.item(mark.request), member.pools.get(mark.pool, 0), member.sources.get(mark.source, 0)
        time = mark.time and mark.time + member.clock_offset
        numbered.append((member, OutlineEvent(mark.kind, seq, *ours, mark.at, mark.stop, mark.ref, time, *mark[-3:])))
    return numbered
