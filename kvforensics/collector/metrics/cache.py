"""Each pool's cache metrics, kept up to date as events are checked."""

import time

import numpy as np

from kvforensics.check.health import PoolHealth, PrefixHits
from kvforensics.check.pool import ShadowPool
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, count

REUSE_BUCKETS = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3600.0)  # seconds
_MAX_CLOSED_POOLS = 16
_MAX_PENDING_BATCHES = 1024
_LARGE_BATCH = 1 << 12  # slots
# Counting a pool's slots looks at all of them, so it is limited to an interval and to a share of the collector's time.
_CENSUS_SECONDS = 1.0
_CENSUS_SHARE = 0.01

_CLAIM_KINDS = frozenset((Kind.ALLOC, Kind.GROW, Kind.SHARE, Kind.RELEASE))
_WRITE_KINDS = frozenset((Kind.WRITE, Kind.COPY, Kind.RECEIVE))
_POOL_KINDS = frozenset((Kind.POOL, Kind.GAP, Kind.CLOSE))


class PoolMetrics:
    """What is exported for one pool. The counters outlive the pool."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.hits = PrefixHits()
        self.slots: dict[str, int] = {}  # by state; empty while the pool has no claims on record, and once it is closed
        self.reused = np.zeros(len(REUSE_BUCKETS) + 1, np.int64)  # slots, by bucket
        self.seconds_to_reuse = 0.0
        self._pending_waits: list[Array] = []

    def add_waits(self, waits: Array) -> None:
        self._pending_waits.append(waits)
        if len(self._pending_waits) > _MAX_PENDING_BATCHES or len(waits) > _LARGE_BATCH:
            self.sort_waits()

    def sort_waits(self) -> None:
        """Bring `reused` and `seconds_to_reuse` up to date."""
        if self._pending_waits:
            waits = np.concatenate(self._pending_waits).clip(0)
            self._pending_waits = []
            self.reused += np.bincount(np.searchsorted(REUSE_BUCKETS, waits), minlength=len(self.reused))
            self.seconds_to_reuse += float(waits.sum())


class CacheMetrics(PipelineObserver):
    def __init__(self, pipeline: EventPipeline) -> None:
        self.pools: dict[int, PoolMetrics] = {}
        self._health: dict[int, PoolHealth] = {}  # of the pools that are open
        self._pipeline = pipeline
        self._census_due = 0.0

    def after_check(self, event: Event) -> None:
        if event.kind in _POOL_KINDS:
            self._update_pools(event)
        elif event.kind in _WRITE_KINDS and len(event.runs):
            self.pools[event.pool].hits.write(event.request)
        elif event.kind in _CLAIM_KINDS and len(event.runs):
            self._update_claims(self._pipeline.state.pools[event.pool], event)

    def _update_claims(self, pool: ShadowPool, event: Event) -> None:
        metrics = self.pools[event.pool]
        health = self._health[event.pool]
        if event.kind == Kind.RELEASE:
            health.release(pool, event)
            return
        shared = 0
        if event.kind == Kind.SHARE:
            health.share(event)
            shared = count(event.runs)
        else:
            metrics.add_waits(health.allocate(pool, event))
        if event.request and not pool.recurrent:
            request = self._pipeline.state.results.requests[event.request]
            # A gap may hide a request's hits, so its prompt is left out.
            metrics.hits.claim(event.request, 0 if request.in_gap else request.prompt_length, shared)

    def _update_pools(self, event: Event) -> None:
        open_pools = self._pipeline.state.pools
        for number, pool in open_pools.items():
            if number not in self._health:
                self.pools[number] = PoolMetrics(str(pool.result.info["name"]))
                self._health[number] = PoolHealth(pool)
            elif event.kind == Kind.GAP and pool.last_gap == event.seq:
                self._health[number].forget_claims()
        closed = [number for number in self.pools if number not in open_pools]
        for number in closed:
            self._health.pop(number, None)
            self.pools[number].slots = {}
        for number in closed[:-_MAX_CLOSED_POOLS]:
            del self.pools[number]

    def poll(self) -> None:
        began = time.monotonic()
        if began < self._census_due:
            return
        for number, pool in self._pipeline.state.pools.items():
            if pool.result.has_claims:
                self.pools[number].slots = self._health[number].count_slots(pool)
        self._census_due = began + max(_CENSUS_SECONDS, (time.monotonic() - began) / _CENSUS_SHARE)

    def after_rotation(self) -> None:
        sequences = self._pipeline.state.sequences
        for pool, metrics in self.pools.items():
            metrics.hits.renumber([number for number, sequence in sequences.items() if pool in sequence.holdings])
