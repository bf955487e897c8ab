"""Copies between slots that only the device knows."""

from collections import deque
from collections.abc import Callable

import numpy as np
from torch import Tensor

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.d2h_queue import Marker
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.transport.source import EventSource


class Copies:
    def __init__(self, source: EventSource, witness: Fingerprinter) -> None:
        self._source, self._witness = source, witness
        self._under_way: deque[tuple[Marker, KVPool, Array]] = deque()

    def _emit(self, request: int, step: int, source: KVPool, origins: Array, pool: KVPool, slots: Array) -> None:
        event = Event(Kind.COPY, request, pool.number, step=step, ref=source.number, runs=to_runs(slots))
        event.numbers = to_runs(origins).ravel()
        self._source.emit(event)

    def moved(self, pool: KVPool, origins: Tensor, targets: Tensor, holder: Callable[[int], int]) -> None:
        """Call on the stream that has just copied within the pool. `holder` gives a slot's request, or 0."""
        step = self._witness.step

        def landed(sources: Array, slots: Array, *fingerprints: Array) -> None:
            sources, slots = pool.slots_at(sources), pool.slots_at(slots)
            moving = (sources != slots) & (slots != pool.trash)
            holders = np.array([holder(slot) for slot in slots[moving].tolist()], np.int64)
            for request in np.unique(holders).tolist():
                its = holders == request
                self._emit(request, step, pool, sources[moving][its], pool, slots[moving][its])
            self._witness.finish_writes(pool, step, slots, list(fingerprints))

        self._source.d2h_queue.submit([origins, targets, *self._witness.start_writes(pool, targets.long())], landed)

    def started(self, source: KVPool, origins: Tensor, pool: KVPool, targets: Tensor, done: Marker) -> None:
        """The cache has begun a copy on a stream of its own. Its slots are not looked at until it is done."""
        step = self._witness.step

        def landed(sources: Array, slots: Array) -> None:
            slots = pool.slots_at(slots)
            self._emit(0, step, source, source.slots_at(sources), pool, slots)
            if pool.kv is not None:
                self._witness.drop(pool, slots)
                self._witness.open_transfer(pool, slots)
                self._under_way.append((done, pool, slots))

        self._source.d2h_queue.submit([origins, targets], landed)

    def poll(self) -> None:
        while self._under_way and self._under_way[0][0].query():
            _, pool, slots = self._under_way.popleft()
            self._witness.close_transfer(pool, slots)
            self._witness.look(pool, slots)
