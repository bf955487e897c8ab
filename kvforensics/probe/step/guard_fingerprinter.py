"""What `--guard` adds to the fingerprints, so that a write that no hook sees is found before the output leaves.

Right behind a step, and so before its fence, it checks the slots that an abandoned transfer may still write, and those
that the step's requests read for the first time. The sweep goes over the slots that requests hold.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import NO_NUMBERS, Kind
from kvforensics.events.runs import Array, expand
from kvforensics.events.settings import STRICT
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.allocator import Allocation
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.first_reads import first_reads, is_in_rows
from kvforensics.probe.step.plan import PoolPlan
from kvforensics.probe.transport.source import EventSource

WATCH_SECONDS = 300.0  # SGLang's default timeout for a transfer
WATCH_MAX_SLOTS = 1 << 14  # of a pool, in each step
_WATCH_MAX_BYTES = 512 << 20
MAX_LOOKS = 4  # at a slot whose bytes keep changing


class _Transfer(NamedTuple):
    request: int
    pool: KVPool
    runs: Array
    runs_key: bytes


class _Look(NamedTuple):
    """One launch of the fingerprint kernel."""

    pool: KVPool
    slots: Array
    takes_new: bool = True  # a slot that has no fingerprint gets one
    is_watch: bool = False
    follow_up: int = 0  # a serial of `FollowUps`, if a fence waits for it
    earlier_digests: Array | None = None  # the changed ones that the last look saw
    number: int = 1


@dataclass
class _GuardedPool:
    checked_in_step: Array  # by slot: the last step that a check of it was launched behind
    holders: Array  # by page; may be too high until the page is allocated again
    sweep_pages: Array = field(default_factory=lambda: NO_NUMBERS)  # what is left of this round
    sweep_slots: Array = field(default_factory=lambda: NO_NUMBERS)  # and of the pages that were last taken from it
    abandoned: deque[tuple[float, Array]] = field(default_factory=deque)  # slots, and until when they are watched
    times_abandoned: Array = field(default_factory=lambda: NO_NUMBERS)  # by slot, in `abandoned`
    watched: Array | None = field(default_factory=lambda: NO_NUMBERS)  # each of them once; None if out of date


class GuardFingerprinter(Fingerprinter):
    def __init__(self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__(source, stream)
        self._is_strict = source.settings.guard == STRICT
        self._guarded: dict[KVPool, _GuardedPool] = {}
        self._transfers: dict[str, _Transfer] = {}  # the open ones
        self._unread: dict[int, list[tuple[KVPool, Array]]] = {}  # by request: slots that its next step will read
        self._steps_in_flight: deque[tuple[int, list[int]]] = deque()  # each with its requests
        self._first_steps: dict[int, int] = {}  # of the requests that have run once, and 0 of those yet to run

    def add_pool(self, pool: KVPool) -> None:
        super().add_pool(pool)
        if self._pools[pool].hasher and not pool.recurrent:  # a step rewrites the whole of a state that it reads
            holders = np.zeros(-(-pool.slots // pool.page), np.int32)
            self._guarded[pool] = _GuardedPool(np.full(pool.slots, -1, np.int64), holders)
            self._pools[pool].holders = holders

    # Steps

    def after_step(self, requests: list[int], pools: list[KVPool]) -> None:
        while self._steps_in_flight and self._steps_in_flight[0][0] <= self.arrived_step:
            self._steps_in_flight.popleft()
        self._steps_in_flight.append((self.step, requests))
        for pool in pools:
            if (guarded := self._guarded.get(pool)) and guarded.abandoned:
                self._watch(pool, guarded)
        if self._unread:
            unread = [each for request in self._unread.keys() & requests for each in self._unread.pop(request)]
            for pool in pools:
                if parts := [slots for of_pool, slots in unread if of_pool is pool]:
                    self._check_once(pool, np.concatenate(parts))
        super().after_step(requests, pools)

    def on_claim(self, kind: Kind, pool: KVPool, request: int, pages: Array) -> None:
        if pool not in self._guarded:
            return
        queue = self._source.d2h_queue
        if queue.in_callback:
            self._count_holders(kind, pool, request, pages)
        else:  # after the writes of the steps in flight, which count as claims
            queue.enqueue(None, self._count_holders, kind, pool, request, pages)
        if kind == Kind.SHARE:
            self.expect_reads(request, pool, pool.slots_of_pages(pages[pages != pool.trash // pool.page]))
        elif kind == Kind.RELEASE:
            for transfer in self._transfers.values():
                is_its_own = transfer.request == request and transfer.pool is pool
                if is_its_own and np.isin(pages, expand(transfer.runs) // pool.page).any():
                    self._start_watch(transfer)

    # First reads

    def expect_reads(self, request: int, pool: KVPool, slots: Array) -> None:
        if not request or pool not in self._guarded:
            return
        # A callback that runs while a step's results are still to come was queued before that step.
        later_batches = (batch for step, batch in self._steps_in_flight if step > self.arrived_step)
        if self._source.d2h_queue.in_callback and any(request in batch for batch in later_batches):
            self._check_once(pool, slots)
        else:
            self._unread.setdefault(request, []).append((pool, slots))

    def _check_once(self, pool: KVPool, slots: Array) -> None:
        slots = slots[self._guarded[pool].checked_in_step[slots] < self.step]
        self.recheck(pool, self._distinct(pool, pool.shape.stored_here(slots), NO_NUMBERS))

    def on_log(self, step: int, requests: list[int], plan: PoolPlan, results: Array, log: Array) -> None:
        """On a GPU it arrives a step late, so a fence waits only for slots that a reader may not have read before.

        The others are logged because their request has moved to another lane, or has had drafts accepted.
        """
        pool = plan.pool
        guarded = self._guarded.get(pool)
        if guarded is None:
            super().on_log(step, requests, plan, results, log)
            return
        if rows := self._rows_in_first_step(step, requests):
            in_first_step = is_in_rows(plan, results, log, rows)
            self.recheck(pool, self._unchecked(step, plan, results, log[in_first_step]))
            log = log[~in_first_step]
        others = self._unchecked(step, plan, results, log)
        if len(others):
            self._pools[pool].take_in_steps()
            is_held = guarded.holders[others // pool.page] != 0
            self.recheck(pool, others[~is_held])
            self._launch(_Look(pool, self._within_ring(pool, others[is_held])))

    def _rows_in_first_step(self, step: int, requests: list[int]) -> list[int]:
        rows = []
        for request in self._first_steps.keys() & requests if self._first_steps else ():
            if self._first_steps[request] in (0, step):
                self._first_steps[request] = step  # the step may have more pools
                rows.append(requests.index(request))
            else:
                del self._first_steps[request]
        return rows

    def _unchecked(self, step: int, plan: PoolPlan, results: Array, log: Array) -> Array:
        if not len(log) or not (found := first_reads(plan, results, log)):
            return NO_NUMBERS
        slots, excluded = found
        return self._distinct(plan.pool, slots[self._guarded[plan.pool].checked_in_step[slots] < step], excluded)

    def add_request(self, request: int) -> None:
        self._first_steps[request] = 0

    def forget_request(self, request: int) -> None:
        self._unread.pop(request, None)
        self._first_steps.pop(request, None)

    # Abandoned transfers

    def on_reserve(self, request: int, transfer: str, pool: KVPool, runs: Array) -> None:
        if pool in self._guarded:
            self._transfers[transfer] = _Transfer(request, pool, runs, runs.tobytes())

    def on_unreserve(self, pool: KVPool, runs: Array) -> None:
        key = runs.tobytes()
        for name in [name for name, each in self._transfers.items() if each.runs_key == key and each.pool is pool]:
            del self._transfers[name]

    def on_abandon(self, transfer: str) -> None:
        if abandoned := self._transfers.get(transfer):
            self._start_watch(abandoned)

    def _start_watch(self, transfer: _Transfer) -> None:
        pool = transfer.pool
        guarded = self._guarded[pool]
        if not len(guarded.times_abandoned):
            guarded.times_abandoned = np.zeros(pool.slots, np.int32)
        slots = pool.shape.stored_here(expand(transfer.runs))
        guarded.abandoned.append((time.monotonic() + WATCH_SECONDS, slots))
        guarded.times_abandoned[slots] += 1
        guarded.watched = None

    def _watch(self, pool: KVPool, guarded: _GuardedPool) -> None:
        now = time.monotonic()
        while guarded.abandoned and guarded.abandoned[0][0] < now:
            guarded.times_abandoned[guarded.abandoned.popleft()[1]] -= 1
            guarded.watched = None
        if guarded.watched is None:
            guarded.watched = np.flatnonzero(guarded.times_abandoned != 0)
        # A transfer writes whole runs of slots, so a sample of them is likely to show it too.
        budget = max(1, min(WATCH_MAX_SLOTS, _WATCH_MAX_BYTES // pool.slot_bytes))
        stride = max(1, -(-len(guarded.watched) // budget))
        slots = self._within_ring(pool, guarded.watched[self.step % stride :: stride])
        self._launch(_Look(pool, slots, takes_new=False, is_watch=not self._source.d2h_queue.is_paused))

    # The sweep

    def _count_holders(self, kind: Kind, pool: KVPool, request: int, pages: Array) -> None:
        holders = self._guarded[pool].holders
        if kind == Kind.ALLOC:
            holders[pages] = bool(request)
        elif kind in (Kind.SHARE, Kind.RELEASE):
            self._pools[pool].take_in_steps()
            holders[pages] = np.maximum(holders[pages] + (1 if kind == Kind.SHARE else -1), 0)

    def _next_to_sweep(self, pool: KVPool, count: int) -> Array:
        """A slot that nobody holds is checked when it is next read."""
        guarded = self._guarded.get(pool)
        if guarded is None:
            return super()._next_to_sweep(pool, count)
        last_digest = self._pools[pool].last_digest
        if not len(guarded.sweep_pages) and not len(guarded.sweep_slots):
            guarded.sweep_pages = np.flatnonzero(guarded.holders != 0)
        num_pages = -(-max(0, count - len(guarded.sweep_slots)) // pool.page)
        pages = guarded.sweep_pages[:num_pages]
        guarded.sweep_pages = guarded.sweep_pages[num_pages:]
        slots = np.append(guarded.sweep_slots, pool.slots_of_pages(pages[guarded.holders[pages] != 0]))
        guarded.sweep_slots = slots[count:]
        slots = slots[:count]
        due: Array = slots[(last_digest[slots] != 0) & (guarded.checked_in_step[slots] < self.step)]
        return due

    # Checks

    def _within_ring(self, pool: KVPool, slots: Array) -> Array:
        """`strict` skips none. If the ring then overflows, that is a gap, which it does not let pass."""
        return slots if self._is_strict else super()._within_ring(pool, slots)

    def check(self, pool: KVPool, slots: Array, first_digests: Array | None = None) -> None:
        """Open transfers are left out only on arrival, as the end of one may still be in the queue."""
        if self._pools[pool].hasher:
            self._launch(_Look(pool, pool.shape.stored_here(slots)), self._source.d2h_queue.in_callback)

    def _launch(self, look: _Look, is_follow_up: bool = False) -> None:
        if self._pools[look.pool].asleep or not len(look.slots):
            return
        if guarded := self._guarded.get(look.pool):
            guarded.checked_in_step[look.slots] = self.step
        if is_follow_up:
            look = look._replace(follow_up=self._source.d2h_queue.follow_ups.open())
        self._fingerprint(look.pool, look.slots, self._on_look, look, self.step)

    def _on_look(self, look: _Look, step: int, buffer: Allocation) -> None:
        pool = look.pool
        slots = look.slots
        state = self._pools[pool]
        digests = buffer.array[len(slots) : 2 * len(slots)]
        nans = buffer.array[2 * len(slots) :]
        last_digests = state.last_digest[slots]
        if not state.ever_transferred and not np.count_nonzero(digests != last_digests):
            self._emit_unchanged(pool, step, slots, digests, nans)
        else:
            self._on_changes(look, step, last_digests, digests, nans)
        if look.follow_up:
            self._source.d2h_queue.follow_ups.close(look.follow_up)

    def _on_changes(self, look: _Look, step: int, last_digests: Array, digests: Array, nans: Array) -> None:
        pool = look.pool
        slots = look.slots
        is_new = last_digests == 0
        settled = self._pools[pool].open_transfers[slots] == 0
        if not look.takes_new:
            settled &= ~is_new
        doubtful = settled & (digests != last_digests)
        if look.earlier_digests is None:
            doubtful &= ~is_new
        else:
            doubtful &= digests != look.earlier_digests
        # A second look at a late write would now come behind a later step, which may have reused the slots.
        if look.number == MAX_LOOKS or (look.is_watch and step < self.step):
            doubtful[:] = False
        trusted = settled & ~doubtful
        if trusted.any():
            self._emit_fingerprints(pool, step, slots[trusted], digests[trusted], nans[trusted])
        if not doubtful.any() or self._pools[pool].asleep:
            return
        follow_up = self._source.d2h_queue.follow_ups.open(look.follow_up)
        self._launch(_Look(pool, slots[doubtful], look.takes_new, False, follow_up, digests[doubtful], look.number + 1))
