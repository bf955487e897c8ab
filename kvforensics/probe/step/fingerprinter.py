"""When KV is fingerprinted: after a write or a copy, at a request's first read, at a release, and in a rolling sweep.

Only the sweep has a budget. All the others read what the engine itself has just written or read.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, SKIPPED_FINGERPRINTS, Event, Kind
from kvforensics.events.raw_step import Section
from kvforensics.events.runs import Array, expand, to_runs
from kvforensics.events.wire import arrays_record
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.allocator import Allocation
from kvforensics.probe.device.buffers import device_buffers, upload
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.heads import num_heads, split_heads
from kvforensics.probe.step.first_reads import first_reads
from kvforensics.probe.step.plan import PoolPlan
from kvforensics.probe.step.pool_state import PoolState
from kvforensics.probe.step.raw_kv import RawKVCopier
from kvforensics.probe.transport.source import EventSource

SWEEP_EVERY_STEPS = 8
_SWEEP_MAX_SLOTS = 256
_SWEEP_SEARCH_SLOTS = 1 << 14  # how far one sweep looks for slots that have a fingerprint
_WIRE_BYTES_PER_SLOT = 16  # its number and its fingerprint


class Fingerprinter:
    def __init__(self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]]) -> None:
        """`stream` enters the stream on which the engine runs its forward pass."""
        self.step = 0  # the number of the current step
        self.arrived_step = 0  # the last whose results are on the host
        self._source = source
        self._stream = stream
        self._pools: dict[KVPool, PoolState] = {}
        self.raw_kv = RawKVCopier(source, stream, self._pools)
        self._hashed_pools = 0
        self._rechecks_in_step = 0

    def add_pool(self, pool: KVPool) -> None:
        hasher = None
        if pool.kv is not None and self._source.settings.tensors != "none":
            with self._stream():
                device_buffers(pool.kv.device)  # compiles the kernels now, if the adapter has not, and not in a step
                hasher = SlotHasher(pool.kv, self._source.settings.seed)
            self._hashed_pools += 1
        self._pools[pool] = PoolState(pool, hasher)

    def start_step(self) -> None:
        self.step += 1
        self._rechecks_in_step = 0

    def after_step(self, requests: list[int], pools: list[KVPool]) -> None:
        """Call once the step's results are in `d2h_queue`."""
        if not self.step % SWEEP_EVERY_STEPS:
            for pool in pools:
                self._sweep(pool)

    def _emit_fingerprints(self, pool: KVPool, step: int, slots: Array, digests: Array, nans: Array) -> None:
        self._pools[pool].last_digest[slots] = digests
        self._emit_unchanged(pool, step, slots, digests, nans)

    def _emit_unchanged(self, pool: KVPool, step: int, slots: Array, digests: Array, nans: Array) -> None:
        self._source.emit_record(
            arrays_record(Kind.FINGERPRINT, 0, pool.number, 0, step, time.time(), 1, slots, digests)
        )
        if np.count_nonzero(nans):
            self._source.emit(Event(Kind.NAN, pool=pool.number, step=step, runs=to_runs(slots[nans != 0])))

    def _emit_skipped(self, pool: KVPool, count: int) -> None:
        if count:
            self._source.emit(Event(Kind.SKIPPED, pool=pool.number, stop=count, ref=SKIPPED_FINGERPRINTS))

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
        results = [*device_buffers(hasher.device).ops.fingerprints(hasher, wanted)]
        if self.raw_kv.keeps_all and pool.can_copy_raw:
            results.append(hasher.gather_bytes(indices))
        return results

    def finish_writes(self, pool: KVPool, step: int, slots: Array, results: list[Array]) -> None:
        """`results` has the slots' digests, their NaN flags and perhaps their raw KV; or nothing, without a hasher."""
        if not results:
            return
        digests, nans, *raw_kv = results
        kept = slots != pool.trash
        if np.count_nonzero(kept):
            self._emit_fingerprints(pool, step, slots[kept], digests[kept], nans[kept])
        if self.raw_kv.keeps_all:
            self.raw_kv.send_written(pool, step, slots, digests, raw_kv)

    def note_step_writes(self, pool: KVPool, section: Section, record: bytes) -> None:
        """The collector makes a step's FINGERPRINT from its results record. Later checks here need the digests too."""
        self._pools[pool].unread_steps.append((section, record))

    def on_copy(self, source_pool: KVPool, source_runs: Array, pool: KVPool, runs: Array) -> None:
        slots = expand(runs)

        def inherit_digests() -> None:
            self._pools[pool].last_digest[slots] = self._pools[source_pool].last_digest[expand(source_runs)]

        self._source.d2h_queue.submit((), inherit_digests)
        self.before_writes(pool)
        self.check(pool, slots)

    def emit_receive(self, pool: KVPool, indices: Tensor, event: Event, parts: Sequence[Event] = ()) -> None:
        """Emit a RECEIVE, once its slots and their fingerprints are on the host.

        `parts` go before it. Each is the RECEIVE of an equal part of the heads, and gets those heads' fingerprints.
        """

        accepted = time.time()  # its fingerprints may arrive only after the reads

        def on_host(slots: Array, digests: Array = NO_DIGESTS, *part_digests: Array) -> None:
            self._pools[pool].last_digest[slots] = digests if len(digests) else 0
            for part, of_part in zip(parts, part_digests, strict=False):
                part.digests = of_part
            event.digests = digests
            runs = to_runs(slots)
            for receipt in (*parts, event):
                receipt.runs = runs
                receipt.time = accepted
                self._source.emit(receipt)
            self.expect_reads(event.request, pool, slots)

        self.before_writes(pool)
        self._source.d2h_queue.submit([indices, *self._whole_and_parts(pool, indices, len(parts))], on_host)

    def emit_split_sends(self, pool: KVPool, slots: Array, sends: list[Event]) -> None:
        """Emit each SEND with the fingerprints of its equal part of the heads."""
        state = self._pools[pool]
        step = self.step

        def on_host(digests: Array = NO_DIGESTS, *part_digests: Array) -> None:
            if len(digests):
                # The parts are fingerprinted only now, so they would vouch for bytes that changed since their write.
                last_digests = state.last_digest[slots]
                changed = (last_digests != 0) & (last_digests != digests)
                if changed.any():
                    self._emit_fingerprints(pool, step, slots[changed], digests[changed], NO_NUMBERS)
            for send, of_part in zip(sends, part_digests, strict=False):
                send.digests = of_part
            for send in sends:
                self._source.emit(send)

        if state.hasher is None or not len(slots):
            self._source.d2h_queue.submit((), on_host)
            return
        with self._stream():
            indices = upload(pool.indices_of(slots), state.hasher.device)
            self._source.d2h_queue.submit(self._whole_and_parts(pool, indices, len(sends)), on_host)

    def _whole_and_parts(self, pool: KVPool, indices: Tensor, num_parts: int) -> list[Tensor]:
        """Launch the slots' fingerprints, and then those of each part of the heads, if they can be split so."""
        state = self._pools[pool]
        if state.hasher is None:
            return []
        can_split = num_parts and num_heads(pool) % num_parts == 0
        if can_split and isinstance(pool.kv, LayeredKV) and num_parts not in state.head_hashers:
            seed = self._source.settings.seed
            state.head_hashers[num_parts] = [SlotHasher(part, seed) for part in split_heads(pool.kv, num_parts)]
        ops = device_buffers(state.hasher.device).ops
        return [
            ops.fingerprints(hasher, indices)[0] for hasher in (state.hasher, *state.head_hashers.get(num_parts, ()))
        ]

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
        slots = pool.shape.stored_here(slots)
        if first_digests is None and state.ever_transferred:
            slots = slots[state.open_transfers[slots] == 0]  # the others are checked when their transfer ends
        if len(slots):
            self._fingerprint(pool, slots, self._on_checked, pool, self.step, slots, first_digests)

    def _fingerprint(self, pool: KVPool, slots: Array, callback: Callable[..., None], *arguments: Any) -> None:
        """`callback` gets the arguments and then the buffer."""
        hasher = self._pools[pool].hasher
        assert hasher is not None
        count = len(slots)
        buffers = device_buffers(hasher.device)
        buffer = buffers.mirrored.allocate(3 * count)  # indices, digests, NaN flags
        buffer.array[:count] = pool.indices_of(slots)
        buffer.array[count:] = 0
        with self._stream():
            try:
                buffers.ops.copy(buffer.device, buffer.host)
                buffers.ops.fingerprint(hasher, buffer.device, 0, count, count)
                buffers.ops.copy(buffer.host, buffer.device)
            finally:
                done = buffers.record_event(buffer)
        self._source.d2h_queue.submit_download(buffer.host, done, callback, *arguments, buffer)

    def _on_checked(
        self, pool: KVPool, step: int, slots: Array, first_digests: Array | None, buffer: Allocation
    ) -> None:
        state = self._pools[pool]
        count = len(slots)
        digests = buffer.array[count : 2 * count]
        nans = buffer.array[2 * count :]
        last_digests = state.last_digest[slots]
        if not state.ever_transferred and not np.count_nonzero(digests != last_digests):
            self._emit_unchanged(pool, step, slots, digests, nans)
            return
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
        if self._pools[pool].hasher and len(slots):
            self.check(pool, self._within_ring(pool, slots))

    def _within_ring(self, pool: KVPool, slots: Array) -> Array:
        """As many of the slots as fit in half the ring, so that no other event is dropped for their sake."""
        ring = self._source.link.ring
        room = max(0, (ring.capacity // 2 - ring.backlog) // _WIRE_BYTES_PER_SLOT - self._rechecks_in_step)
        self._emit_skipped(pool, len(slots[room:]))
        self._rechecks_in_step += len(slots[:room])
        return slots[:room]

    def expect_reads(self, request: int, pool: KVPool, slots: Array) -> None:
        """The request's next step will be its first to read these slots. Only the guard cannot wait for its log."""

    def on_log(self, step: int, requests: list[int], plan: PoolPlan, results: Array, log: Array) -> None:
        """Recheck the slots that a step read for the first time."""
        if found := first_reads(plan, results, log):
            self.recheck(plan.pool, self._distinct(plan.pool, *found))

    def _distinct(self, pool: KVPool, slots: Array, excluded: Array) -> Array:
        """Each of the slots once, except for the `excluded` ones."""
        last_row = self._pools[pool].scratch
        rows = np.arange(len(slots), dtype=np.int32)
        last_row[slots] = rows
        last_row[excluded] = -1
        distinct: Array = slots[last_row[slots] == rows]
        return distinct

    def on_release(self, pool: KVPool, pages: Array) -> None:
        """Recheck the slots that have a fingerprint. A prefix that many requests release is read only once a step."""
        state = self._pools[pool]
        if state.hasher is None:
            return
        pages = pages[state.released_in_step[pages] != self.step]
        state.released_in_step[pages] = self.step
        slots = pool.slots_of_pages(pages)
        self.recheck(pool, slots[state.last_digest[slots] != 0])

    def _sweep(self, pool: KVPool) -> None:
        """Recheck the next slots that have a fingerprint, as far as `--fingerprint-mib` allows."""
        state = self._pools[pool]
        if state.hasher is None:
            return
        state.take_in_steps()  # so that `unread_steps` stays short
        credit = state.sweep_credit + self._source.settings.fingerprint_mib * 2**20 / self._hashed_pools
        affordable, state.sweep_credit = divmod(credit, state.hasher.slot_bytes)
        count = int(min(_SWEEP_MAX_SLOTS, affordable))
        if count:
            self.recheck(pool, self._next_to_sweep(pool, count))

    def _next_to_sweep(self, pool: KVPool, count: int) -> Array:
        state = self._pools[pool]
        last_digest = state.last_digest
        start = state.sweep_cursor
        stop = start + count + 1
        if np.count_nonzero(last_digest[start:stop]) > count:  # as in a pool that has been filled once
            slots = np.arange(start, stop)
        else:
            stop = start + _SWEEP_SEARCH_SLOTS
            slots = start + np.flatnonzero(last_digest[start:stop])[: count + 1]
        cursor = int(slots[count]) if len(slots) > count else stop
        state.sweep_cursor = cursor if cursor < pool.slots else 0
        return slots[:count]

    # Slots that change for a known reason

    def open_transfer(self, pool: KVPool, slots: Array) -> None:
        self._pools[pool].ever_transferred = True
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
