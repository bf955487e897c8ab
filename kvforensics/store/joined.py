"""The streams of nodes that transfer KV to each other or share a store, merged into one.

They are ordered so that each transfer is sent before it is received. Clocks only order the loads from a store.
"""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from kvforensics.events.carried import renumber
from kvforensics.events.model import WITH_SOURCE_POOL, Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store.errors import DamagedFile
from kvforensics.store.layout import ROW
from kvforensics.store.outline import OutlineEvent
from kvforensics.store.reader import WITHOUT_DIGESTS, Segment
from kvforensics.store.segment_run import SegmentRun

_POOL_IN_REF = frozenset((*WITH_SOURCE_POOL, Kind.PAST))
_POOL = Kind.POOL  # an enum's members are slow to look up


@dataclass(eq=False)
class JoinedNode:
    """One node's stream, and the maps from its own numbers to those of the joined stream."""

    stream: Segment | SegmentRun
    clock_offset: float = 0.0
    # Its events come in unbroken stretches. This is each one's first event, in its own and in the joined numbering.
    own_starts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    starts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    requests: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    pools: dict[int, int] = field(default_factory=lambda: {0: 0})
    sources: dict[int, int] = field(default_factory=lambda: {0: 0})
    pool_names: dict[int, str] = field(default_factory=dict)  # made unique among all nodes
    own_pool_names: dict[int, str] = field(default_factory=dict)

    @property
    def lengths(self) -> Array:
        return np.diff(self.own_starts, append=self.stream.length + 1)

    def joined_seqs(self, own_seqs: Array) -> Array:
        stretches = self.own_starts.searchsorted(own_seqs, "right") - 1
        seqs: Array = self.starts[stretches] + own_seqs - self.own_starts[stretches]
        return seqs

    def events_up_to(self, seqs: Array) -> Array:
        """For each joined event number, how many of this node's events come at or before it."""
        stretches = self.starts.searchsorted(seqs, "right") - 1
        within = np.minimum(seqs - self.starts[stretches], self.lengths[stretches] - 1)
        return np.where(stretches < 0, 0, self.own_starts[stretches] + within)

    def renumbered(self, event: Event, seq: int) -> Event:
        try:
            renumber(event, self.requests)
            event.pool = self.pools[event.pool]
            event.source = self.sources[event.source]
            if event.kind in _POOL_IN_REF:
                event.ref = self.pools[event.ref]
        except LookupError:
            segment, own_seq = self.stream.locate(event.seq)
            reason = "an event names a request or pool that it does not have"
            raise DamagedFile(segment.path, reason, own_seq - 1) from None
        if event.kind == _POOL:
            event.info["name"] = self.pool_names[event.pool]
        event.seq = seq
        if event.time:
            event.time += self.clock_offset
        return event


class JoinedStream:
    """Reads like a `Segment`. Events, requests, pools and sources are numbered in their joined order."""

    def __init__(self, nodes: list[JoinedNode]) -> None:
        self.nodes = nodes
        self.path = nodes[0].stream.path
        self.length = sum(node.stream.length for node in nodes)

    @property
    def closed(self) -> bool:
        return all(node.stream.closed for node in self.nodes)

    @property
    def segments(self) -> list[Segment]:
        return [segment for node in self.nodes for segment in node.stream.segments]

    def only(self, nodes: list[JoinedNode]) -> "JoinedStream":
        """The events of some nodes, numbered as in the whole."""
        return JoinedStream(nodes)

    def node_stream(self, seq: int) -> "JoinedStream":
        node, _ = self._find(seq)
        return JoinedStream([node])

    def _find(self, seq: int) -> tuple[JoinedNode, int]:
        for node in self.nodes:
            before, own_seq = node.events_up_to(np.array([seq - 1, seq])).tolist()
            if own_seq > before:
                return node, own_seq
        raise IndexError(seq)

    def locate(self, seq: int) -> tuple[Segment, int]:
        node, own_seq = self._find(seq)
        return node.stream.locate(own_seq)

    def events(self) -> Generator[Event, None, None]:
        stretches = (
            zip(node.starts.tolist(), node.lengths.tolist(), itertools.repeat(index))
            for index, node in enumerate(self.nodes)
        )
        # Each stream holds a reading thread. If the garbage collector had to join it, that could deadlock.
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(node.stream.events())) for node in self.nodes]
            for start, length, index in heapq.merge(*stretches):
                for seq, event in enumerate(itertools.islice(streams[index], length), start):
                    yield self.nodes[index].renumbered(event, seq)

    def skim(
        self, kinds: Collection[int], first: int, last: int, heaps: Collection[str] = WITHOUT_DIGESTS
    ) -> Iterator[Event]:
        def skim_node(node: JoinedNode) -> Iterator[Event]:
            before, own_last = node.events_up_to(np.array([first - 1, last])).tolist()
            if own_last > before:
                for event in node.stream.skim(kinds, before + 1, own_last, heaps):
                    yield node.renumbered(event, int(node.joined_seqs(np.array(event.seq))))

        return iter(heapq.merge(*map(skim_node, self.nodes), key=attrgetter("seq")))

    def event(self, seq: int) -> Event:
        node, own_seq = self._find(seq)
        return node.renumbered(node.stream.event(own_seq), seq)

    def rows(self, seqs: Array) -> Array:
        rows = np.empty(len(seqs), ROW)
        for node in self.nodes:
            own_seqs = node.events_up_to(seqs)
            on_node = own_seqs > node.events_up_to(seqs - 1)
            node_rows = node.stream.rows(own_seqs[on_node])
            node_rows["request"] = node.requests[node_rows["request"]]
            names_pool = np.isin(node_rows["kind"], list(_POOL_IN_REF))
            node_rows["ref"][names_pool] = [node.pools[pool] for pool in node_rows["ref"][names_pool].tolist()]
            node_rows["time"][node_rows["time"] > 0] += node.clock_offset
            rows[on_node] = node_rows
        return rows


