"""One node's events, or those of several nodes that are joined by transfers, with the results of checking them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from kvforensics import progress
from kvforensics.analysis.loading import node_check
from kvforensics.analysis.loading.node_check import NodeJob, NodeResult
from kvforensics.analysis.loading.slot_change_log import SlotChangeLog
from kvforensics.analysis.loading.store_loads import index_saves
from kvforensics.analysis.loading.tracer import TRANSFER, Trace
from kvforensics.check.checker import CUT_SHORT, Checker
from kvforensics.check.results import CheckResults
from kvforensics.events.model import Event, Kind, decode_columns, split_decode, split_grow
from kvforensics.events.runs import Array
from kvforensics.store.joined import NodeShare, Stream, node_shares
from kvforensics.store.reader import WITHOUT_DIGESTS

_FEW_NODES = 4


def _names_with_node(shares: list[NodeShare]) -> dict[int, str]:
    """NODE/POOL for each pool whose name several nodes use. With only a number added, `decode-17` looks like a node."""
    named = {
        pool: (share.stream.path.absolute().parent.name, name)
        for share in shares
        for pool, name in share.pool_names.items()
    }
    uses = Counter(named.values())
    nodes_with_name = Counter(name for _, name in uses)
    return {
        pool: f"{node}/{name}"
        for pool, (node, name) in named.items()
        if uses[node, name] == 1 and nodes_with_name[name] > 1
    }


class CheckedStream:
    """Its methods take the checker's numbers. Adding `offset` to a request's gives its number in the capture."""

    def __init__(self, stored: Stream, results: CheckResults, done: list[tuple[NodeJob, NodeResult]]) -> None:
        self.stored = stored
        self.results = results
        self.offset = 0
        results.gaps += results.unreceived_transfers.values()
        shares = node_shares(stored, pools=results.pools)
        self.pool_names = {number: str(pool.info["name"]) for number, pool in results.pools.items()}
        self.pool_names |= _names_with_node(shares)
        self._folders = {pool: share.stream.path.parent for share in shares for pool in share.pools}
        self._jobs = [job for job, _ in done]
        self._traces = [result.trace for _, result in done]
        self._job_of_pool = {pool: index for index, (_, result) in enumerate(done) for pool in result.results.pools}

    @property
    def has_only_findings(self) -> bool:
        """A file of findings that outlived their segments shows harm, and clears nobody."""
        return bool(self.results.capture.get("findings_only"))

    def new_checker(self) -> Checker:
        """One that gives the same results, if it is fed all the `events`."""
        checker = Checker()
        if any(job.indexes_saves for job in self._jobs):
            index_saves(checker.state, self.stored)
        return checker

    def name(self, request: int) -> str | None:
        """The id that the client saw, where there is one."""
        info = self.results.requests[request].info if request else {}
        return info.get("client_id", info.get("name"))

    def tenant(self, request: int) -> str | None:
        return self.results.requests[request].info.get("tenant") if request else None

    def is_ring(self, pool: int) -> bool:
        return bool(self.results.pools[pool].info.get("ring"))

    def folder(self, pool: int) -> Path:
        return self._folders[pool]

    def _trace(self, job: int) -> Trace:
        """Taken while a node is checked, or else by checking that node again when it is first needed."""
        trace = self._traces[job] or node_check.run(self._jobs[job], traced=True, show_progress=True).trace
        assert trace is not None
        self._traces[job] = trace
        return trace

    def change_log(self, pool: int) -> SlotChangeLog:
        return self._trace(self._job_of_pool[pool]).change_logs[pool]

    def noticed_changes(self, pool: int) -> Array:
        noticed = self._trace(self._job_of_pool[pool]).noticed
        in_pool: Array = noticed[noticed["pool"] == pool]
        return in_pool

    def transfers(self, pools: Iterable[int]) -> Array:
        """All of them or, in a fleet, those that came to the nodes of these pools."""
        nodes = range(len(self._jobs)) if len(self._jobs) <= _FEW_NODES else {self._job_of_pool[pool] for pool in pools}
        transfers = np.concatenate([np.empty(0, TRANSFER), *(self._trace(index).transfers for index in sorted(nodes))])
        return transfers[np.argsort(transfers["target"]["seq"], kind="stable")]

    def events(self, pool: int | None = None) -> Iterator[Event]:
        """All of them, or those of one pool's node."""
        stream = self.stored if pool is None else self._jobs[self._job_of_pool[pool]].stream
        with closing(stream.events()) as events, progress.bar("Reading", stream.length, " events") as bar:
            for event in events:
                yield event
                bar.update()

    def span(self, request: int) -> tuple[int, int]:
        """The first and the last event that can concern it."""
        result = self.results.requests[request]
        has_ended = result.status not in ("open", CUT_SHORT)
        return result.first_event, result.last_event if has_ended else self.stored.length

    def near(
        self, request: int, kinds: Collection[int], span: tuple[int, int] | None = None, with_digests: bool = False
    ) -> Iterator[Event]:
        """Its node's events of these kinds, during its life or `span`. Of batched events, it gets the plain ones."""
        node = self.stored.node_stream(self.results.requests[request].first_event)
        heaps = [*WITHOUT_DIGESTS, "digests"] if with_digests else WITHOUT_DIGESTS
        first, last = span or self.span(request)
        for event in node.skim(kinds, first, last, heaps):
            if event.kind == Kind.GROW:
                yield from split_grow(event)
            elif event.kind == Kind.DECODE:
                is_its_row = decode_columns(event)[0] == request
                if is_its_row.any():
                    if not with_digests:
                        event.digests = np.zeros(event.stop, np.uint64)
                    yield from split_decode(event, self.is_ring(event.pool), is_its_row)
            else:
                yield event
