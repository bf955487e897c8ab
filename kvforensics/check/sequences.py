"""What the checker keeps of each request that is live or ended lately."""

from typing import NamedTuple

import numpy as np

from kvforensics.check.pool import BlockTableRow, ShadowPool
from kvforensics.check.results import RequestResult
from kvforensics.check.slots import Slots
from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, UNKNOWN
from kvforensics.events.runs import Array, covers, grown, single, union

NO_CLAIM, ALLOCATED, SHARED = 0, 1, 2
NO_SLOT = -1


class LastRead(NamedTuple):
    seq: int = 0
    step: int = 0
    first: int = 0
    stop: int = 0
    discarded: bool = False


class FirstBadRead(NamedTuple):
    """The first position at which a read met wrong or tainted KV."""

    position: int
    origin: int
    step: int


class Holding:
    """One request in one pool. Its plain claims are the pool's `owner` column; the others are listed here."""

    def __init__(self, request: int, pool: ShadowPool) -> None:
        self.request, self.pool = request, pool
        self.table: Array = NO_NUMBERS
        self.row: int | None = None
        self.shared: Array = NO_NUMBERS
        self.displaced: Array = NO_NUMBERS  # allocated to it, and then to another as well
        self.history: list[tuple[str, int, Array]] = []  # role, event, runs: shares, releases, displaced claims
        self.last_read = LastRead()
        self.last_write: tuple[int, Slots] | None = None
        self.last_copy: tuple[int, Array] | None = None
        self.dirt: FirstBadRead | None = None
        self.state_length = 0  # in a recurrent pool: the tokens in the state that it last wrote or was loaded

    @property
    def held(self) -> int:
        return int(self.pool.held[self.request])

    @held.setter
    def held(self, slots: int) -> None:
        self.pool.held[self.request] = slots

    def point(self, at: int, slots: Array) -> None:
        self.table = grown(self.table, at + len(slots), NO_SLOT)
        self.table[at : at + len(slots)] = slots

    def claims(self, slots: Slots | Array) -> Array:
        def take(column: Array) -> Array:
            return slots.take(column) if isinstance(slots, Slots) else column[slots]

        pool = self.pool
        claims: Array = (take(pool.owner) == self.request).view(np.uint8)
        if len(self.shared) or len(self.displaced):
            pool.scratch[self.shared], pool.scratch[self.displaced] = SHARED, ALLOCATED
            claims |= take(pool.scratch)
            pool.scratch[self.shared] = pool.scratch[self.displaced] = NO_CLAIM
        return claims

    def has_released(self, indices: Array) -> Array:
        return covers(union(*(runs for role, _, runs in self.history if role == "released")), indices)

    def forget_claims(self) -> None:
        for listed in (self.shared, self.displaced):
            self.pool.others[listed] -= 1
        self.shared = self.displaced = NO_NUMBERS
        self.pool.disturb(self.request)

    def leave(self, row: BlockTableRow) -> None:
        """Note which of the row's entries it put there."""
        positions = np.flatnonzero(self.table != NO_SLOT)
        slots = self.table[positions]
        row.slots, row.left_by = grown(row.slots, len(self.table), NO_SLOT), grown(row.left_by, len(self.table))
        its_own = (row.slots[positions] != slots) | (self.claims(slots) != NO_CLAIM) | self.has_released(slots)
        row.slots[positions] = slots
        row.left_by[positions[its_own]] = self.request


class Sequence:
    def __init__(self, number: int, result: RequestResult, known_since: int) -> None:
        self.number, self.result = number, result
        self.holdings: dict[int, Holding] = {}
        self.known_since = known_since  # the event from which its claims are on record; 0 if some never were
        self._contexts: Array = NO_DIGESTS
        # Room made at once, to spare copying. A crowd of short requests must not take kilobytes each.
        self.likely_length = min(result.prompt_length, 1 << 17) + min(result.prompt_length, 512)

    def holding(self, pool: ShadowPool) -> Holding:
        if pool.number not in self.holdings:
            self.holdings[pool.number] = Holding(self.number, pool)
        return self.holdings[pool.number]

    def claims_known(self, pool: ShadowPool) -> bool:
        """Whether having no claim on record means having none."""
        return pool.result.has_claims and self.known_since > pool.last_gap

    def set_contexts(self, at: int, contexts: Array) -> None:
        self._contexts = grown(self._contexts, max(at + len(contexts), self.likely_length))
        self._contexts[self.result.length : at] = UNKNOWN
        self._contexts[at : at + len(contexts)] = contexts
        self.result.length = at + len(contexts)

    def contexts(self, first: int, stop: int) -> Array:
        known = self._contexts[first : min(stop, self.result.length)]
        if len(known) == stop - first:
            return known
        return np.concatenate([known, np.full(stop - first - len(known), UNKNOWN, np.uint64)])

    def contexts_at(self, positions: Array) -> Array:
        contexts = np.full(len(positions), UNKNOWN, np.uint64)
        within = (positions >= 0) & (positions < self.result.length)
        contexts[within] = self._contexts[positions[within]]
        return contexts

    def note_reads(self, first: int, stop: int, reads: int = 1) -> None:
        result = self.result
        result.reads += reads
        if not len(result.read):
            result.read = single(first, stop)
        elif result.read[-1, 0] <= first <= result.read[-1, 1]:
            result.read[-1, 1] = max(stop, result.read[-1, 1])
        else:
            result.read = union(result.read, single(first, stop))