Stream = Segment | SegmentRun | JoinedStream
JoinedOutline = list[tuple[JoinedNode, OutlineEvent]]
_Outlines = Mapping[JoinedNode, list[OutlineEvent]]


class NodeShare(NamedTuple):
    """What one node recorded of a stream, by the numbers that the whole stream uses."""

    stream: Segment | SegmentRun
    sources: dict[int, int]  # to the number that the node itself gave it
    pools: dict[int, int]  # likewise
    requests: list[int]
    last_event: int
    clock_offset: float  # was added to the node's times
    pool_names: dict[int, str]  # as the node gave them; empty unless the stream is joined

    @property
    def run(self) -> str | None:
        return self.stream.info.get("run")


def node_shares(
    stream: Stream, sources: Iterable[int] = (), pools: Iterable[int] = (), requests: Iterable[int] = ()
) -> list[NodeShare]:
    """A stream that is not joined does not know its sources, pools and requests, so the caller gives them."""
    if not isinstance(stream, JoinedStream):
        own_sources = {number: number for number in sources}
        own_pools = {number: number for number in pools}
        return [NodeShare(stream, own_sources, own_pools, list(requests), stream.length, 0.0, {})]
    return [
        NodeShare(
            stream=node.stream,
            sources={joined: own for own, joined in node.sources.items() if joined},
            pools={joined: own for own, joined in node.pools.items() if joined},
            requests=node.requests[1:].tolist(),
            last_event=int(node.joined_seqs(np.array(node.stream.length))),
            clock_offset=node.clock_offset,
            pool_names=node.own_pool_names,
        )
        for node in stream.nodes
    ]


def join(streams: Mapping[Segment | SegmentRun, list[OutlineEvent]]) -> tuple[JoinedStream, JoinedOutline] | None:
    """Join those of the streams that share a transfer or a store. Their outlines come back merged and renumbered."""
    outlines = {JoinedNode(stream): outline for stream, outline in streams.items()}
    sends = _by_transfer(outlines, Kind.SEND)
    senders = set()
    receivers = set()
    for transfer, starts in _by_transfer(outlines, Kind.TRANSFER_START).items():
        for sender, receiver in itertools.product(sends.get(transfer, ()), starts):
            if sender is not receiver:
                senders.add(sender)
                receivers.add(receiver)
    linked = senders | receivers | set(sharing_a_store(outlines))
    if not linked:
        return None
    outlines = {node: outline for node, outline in outlines.items() if node in linked}
    _align_clocks(outlines, sends, senders - receivers)
    # Receivers go first and advance their senders only as needed, so that few transfers are pending at once.
    _interleave(sorted(outlines, key=lambda node: node not in receivers), outlines)
    return JoinedStream(list(outlines)), _assign_numbers(outlines)


def sharing_a_store(outlines: _Outlines) -> list[JoinedNode]:
    """The nodes that have a store, if any of them loaded KV that another may have computed."""
    nodes = [node for node, outline in outlines.items() if any(event.has_store for event in outline)]
    nodes = [node for node in nodes if not node.stream.info.get("findings_only")]
    is_needed = len(nodes) > 1 and any(event.is_unmatched_load for node in nodes for event in outlines[node])
    return nodes if is_needed else []


