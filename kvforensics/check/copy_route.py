"""How copied KV reached its slot: the copies that it passed through, and the first thing that went wrong on the way.

The last copy before a wrong read is often faithful. The fault may be a save from the wrong pages, a staging buffer
that was half filled, or a lookup that found another context's entry. So each copy hands on what its source knew.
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

# Values of `Pool.fault`. Each says what `Pool.fault_event` is.
NO_FAULT = 0
BAD_COPY = 1  # a copy that took another context's KV, or landed on slots that were not its request's
SHORT_FILL = 2  # a copy that left part of a buffer unfilled; that part was then copied on
LOOKUP = 3  # a cache hit on an entry that was rightly saved; if its KV is wrong for the reader, the key is to blame


class CopySource(NamedTuple):
    """The slots that a copy reads."""

    pool: ShadowPool
    slots: Slots


class CopyRoute(NamedTuple):
    """One value for each slot, in the order of `Pool.provenance`."""

    fault: Array
    fault_event: Array
    hop_1: Array
    hop_2: Array
    hop_3: Array

    @classmethod
    def none(cls, size: int) -> "CopyRoute":
        return cls(np.zeros(size, np.uint8), *np.zeros((4, size), np.int64))

    @property
    def hops(self) -> tuple[Array, ...]:
        return self.hop_1, self.hop_2, self.hop_3

    def blame(self, chosen: Array, fault: int, event: Array | int) -> None:
        self.fault[chosen] = fault
        np.copyto(self.fault_event, event, where=chosen)

    def forget_hops(self, chosen: Array) -> None:
        for hop in self.hops:
            hop[chosen] = 0


def was_copied(pool: ShadowPool, indices: Array) -> Array:
    """Whether a copy is the last thing that changed each slot."""
    landed = pool.landed[indices]
    copied: Array = (landed > pool.computed[indices]) & (landed != pool.changed[indices])
    copied &= pool.copied_for[indices] != 0
    return copied


def of(pool: ShadowPool, indices: Array) -> CopyRoute:
    """A write leaves the columns alone, to stay cheap, so they count only where a copy came last."""
    if not pool.has_provenance:
        return CopyRoute.none(len(indices))
    copied = was_copied(pool, indices)
    return CopyRoute(*(np.where(copied, column[indices], 0) for column in pool.provenance))


def store(pool: ShadowPool, slots: Slots, provenance: CopyRoute | None) -> None:
    """After the slots were restamped, which cleared their old provenance."""
    if provenance is None:
        return
    for column, values in zip(pool.provenance, provenance, strict=True):
        if np.count_nonzero(values):
            pool.has_provenance = True
            slots.put(column, values)


def handed_on(source: CopySource | None) -> CopyRoute | None:
    """What a faithful copy of these slots inherits. None if they were computed where they are."""
    if source is None or not source.slots.take(source.pool.copied_for).any():
        return None
    pool, indices = source.pool, source.slots.indices
    earlier = of(pool, indices)
    last_copy = np.where(was_copied(pool, indices), pool.landed[indices], 0)
    return CopyRoute(earlier.fault, earlier.fault_event, last_copy, earlier.hop_1, earlier.hop_2)


def of_right_copy(source: CopySource | None) -> CopyRoute | None:
    """The KV is the request's own, so no earlier fault harms it. An earlier copy may still have shifted it."""
    if provenance := handed_on(source):
        provenance.fault[:] = NO_FAULT
        provenance.fault_event[:] = 0
    return provenance


def of_copy(
    state: CheckerState,
    sequence: Sequence,
    source: CopySource | None,
    target: Holding,
    slots: Slots,
    right: Array,
    seq: int,
) -> CopyRoute:
    """For a copy that is about to land for a request. `right`: where it brings the KV of that request's context."""
    provenance = handed_on(source) or CopyRoute.none(slots.count)
    provenance.blame(right, NO_FAULT, 0)
    if source and not right.all():
        _explain(state, sequence, source, provenance, ~right)
    provenance.blame(~right & (provenance.fault == NO_FAULT), BAD_COPY, seq)
    provenance.blame(_intrudes(target, slots) & ~is_faulty(provenance.fault), BAD_COPY, seq)
    return provenance


