"""What the checker keeps of each request that is running or ended recently."""

from typing import NamedTuple

import numpy as np

from kvforensics.check.pool import BlockTableRow, ShadowPool
from kvforensics.check.results import RequestResult
from kvforensics.check.slots import Slots
from kvforensics.events.model import BLANK, NO_DIGESTS, NO_NUMBERS, UNKNOWN
from kvforensics.events.runs import Array, covers, grown, single, union

# A request's claim on a slot.
NO_CLAIM = 0
ALLOCATED = 1
SHARED = 2  # by a prefix hit or a fork

NO_SLOT = -1


class LastRead(NamedTuple):
    """The event and step in which a request last read a pool, and the positions that it read."""

    seq: int = 0
    step: int = 0
    first: int = 0
    stop: int = 0
    discarded: bool = False  # the engine threw that step's output away


class FirstBadRead(NamedTuple):
    """The first position at which a read met wrong or tainted KV."""

    position: int
    origin: int  # the number of its taint origin
    step: int


class Holding:
    """One request's block table and claims in one pool. The slots that it owns are in the pool's `owner` column."""

    def __init__(self, request: int, pool: ShadowPool) -> None:
        self.request = request
        self.pool = pool
        self.table: Array = NO_NUMBERS  # the slot for each position
        self.row: int | None = None  # in the engine's block table
        self.shared: Array = NO_NUMBERS
        self.displaced: Array = NO_NUMBERS  # allocated to it, and then to another as well
        self.history: list[tuple[str, int, Array]] = []  # role, event, runs: shares, releases, displaced claims
        self.last_read = LastRead()
        self.last_write: tuple[int, Slots] | None = None
        self.last_copy: tuple[int, Array] | None = None
        self.first_bad_read: FirstBadRead | None = None
        self.state_length = 0  # in a recurrent pool: the tokens in the state that it last wrote or was loaded

    @property
    def claim_count(self) -> int:
        return int(self.pool.claim_counts[self.request])

    @claim_count.setter
    def claim_count(self, count: int) -> None:
        self.pool.claim_counts[self.request] = count

    def set_table(self, at: int, slots: Array) -> None:
        self.table = grown(self.table, at + len(slots), NO_SLOT)
        self.table[at : at + len(slots)] = slots

    def claims(self, slots: Slots | Array) -> Array:
        """Its claim on each slot: NO_CLAIM, ALLOCATED or SHARED."""

        def take(column: Array) -> Array:
            return slots.take(column) if isinstance(slots, Slots) else column[slots]

        pool = self.pool
        claims: Array = (take(pool.owner) == self.request).view(np.uint8)
        # Shared and displaced slots count in `other_claims`, which is cheaper to look at than a long prefix hit.
        if (len(self.shared) or len(self.displaced)) and np.count_nonzero(take(pool.other_claims)):
            pool.scratch[self.shared] = SHARED
            pool.scratch[self.displaced] = ALLOCATED
            claims |= take(pool.scratch)
            pool.scratch[self.shared] = NO_CLAIM
            pool.scratch[self.displaced] = NO_CLAIM
        return claims

    def has_released(self, indices: Array) -> Array:
        return covers(union(*(runs for role, _, runs in self.history if role == "released")), indices)

    def forget_claims(self) -> None:
        if len(self.shared) or len(self.displaced):  # getting the column has a cost
            self.pool.other_claims[self.shared] -= 1
            self.pool.other_claims[self.displaced] -= 1
        self.shared = NO_NUMBERS
        self.displaced = NO_NUMBERS
        self.pool.invalidate(self.request)

    def leave_row(self, row: BlockTableRow) -> None:
        """Note which of the row's entries this request put there."""
        positions = np.flatnonzero(self.table != NO_SLOT)
        slots = self.table[positions]
        row.slots = grown(row.slots, len(self.table), NO_SLOT)
        row.left_by = grown(row.left_by, len(self.table))
        its_own = (row.slots[positions] != slots) | (self.claims(slots) != NO_CLAIM) | self.has_released(slots)
        row.slots[positions] = slots
        row.left_by[positions[its_own]] = self.request


class Sequence:
    """A request's context id at each position, and its holding in each pool."""

    def __init__(self, number: int, result: RequestResult, known_since: int) -> None:
        self.number = number
        self.result = result
        self.holdings: dict[int, Holding] = {}
        self.known_since = known_since  # the event from which its claims are on record; 0 if some never were
        self._contexts: Array = NO_DIGESTS
        # Arrays start at this length, to spare copying. Many short requests must not take kilobytes each.
        self.likely_length = min(result.prompt_length, 1 << 17) + min(result.prompt_length, 512)

    def holding(self, pool: ShadowPool) -> Holding:
        if pool.number not in self.holdings:
            self.holdings[pool.number] = Holding(self.number, pool)
        return self.holdings[pool.number]

    def claims_known(self, pool: ShadowPool) -> bool:
        """Whether having no claim on record means having none."""
        return pool.result.has_claims and self.known_since > pool.last_gap

    def set_contexts(self, at: int, contexts: Array) -> None:
        if not len(self._contexts):  # what lies past its length is never read, so it need not be filled
            self._contexts = np.empty(max(at + len(contexts), self.likely_length), np.uint64)
            self._contexts[: min(at, self.result.length)] = BLANK
        self._contexts = grown(self._contexts, at + len(contexts))
        self._contexts[self.result.length : at] = UNKNOWN
        self._contexts[at : at + len(contexts)] = contexts
        self.result.length = at + len(contexts)

    def all_contexts(self) -> Array:
        return self.contexts(0, self.result.length)

    def contexts(self, first: int, stop: int) -> Array:
        """UNKNOWN past its length."""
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