def _by_transfer(outlines: _Outlines, kind: Kind) -> dict[str, dict[JoinedNode, OutlineEvent]]:
    events: dict[str, dict[JoinedNode, OutlineEvent]] = defaultdict(dict)
    for node, outline in outlines.items():
        for event in outline:
            if event.kind == kind:
                events[event.transfer][node] = event
    return events


def _align_clocks(
    outlines: _Outlines, sends: Mapping[str, dict[JoinedNode, OutlineEvent]], movable: Iterable[JoinedNode]
) -> None:
    """For display only: the smallest shift that puts each send between its TRANSFER_START and its RECEIVE."""
    delays: dict[tuple[JoinedNode, int], list[float]] = defaultdict(list)
    for node, outline in outlines.items():
        for event in outline:
            if event.kind in (Kind.TRANSFER_START, Kind.RECEIVE):
                for sender, send in sends.get(event.transfer, {}).items():
                    if sender is not node:
                        delays[sender, event.kind].append(event.time - send.time)
    for sender in movable:
        at_least = max([0.0, *delays[sender, Kind.TRANSFER_START]])
        sender.clock_offset = min([at_least, *delays[sender, Kind.RECEIVE]])


def _interleave(nodes: list[JoinedNode], outlines: _Outlines) -> None:
    """Decide the order of all events, and store it in each node's `own_starts` and `starts`."""
    sends: dict[str, deque[tuple[JoinedNode, OutlineEvent]]] = defaultdict(deque)
    for node in nodes:
        for event in outlines[node]:
            if event.kind == Kind.SEND:
                sends[event.transfer].append((node, event))
    waits = {node: deque(event for event in outlines[node] if event.awaits_its_sender) for node in nodes}
    stretches: dict[JoinedNode, list[tuple[int, int]]] = defaultdict(list)
    placed = dict.fromkeys(nodes, 0)
    in_progress = set()
    total = 0

    def place(node: JoinedNode, until: int) -> None:
        nonlocal total
        if until > placed[node]:
            stretches[node].append((placed[node] + 1, total + 1))
            total += until - placed[node]
            placed[node] = until

    def place_after_senders(node: JoinedNode, until: int) -> None:
        in_progress.add(node)
        while waits[node] and waits[node][0].seq <= until:
            wait = waits[node].popleft()
            place(node, wait.seq - 1)
            while queue := sends[wait.transfer]:
                sender, send = queue.popleft()
                if sender not in in_progress:
                    place_after_senders(sender, send.seq)
                if send.ref:  # the transfer's last piece; any later one belongs to a reuse of its id
                    break
        place(node, until)
        in_progress.remove(node)

    # Each node goes as far as its next load from a store. So a write comes before a later load on any other node.
    loads = {node: [event for event in outlines[node] if event.is_unmatched_load] for node in sharing_a_store(outlines)}
    turns = []
    for node, own_loads in loads.items():
        times = itertools.accumulate([0.0, *(event.time for event in own_loads)], max)
        ends = [*(event.seq - 1 for event in own_loads), node.stream.length]
        turns += [(time, node, until) for time, until in zip(times, ends, strict=True)]
    for _, node, until in sorted(turns, key=itemgetter(0)):
        place_after_senders(node, until)
    for node in nodes:
        place_after_senders(node, node.stream.length)
    for node in nodes:
        node.own_starts, node.starts = np.array(stretches[node], np.int64).T.copy()


def _assign_numbers(outlines: _Outlines) -> JoinedOutline:
    """Number requests, sources and pools in their joined order, and fill in each node's maps."""
    placed = []
    for node, outline in outlines.items():
        seqs = node.joined_seqs(np.array([event.seq for event in outline])).tolist()
        placed += [(seq, node, event) for seq, event in zip(seqs, outline, strict=True)]
        node.requests = np.zeros(sum(event.kind == Kind.REQUEST for event in outline) + 1, np.int64)
    counts: Counter[int] = Counter()
    pool_names = set()
    merged = []
    for seq, node, event in sorted(placed, key=itemgetter(0)):
        counts[event.kind] += 1
        number = counts[event.kind]
        if event.kind == Kind.REQUEST:
            node.requests[event.request] = number
        elif event.kind == Kind.SOURCE:
            node.sources[event.source] = number
        elif event.kind == Kind.POOL:
            name = event.info["name"]
            node.pools[event.pool] = number
            node.own_pool_names[number] = name
            node.pool_names[number] = f"{name}-{number}" if name in pool_names else name
            pool_names.add(node.pool_names[number])
        renumbered = event._replace(
            seq=seq,
            request=node.requests.item(event.request),
            pool=node.pools.get(event.pool, 0),
            source=node.sources.get(event.source, 0),
            time=event.time and event.time + node.clock_offset,
        )
        merged.append((node, renumbered))
    return merged
