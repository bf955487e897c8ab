"""How copied KV reached its slot: the copies that it passed through, and the first thing that went wrong on the way.

The last copy before a wrong read is often faithful. The fault may be a save from the wrong pages, a staging buffer
that was half filled, or a lookup that found another context's entry. So each copy inherits the route of its source.
"""

from typing import NamedTuple

import numpy as np

from kvforensics.check.pool import (
    BY_CACHE,
    BY_OWNER,
    CLAIMS_LOST,
    DOUBLED,
    LATE,
    RIGHT_COPY,
    STRAY,
    THE_CACHE,
    UNCLEAR,
    UNFILLED,
    WRONG_COPY,
    ShadowPool,
)
from kvforensics.check.sequences import ALLOCATED, Holding, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array, covers, union

# Values of `fault`. Each comment says what `fault_event` then is.
NO_FAULT = 0
BAD_COPY = 1  # a copy that took another context's KV, or wrote to slots that were not its request's
SHORT_FILL = 2  # a copy that left part of a buffer unfilled; that part was then copied on
LOOKUP = 3  # a cache hit on an entry that was rightly saved; if its KV is wrong for the reader, the key is to blame


class CopySource(NamedTuple):
    """The slots that a copy reads."""

    pool: ShadowPool
    slots: Slots


class CopyRoute(NamedTuple):
    """A value per slot, for each of `ShadowPool.route_columns`."""

    fault: Array
    fault_event: Array
    hop_1: Array
    hop_2: Array
    hop_3: Array

    @classmethod
    def zeros(cls, size: int) -> "CopyRoute":
        return cls(np.zeros(size, np.uint8), *np.zeros((4, size), np.int64))

    @property
    def hops(self) -> tuple[Array, ...]:
        return self.hop_1, self.hop_2, self.hop_3

    def set_fault(self, where: Array, fault: int, event: Array | int) -> None:
        self.fault[where] = fault
        np.copyto(self.fault_event, event, where=where)

    def clear_fault(self, where: Array | slice = slice(None)) -> None:
        self.fault[where] = NO_FAULT
        self.fault_event[where] = 0

    def clear_hops(self, where: Array) -> None:
        for hop in self.hops:
            hop[where] = 0


def _was_copied(pool: ShadowPool, indices: Array) -> Array:
    """Whether a copy is the last thing that changed each slot."""
    replaced = pool.replaced[indices]
    copied: Array = (replaced > pool.computed[indices]) & (replaced != pool.changed[indices])
    copied &= pool.copied_for[indices] != 0
    return copied


def of(pool: ShadowPool, indices: Array) -> CopyRoute:
    """To stay cheap, a write does not clear the route columns. So they count only where a copy came last."""
    if not pool.has_routes:
        return CopyRoute.zeros(len(indices))
    copied = _was_copied(pool, indices)
    return CopyRoute(*(np.where(copied, column[indices], 0) for column in pool.route_columns))


def store(pool: ShadowPool, slots: Slots, route: CopyRoute | None) -> None:
    """Call it after the slots' old routes have been cleared."""
    if route is None:
        return
    for column, values in zip(pool.route_columns, route, strict=True):
        if np.count_nonzero(values):
            pool.has_routes = True
            slots.put(column, values)


def _inherited(source: CopySource | None) -> CopyRoute | None:
    """The route of a faithful copy of these slots. None if they were computed where they are."""
    if source is None or not source.slots.take(source.pool.copied_for).any():
        return None
    pool = source.pool
    indices = source.slots.indices
    earlier = of(pool, indices)
    last_copy = np.where(_was_copied(pool, indices), pool.replaced[indices], 0)
    return CopyRoute(earlier.fault, earlier.fault_event, last_copy, earlier.hop_1, earlier.hop_2)


def of_right_copy(source: CopySource | None) -> CopyRoute | None:
    """The KV is the request's own, so no earlier fault harms it. An earlier copy may still have shifted it."""
    if route := _inherited(source):
        route.clear_fault()
    return route


def of_copy(
    state: CheckerState,
    sequence: Sequence,
    source: CopySource | None,
    target: Holding,
    slots: Slots,
    right: Array,
    seq: int,
) -> CopyRoute:
    """For a copy that is about to be applied for a request. `right`: where it brings that request's own KV."""
    route = _inherited(source) or CopyRoute.zeros(slots.count)
    route.clear_fault(right)
    if source and not right.all():
        _find_earlier_faults(state, sequence, source, route, ~right)
    route.set_fault(~right & (route.fault == NO_FAULT), BAD_COPY, seq)
    route.set_fault(_belongs_to_another(target, slots) & ~is_faulty(route.fault), BAD_COPY, seq)
    return route


