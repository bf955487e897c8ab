"""Recording copies of KV whose slots are known only on the device."""

from collections import deque
from collections.abc import Callable

import numpy as np
from torch import Tensor

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.d2h_queue import DeviceEvent
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.transport.source import EventSource


class CopyRecorder:
    def __init__(self, source: EventSource, fingerprinter: Fingerprinter) -> None:
        self._source = source
        self._fingerprinter = fingerprinter
        self._in_flight: deque[tuple[DeviceEvent, KVPool, Array]] = deque()
        # For a pool whose requests are given their slots before a copy on another stream fills them.
        self.owners: dict[KVPool, Callable[[int], int]] = {}

    def _emit(self, request: int, step: int, src_pool: KVPool, src: Array, dst_pool: KVPool, dst: Array) -> None:
        event = Event(Kind.COPY, request, dst_pool.number, step=step, ref=src_pool.number, runs=to_runs(dst))
        event.numbers = to_runs(src).ravel()
        self._source.emit(event)

    def _emit_for_owners(
        self, owner_of: Callable[[int], int], step: int, src_pool: KVPool, src: Array, dst_pool: KVPool, dst: Array
    ) -> None:
        owners = np.array([owner_of(slot) for slot in dst.tolist()], np.int64)
        for request in np.unique(owners).tolist():
            self._emit(request, step, src_pool, src[owners == request], dst_pool, dst[owners == request])

    def record_move(self, pool: KVPool, src: Tensor, dst: Tensor, owner_of: Callable[[int], int]) -> None:
        """Call on the stream that has just copied within the pool. `owner_of` gives a slot's request, or 0."""
        step = self._fingerprinter.step

        def on_host(src_indices: Array, dst_indices: Array, *fingerprints: Array) -> None:
            src_slots = pool.slots_at(src_indices)
            dst_slots = pool.slots_at(dst_indices)
            moved = np.flatnonzero((src_slots != dst_slots) & (dst_slots != pool.trash))
            self._emit_for_owners(owner_of, step, pool, src_slots[moved], pool, dst_slots[moved])
            self._fingerprinter.finish_writes(pool, step, dst_slots, list(fingerprints))

        self._source.d2h_queue.submit([src, dst, *self._fingerprinter.start_writes(pool, dst.long())], on_host)

    def record_async_copy(
        self, src_pool: KVPool, src: Tensor, dst_pool: KVPool, dst: Tensor, done: DeviceEvent
    ) -> None:
        """The engine has started a copy on another stream. Its targets are fingerprinted once `done` has passed."""
        step = self._fingerprinter.step

        def on_host(src_indices: Array, dst_indices: Array) -> None:
            dst_slots = dst_pool.slots_at(dst_indices)
            src_slots = src_pool.slots_at(src_indices)
            if owner_of := self.owners.get(dst_pool):
                self._emit_for_owners(owner_of, step, src_pool, src_slots, dst_pool, dst_slots)
            else:
                self._emit(0, step, src_pool, src_slots, dst_pool, dst_slots)
            if dst_pool.kv is not None:
                self._fingerprinter.forget_now(dst_pool, dst_slots)
                self._fingerprinter.open_transfer(dst_pool, dst_slots)
                self._in_flight.append((done, dst_pool, dst_slots))

        self._source.d2h_queue.submit([src, dst], on_host)

    def poll(self) -> None:
        """Fingerprint the targets of the asynchronous copies that have finished."""
        while self._in_flight and self._in_flight[0][0].query():
            _, pool, slots = self._in_flight.popleft()
            self._fingerprinter.close_transfer(pool, slots)
            self._fingerprinter.check(pool, slots)
