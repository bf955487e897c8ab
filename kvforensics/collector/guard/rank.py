"""One rank's progress, and its requests whose output cannot be trusted."""

import bisect
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvforensics.check.sequences import NO_SLOT
from kvforensics.check.state import CheckerState
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events import guard
from kvforensics.events.guard import Eviction, Report
from kvforensics.events.model import Event, Kind, decode_columns
from kvforensics.events.runs import Array, expand, to_runs

ANY_FENCE = 1  # all of a request's output is suspect
_MAX_FENCES = 1 << 14  # how far back an event is placed between two fences
_RUNS_PER_MESSAGE = 2048
_MAX_WRITES = 1 << 12  # between two fences. Tainted KV that is left in the cache stops its next reader


@dataclass
class Suspect:
    number: int  # the request's in the open segment; 0 once a rotation has dropped it
    request_id: str
    reason: str
    position: int
    first_fence: int | None  # the first whose output may be affected. None for the fence that comes next
    answer: Report | None = None  # the guard's, to the latest order
    is_contained: bool = False  # by that answer
    order: int = 0  # the serial of the latest order; 0 while there is news that no order has

    @property
    def is_proved(self) -> bool:
        return self.reason in (guard.WRONG_READ, guard.CHANGED_KV)


class GuardedRank:
    def __init__(self, source: SourceIngest) -> None:
        self.source = source
        self.guard = 0  # known from its first fence on
        self.fence = 0
        self.gap_fence = 0
        self.has_new_gap = False
        self.last_read = 0  # an event
        self.suspects: dict[int, Suspect] = {}  # by request
        self.changed: dict[int, Suspect] = {}  # those with news since the last fence
        self.writes: deque[Event] = deque(maxlen=_MAX_WRITES)  # since the last fence; a later read may taint them
        self.last_fence = 0  # passed or not
        self._fences: deque[tuple[int, int]] = deque([(0, 0)], _MAX_FENCES)  # the last read before each, and itself

    def end_steps(self, fence: int) -> None:
        """The fence's steps end here. It is passed now, or once their fingerprints have followed."""
        if fence <= self.last_fence:
            return
        self.last_fence = fence
        if self.has_new_gap:
            self.has_new_gap = False
            self.gap_fence = fence
        if self.last_read > self._fences[-1][0]:
            self._fences.append((self.last_read, fence))
        for suspect in self.changed.values():
            suspect.first_fence = suspect.first_fence or fence

    def begin_gap(self) -> None:
        """It may cover the fingerprints of steps that are not yet passed, and any step up to the next fence."""
        self.gap_fence = self.last_fence
        self.has_new_gap = True

    def fence_after(self, seq: int) -> int | None:
        """The fence that followed the first read from this event on. None if that fence is yet to come."""
        index = bisect.bisect_left(self._fences, (seq, 0))
        if index == len(self._fences):
            return None
        return self._fences[index][1] if index else ANY_FENCE

    def suspect(self, state: CheckerState, request: int, reason: str, position: int, seq: int) -> None:
        first_fence = self.fence_after(seq)
        result = state.results.requests[request]
        suspect = self.suspects.get(request)
        if suspect is None:
            first_fence = ANY_FENCE if result.in_gap else first_fence
            suspect = Suspect(request, guard.short_id(result.info["name"]), reason, position, first_fence)
            self.suspects[request] = suspect
            self.changed[request] = suspect
            return
        is_earlier = first_fence is not None and first_fence < (suspect.first_fence or first_fence + 1)
        is_graver = guard.REASONS.index(reason) < guard.REASONS.index(suspect.reason)
        if is_earlier or is_graver or position < suspect.position:
            suspect.first_fence = first_fence if is_earlier else suspect.first_fence
            suspect.reason = reason if is_graver else suspect.reason
            suspect.position = min(suspect.position, position)
            suspect.answer = None
            suspect.order = 0
            self.changed[request] = suspect

    def fence_after_arrival(self, state: CheckerState, request: int) -> int:
        """One that the request arrived before, and no later request with its id did."""
        holdings = state.sequence(request).holdings.values()
        last_read = max((holding.last_read.seq for holding in holdings), default=0)
        fence = self.fence_after(last_read) if last_read > self._fences[0][0] else None
        return fence or self.last_fence + 1

    def evictions_for(self, state: CheckerState, suspect: Suspect) -> Iterator[Eviction]:
        """The KV that it should not have read, which may be a cache entry under a wrong key, and all that follows."""
        for holding in state.sequence(suspect.number).holdings.values():
            slots = holding.table[suspect.position : holding.last_read.stop]
            yield from self._evictions(state, holding.pool.number, slots[slots != NO_SLOT])

    def take_tainted(self, state: CheckerState) -> list[Eviction]:
        """Steps in flight, discarded steps and copies go on making tainted KV after a request is stopped."""
        evictions: list[Eviction] = []
        for write in self.writes if state.origins else ():
            slots = decode_columns(write)[3] if write.kind == Kind.DECODE else expand(write.runs)
            evictions += self._evictions(state, write.pool, slots[state.pools[write.pool].taint[slots] != 0])
        self.writes.clear()
        return evictions

    def _evictions(self, state: CheckerState, pool: int, slots: Array) -> Iterator[Eviction]:
        if not len(slots):
            return
        local = next(local for local, number in self.source.pools.items() if number == pool)
        info = state.results.pools[pool].info
        runs = to_runs(np.unique(slots))
        for start in range(0, len(runs), _RUNS_PER_MESSAGE):
            yield Eviction(local, info["name"], info["page"], runs[start : start + _RUNS_PER_MESSAGE].tolist())

    def renumber(self, new_numbers: dict[int, int], seq: int) -> None:
        """After a rotation, whose checkpoint ends at event `seq`. The orders for `changed` have been given."""
        for suspect in self.suspects.values():
            suspect.number = new_numbers.get(suspect.number, 0)
        self.suspects = {suspect.number: suspect for suspect in self.suspects.values() if suspect.number}
        self.changed = {}
        self.writes.clear()
        self.last_read = seq
        self._fences = deque([(seq, 0)], _MAX_FENCES)