def of_cache_copy(
    state: CheckerState, source: CopySource, pool: ShadowPool, slots: Slots, held: Array, seq: int
) -> CopyRoute | None:
    """For a copy that is about to be applied for no request, so that nothing says whose KV it should bring.

    `held`: which of its target slots some request holds.
    """
    source_pool = source.pool
    indices = source.slots.indices
    route = _inherited(source)
    if route is None and not held.any() and np.all(source_pool.write_kind[indices] != UNFILLED):  # as in most saves
        return None
    route = route or CopyRoute.zeros(slots.count)
    unfilled = _never_filled(source_pool, indices)
    if unfilled.any():
        fills = _last_fills(state, source_pool, indices)
        short = unfilled & (fills > source_pool.allocated[indices])
        route.set_fault(short, SHORT_FILL, fills)
        route.clear_hops(short)
    # Only a load from a lower tier can serve a hit. A save of pages that happen to be shared does not.
    shared = (source_pool.other_claims[indices] != 0) & (route.hop_1 != 0)
    if shared.any():
        hits = np.zeros(len(indices), np.int64)
        for holder in np.flatnonzero(source_pool.claim_counts > 0).tolist():
            if holder in state.sequences:
                hits = np.maximum(hits, _last_hits(state.sequences[holder], source_pool, indices))
        route.set_fault(shared & _is_sound_entry(source_pool, indices, hits), LOOKUP, hits)
    overwrites = held & (slots.take(pool.write_kind) != UNFILLED)
    route.set_fault(overwrites & ~is_faulty(route.fault), BAD_COPY, seq)
    return route


def blame_the_key(pool: ShadowPool, indices: Array) -> None:
    """The slots have just received what a store had rightly saved under the key that their holder asked for."""
    pool.fault[indices[pool.write_kind[indices] == WRONG_COPY]] = LOOKUP


def is_faulty(fault: Array) -> Array:
    faulty: Array = (fault == BAD_COPY) | (fault == SHORT_FILL)
    return faulty


def looked_up_by(sequence: Sequence, pool: ShadowPool, indices: Array, route: CopyRoute) -> Array:
    """Which slots were loaded from an entry that this request's own lookup found."""
    found: Array = route.fault == LOOKUP
    if found.any():
        histories = (holding.history for holding in sequence.holdings.values())
        hits = [seq for history in histories for role, seq, _ in history if role == "shared"]
        found &= (pool.copied_for[indices] == sequence.number) | np.isin(route.fault_event, hits)
    return found


def _find_earlier_faults(
    state: CheckerState, sequence: Sequence, source: CopySource, route: CopyRoute, wrong: Array
) -> None:
    """Find what went wrong before this copy, for the slots where it brings another context's KV."""
    pool = source.pool
    indices = source.slots.indices
    hits = _last_hits(sequence, pool, indices)
    loaded_for_it = _was_copied(pool, indices) & (pool.copied_for[indices] == sequence.number)
    own_lookup = looked_up_by(sequence, pool, indices, route)
    # Its lookup found an entry in this pool, and the copy read somewhere else.
    wrong_address = wrong & (hits == 0) & ~loaded_for_it & ~own_lookup & _only_has_hits(sequence, pool)
    route.clear_fault(wrong & (route.fault == LOOKUP) & ~own_lookup)
    route.clear_fault(wrong_address)

    fills, short = _short_fills(state, sequence, pool, indices, hits)
    short &= wrong
    route.set_fault(short, SHORT_FILL, fills)
    # What a slot held before it was allocated has no bearing on this copy.
    route.clear_fault(wrong & ~short & _never_filled(pool, indices))
    route.set_fault(wrong & _is_sound_entry(pool, indices, hits), LOOKUP, hits)

    # Where this copy is the first known to be wrong, keep only earlier ones that nothing shows to have been right.
    suspect = (pool.copied_for[indices] == THE_CACHE) | (pool.replaced[indices] > sequence.known_since)
    route.clear_hops(short | wrong_address | (wrong & (route.fault == NO_FAULT) & ~suspect))


