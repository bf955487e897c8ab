"""A pool whose slots stand for images, audio and videos in an engine's processor and encoder caches.

A request that gets another's image computes its own KV from it, so no read of a KV pool need be wrong. Here, the
request that sent an item writes its slot, and a request that is given it in place of its own item reads the slot.
"""

import numpy as np

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe

_SLOTS = 1 << 16  # reused oldest first
_UNKNOWN_SLOT = 0  # stands for an item whose origin was not recorded, so a read of it is unverified


class MediaPool:
    """Writes and reads are queued until their step is recorded, as they need its tokens."""

    def __init__(self, probe: Probe, name: str) -> None:
        self._probe = probe
        self._pool = KVPool(name, _SLOTS, page=1, stride=1)
        self._slots: dict[int, int] = {}  # by processed item's id, oldest first
        self._writes: list[tuple[int, int, int]] = []
        self._reads: list[tuple[int, int, int, int | None]] = []

    def queue_write(self, request: int, position: int, item_id: int) -> None:
        self._writes.append((request, position, item_id))

    def queue_read(self, request: int, start: int, stop: int, item_id: int | None) -> None:
        self._reads.append((request, start, stop, item_id))

    def record(self, step: int) -> None:
        if not (self._writes or self._reads):
            return
        if not self._pool.number:  # added on first use, as most servers never need it
            self._probe.add_pool(self._pool)
            self._probe.record_pages(Kind.OVERLAY, self._pool, 0, [_UNKNOWN_SLOT])
        for request, position, written_id in self._writes:
            if written_id not in self._slots:  # else another sample of the same prompt came first
                self._write(step, request, position, self._new_slot(written_id))
        for request, start, stop, read_id in self._reads:
            slot = _UNKNOWN_SLOT if read_id is None else self._slots.get(read_id, _UNKNOWN_SLOT)
            self._read(step, request, start, stop, slot)
        self._writes.clear()
        self._reads.clear()

    def _new_slot(self, item_id: int) -> int:
        slot = len(self._slots) + 1
        if slot == _SLOTS:
            slot = self._slots.pop(next(iter(self._slots)))
        self._slots[item_id] = slot
        return slot

    def _write(self, step: int, request: int, position: int, slot: int) -> None:
        self._probe.record_pages(Kind.ALLOC, self._pool, request, [slot])
        runs = single(slot, slot + 1)
        self._probe.source.emit(Event(Kind.WRITE, request, self._pool.number, position, step=step, runs=runs))
        self._probe.record_pages(Kind.RELEASE, self._pool, request, [slot])

    def _read(self, step: int, request: int, start: int, stop: int, slot: int) -> None:
        self._probe.record_pages(Kind.SHARE, self._pool, request, [slot])
        table = np.repeat(single(slot, slot + 1), stop - start, axis=0)
        self._probe.source.emit(Event(Kind.TABLE, request, self._pool.number, start, step=step, runs=table))
        self._probe.source.emit(Event(Kind.READ, request, self._pool.number, start, stop, step=step))
        self._probe.record_pages(Kind.RELEASE, self._pool, request, [slot])
