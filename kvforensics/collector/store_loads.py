"""Says who computed the KV that an engine loads from a store outside it.

A store keeps KV far longer than a segment lasts, so the index of writes outlives the checker. What it finds is stored
as events. So the live checker and any later analysis agree, without the earlier segments.
"""

import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvforensics.check import earlier_kv, loads
from kvforensics.check.causes import CAUSES
from kvforensics.check.earlier_kv import EarlierRequest
from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.results import TaintOrigin
from kvforensics.check.saves import Matches, SaveIndex, with_doubts
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.events.model import CORRUPT, FIRST_DIGEST, UNKNOWN, Event, Kind, is_store_load
from kvforensics.events.runs import Array

_MAX_SLOTS = 1 << 23  # 37 bytes each
_MAX_WRITERS = 200_000
_MICROSECONDS = 1_000_000
_POOL = int(Kind.POOL)  # looking up an enum's member is slow, and every event is tested against these
_CLOSE = int(Kind.CLOSE)


@dataclass
class _SegmentWriters:
    """The index numbers requests and taint origins through all segments. These are one segment's."""

    request_offset: int = 0
    origin_offset: int = 0
    numbers: set[int] = field(default_factory=set)
    # Filled in when the segment ends.
    requests: dict[int, tuple[int, EarlierRequest]] = field(default_factory=dict)  # each with its source
    origins: list[TaintOrigin] = field(default_factory=list)


class StoreLoadMatcher(PipelineObserver):
    def __init__(self, pipeline: EventPipeline) -> None:
        self._pipeline = pipeline
        self._index = SaveIndex(_MAX_SLOTS)
        self._segments = [_SegmentWriters()]  # the last is the open one
        self._declared: dict[int, int] = {}  # by the index's number: the earlier writers that this segment has declared
        self._has_stores = False
        self._times = array("d")  # of each event from `_first_event` on
        self._first_event = 0

    def before_check(self, event: Event) -> bool:
        if is_store_load(event):
            self._match(event)
        elif event.kind == _CLOSE:
            self._take_writes()
        return True

    def after_check(self, event: Event) -> None:
        if event.kind == _POOL and "store" in event.info:
            self._has_stores = True
            self._follow(self._pipeline.state.pools[event.pool])
        if self._has_stores:
            self._first_event = self._first_event or event.seq
            self._times.append(event.time)

    # Writes

    def _follow(self, pool: ShadowPool) -> None:
        pool.recent_writes.listen(partial(self._add, pool))

    def _take_writes(self) -> None:
        for pool in self._pipeline.state.pools.values():
            pool.recent_writes.pass_on()

    def _add(self, pool: ShadowPool, writes: SlotProvenance) -> None:
        writes = with_doubts(self._pipeline.state.results, writes.select(writes.writer > 0))
        segment = self._segments[-1]
        segment.numbers.update(np.unique(writes.writer).tolist())
        times = np.frombuffer(self._times).take(writes.computed - self._first_event, mode="clip")
        renumbered = writes._replace(
            writer=writes.writer + segment.request_offset,
            taint=np.where(writes.taint > 0, writes.taint + segment.origin_offset, writes.taint),
            computed=np.rint(times * _MICROSECONDS).astype(np.int64),
        )
        self._index.add(pool, renumbered)

    def before_rotation(self) -> None:
        if not self._has_stores:
            return
        self._take_writes()
        state = self._pipeline.state
        ended = self._segments[-1]
        ended.origins = list(state.origins)
        parties = {party for origin in ended.origins for party in (origin.reader, origin.writer)}
        requests = earlier_kv.earlier_requests(state.results, (ended.numbers | parties) - {0})
        ended.requests = {number: (state.results.requests[number].source, each) for number, each in requests.items()}
        ended.numbers = set()
        offsets = ended.request_offset + len(state.results.requests), ended.origin_offset + len(ended.origins)
        self._segments.append(_SegmentWriters(*offsets))
        while len(self._segments) > 2 and sum(len(segment.requests) for segment in self._segments) > _MAX_WRITERS:
            del self._segments[0]

    def after_rotation(self) -> None:
        self._declared.clear()
        self._times = array("d")
        self._first_event = 0
        for pool in self._pipeline.state.pools.values():
            if "store" in pool.result.info:
                self._follow(pool)

    # Loads

    def _match(self, receipt: Event) -> None:
        state = self._pipeline.state
        if "store" not in state.pools[receipt.pool].result.info:
            return
        found, wanted = loads.look_up(state, self._index, receipt)
        writes = found.writes
        is_forgotten = (writes.context >= FIRST_DIGEST) & (writes.writer <= self._segments[0].request_offset)
        writes.context[is_forgotten] = UNKNOWN
        if (wanted & (writes.context == UNKNOWN)).any():
            receipt.info["unmatched"] = True
        for start, stop in _stretches(found, wanted & (writes.context != UNKNOWN)):
            event = Event(Kind.SAVED, pool=receipt.pool, stop=start, time=receipt.time, source=receipt.source)
            event.digests = writes.context[start:stop]
            event.info = {"transfer": receipt.info["transfer"]}
            if found.is_repeated[start]:
                event.info["repeated"] = True
            if writes.context[start] != CORRUPT:
                event.request = self._number(writes.writer.item(start))
                event.at = writes.position.item(start)
                event.time = writes.computed.item(start) / _MICROSECONDS
                event.ref = self._declare_origin(writes.taint.item(start))
            self._pipeline.store(event)

    def _number(self, writer: int) -> int:
        """A writer's number in the open segment. One from an earlier segment is declared again."""
        segment = next(segment for segment in reversed(self._segments) if segment.request_offset < writer)
        if segment is self._segments[-1]:
            return writer - segment.request_offset
        if writer not in self._declared:
            source, request = segment.requests[writer - segment.request_offset]
            is_open = any(each.number == source for each in self._pipeline.ingest.open_sources)
            self._pipeline.ingest.request_count += 1
            self._declared[writer] = self._pipeline.ingest.request_count
            for event in request.events(self._declared[writer], source if is_open else 0):
                self._pipeline.store(event)
        return self._declared[writer]

    def _declare_origin(self, taint: int) -> int:
        """Returns the `stop` of the ORIGIN event that it stores, or 0 for untainted KV."""
        if not taint:
            return 0
        segment = next(segment for segment in reversed(self._segments) if segment.origin_offset < taint)
        origins = self._pipeline.state.origins if segment is self._segments[-1] else segment.origins
        cause, *parties = origins[taint - segment.origin_offset - 1]
        numbers = np.array([party and self._number(party + segment.request_offset) for party in parties], np.int64)
        self._pipeline.store(Event(Kind.ORIGIN, stop=1, ref=CAUSES[cause].code, numbers=numbers))
        return 1


def _stretches(found: Matches, chosen: Array) -> Iterator[tuple[int, int]]:
    """The ranges of chosen slots that one request computed for consecutive positions."""
    writes = found.writes
    offsets = np.where(writes.context == CORRUPT, 0, writes.position - np.arange(len(chosen)))
    keys = np.stack([chosen, writes.writer, offsets, writes.taint, found.is_repeated])
    breaks = np.flatnonzero(np.diff(keys).any(axis=0))
    bounds = itertools.pairwise([0, *(breaks + 1).tolist(), len(chosen)])
    return ((start, stop) for start, stop in bounds if start < stop and chosen[start])