def of_cache_copy(
    state: CheckerState, source: CopySource, pool: ShadowPool, slots: Slots, held: Array, seq: int
) -> CopyRoute | None:
    """For a copy that is about to land for no request, on slots that some request has `held` or not.

    Nothing says whose KV it should bring.
    """
    origin, indices = source.pool, source.slots.indices
    provenance = handed_on(source)
    if provenance is None and not held.any() and np.all(origin.how[indices] != UNFILLED):  # as in most saves
        return None
    provenance = provenance or CopyRoute.none(slots.count)
    if (stale := _never_filled(origin, indices)).any():
        fills = _last_fills(state, origin, indices)
        short = stale & (fills > origin.allocated[indices])
        provenance.blame(short, SHORT_FILL, fills)
        provenance.forget_hops(short)
    # Only a load from a lower tier can serve a hit. A save of pages that happen to be shared does not.
    if (shared := (origin.others[indices] != 0) & (provenance.hop_1 != 0)).any():
        hits = np.zeros(len(indices), np.int64)
        for holder in np.flatnonzero(origin.held > 0).tolist():
            if holder in state.sequences:
                hits = np.maximum(hits, _hits(state.sequences[holder], origin, indices))
        provenance.blame(shared & _is_sound_entry(origin, indices, hits), LOOKUP, hits)
    overwrites = held & (slots.take(pool.how) != UNFILLED)
    provenance.blame(overwrites & ~is_faulty(provenance.fault), BAD_COPY, seq)
    return provenance


def blame_the_key(pool: ShadowPool, indices: Array) -> None:
    """The slots have just received what a store had rightly filed under the key that their holder asked for."""
    pool.fault[indices[pool.how[indices] == WRONG_COPY]] = LOOKUP


def is_faulty(fault: Array) -> Array:
    faulty: Array = (fault == BAD_COPY) | (fault == SHORT_FILL)
    return faulty


def looked_up_by(sequence: Sequence, pool: ShadowPool, indices: Array, provenance: CopyRoute) -> Array:
    """Which slots were loaded from an entry that this request's own lookup found."""
    found: Array = provenance.fault == LOOKUP
    if found.any():
        histories = (holding.history for holding in sequence.holdings.values())
        hits = [seq for history in histories for role, seq, _ in history if role == "shared"]
        found &= (pool.copied_for[indices] == sequence.number) | np.isin(provenance.fault_event, hits)
    return found


def _explain(state: CheckerState, sequence: Sequence, source: CopySource, provenance: CopyRoute, wrong: Array) -> None:
    """Find what went wrong before this copy, for the slots where it brings another context's KV."""
    pool, indices = source.pool, source.slots.indices
    hits = _hits(sequence, pool, indices)
    loaded_for_it = was_copied(pool, indices) & (pool.copied_for[indices] == sequence.number)
    its_lookup = looked_up_by(sequence, pool, indices, provenance)
    # Its lookup found an entry in this pool, and the copy read somewhere else.
    wrong_address = wrong & (hits == 0) & ~loaded_for_it & ~its_lookup & _has_hit(sequence, pool)
    anothers_lookup = (provenance.fault == LOOKUP) & ~its_lookup
    provenance.blame(wrong & anothers_lookup, NO_FAULT, 0)
    provenance.blame(wrong_address, NO_FAULT, 0)

    fills, short = _short_fills(state, sequence, pool, indices, hits)
    short &= wrong
    provenance.blame(short, SHORT_FILL, fills)
    # What a slot held before it was allocated has no bearing on this copy.
    provenance.blame(wrong & ~short & _never_filled(pool, indices), NO_FAULT, 0)
    provenance.blame(wrong & _is_sound_entry(pool, indices, hits), LOOKUP, hits)

    # Where this copy is the first known to be wrong, an earlier one may be to blame only if nothing vouches for it.
    suspect = (pool.copied_for[indices] == THE_CACHE) | (pool.landed[indices] > sequence.known_since)
    provenance.forget_hops(short | wrong_address | (wrong & (provenance.fault == NO_FAULT) & ~suspect))


