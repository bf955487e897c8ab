"""Cache health: what a held slot, a prefix-cache hit and a reuse are, for live metrics and for analysis alike."""

import numpy as np

from kvforensics.check.pool import BY_OWNER, ShadowPool
from kvforensics.check.slots import Slots
from kvforensics.events.model import BLANK, FIRST_DIGEST, UNKNOWN, Event, Kind
from kvforensics.events.runs import Array, repeated, union

STATE_NAMES = ("held", "unscrubbed", "unobserved", "empty")
HELD, UNSCRUBBED, UNOBSERVED, EMPTY = range(4)
NO, YES, NOT_KNOWN = range(3)
# By whether a request has a claim on the slot (rows), and whether it has KV in it (columns). The prefix cache's own
# references are not claims, so KV that is only cached counts as unscrubbed.
SLOT_STATE = np.array(
    [
        [EMPTY, UNSCRUBBED, UNOBSERVED],
        [HELD, HELD, HELD],
        [UNOBSERVED, UNOBSERVED, UNOBSERVED],
    ],
    np.int8,
)

_CLAIMED = -1
_CLAIMS_UNKNOWN = -2


class PrefixHits:
    """A hit is a slot that a request shared before it first wrote KV, up to the length of its prompt."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.hit_tokens = 0
        self._unmatched: dict[int, int] = {}  # by request: how many of its prompt tokens may still be hits
        self._has_written: set[int] = set()

    def claim(self, request: int, prompt_length: int, shared: int) -> int:
        """The request got slots, of which `shared` were from the cache. Returns how many are hits."""
        if request not in self._unmatched:
            self._unmatched[request] = prompt_length
            self.prompt_tokens += prompt_length
        hits = 0 if request in self._has_written else min(shared, self._unmatched[request])
        self._unmatched[request] -= hits
        self.hit_tokens += hits
        return hits

    def write(self, request: int) -> None:
        self._has_written.add(request)

    def renumber(self, already_counted: list[int]) -> None:
        """Requests have new numbers after a checkpoint. The totals go on."""
        self._unmatched = dict.fromkeys(already_counted, 0)
        self._has_written.clear()


class PoolHealth:
    """Follows one pool beside the checker, in memory that does not grow. Give it each event once that is checked.

    A reuse is the allocation of a slot whose last claim was released, with no claim in between.
    """

    def __init__(self, pool: ShadowPool) -> None:
        # When a release freed each slot, 0 if it is free without one, or else _CLAIMED or _CLAIMS_UNKNOWN.
        self._freed_at = np.zeros(pool.size)
        if pool.result.info.get("warm"):
            self.forget_claims()

    def forget_claims(self) -> None:
        """After a gap."""
        self._freed_at[:] = _CLAIMS_UNKNOWN

    def allocate(self, pool: ShadowPool, event: Event) -> Array:
        """Returns how many seconds each reused slot had been free."""
        # A slot that is handed out twice at once is reused once.
        slots = Slots(union(event.runs) if len(repeated(event.runs)) else event.runs)
        freed_at = slots.take(self._freed_at)
        if event.request or event.kind == Kind.GROW:
            slots.put(self._freed_at, _CLAIMED)
        else:  # for the prefix cache: no claim, and it ends none
            slots.put(self._freed_at, np.where(slots.take(pool.other_claims), _CLAIMS_UNKNOWN, 0))
        waits: Array = event.time - freed_at[freed_at > 0]
        return waits

    def share(self, event: Event) -> None:
        Slots(event.runs).put(self._freed_at, _CLAIMED)

    def release(self, pool: ShadowPool, event: Event) -> None:
        slots = Slots(event.runs)
        freed_at = slots.take(self._freed_at)
        freed_at[(freed_at < 0) & ~pool.is_held(slots)] = event.time
        slots.put(self._freed_at, freed_at)

    def count_slots(self, pool: ShadowPool) -> dict[str, int]:
        """How many slots are in each state. This looks at every slot."""
        has_kv = (pool.context != BLANK).astype(np.int8)
        unknown = pool.context == UNKNOWN
        if unknown.any():
            # KV that was computed from tokens that are not on record is still KV.
            written = (pool.computed > pool.last_gap) & (pool.write_kind == BY_OWNER) & (pool.writer != 0)
            written &= pool.context_before_gap < FIRST_DIGEST
            has_kv[unknown & ~written] = NOT_KNOWN
        claimed = (self._freed_at == _CLAIMED).astype(np.int8)
        claimed[self._freed_at == _CLAIMS_UNKNOWN] = NOT_KNOWN
        cells = claimed * len(SLOT_STATE) + has_kv[: pool.size]
        counts = dict.fromkeys(STATE_NAMES, 0)
        for cell, state in enumerate(SLOT_STATE.flat):
            counts[STATE_NAMES[state]] += int(np.count_nonzero(cells == cell))
        return counts
