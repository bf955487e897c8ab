"""When KV is fingerprinted: after a write or a copy, at a request's first read, at a release, and in a rolling sweep.

Only the sweep has a budget. All the others read what the engine itself has just written or read.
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

_SWEEP_EVERY_STEPS = 8
_SWEEP_MAX_SLOTS = 256
_SWEEP_SEARCH_SLOTS = 1 << 14  # how far one sweep looks for slots that have a fingerprint
_TENSOR_EVENT_BYTES = 1 << 24
_WIRE_BYTES_PER_SLOT = 16  # its number and its fingerprint


class _PoolState:
    def __init__(self, slots: int, hasher: SlotHasher | None) -> None:
        self.hasher = hasher  # None if the pool is not fingerprinted
        self.asleep = False  # its memory is unmapped, and must not be read
        self.sweep_cursor = 0
        self.sweep_credit = 0.0  # unspent budget in bytes, which builds up until it covers a slot
        # By slot:
        self.last_digest = np.zeros(slots, np.int64)  # 0 if there is none
        self.open_transfers = np.zeros(slots, np.int8)  # while not 0, its bytes may change at any moment
        self.released_in_step = np.full(slots if hasher else 0, -1, np.int64)  # when a release last had it checked


class Fingerprinter:
    def __init__(self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]]) -> None:
        """`stream` enters the stream on which the engine runs its forward pass."""
        self.step = 0  # the number of the current step
        self.keeps_raw_kv = source.settings.tensors == "all"
        self._source = source
        self._stream = stream
        self._pools: dict[KVPool, _PoolState] = {}
        self._hashed_pools = 0
        self._rechecks_in_step = 0

    def add_pool(self, pool: KVPool) -> None:
        hasher = None
        if pool.kv is not None and self._source.settings.tensors != "none":
            with self._stream():
                device_buffers(pool.kv.device)  # compiles the kernels now, if the adapter has not, and not in a step
                hasher = SlotHasher(pool.kv, self._source.settings.seed)
            self._hashed_pools += 1
        self._pools[pool] = _PoolState(pool.slots, hasher)

    def start_step(self) -> None:
        self.step += 1
        self._rechecks_in_step = 0

    def _emit_fingerprints(self, pool: KVPool, step: int, slots: Array, digests: Array, nans: Array) -> None:
        self._pools[pool].last_digest[slots] = digests
        self._source.emit(Event(Kind.FINGERPRINT, pool=pool.number, step=step, runs=slots, digests=digests))
        if np.count_nonzero(nans):
            self._source.emit(Event(Kind.NAN, pool=pool.number, step=step, runs=to_runs(slots[nans != 0])))

    def _emit_skipped(self, pool: KVPool, count: int, what: int = SKIPPED_FINGERPRINTS) -> None:
        if count:
            self._source.emit(Event(Kind.SKIPPED, pool=pool.number, stop=count, ref=what))

    # Slots that have just been written

    def before_writes(self, pool: KVPool) -> SlotHasher | None:
        """Note that the pool is being written, so its memory is mapped. Returns its hasher, if it has one."""
        state = self._pools[pool]
        state.asleep = False
        return state.hasher

    def start_writes(self, pool: KVPool, indices: Tensor) -> list[Tensor]:
        """Launch the fingerprinting of what was just written. Copy the result to the host for `finish_writes`."""
        hasher = self.before_writes(pool)
        if hasher is None:
            return []
        # Most requests' checkpoint slot is the trash, and a state is large. The kernel skips a negative index.
        wanted = indices.masked_fill(indices == pool.trash, -1) if pool.recurrent else indices
        results = [*device_buffers(hasher.kv.device).ops.fingerprints(hasher, wanted)]
        if self.keeps_raw_kv and pool.can_copy_raw:
            results.append(hasher.gather_bytes(indices))
        return results

    def finish_writes(
        self, pool: KVPool, step: int, slots: Array, results: list[Array], may_have_trash: bool = True
    ) -> None:
        """`results` has the slots' digests, their NaN flags and perhaps their raw KV; or nothing, without a hasher."""
        if not results:
            return
        if may_have_trash:
            is_trash = slots == pool.trash
            if np.count_nonzero(is_trash):
                slots, *results = (column[~is_trash] for column in (slots, *results))
        digests, nans, *raw_kv = results
        if len(slots):
            self._emit_fingerprints(pool, step, slots, digests, nans)
        if raw_kv:
            self._send_raw_kv(pool, step, slots, digests, raw_kv[0])
        elif self.keeps_raw_kv:
            self._emit_skipped(pool, len(slots), SKIPPED_TENSORS)

    def on_copy(self, source_pool: KVPool, source_runs: Array, pool: KVPool, runs: Array) -> None:
        slots = expand(runs)

        def inherit_digests() -> None:
            self._pools[pool].last_digest[slots] = self._pools[source_pool].last_digest[expand(source_runs)]

        self._source.d2h_queue.submit((), inherit_digests)
        self.before_writes(pool)
        self.check(pool, slots)

    def emit_receive(self, pool: KVPool, indices: Tensor, event: Event) -> None:
        """Emit a RECEIVE, once its slots and their fingerprints are on the host."""

        def on_host(slots: Array, digests: Array = NO_DIGESTS) -> None:
            event.runs = to_runs(slots)
            event.digests = digests
            self._pools[pool].last_digest[slots] = digests if len(digests) else 0
            self._source.emit(event)

        tensors = [indices]
        if hasher := self.before_writes(pool):
            digests, _ = device_buffers(hasher.kv.device).ops.fingerprints(hasher, indices)
            tensors.append(digests)
        self._source.d2h_queue.submit(tensors, on_host)

    def emit_again(self, pool: KVPool, step: int, slots: Array) -> None:
        """Repeat the slots' last fingerprints, after a WRITE that only relabels them, as for accepted drafts."""
        last_digest = self._pools[pool].last_digest
        slots = slots[last_digest[slots] != 0]
        if len(slots):
            self._emit_fingerprints(pool, step, slots, last_digest[slots], NO_NUMBERS)

    # Slots that should not have changed

    def check(self, pool: KVPool, slots: Array, first_digests: Array | None = None) -> None:
        """Fingerprint slots outside a step. `first_digests` is given to confirm a change that one check has seen."""
        state = self._pools[pool]
        if state.hasher is None or state.asleep or not len(slots):
            return
        if first_digests is None:
            slots = slots[state.open_transfers[slots] == 0]  # the others are checked when their transfer ends
        count = len(slots)
        if not count:
            return
        buffers = device_buffers(state.hasher.kv.device)
        buffer = buffers.step_ring.allocate(3 * count)  # indices, digests, NaN flags
        buffer.array[:count] = pool.indices_of(slots)
        buffer.array[count:] = 0
        with self._stream():
            try:
                buffers.ops.copy(buffer.device, buffer.host)
                buffers.ops.fingerprint(state.hasher, buffer.device, 0, count, count)
                buffers.ops.copy(buffer.host, buffer.device)
            finally:
                done = buffers.record_event(buffer)
        on_checked = partial(self._on_checked, pool, self.step, slots, first_digests)
        self._source.d2h_queue.submit_buffer(buffer, done, on_checked)

    def _on_checked(self, pool: KVPool, step: int, slots: Array, first_digests: Array | None, results: Array) -> None:
        state = self._pools[pool]
        _, digests, nans = results.reshape(3, -1)
        last_digests = state.last_digest[slots]
        # A transfer may have begun while the kernel was queued.
        settled = state.open_transfers[slots] == 0
        # One check may catch a write half done, so a change is reported only once a second check has seen it too.
        plausible = last_digests == 0 if first_digests is None else digests == first_digests
        plausible |= digests == last_digests
        trusted = settled & plausible
        doubtful = settled & ~plausible
        if trusted.any():
            self._emit_fingerprints(pool, step, slots[trusted], digests[trusted], nans[trusted])
        if first_digests is None:
            self.check(pool, slots[doubtful], first_digests=digests[doubtful])
        else:
            self._emit_skipped(pool, int(np.count_nonzero(doubtful)))

    def recheck(self, pool: KVPool, slots: Array) -> None:
        """`check` as many of the slots as fit in half the ring, so that no other event is dropped for their sake."""
        if self._pools[pool].hasher is None or not len(slots):
            return
        ring = self._source.link.ring
        room = max(0, (ring.capacity // 2 - ring.backlog) // _WIRE_BYTES_PER_SLOT - self._rechecks_in_step)
        self._emit_skipped(pool, len(slots[room:]))
        self._rechecks_in_step += len(slots[:room])
        self.check(pool, slots[:room])

    def on_release(self, pool: KVPool, runs: Array) -> None:
        """Recheck the slots that have a fingerprint. A prefix that many requests release is read only once a step."""
        state = self._pools[pool]
        if state.hasher is None:
            return
        slots = expand(runs)
        slots = slots[(state.last_digest[slots] != 0) & (state.released_in_step[slots] != self.step)]
        state.released_in_step[slots] = self.step
        self.recheck(pool, slots)

    def sweep(self, pool: KVPool) -> None:
        """Every few steps, recheck the next slots that have a fingerprint, as far as `--fingerprint-mib` allows."""
        state = self._pools[pool]
        if self.step % _SWEEP_EVERY_STEPS or state.hasher is None:
            return
        credit = state.sweep_credit + self._source.settings.fingerprint_mib * 2**20 / self._hashed_pools
        affordable, state.sweep_credit = divmod(credit, state.hasher.slot_bytes)
        count = int(min(_SWEEP_MAX_SLOTS, affordable))
        if not count:
            return
        start = state.sweep_cursor
        stop = start + _SWEEP_SEARCH_SLOTS
        slots = start + np.flatnonzero(state.last_digest[start:stop])[: count + 1]
        cursor = int(slots[count]) if len(slots) > count else stop
        state.sweep_cursor = cursor if cursor < pool.slots else 0
        self.recheck(pool, slots[:count])

    # Slots that change for a known reason

    def open_transfer(self, pool: KVPool, slots: Array) -> None:
        self._pools[pool].open_transfers[slots] += 1

    def close_transfer(self, pool: KVPool, slots: Array) -> None:
        self._pools[pool].open_transfers[slots] -= 1

    def forget_now(self, pool: KVPool, slots: Array) -> None:
        """Drop the slots' last fingerprints. Call from a callback of `d2h_queue`."""
        self._pools[pool].last_digest[slots] = 0

    def forget(self, pool: KVPool, runs: Array) -> None:
        """The same, once the results of earlier steps have arrived."""
        self._source.d2h_queue.submit((), lambda: self.forget_now(pool, expand(runs)))

    def sleep(self, pool: KVPool) -> None:
        """Takes effect at once: an earlier step's callback could otherwise launch a check of unmapped memory."""
        self._pools[pool].asleep = True

    # Raw KV

    def _gather(self, pool: KVPool, hasher: SlotHasher, slots: Array) -> tuple[Tensor, Tensor]:
        rows = hasher.gather(upload(pool.indices_of(slots), hasher.kv.device))
        digests, _ = hasher.digest(rows)
        return digests, rows.view(torch.uint8)

    def read_raw_kv(self, pool: KVPool, slots: Array) -> tuple[Array, Array]:
        """The slots' digests and bytes. This synchronizes with the device, so it is only for snapshots."""
        state = self._pools[pool]
        if pool.kv is None or not pool.can_copy_raw or state.asleep:
            raise LookupError("the pool's bytes cannot be read")
        with self._stream():
            hasher = state.hasher or SlotHasher(pool.kv, self._source.settings.seed)
            digests, raw_kv = self._gather(pool, hasher, slots)
            return digests.cpu().numpy(), raw_kv.cpu().numpy()

    def fetch_raw_kv(self, pool: KVPool, slots: Array) -> None:
        """Send the raw KV that the collector has asked for. The collector counts what does not arrive as skipped."""
        state = self._pools[pool]
        if state.hasher is None or not pool.can_copy_raw or state.asleep:
            return
        slots_per_event = max(1, _TENSOR_EVENT_BYTES // state.hasher.slot_bytes)
        for start in range(0, len(slots), slots_per_event):
            chunk = slots[start : start + slots_per_event]
            with self._stream():
                tensors = self._gather(pool, state.hasher, chunk)
                self._source.d2h_queue.submit(tensors, partial(self._send_raw_kv, pool, self.step, chunk))

    def _send_raw_kv(self, pool: KVPool, step: int, slots: Array, digests: Array, raw_kv: Array) -> None:
        slots_per_event = max(1, _TENSOR_EVENT_BYTES // raw_kv.shape[1])
        for start in range(0, len(slots), slots_per_event):
            chunk = slice(start, start + slots_per_event)
            event = Event(Kind.TENSOR, pool=pool.number, step=step, time=time.time(), runs=to_runs(slots[chunk]))
            event.digests = digests[chunk]
            event.blob = raw_kv[chunk].tobytes()
            if not self._source.try_send(event) and self.keeps_raw_kv:
                self._emit_skipped(pool, len(slots[chunk]), SKIPPED_TENSORS)
