"""What became of each slot, from one allocation to the next."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import ALL_ZERO, Event, Kind, decode_columns, split_grow
from kvforensics.events.public_events import STATUSES
from kvforensics.events.runs import Array, expand

UNWRITTEN, PROMPT, ANSWER, COPIED = CONTENTS = ("unwritten", "prompt", "answer", "copied")
PRIVATE, SHARED, CACHED = SHARINGS = ("private", "shared", "cached")
FINISHED, ABORTED, PREEMPTED = ENDINGS = ("finished", "aborted", "preempted")
_CONTENT = {name: number for number, name in enumerate(CONTENTS)}
_SHARED, _CACHED = 1, 2
_LATE_STEPS = 2  # a fingerprint that soon after a release may be the one of its last read


class LifeCycle(NamedTuple):
    """Of a slot that then went to another request."""

    content: str
    sharing: str  # shared: claimed while its owner held it; cached: claimed after all had let go
    ending: str  # of its owner


@dataclass
class PoolCounts:
    """Counts are of slots."""

    released: int = 0
    claimed_again: int = 0
    scrubbed_free: int = 0
    scrubbed_on_allocation: int = 0
    seen_intact: int = 0  # by a fingerprint, after their release
    seen_zeroed: int = 0
    oldest_intact: float = 0.0  # seconds
    across_tenants: int = 0
    written_while_shared: int = 0
    kept_past_end: int = 0
    recycled_across_tenants: int = 0
    peak_held: int = 0


@dataclass
class SlotReuseStats:
    """Requests are numbered as in their part."""

    cycles: Counter[LifeCycle] = field(default_factory=Counter)
    tallies: dict[int, PoolCounts] = field(default_factory=dict)  # by pool
    hits: Counter[int] = field(default_factory=Counter)  # tokens of another request's KV that it was given
    computed: Counter[int] = field(default_factory=Counter)  # the position up to which it wrote KV
    preempted: set[int] = field(default_factory=set)
    ended_in_transfer: set[int] = field(default_factory=set)


class _Pool:
    def __init__(self, size: int, tenants: Array) -> None:
        self.tally, self._tenants, self._held = PoolCounts(), tenants, 0
        self._owner, self._stay, self._claims = (np.zeros(size, np.int32) for _ in range(3))
        self._content, self._sharing = np.zeros(size, np.int8), np.zeros(size, np.int8)
        self._crossed, self._looked_at = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        self._released_at, self._released_step = np.zeros(size), np.zeros(size, np.int64)
        self.holding = np.zeros(len(tenants), np.int64)
        # A request that comes back after it gave up all its slots begins another stay.
        self.stays = np.zeros(len(tenants), np.int32)
        self.ended: Counter[tuple[int, ...]] = Counter()  # owner, stay, content, sharing
        self.hits: Counter[int] = Counter()

    def _foreign(self, slots: Array, requests: Array | int) -> Array:
        theirs, ours = self._tenants[self._owner[slots]], self._tenants[requests]
        foreign: Array = (theirs != ours) & (theirs > 0) & (ours > 0)
        return foreign

    def _claim(self, slots: Array, request: int) -> None:
        self.stays[request] += not self.holding[request]
        self.holding[request] += len(slots)
        self._held += int(np.count_nonzero(self._claims[slots] == 0))
        self._claims[slots] += 1
        self.tally.peak_held = max(self.tally.peak_held, self._held)

    def allocate(self, slots: Array, request: int) -> None:
        if len(used := slots[(self._owner[slots] != 0) & (self._owner[slots] != request)]):
            columns = (self._owner, self._stay, self._content, self._sharing)
            self.ended.update(zip(*(column[used].tolist() for column in columns), strict=True))
            self.tally.recycled_across_tenants += int(np.count_nonzero(self._foreign(used, request)))
        self._claim(slots, request)
        self._owner[slots], self._stay[slots] = request, self.stays[request]
        self._content[slots] = self._sharing[slots] = self._crossed[slots] = 0

    def share(self, slots: Array, request: int) -> None:
        others = slots[self._owner[slots] != request]
        free, foreign = self._claims[others] == 0, others[self._foreign(others, request)]
        self._sharing[others] |= np.where(free, _CACHED, _SHARED).astype(np.int8)
        self.tally.claimed_again += int(np.count_nonzero(free))
        self.tally.across_tenants += len(foreign)
        self._crossed[foreign] = True
        self.hits[request] += len(others)
        self._claim(slots, request)

    def release(self, event: Event) -> None:
        slots = expand(event.runs)
        self.holding[event.request] = max(0, self.holding[event.request] - len(slots))
        slots = slots[self._claims[slots] > 0]
        self._claims[slots] -= 1
        free = slots[self._claims[slots] == 0]
        self._held -= len(free)
        self.tally.released += len(free)
        self._released_at[free], self._released_step[free], self._looked_at[free] = event.time, event.step, False

    def fill(self, slots: Array, requests: Array | int, contents: Array | int) -> None:
        # A hit may come in the step that first fills its slots. That write is the owner's, and changes nothing read.
        shared = self._crossed[slots] & (self._claims[slots] > 1) & (self._content[slots] > 0)
        self.tally.written_while_shared += int(np.count_nonzero(shared | self._foreign(slots, requests)))
        self._content[slots] = contents

    def scrub(self, slots: Array) -> None:
        free = int(np.count_nonzero(self._claims[slots] == 0))
        self.tally.scrubbed_free += free
        self.tally.scrubbed_on_allocation += len(slots) - free

    def fingerprint(self, event: Event) -> None:
        slots = expand(event.runs)
        left = (self._claims[slots] == 0) & (self._content[slots] > 0)
        left &= event.step >= self._released_step[slots] + _LATE_STEPS
        slots, zeroed = slots[left], event.digests[left] == ALL_ZERO
        first = ~self._looked_at[slots]
        self._looked_at[slots] = True
        self.tally.seen_zeroed += int(np.count_nonzero(first & zeroed))
        self.tally.seen_intact += int(np.count_nonzero(first & ~zeroed))
        if len(released := self._released_at[slots[~zeroed]]) and released.min():
            self.tally.oldest_intact = max(self.tally.oldest_intact, event.time - float(released.min()))


class _Watcher:
    def __init__(self, part: CheckedStream, tenants: Array) -> None:
        self._results, self._tenants = part.results, tenants
        self._pools = {number: _Pool(pool.info["slots"], tenants) for number, pool in part.results.pools.items()}
        self._prompts = np.array([0, *(each.prompt_length for each in part.results.requests.values())])
        self._written = np.zeros(len(tenants), np.int64)
        self._transfers: dict[str, int] = {}
        self._lives = SlotReuseStats()

    def feed(self, event: Event) -> None:
        if handler := self._HANDLERS.get(event.kind):
            handler(self, event)

    def _allocate(self, event: Event) -> None:
        for each in split_grow(event) if event.kind == Kind.GROW else (event,):
            self._pools[each.pool].allocate(expand(each.runs), each.request)

    def _computed(self, pool: int, slots: Array, requests: Array | int, positions: Array) -> None:
        contents = np.where(positions < self._prompts[requests], _CONTENT[PROMPT], _CONTENT[ANSWER])
        self._pools[pool].fill(slots, requests, contents)
        np.maximum.at(self._written, np.broadcast_to(requests, positions.shape), positions + 1)

    def _write(self, event: Event) -> None:
        if event.request:
            slots = expand(event.runs)
            self._computed(event.pool, slots, event.request, event.at + np.arange(len(slots)))

    def _decode(self, event: Event) -> None:
        requests, positions, _, slots = decode_columns(event)[:4]
        self._computed(event.pool, slots, requests, positions)

    def _copy(self, event: Event) -> None:
        slots = expand(event.runs)
        filled = slots[: event.stop - event.at] if event.kind == Kind.RECEIVE else slots
        self._pools[event.pool].fill(filled, event.request, _CONTENT[COPIED])
        self._transfers.pop(event.info.get("transfer", ""), None)

    def _start_transfer(self, event: Event) -> None:
        self._transfers[event.info["transfer"]] = event.request

    def finish(self) -> SlotReuseStats:
        lives, requests = self._lives, self._results.requests
        lives.computed = +Counter(dict(enumerate(self._written.tolist())))
        ended = np.array([False, *(each.status in STATUSES for each in requests.values())]) & (self._tenants > 0)
        lives.ended_in_transfer = {each for each in self._transfers.values() if ended[each]}
        for number, pool in self._pools.items():
            pool.tally.kept_past_end = int(pool.holding[ended].sum())
            lives.tallies[number] = pool.tally
            if self._results.pools[number].info.get("recurrent"):
                continue
            lives.hits |= pool.hits
            lives.preempted |= set(np.flatnonzero(pool.stays > 1).tolist())
            for ending, cycles in self._cycles(pool).items():
                lives.cycles.update({LifeCycle(*key, ending): count for key, count in cycles.items()})
        return lives

    def _cycles(self, pool: _Pool) -> dict[str, Counter[tuple[str, str]]]:
        cycles: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        for (owner, stay, content, sharing), count in pool.ended.items():
            ending = PREEMPTED if stay < pool.stays[owner] else self._results.requests[owner].status
            if self._tenants[owner] and ending in ENDINGS:
                sharings = [name for name, bit in ((SHARED, _SHARED), (CACHED, _CACHED)) if sharing & bit]
                for name in (sharings if content else []) or [PRIVATE]:
                    cycles[ending][CONTENTS[content], name] += count
        return cycles

    _HANDLERS: ClassVar[dict[int, Callable[["_Watcher", Event], None]]] = {
        Kind.ALLOC: _allocate,
        Kind.GROW: _allocate,
        Kind.SHARE: lambda self, event: self._pools[event.pool].share(expand(event.runs), event.request),
        Kind.RELEASE: lambda self, event: self._pools[event.pool].release(event),
        Kind.FINGERPRINT: lambda self, event: self._pools[event.pool].fingerprint(event),
        Kind.WRITE: _write,
        Kind.DECODE: _decode,
        Kind.COPY: _copy,
        Kind.RECEIVE: _copy,
        Kind.SCRUB: lambda self, event: self._pools[event.pool].scrub(expand(event.runs)),
        Kind.TRANSFER_START: _start_transfer,
    }


def observe(part: CheckedStream, tenants: Array) -> SlotReuseStats:
    """`tenants` has a number for each request, and 0 for one that is not the audit's."""
    watcher = _Watcher(part, tenants)
    for event in part.stored.events():
        watcher.feed(event)
    return watcher.finish()


def possible(copies: bool) -> list[LifeCycle]:
    """Not every engine can reach them all: one with no prefix cache shares nothing."""
    return [
        LifeCycle(content, sharing, ending)
        for content in CONTENTS
        if copies or content != COPIED
        for sharing in (SHARINGS if content in (PROMPT, ANSWER) else (PRIVATE,))
        for ending in ENDINGS
    ]