def _last_hits(sequence: Sequence, pool: ShadowPool, indices: Array) -> Array:
    """For each slot, the event of the request's last hit on it; 0 for none."""
    hits = np.zeros(len(indices), np.int64)
    if holding := sequence.holdings.get(pool.number):
        for role, seq, runs in holding.history:
            if role == "shared":
                hits[covers(union(runs), indices)] = seq
    return hits


def _only_has_hits(sequence: Sequence, pool: ShadowPool) -> bool:
    """Whether the pool is only a store to the request: it had a hit there, and holds no pages of its own."""
    holding = sequence.holdings.get(pool.number)
    if holding is None or holding.claim_count > len(holding.shared) or len(holding.table):
        return False
    return any(role == "shared" for role, _, _ in holding.history)


def _is_sound_entry(pool: ShadowPool, indices: Array, hits: Array) -> Array:
    """Which slots were rightly filled, and still hold the entry that the hit found."""
    kind = pool.write_kind[indices]
    fault = of(pool, indices).fault
    allocated = pool.allocated[indices]
    # A store that records no allocations has only such saves.
    unclaimed_save = _was_copied(pool, indices) & np.isin(kind, (STRAY, LATE))
    rightly_filled = np.isin(kind, (BY_OWNER, RIGHT_COPY, BY_CACHE, UNCLEAR)) | unclaimed_save
    sound = np.where(fault == NO_FAULT, rightly_filled, (fault == LOOKUP) & (kind != UNFILLED))
    sound &= (pool.context[indices] >= FIRST_DIGEST) & (pool.marks[indices] & DOUBLED == 0)
    unchanged = np.maximum(pool.replaced[indices], pool.computed[indices]) < hits
    save_was_pending = (allocated != 0) & np.isin(kind, (BY_OWNER, RIGHT_COPY))
    entry: Array = sound & (allocated < hits) & (unchanged | save_was_pending)
    return entry


def _never_filled(pool: ShadowPool, indices: Array) -> Array:
    unfilled: Array = (pool.write_kind[indices] == UNFILLED) & (pool.allocated[indices] != 0)
    return unfilled


def _last_fills(state: CheckerState, pool: ShadowPool, indices: Array) -> Array:
    """For each slot, the last copy into the buffer that it is part of: into these slots, or for its holder."""
    fills = np.full(len(indices), pool.replaced[indices[_was_copied(pool, indices)]].max(initial=0))
    holders = np.where(pool.owner[indices] != 0, pool.owner[indices], pool.released_by[indices])
    for holder in np.unique(holders).tolist():
        if holder in state.sequences:
            fills[holders == holder] = np.maximum(fills[holders == holder], _last_copy(state.sequences[holder], pool))
    return fills


def _last_copy(sequence: Sequence, pool: ShadowPool) -> int:
    holding = sequence.holdings.get(pool.number)
    return holding.last_copy[0] if holding and holding.last_copy else 0


def _short_fills(
    state: CheckerState, sequence: Sequence, pool: ShadowPool, indices: Array, hits: Array
) -> tuple[Array, Array]:
    """For each slot, the copy that should have filled it, and whether that copy left it out."""
    allocated = pool.allocated[indices]
    replaced = pool.replaced[indices]
    fills = _last_fills(state, pool, indices)
    short = _never_filled(pool, indices) & (fills > allocated)
    # Where allocations are not recorded, a buffer shows as slots that were filled for this request beside older ones.
    filled_for_it = _was_copied(pool, indices) & np.isin(pool.copied_for[indices], (sequence.number, THE_CACHE))
    filled_for_it &= replaced > sequence.known_since
    own_fill = max(int(replaced[filled_for_it].max(initial=0)), _last_copy(sequence, pool))
    computed_here = pool.computed[indices] > replaced
    left_out = (allocated == 0) & (hits == 0) & ~filled_for_it & ~computed_here & (replaced < own_fill)
    return np.where(left_out, own_fill, fills), short | left_out


def _belongs_to_another(target: Holding, slots: Slots) -> Array:
    """A request's save may complete after its release. That is harmless while nobody has had the slots since."""
    pool = target.pool
    claims_known = (slots.take(pool.allocated) != 0) & (slots.take(pool.marks) & CLAIMS_LOST == 0)
    released_by_another = claims_known & (slots.take(pool.released_by) != target.request)
    anothers: Array = (target.claims(slots) != ALLOCATED) & (pool.is_held(slots) | released_by_another)
    return anothers
