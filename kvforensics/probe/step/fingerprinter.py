"""When to look at a pool's bytes: after a write or copy, at a first read, at a release, and in a rolling sweep.

Only the sweep has a budget. Each other look reads what the engine itself has just written or read.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, SKIPPED_FINGERPRINTS, SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import Array, expand, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import device_buffers, upload
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.transport.source import EventSource

_SWEEP_EVERY = 8
_SWEEP_SLOTS = 256
_TENSOR_EVENT_BYTES = 1 << 24
_WIRE_BYTES = 16  # of a slot's number and fingerprint, on their way to the collector


class Fingerprinter:
    def __init__(self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]]) -> None:
        self._source, self._stream = source, stream
        self.step, self.keeps_tensors = 0, source.settings.tensors == "all"
        self._sweep_budget = source.settings.fingerprint_mib * 2**20
        self._sweep_savings: dict[KVPool, float] = {}  # bytes, until they pay for a slot
        self._rechecks = 0  # in this step
        self._released_at: dict[KVPool, Array] = {}  # by slot, the last step in which a release had it looked at
        self._hashers: dict[KVPool, SlotHasher] = {}
        self._last: dict[KVPool, Array] = {}  # 0 where there is none
        self._cursors: dict[KVPool, int] = {}
        self._open_transfers: dict[KVPool, Array] = {}  # by slot; these may change at any moment, and are left alone
        self._asleep: set[KVPool] = set()

    def watch(self, pool: KVPool) -> None:
        self._last[pool], self._open_transfers[pool] = np.zeros(pool.slots, np.int64), np.zeros(pool.slots, np.int8)
        if pool.kv is not None and self._source.settings.tensors != "none":
            with self._stream():
                self._hashers[pool], self._cursors[pool] = self._hasher(pool), 0
            self._sweep_savings[pool] = 0
            self._released_at[pool] = np.full(pool.slots, -1, np.int64)

    def _hasher(self, pool: KVPool) -> SlotHasher:
        assert pool.kv is not None
        return SlotHasher(pool.kv, self._source.settings.seed, device_buffers(pool.kv.device).work)

    def start_step(self) -> None:
        self.step += 1
        self._rechecks = 0

    def _skipped(self, pool: KVPool, slots: int, what: int = SKIPPED_FINGERPRINTS) -> None:
        if slots:
            self._source.emit(Event(Kind.SKIPPED, pool=pool.number, stop=slots, ref=what))

    def _emit(self, pool: KVPool, step: int, slots: Array, sums: Array, nans: Array) -> None:
        self._last[pool][slots] = sums
        self._source.emit(Event(Kind.FINGERPRINT, pool=pool.number, step=step, runs=slots, digests=sums))
        if np.count_nonzero(nans):
            self._source.emit(Event(Kind.NAN, pool=pool.number, step=step, runs=to_runs(slots[nans != 0])))

    def before_writes(self, pool: KVPool) -> SlotHasher | None:
        """The pool is being written, so its memory is mapped. None if its bytes are not looked at."""
        self._asleep.discard(pool)
        return self._hashers.get(pool)

    def start_writes(self, pool: KVPool, indices: Tensor) -> list[Tensor]:
        """The device's part of fingerprinting what was just written. Give the result to `finish_writes`."""
        if (hasher := self.before_writes(pool)) is None:
            return []
        # Most requests have the trash for a checkpoint, and a state is large. Nothing is read for a negative index.
        wanted = indices.masked_fill(indices == pool.trash, -1) if pool.recurrent else indices
        raw = [hasher.raw(indices)] if self.keeps_tensors and pool.has_raw else []
        return [*hasher.fingerprints(wanted), *raw]

    def finish_writes(self, pool: KVPool, step: int, slots: Array, landed: list[Array], plain: bool = False) -> None:
        """`plain`: none of the slots is the trash."""
        if not landed:
            return
        sums, nans, *raw = landed
        if not plain and np.count_nonzero(trashed := slots == pool.trash):
            slots, sums, nans, *raw = (each[~trashed] for each in (slots, *landed))
        if len(slots):
            self._emit(pool, step, slots, sums, nans)
        if raw:
            self._send_tensors(pool, step, slots, sums, raw[0])
        elif self.keeps_tensors:
            self._skipped(pool, len(slots), SKIPPED_TENSORS)

    def _on_device(self, pool: KVPool, slots: Array) -> Tensor:
        assert pool.kv is not None
        return upload(pool.indices_of(slots), pool.kv.device)

    def recheck(self, pool: KVPool, slots: Array) -> None:
        """Look at slots that should not have changed, unless that would crowd other events out and so make a gap."""
        if pool not in self._hashers or not len(slots):
            return
        ring = self._source.link.ring
        room = max(0, (ring.capacity // 2 - ring.backlog) // _WIRE_BYTES - self._rechecks)
        self._skipped(pool, len(slots[room:]))
        self._rechecks += len(slots[:room])
        self.look(pool, slots[:room])

    def look(self, pool: KVPool, slots: Array, suspected: Array | None = None) -> None:
        """Fingerprint the slots, but for those that a transfer may be writing: its end has them looked at."""
        if pool not in self._hashers or pool in self._asleep or not len(slots):
            return
        if suspected is None:
            slots = slots[self._open_transfers[pool][slots] == 0]
        if count := len(slots):
            hasher = self._hashers[pool]
            memory = device_buffers(hasher.kv.device)
            sheet = memory.sheets.lend(3 * count)
            sheet.array[:count], sheet.array[count:] = pool.indices_of(slots), 0
            with self._stream():
                try:
                    memory.work.copy(sheet.twin, sheet.host)
                    memory.work.fingerprint(hasher, sheet.twin, 0, count, count)
                    memory.work.copy(sheet.host, sheet.twin)
                finally:
                    done = memory.fence(sheet)
            self._source.d2h_queue.expect(sheet, done, partial(self._looked, pool, self.step, slots, suspected))

    def _looked(self, pool: KVPool, step: int, slots: Array, suspected: Array | None, words: Array) -> None:
        _, sums, nans = words.reshape(3, -1)
        # A look that waited its turn on the device may have been overtaken by a transfer.
        if np.count_nonzero(moving := self._open_transfers[pool][slots] != 0):
            slots, sums, nans = slots[~moving], sums[~moving], nans[~moving]
            suspected = None if suspected is None else suspected[~moving]
        last = self._last[pool][slots]
        trusted = (last == sums) | (last == 0) if suspected is None else (sums == suspected) | (sums == last)
        if trusted.any():
            self._emit(pool, step, slots[trusted], sums[trusted], nans[trusted])
        # One look may have caught a write half done.
        if suspected is None:
            self.look(pool, slots[~trusted], suspected=sums[~trusted])
        else:
            self._skipped(pool, int(np.count_nonzero(~trusted)))

    def look_again(self, pool: KVPool, runs: Array) -> None:
        """At a release, look at the slots that have been looked at before. A shared prefix is read once a step."""
        if pool in self._hashers:
            slots = expand(runs)
            slots = slots[(self._last[pool][slots] != 0) & (self._released_at[pool][slots] != self.step)]
            self._released_at[pool][slots] = self.step
            self.recheck(pool, slots)

    def sweep(self, pool: KVPool) -> None:
        if self.step % _SWEEP_EVERY or pool not in self._hashers:
            return
        savings = self._sweep_savings[pool] + self._sweep_budget / len(self._hashers)
        afforded, self._sweep_savings[pool] = divmod(savings, self._hashers[pool].slot_bytes)
        if not (wanted := int(min(_SWEEP_SLOTS, afforded))):
            return
        start, reach = self._cursors[pool], 1 << 14
        slots = start + np.flatnonzero(self._last[pool][start : start + reach])[: wanted + 1]
        after = int(slots[-1]) if len(slots) > wanted else start + reach
        self._cursors[pool] = after if after < pool.slots else 0
        self.recheck(pool, slots[:wanted])

    def copied(self, source: KVPool, origins: Array, pool: KVPool, runs: Array) -> None:
        slots = expand(runs)

        def carry() -> None:
            self._last[pool][slots] = self._last[source][expand(origins)]

        self._source.d2h_queue.submit((), carry)
        self.before_writes(pool)
        self.look(pool, slots)

    def open_transfer(self, pool: KVPool, slots: Array) -> None:
        self._open_transfers[pool][slots] += 1

    def close_transfer(self, pool: KVPool, slots: Array) -> None:
        self._open_transfers[pool][slots] -= 1

    def received(self, pool: KVPool, indices: Tensor, event: Event) -> None:
        """Emit a RECEIVE with the fingerprints of its slots."""

        def landed(slots: Array, sums: Array = NO_DIGESTS) -> None:
            event.runs, event.digests = to_runs(slots), sums
            self._last[pool][slots] = 0
            self._last[pool][slots[: len(sums)]] = sums.view(np.int64)
            self._source.emit(event)

        tensors = [indices]
        if hasher := self.before_writes(pool):
            tensors.append(hasher.fingerprints(indices)[0])
        self._source.d2h_queue.submit(tensors, landed)

    def recall(self, pool: KVPool, step: int, slots: Array) -> None:
        """Give the slots' last fingerprints again, after an event that changed their stamps but not their bytes."""
        if len(slots := slots[self._last[pool][slots] != 0]):
            self._emit(pool, step, slots, self._last[pool][slots], NO_NUMBERS)

    def drop(self, pool: KVPool, slots: Array) -> None:
        """Like `forget`, from a callback that has landed."""
        self._last[pool][slots] = 0

    def forget(self, pool: KVPool, runs: Array) -> None:
        self._source.d2h_queue.submit((), lambda: self.drop(pool, expand(runs)))

    def sleep(self, pool: KVPool) -> None:
        """At once: a look that an earlier step still owes would touch memory that is no longer mapped."""
        self._asleep.add(pool)

    def gather(self, pool: KVPool, slots: Array) -> tuple[Array, Array]:
        """Each slot's fingerprint and bytes, now. Waits for the device, so it is for snapshots only."""
        if not pool.has_raw or pool in self._asleep:
            raise LookupError("the pool's bytes cannot be read")
        with self._stream():
            hasher = self._hashers.get(pool) or self._hasher(pool)
            rows = hasher.gather(self._on_device(pool, slots))
            return hasher.digest(rows)[0].cpu().numpy(), rows.view(torch.uint8).cpu().numpy()

    def fetch(self, pool: KVPool, slots: Array) -> None:
        """Send the raw KV that the collector has asked for. It counts what does not come as skipped."""
        if not pool.has_raw or pool in self._asleep:
            return
        hasher = self._hashers[pool]
        piece = max(1, _TENSOR_EVENT_BYTES // hasher.slot_bytes)
        for start in range(0, len(slots), piece):
            chosen = slots[start : start + piece]
            with self._stream():
                rows = hasher.gather(self._on_device(pool, chosen))
                tensors = hasher.digest(rows)[0], rows.view(torch.uint8)
                self._source.d2h_queue.submit(tensors, partial(self._send_tensors, pool, self.step, chosen))

    def _send_tensors(self, pool: KVPool, step: int, slots: Array, sums: Array, raw: Array) -> None:
        piece = max(1, _TENSOR_EVENT_BYTES // raw.shape[1])
        for start in range(0, len(slots), piece):
            part = slice(start, start + piece)
            event = Event(Kind.TENSOR, pool=pool.number, step=step, time=time.time(), runs=to_runs(slots[part]))
            event.digests, event.blob = sums[part], raw[part].tobytes()
            if not self._source.offer(event) and self.keeps_tensors:
                self._skipped(pool, len(slots[part]), SKIPPED_TENSORS)