def _hits(sequence: Sequence, pool: ShadowPool, indices: Array) -> Array:
    """For each slot, the event of the request's last hit on it; 0 for none."""
    hits = np.zeros(len(indices), np.int64)
    holding = sequence.holdings.get(pool.number)
    for role, seq, runs in holding.history if holding else ():
        if role == "shared":
            hits[covers(union(runs), indices)] = seq
    return hits


def _has_hit(sequence: Sequence, pool: ShadowPool) -> bool:
    """Whether the pool is only a store to the request: it had a hit there, and holds no pages of its own."""
    holding = sequence.holdings.get(pool.number)
    if holding is None or holding.held > len(holding.shared) or len(holding.table):
        return False
    return any(role == "shared" for role, _, _ in holding.history)


def _is_sound_entry(pool: ShadowPool, indices: Array, hits: Array) -> Array:
    """Which slots were rightly filled, and still hold the entry that the hit found."""
    how, fault, allocated = pool.how[indices], of(pool, indices).fault, pool.allocated[indices]
    # A store that records no allocations has only such saves.
    unclaimed_save = was_copied(pool, indices) & np.isin(how, (STRAY, LATE))
    rightly_filled = np.isin(how, (BY_OWNER, RIGHT_COPY, BY_CACHE, UNCLEAR)) | unclaimed_save
    sound = np.where(fault == NO_FAULT, rightly_filled, (fault == LOOKUP) & (how != UNFILLED))
    sound &= (pool.context[indices] >= FIRST_DIGEST) & (pool.marks[indices] & DOUBLED == 0)
    unchanged = np.maximum(pool.landed[indices], pool.computed[indices]) < hits
    save_was_pending = (allocated != 0) & np.isin(how, (BY_OWNER, RIGHT_COPY))
    entry: Array = sound & (allocated < hits) & (unchanged | save_was_pending)
    return entry


def _never_filled(pool: ShadowPool, indices: Array) -> Array:
    unfilled: Array = (pool.how[indices] == UNFILLED) & (pool.allocated[indices] != 0)
    return unfilled


def _last_fills(state: CheckerState, pool: ShadowPool, indices: Array) -> Array:
    """For each slot, the last copy into the buffer that it is part of: into these slots, or for its holder."""
    fills = np.full(len(indices), pool.landed[indices[was_copied(pool, indices)]].max(initial=0))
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
    allocated, landed, copied_for = pool.allocated[indices], pool.landed[indices], pool.copied_for[indices]
    fills = _last_fills(state, pool, indices)
    short = _never_filled(pool, indices) & (fills > allocated)
    # Where allocations are not recorded, a buffer shows as slots that were filled for this request beside older ones.
    for_it = was_copied(pool, indices) & np.isin(copied_for, (sequence.number, THE_CACHE))
    for_it &= landed > sequence.known_since
    its_fill = max(int(landed[for_it].max(initial=0)), _last_copy(sequence, pool))
    computed_here = pool.computed[indices] > landed
    left_out = (allocated == 0) & (hits == 0) & ~for_it & ~computed_here & (landed < its_fill)
    return np.where(left_out, its_fill, fills), short | left_out


def _intrudes(target: Holding, slots: Slots) -> Array:
    """Which slots are another's. A request's save may land after its release, while nobody has had the slots since."""
    pool = target.pool
    held = (slots.take(pool.owner) != 0) | (slots.take(pool.others) != 0)
    claims_known = (slots.take(pool.allocated) != 0) & (slots.take(pool.marks) & CLAIMS_LOST == 0)
    last_was_anothers = claims_known & (slots.take(pool.released_by) != target.request)
    intrudes: Array = (target.claims(slots) != ALLOCATED) & (held | last_was_anothers)
    return intrudes
