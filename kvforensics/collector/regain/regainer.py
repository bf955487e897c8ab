"""Compares each new fingerprint of an unknown slot with what earlier recordings knew of that slot.

What matches is stored as events. So the live checker and any later analysis agree, without the earlier segments.
"""

import functools
import time
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np

from kvforensics.check import earlier_kv
from kvforensics.check.earlier_kv import EarlierKv, EarlierRequest
from kvforensics.check.pool import ShadowPool
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver, Warn
from kvforensics.collector.regain.replay import Replay, last_segments
from kvforensics.errors import cause_of
from kvforensics.events.gap_reasons import GapReason, read_gap, reason_of
from kvforensics.events.model import UNKNOWN, Event, Kind
from kvforensics.events.runs import Array, expand

_MAX_RECORDINGS = 8  # of one pool
_MAX_ABSENT_SECONDS = 3600.0  # an engine that has not joined by then, while others did, is taken to be gone
_COLLECTOR_EXITS = (GapReason.OUTLIVED_COMMAND, GapReason.OUTLIVED_COLLECTOR)
# Looking up an enum's member is slow, and every event is tested against these.
_FINGERPRINT = int(Kind.FINGERPRINT)
_POOL = int(Kind.POOL)
_CLOSE = int(Kind.CLOSE)


class KvRegainer(PipelineObserver):
    """It stores events from `after_check`, so it must be the pipeline's last observer."""

    def __init__(self, pipeline: EventPipeline, folder: Path, warn: Warn) -> None:
        self._pipeline = pipeline
        self._warn = warn
        self._warm_pools: dict[int, str] = {}  # the id of each open pool that began with unknown KV
        # By pool id, and then by a key that sorts the latest recording first.
        self._earlier: dict[str, dict[tuple[int, int], EarlierKv]] = {}
        self._declared: dict[Hashable, int] = {}  # the earlier requests that this segment has declared
        self._last_joined = time.monotonic()
        self._segments = last_segments(folder, pipeline.state.results.capture)
        self._replay: Replay | None = None
        # After an orderly exit the engine has mostly gone too, so the replay waits until one turns up.
        if self._segments and not self._segments[0].closed:
            self._guarded(self._start_replay)

    def _guarded(self, call: Callable[[], None]) -> None:
        """A failure here must not end the recording."""
        try:
            call()
        except Exception as error:
            self._earlier.clear()
            self._warn("fault", f"KV from before this recording stays unverified ({cause_of(error)})")

    def _start_replay(self) -> None:
        segments = self._segments
        self._segments = []
        if segments:
            self._replay = Replay(segments)

    def before_check(self, event: Event) -> bool:
        if event.kind == _CLOSE:
            self._guarded(lambda: self._on_close(event))
        return True

    def after_check(self, event: Event) -> None:
        if event.kind == _FINGERPRINT:
            if event.pool in self._warm_pools:
                self._guarded(lambda: self._regain(event))
        elif event.kind == _POOL and event.info.get("warm"):
            self._warm_pools[event.pool] = earlier_kv.pool_id(self._pipeline.state.results, event.pool)
            self._last_joined = time.monotonic()
            self._guarded(self._start_replay)

    def _on_close(self, event: Event) -> None:
        state = self._pipeline.state
        is_exiting = "why" in event.info and reason_of(read_gap(event.info)) in _COLLECTOR_EXITS
        may_come_back = event.info.get("left_running") and not is_exiting
        for number, pool in state.pools.items():
            if pool.source == event.source:
                self._warm_pools.pop(number, None)
                if may_come_back and pool.has_fingerprints:
                    self._keep(0, number, earlier_kv.take(state, pool, self._pipeline.event_times()))

    def _keep(self, age: int, pool: int, kv: EarlierKv | None) -> None:
        """`age` counts runs back from this one. Within a run, a later recording's pool has a higher number."""
        key = age, -pool
        for recordings in self._earlier.values():
            recordings.pop(key, None)
        if kv:
            recordings = self._earlier.get(kv.pool_id, {}) | {key: kv}
            self._earlier[kv.pool_id] = {latest: recordings[latest] for latest in sorted(recordings)[:_MAX_RECORDINGS]}

    def _receive_replayed(self) -> None:
        for replayed in self._replay.new_results() if self._replay else ():
            self._keep(*replayed)

    def _regain(self, event: Event) -> None:
        self._receive_replayed()
        recordings = self._earlier.get(self._warm_pools[event.pool])
        if not recordings:
            return
        pool = self._pipeline.state.pools[event.pool]
        slots = expand(event.runs)
        declare = functools.partial(self._declare, pool.source)
        for kv in recordings.values():
            unknown = _unknown_among(pool, slots)
            if not len(unknown):
                return
            for regained in kv.events(pool, slots[unknown], event.digests[unknown], declare):
                self._pipeline.store(regained)

    def _declare(self, source: int, request: EarlierRequest) -> int:
        key = source, request.info["run"], request.info["name"], request.arrived
        if key not in self._declared:
            self._pipeline.ingest.request_count += 1
            self._declared[key] = self._pipeline.ingest.request_count
            for event in request.events(self._declared[key], source):
                self._pipeline.store(event)
        return self._declared[key]

    def after_rotation(self) -> None:
        self._declared.clear()
        self._receive_replayed()
        self._forget_what_is_gone()

    def _forget_what_is_gone(self) -> None:
        pools = self._pipeline.state.pools
        joined = {pool_id: pools[number] for number, pool_id in self._warm_pools.items()}
        for pool_id, recordings in list(self._earlier.items()):
            if pool := joined.get(pool_id):
                is_useful = any((pool.context[kv.slots] == UNKNOWN).any() for kv in recordings.values())
            else:
                is_useful = not pools or time.monotonic() - self._last_joined < _MAX_ABSENT_SECONDS
            if not is_useful:
                del self._earlier[pool_id]

    def close(self) -> None:
        if self._replay:
            self._replay.close()


def _unknown_among(pool: ShadowPool, slots: Array) -> Array:
    """The indices of the slots that are unknown, and that no recorded request has written."""
    unknown = np.flatnonzero(pool.context[slots] == UNKNOWN)
    if len(unknown):
        unknown = unknown[pool.writer[slots[unknown]] == 0]
    return unknown
