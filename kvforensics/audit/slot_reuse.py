"""What happened to each slot from one allocation to the next, counted over an audit's capture."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.check.ownership import HolderChange, SlotOwnership
from kvforensics.events.model import ALL_ZERO, Event, Kind, decode_columns, split_grow
from kvforensics.events.public_events import STATUSES
from kvforensics.events.runs import Array, expand

CONTENTS = ("unwritten", "prompt", "answer", "copied")
SHARINGS = ("private", "shared", "cached")
ENDINGS = ("finished", "aborted", "preempted")
UNWRITTEN, PROMPT, ANSWER, COPIED = CONTENTS
PRIVATE, SHARED, CACHED = SHARINGS
FINISHED, ABORTED, PREEMPTED = ENDINGS
_SHARING_BITS = {SHARED: 1, CACHED: 2}
_LATE_STEPS = 2  # a fingerprint this soon after a release may be that of the slot's last read


class LifeCycle(NamedTuple):
    """How a slot was used before it went to another request."""

    content: str
    sharing: str  # shared: claimed while its owner held it; cached: claimed after all had let go
    ending: str  # of its owner


@dataclass
class PoolCounts:
    """Counts are of slots."""

    released: int = 0
    claimed_again: int = 0  # by a cache hit, after their release
    scrubbed_free: int = 0
    scrubbed_on_allocation: int = 0
    seen_intact: int = 0  # by a fingerprint, after their release
    seen_zeroed: int = 0
    oldest_intact: float = 0.0  # seconds
    across_tenants: int = 0  # hits on another tenant's KV
    written_while_shared: int = 0
    kept_past_end: int = 0  # still held by requests that had ended
    recycled_across_tenants: int = 0
    peak_held: int = 0


@dataclass
class SlotReuseStats:
    """Requests are numbered as in their stream."""

    cycles: Counter[LifeCycle] = field(default_factory=Counter)
    pool_counts: dict[int, PoolCounts] = field(default_factory=dict)  # by pool
    # By request, the slots of others that it shared. Unlike in check/health.py, also those after its first write.
    hits: Counter[int] = field(default_factory=Counter)
    computed: Counter[int] = field(default_factory=Counter)  # the position up to which it wrote KV
    preempted: set[int] = field(default_factory=set)
    ended_in_transfer: set[int] = field(default_factory=set)


class _PoolUsage:
    def __init__(self, size: int, tenants: Array) -> None:
        self.counts = PoolCounts()
        self.hits: Counter[int] = Counter()
        self.recycled: Counter[tuple[int, ...]] = Counter()  # slots, by owner, admission, content and sharing bits
        self._ownership = SlotOwnership(size)
        self._held = 0
        # By request. One that gets slots again after it gave up all that it had is admitted once more.
        self.slots_held = np.zeros(len(tenants), np.int64)
        self.admissions = np.zeros(len(tenants), np.int32)
        self._tenants = tenants
        # By slot.
        self._admission = np.zeros(size, np.int32)  # of its owner
        self._content = np.zeros(size, np.int8)  # an index into CONTENTS
        self._sharing = np.zeros(size, np.int8)
        self._shared_across_tenants = np.zeros(size, np.bool_)
        self._fingerprinted_free = np.zeros(size, np.bool_)
        self._released_at = np.zeros(size)
        self._released_step = np.zeros(size, np.int64)

    def _other_tenant(self, owners: Array, requests: Array | int) -> Array:
        theirs = self._tenants[owners]
        ours = self._tenants[requests]
        differs: Array = (theirs != ours) & (theirs > 0) & (ours > 0)
        return differs

    def change_holders(self, event: Event) -> None:
        change = self._ownership.feed(event)
        assert change is not None
        if change.kind == Kind.RELEASE:
            self._release(change, event)
            return
        if event.request:
            if not self.slots_held[event.request]:
                self.admissions[event.request] += 1
            self.slots_held[event.request] += len(change.slots)
            self._held += int(np.count_nonzero(change.previous_ref_counts == 0))
            self.counts.peak_held = max(self.counts.peak_held, self._held)
        if change.kind == Kind.ALLOC:
            self._allocate(change, event.request)
        else:
            self._share(change, event.request)

    def _allocate(self, change: HolderChange, request: int) -> None:
        recycled = (change.previous_owners != 0) & (change.previous_owners != request)
        if np.count_nonzero(recycled):
            owners = change.previous_owners[recycled]
            slots = change.slots[recycled]
            columns = (owners, self._admission[slots], self._content[slots], self._sharing[slots])
            self.recycled.update(zip(*(column.tolist() for column in columns), strict=True))
            self.counts.recycled_across_tenants += int(np.count_nonzero(self._other_tenant(owners, request)))
        self._admission[change.slots] = self.admissions[request]
        for column in (self._content, self._sharing, self._shared_across_tenants):
            column[change.slots] = 0

    def _share(self, change: HolderChange, request: int) -> None:
        of_others = change.previous_owners != request
        slots = change.slots[of_others]
        was_free = change.previous_ref_counts[of_others] == 0
        self._sharing[slots] |= np.where(was_free, _SHARING_BITS[CACHED], _SHARING_BITS[SHARED]).astype(np.int8)
        self.counts.claimed_again += int(np.count_nonzero(was_free))
        self.hits[request] += len(slots)
        across_tenants = change.slots[self._other_tenant(change.previous_owners, request)]
        self.counts.across_tenants += len(across_tenants)
        self._shared_across_tenants[across_tenants] = True

    def _release(self, change: HolderChange, event: Event) -> None:
        self.slots_held[event.request] = max(0, self.slots_held[event.request] - len(change.slots))
        freed = change.slots[change.previous_ref_counts == 1]
        self._held -= len(freed)
        self.counts.released += len(freed)
        self._released_at[freed] = event.time
        self._released_step[freed] = event.step
        self._fingerprinted_free[freed] = False

    def fill(self, slots: Array, requests: Array | int, contents: Array | int) -> None:
        # A hit may come in the step that first fills its slots. That write is the owner's, and changes nothing read.
        shared = self._shared_across_tenants[slots] & (self._ownership.ref_count[slots] > 1)
        shared &= self._content[slots] > 0
        foreign = self._other_tenant(self._ownership.owner[slots], requests)
        self.counts.written_while_shared += int(np.count_nonzero(shared | foreign))
        self._content[slots] = contents

    def scrub(self, slots: Array) -> None:
        free = int(np.count_nonzero(self._ownership.ref_count[slots] == 0))
        self.counts.scrubbed_free += free
        self.counts.scrubbed_on_allocation += len(slots) - free

    def fingerprint(self, event: Event) -> None:
        slots = expand(event.runs)
        left_over = (self._ownership.ref_count[slots] == 0) & (self._content[slots] > 0)
        left_over &= event.step >= self._released_step[slots] + _LATE_STEPS
        slots = slots[left_over]
        zeroed = event.digests[left_over] == ALL_ZERO
        first_time = ~self._fingerprinted_free[slots]
        self._fingerprinted_free[slots] = True
        self.counts.seen_zeroed += int(np.count_nonzero(first_time & zeroed))
        self.counts.seen_intact += int(np.count_nonzero(first_time & ~zeroed))
        released_at = self._released_at[slots[~zeroed]]
        if len(released_at) and released_at.min():
            self.counts.oldest_intact = max(self.counts.oldest_intact, event.time - float(released_at.min()))


class _ReuseTracker:
    def __init__(self, stream: CheckedStream, tenants: Array) -> None:
        self._results = stream.results
        self._tenants = tenants
        # That a first token's row was reused says nothing of whether KV was.
        self._pools = {
            number: _PoolUsage(pool.info["slots"], tenants)
            for number, pool in self._results.pools.items()
            if not pool.info.get("first_token")
        }
        self._prompt_lengths = np.array([0, *(request.prompt_length for request in self._results.requests.values())])
        self._computed = np.zeros(len(tenants), np.int64)
        self._open_transfers: dict[str, int] = {}  # the receiving request
        self._has_begun = False

    def feed(self, event: Event) -> None:
        if event.pool and event.pool not in self._pools:
            return
        match event.kind:
            case Kind.REQUEST if self._tenants[event.request]:
                self._begin()
            case Kind.ALLOC | Kind.SHARE | Kind.RELEASE:
                self._pools[event.pool].change_holders(event)
            case Kind.GROW:
                for allocation in split_grow(event):
                    self.feed(allocation)
            case Kind.WRITE if event.request:
                slots = expand(event.runs)
                self._compute(event.pool, slots, event.request, event.at + np.arange(len(slots)))
            case Kind.DECODE:
                requests, positions, _, slots = decode_columns(event)[:4]
                self._compute(event.pool, slots, requests, positions)
            case Kind.COPY | Kind.RECEIVE:
                slots = expand(event.runs)
                filled = slots[: event.stop - event.at] if event.kind == Kind.RECEIVE else slots
                self._pools[event.pool].fill(filled, event.request, CONTENTS.index(COPIED))
                self._open_transfers.pop(event.info.get("transfer", ""), None)
            case Kind.SCRUB:
                self._pools[event.pool].scrub(expand(event.runs))
            case Kind.FINGERPRINT:
                self._pools[event.pool].fingerprint(event)
            case Kind.TRANSFER_START:
                self._open_transfers[event.info["transfer"]] = event.request

    def _begin(self) -> None:
        """What a staging server did before the audit's first request does not count."""
        if not self._has_begun:
            self._has_begun = True
            for pool in self._pools.values():
                pool.counts = PoolCounts()

    def _compute(self, pool: int, slots: Array, requests: Array | int, positions: Array) -> None:
        in_prompt = positions < self._prompt_lengths[requests]
        self._pools[pool].fill(slots, requests, np.where(in_prompt, CONTENTS.index(PROMPT), CONTENTS.index(ANSWER)))
        np.maximum.at(self._computed, np.broadcast_to(requests, positions.shape), positions + 1)

    def finish(self) -> SlotReuseStats:
        self._begin()
        ended = np.array([False, *(request.status in STATUSES for request in self._results.requests.values())])
        ended &= self._tenants > 0
        stats = SlotReuseStats()
        stats.computed = +Counter(dict(enumerate(self._computed.tolist())))
        stats.ended_in_transfer = {request for request in self._open_transfers.values() if ended[request]}
        for number, pool in self._pools.items():
            pool.counts.kept_past_end = int(pool.slots_held[ended].sum())
            stats.pool_counts[number] = pool.counts
            if not self._results.pools[number].info.get("recurrent"):
                stats.hits |= pool.hits
                stats.preempted |= set(np.flatnonzero(pool.admissions > 1).tolist())
                stats.cycles += self._life_cycles(pool)
        return stats

    def _life_cycles(self, pool: _PoolUsage) -> Counter[LifeCycle]:
        cycles: Counter[LifeCycle] = Counter()
        for (owner, admission, content, sharing_bits), slot_count in pool.recycled.items():
            ending = PREEMPTED if admission < pool.admissions[owner] else self._results.requests[owner].status
            if self._tenants[owner] and ending in ENDINGS:
                sharings = [name for name, bit in _SHARING_BITS.items() if content and sharing_bits & bit]
                for sharing in sharings or [PRIVATE]:
                    cycles[LifeCycle(CONTENTS[content], sharing, ending)] += slot_count
        return cycles


def observe(
    stream: CheckedStream, tenants: Array, also: Callable[[Event], None] = lambda event: None
) -> SlotReuseStats:
    """`tenants` has a number for each request, and 0 for one that is not the audit's. `also` gets each event too."""
    tracker = _ReuseTracker(stream, tenants)
    for event in stream.stored.events():
        tracker.feed(event)
        also(event)
    return tracker.finish()


def possible_life_cycles(has_transfers: bool) -> list[LifeCycle]:
    """Not every engine can reach them all: one with no prefix cache shares nothing."""
    return [
        LifeCycle(content, sharing, ending)
        for content in CONTENTS
        if has_transfers or content != COPIED
        for sharing in (SHARINGS if content in (PROMPT, ANSWER) else (PRIVATE,))
        for ending in ENDINGS
    ]
