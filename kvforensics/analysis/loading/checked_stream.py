"""One stream, or several that are joined by transfers, checked."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from kvforensics import progress
from kvforensics.analysis.loading import node_check
from kvforensics.analysis.loading.node_check import NodeJob, NodeResult
from kvforensics.analysis.loading.slot_change_log import SlotChangeLog
from kvforensics.analysis.loading.tracer import TRANSFER, Trace
from kvforensics.check.checker import CUT_SHORT
from kvforensics.check.results import CheckResults
from kvforensics.events.model import Event, Kind, decode_columns, split_decode, split_grow
from kvforensics.events.runs import Array
from kvforensics.store.joined import JoinedStream, Stream
from kvforensics.store.reader import WITHOUT_DIGESTS

_FEW_NODES = 4


def _named_by_node(joined: JoinedStream) -> dict[int, str]:
    """The pools whose name several nodes use. With only a number added, `decode-17` would pass for a node."""
    own = {
        pool: (member.stream.path.absolute().parent.name, name)
        for member in joined.members
        for pool, name in member.own_pool_names.items()
    }
    uses, nodes = Counter(own.values()), Counter(name for _, name in set(own.values()))
    return {pool: "/".join(its) for pool, its in own.items() if uses[its] == 1 and nodes[its[1]] > 1}


class CheckedStream:
    """Requests are numbered across all parts of a capture; `offset` is added to this one's."""

    def __init__(self, segment: Stream, results: CheckResults, done: list[tuple[NodeJob, NodeResult]]) -> None:
        self.stored, self.results, self.offset = segment, results, 0
        results.gaps += results.unreceived_transfers.values()
        self.pool_names = {number: str(pool.info["name"]) for number, pool in results.pools.items()}
        if isinstance(segment, JoinedStream):
            self.pool_names |= _named_by_node(segment)
        self._jobs = [each for each, _ in done]
        self._traces = [outcome.trace for _, outcome in done]
        self._homes = {pool: index for index, (_, outcome) in enumerate(done) for pool in outcome.results.pools}

    @property
    def has_only_findings(self) -> bool:
        """It is a file of findings that outlived their segments."""
        return bool(self.results.capture.get("findings_only"))

    def name(self, request: int) -> str | None:
        """The id that the client saw, where there is one."""
        info = self.results.requests[request].info if request else {}
        return info.get("client_id", info.get("name"))

    def tenant(self, request: int) -> str | None:
        return self.results.requests[request].info.get("tenant") if request else None

    def is_ring(self, pool: int) -> bool:
        return bool(self.results.pools[pool].info.get("ring"))

    def folder(self, pool: int) -> Path:
        stream = self._jobs[self._homes[pool]].stream
        members = stream.members if isinstance(stream, JoinedStream) else ()
        return next((each.stream for each in members if pool in each.pool_names), stream).path.parent

    def _trace(self, index: int) -> Trace:
        """Taken while a node is checked, or else by one replay of that node when it is first needed."""
        trace = self._traces[index] = self._traces[index] or node_check.run(self._jobs[index], True, shown=True).trace
        assert trace is not None
        return trace

    def trail(self, pool: int) -> SlotChangeLog:
        return self._trace(self._homes[pool]).trails[pool]

    def transfers(self, pools: Iterable[int]) -> Array:
        """All of them or, in a fleet, those that came to the nodes of these pools."""
        nodes = range(len(self._jobs)) if len(self._jobs) <= _FEW_NODES else {self._homes[each] for each in pools}
        transfers = np.concatenate([np.empty(0, TRANSFER), *(self._trace(index).transfers for index in sorted(nodes))])
        return transfers[np.argsort(transfers["target"]["seq"], kind="stable")]

    def events(self, pool: int | None = None) -> Iterator[Event]:
        """All of them, or those of one pool's node."""
        stream = self.stored if pool is None else self._jobs[self._homes[pool]].stream
        with closing(stream.events()) as events, progress.bar("Reading", stream.length, " events") as bar:
            for event in events:
                yield event
                bar.update()

    def span(self, request: int) -> tuple[int, int]:
        """The first and the last event that can concern it."""
        result = self.results.requests[request]
        return result.first_event, self.stored.length if result.status in ("open", CUT_SHORT) else result.last_event

    def near(
        self, request: int, kinds: Collection[int], span: tuple[int, int] | None = None, with_digests: bool = False
    ) -> Iterator[Event]:
        """Its node's events of some kinds during its life or another span, with its own decode steps spelled out."""
        home = self.stored.home(self.results.requests[request].first_event)
        heaps = [*WITHOUT_DIGESTS, *["digests"] * with_digests]
        for event in home.skim(kinds, *span or self.span(request), heaps):
            if event.kind != Kind.DECODE:
                yield from split_grow(event) if event.kind == Kind.GROW else (event,)
            elif np.count_nonzero(chosen := decode_columns(event)[0] == request):
                event.digests = event.digests if with_digests else np.zeros(event.stop, np.uint64)
                yield from split_decode(event, self.is_ring(event.pool), chosen)
