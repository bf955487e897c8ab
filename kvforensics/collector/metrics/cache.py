"""Each pool's health as it runs: the figures of `analysis.health`, kept without a trace."""

import time
from collections.abc import Callable

import numpy as np

from kvforensics.check.pool import BY_OWNER, ShadowPool
from kvforensics.check.results import RequestResult
from kvforensics.check.slots import Slots
from kvforensics.collector.live.part import Part
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.events.model import BLANK, FIRST_DIGEST, UNKNOWN, Event, Kind
from kvforensics.events.runs import Array, count, grown, repeated, union

REUSE_BUCKETS = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3600.0)  # seconds
_HELD, _UNOBSERVED = -1.0, -2.0
_MAX_CLOSED = 16
_MAX_UNSORTED = 1024
_CENSUS_SECONDS, _CENSUS_SHARE = 1.0, 0.01  # of the collector's time, as a census looks at every slot


class PoolHealth:
    def __init__(self, pool: ShadowPool) -> None:
        self.name = str(pool.result.info["name"])
        self.prompt_tokens = self.hit_tokens = 0
        self.reused, self.seconds_to_reuse = np.zeros(len(REUSE_BUCKETS) + 1, np.int64), 0.0
        self.slots: dict[str, int] = {}  # empty while the pool has no claims on record, and once it is gone
        self._released = np.zeros(pool.size)  # when, or one of the marks; 0 for a free slot that no request left
        self._waits: list[Array] = []
        self.forget_requests()
        if pool.result.info.get("warm"):
            self.forget_claims()

    def forget_claims(self) -> None:
        self._released[:] = _UNOBSERVED

    def forget_requests(self) -> None:
        self._unmatched = np.zeros(0, np.int32)  # by request: prompt tokens that were no hit; -1 before its first claim
        self._has_written = np.zeros(0, np.bool_)

    def _make_room(self, request: int) -> None:
        self._unmatched = grown(self._unmatched, request + 1, -1)
        self._has_written = grown(self._has_written, request + 1)

    def wrote(self, request: int) -> None:
        self._make_room(request)
        self._has_written[request] = True

    def counted(self, request: int) -> None:
        self._make_room(request)
        self._unmatched[request] = 0

    def claimed(self, request: int, result: RequestResult, shared: int) -> None:
        self._make_room(request)
        if self._unmatched[request] < 0:
            # A gap may hide a request's hit.
            self._unmatched[request] = tokens = 0 if result.in_gap else result.prompt_length
            self.prompt_tokens += tokens
        if shared and not self._has_written[request]:
            hits = min(shared, int(self._unmatched[request]))
            self._unmatched[request] -= hits
            self.hit_tokens += hits

    def allocate(self, pool: ShadowPool, event: Event) -> None:
        # A slot that is handed out twice at once is reused once.
        slots = Slots(union(event.runs) if len(repeated(event.runs)) else event.runs)
        released = slots.take(self._released)
        self._waits.append(event.time - released[released > 0])
        if len(self._waits) > _MAX_UNSORTED or slots.count > 1 << 12:
            self.sort_waits()
        for_the_cache = event.kind == Kind.ALLOC and not event.request  # which is no claim, and ends none
        slots.put(self._released, np.where(slots.take(pool.others), _UNOBSERVED, 0) if for_the_cache else int(_HELD))

    def share(self, event: Event) -> None:
        Slots(event.runs).put(self._released, int(_HELD))

    def release(self, pool: ShadowPool, event: Event) -> None:
        slots = Slots(event.runs)
        before = slots.take(self._released)
        before[(before < 0) & ((slots.take(pool.owner) | slots.take(pool.others)) == 0)] = event.time
        slots.put(self._released, before)

    def sort_waits(self) -> None:
        if self._waits:
            waits, self._waits = np.concatenate(self._waits).clip(0), []
            self.reused += np.bincount(np.searchsorted(REUSE_BUCKETS, waits), minlength=len(self.reused))
            self.seconds_to_reuse += float(waits.sum())

    def take_census(self, pool: ShadowPool) -> None:
        if pool.result.has_claims:
            contexts, held = pool.context[: pool.size], self._released == _HELD
            if (unknown := contexts == UNKNOWN).any():
                # KV computed from tokens that are not on record lies there all the same.
                written = (pool.computed > pool.last_gap) & (pool.how == BY_OWNER) & (pool.shelved < FIRST_DIGEST)
                unknown &= ~(written & (pool.writer != 0))[: pool.size]
            unobserved = (self._released == _UNOBSERVED) | (unknown & ~held)
            states = {"held": held, "unscrubbed": (contexts != BLANK) & ~held & ~unobserved, "unobserved": unobserved}
            self.slots = {name: int(np.count_nonzero(each)) for name, each in states.items()}
            self.slots["empty"] = pool.size - sum(self.slots.values())

    def retire(self) -> None:
        self.slots, self._released = {}, np.zeros(0)
        self.forget_requests()


class CacheMetrics(Part):
    def __init__(self, pipeline: EventPipeline) -> None:
        self.pools: dict[int, PoolHealth] = {}
        self._pipeline, self._census_due = pipeline, 0.0
        self._handlers: dict[int, Callable[[PoolHealth, ShadowPool, Event], None]] = {
            Kind.ALLOC: self._alloc,
            Kind.GROW: PoolHealth.allocate,
            Kind.SHARE: self._share,
            Kind.RELEASE: PoolHealth.release,
            **dict.fromkeys(
                (Kind.WRITE, Kind.COPY, Kind.RECEIVE), lambda health, _, event: health.wrote(event.request)
            ),
        }
        self._of_all_pools = frozenset((Kind.POOL, Kind.GAP, Kind.CLOSE))

    def after_check(self, event: Event) -> None:
        if handler := self._handlers.get(event.kind):
            if len(event.runs):
                handler(self.pools[event.pool], self._pipeline.checker.state.pools[event.pool], event)
        elif event.kind in self._of_all_pools:
            self._review(event)

    def _claim(self, health: PoolHealth, pool: ShadowPool, event: Event, shared: int) -> None:
        if event.request and not pool.result.info.get("recurrent"):
            health.claimed(event.request, self._pipeline.checker.state.results.requests[event.request], shared)

    def _alloc(self, health: PoolHealth, pool: ShadowPool, event: Event) -> None:
        health.allocate(pool, event)
        self._claim(health, pool, event, 0)

    def _share(self, health: PoolHealth, pool: ShadowPool, event: Event) -> None:
        health.share(event)
        self._claim(health, pool, event, count(event.runs))

    def _review(self, event: Event) -> None:
        pools = self._pipeline.checker.state.pools
        for number, pool in pools.items():
            if number not in self.pools:
                self.pools[number] = PoolHealth(pool)
            elif event.kind == Kind.GAP and pool.last_gap == event.seq:
                self.pools[number].forget_claims()
        closed = [number for number in self.pools if number not in pools]
        for number in closed:
            self.pools[number].retire()
        for number in closed[:-_MAX_CLOSED]:
            del self.pools[number]

    def poll(self) -> None:
        if (began := time.monotonic()) >= self._census_due:
            for number, pool in self._pipeline.checker.state.pools.items():
                self.pools[number].take_census(pool)
            self._census_due = began + max(_CENSUS_SECONDS, (time.monotonic() - began) / _CENSUS_SHARE)

    def after_rotation(self) -> None:
        for health in self.pools.values():
            health.forget_requests()
        for number, sequence in self._pipeline.checker.state.sequences.items():
            for pool in sequence.holdings:
                self.pools[pool].counted(number)
