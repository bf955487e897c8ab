"""Which request holds which slot. A request holds a slot once, however often it claims it."""

import numpy as np

from kvforensics.check.pool import DOUBLED, FREED, GIVEN_TWICE, UNFILLED, ShadowPool
from kvforensics.check.sequences import NO_CLAIM, Holding
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.model import NO_NUMBERS, Event, split_grow
from kvforensics.events.runs import NO_RUNS, Array, covers, expand, repeated, to_runs, union


def alloc(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    pool.check_bounds(event.runs)
    pool.result.has_claims = True
    claimed = 0
    if event.request and state.kernels:
        claimed = state.kernels.alloc(event.runs, event.request, event.seq, pool.columns)
    if not claimed:
        claimed = _alloc_general(state, pool, event)
    if event.request:
        state.sequence_for_claims(event.request).holding(pool).claim_count += claimed


def grow(state: CheckerState, event: Event) -> None:
    """A decode step's allocations: one run for each of several requests."""
    pool = state.pools[event.pool]
    pool.check_bounds(event.runs)
    if state.kernels and state.kernels.grow(event.runs, event.numbers, event.seq, pool.claim_counts, pool.columns):
        pool.result.has_claims = True
        return
    slots = Slots(event.runs)
    if _any_held(pool, slots) or len(repeated(event.runs)):
        for allocation in split_grow(event):
            alloc(state, allocation)
        return
    sizes = event.runs[:, 1] - event.runs[:, 0]
    pool.result.has_claims = True
    _set_owner(pool, slots, event.numbers.repeat(sizes), 0, event.seq)
    np.add.at(pool.claim_counts, event.numbers, sizes)


def _any_held(pool: ShadowPool, slots: Slots) -> bool:
    return bool(np.count_nonzero(slots.take(pool.owner)) or np.count_nonzero(slots.take(pool.other_claims)))


def _alloc_general(state: CheckerState, pool: ShadowPool, event: Event) -> int:
    """Returns how many distinct slots were allocated."""
    twice = repeated(event.runs)
    slots = pool.slots(union(event.runs) if len(twice) else event.runs)
    marks = _displace_holders(state, pool, event, slots.indices) if _any_held(pool, slots) else 0
    _set_owner(pool, slots, event.request, marks, event.seq)
    if len(twice):
        indices = expand(union(twice))
        pool.marks[indices] |= GIVEN_TWICE
        state.hazard("double-allocation", event.seq, pool.number, event.request, event.request, indices)
    return slots.count


def _set_owner(pool: ShadowPool, slots: Slots, owners: Array | int, marks: Array | int, seq: int) -> None:
    slots.put(pool.owner, owners)
    slots.put(pool.marks, marks)
    slots.put(pool.write_kind, UNFILLED)
    slots.put(pool.allocated, seq)


def _displace_holders(state: CheckerState, pool: ShadowPool, event: Event, indices: Array) -> Array:
    """Slots are allocated while held. Keep the earlier claims beside the new one, and return the slots' marks."""
    pool.invalidate()
    marks: Array = np.zeros(len(indices), np.uint8)
    if event.request:
        marks[_end_own_claims(state, pool, event, indices)] = GIVEN_TWICE
    owners = pool.owner[indices]
    doubled = (owners != 0) | (pool.other_claims[indices] != 0)
    state.hazards_by("double-allocation", event.seq, pool.number, event.request, owners[doubled], indices[doubled])
    for owner in np.unique(owners[owners != 0]).tolist():
        if owner in state.sequences:
            holding = state.sequences[owner].holding(pool)
            taken = np.unique(indices[owners == owner])
            holding.displaced = np.concatenate([holding.displaced, taken])
            holding.history.append(("allocated", int(pool.allocated[taken].min()), to_runs(taken)))
            pool.other_claims[taken] += 1
    marks[doubled] |= DOUBLED
    return marks


def _end_own_claims(state: CheckerState, pool: ShadowPool, event: Event, indices: Array) -> Array:
    """End the request's earlier claims on slots that it is allocated again, and return which slots those are."""
    holding = state.sequence_for_claims(event.request).holding(pool)
    again: Array = holding.claims(indices) != NO_CLAIM
    # An engine may free part of a live request, such as its rejected drafts, with no release.
    never_freed = indices[again & (pool.marks[indices] & FREED == 0)]
    if len(never_freed):
        state.hazard("double-allocation", event.seq, pool.number, event.request, event.request, never_freed)
    owned = never_freed[pool.owner[never_freed] == event.request]
    if len(owned):
        holding.history.append(("allocated", int(pool.allocated[owned].min()), to_runs(owned)))
    _end_claims(holding, indices)
    return again


def share(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    runs = event.runs
    holding = state.sequence_for_claims(event.request).holding(pool)
    pool.check_bounds(runs)
    pool.result.has_claims = True
    new = NO_NUMBERS
    if state.kernels and not len(holding.shared) and not len(holding.displaced):
        new = np.empty(state.kernels.share(runs, event.request, pool.scratch, pool.columns), np.int64)
        state.kernels.expand(runs, new)
        holding.shared = new
    if not len(new):
        slots = pool.slots(union(runs) if len(repeated(runs)) else runs)
        new = slots.indices[holding.claims(slots) == NO_CLAIM]
        pool.other_claims[new] += 1
        holding.shared = np.concatenate([holding.shared, new])
    holding.claim_count += len(new)
    holding.history.append(("shared", event.seq, runs.copy()))


def release(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    sequence = state.sequence_for_claims(event.request)
    holding = sequence.holding(pool)
    pool.check_bounds(event.runs)
    pool.invalidate(event.request)
    if state.transfers:
        _check_open_transfers(state, event)
    remaining = _release_compiled(state, holding, event) if state.kernels else event.runs
    released = event.runs.copy()
    if len(remaining) and len(unheld := _release_general(holding, remaining, event.seq, sequence.claims_known(pool))):
        state.hazard("double-release", event.seq, pool.number, event.request, slots=unheld)
        slots = expand(event.runs)
        released = to_runs(slots[pool.released[slots] == event.seq])
    holding.history.append(("released", event.seq, released))
    if holding.claim_count <= 0:
        # Whatever it computes after a preemption is computed afresh.
        holding.first_bad_read = None
        holding.state_length = 0


def _release_compiled(state: CheckerState, holding: Holding, event: Event) -> Array:
    """Returns the runs that are left for the general code."""
    assert state.kernels
    columns = holding.pool.columns
    remaining = np.empty_like(event.runs)
    count, left = state.kernels.release(event.runs, event.request, event.seq, remaining, columns)
    remaining = remaining[:left]
    holding.claim_count -= count
    if left and state.kernels.unshare(remaining, holding.shared, event.request, event.seq, columns):
        holding.claim_count -= len(holding.shared)
        holding.shared = NO_NUMBERS
        return NO_RUNS
    return remaining


def _release_general(holding: Holding, runs: Array, seq: int, claims_known: bool) -> Array:
    """Returns the slots that the request is known not to have held, which stay as they are."""
    pool = holding.pool
    indices = expand(runs)
    unheld = NO_NUMBERS
    # When a request ends, it releases its whole prefix hit, in order.
    if len(indices) == len(holding.shared) and np.array_equal(indices, holding.shared):
        pool.other_claims[indices] -= 1
        holding.shared = NO_NUMBERS
        holding.claim_count -= len(indices)
    else:
        if len(twice := repeated(runs)):
            indices = expand(union(runs))
        claims = holding.claims(indices)
        if claims_known and (len(twice) or np.count_nonzero(claims) < len(claims)):
            unheld = np.concatenate([expand(twice), indices[claims == NO_CLAIM]])
            indices = indices[claims != NO_CLAIM]
        _end_claims(holding, indices)
    pool.released[indices] = seq
    pool.released_by[indices] = holding.request
    return unheld


def _check_open_transfers(state: CheckerState, release: Event) -> None:
    indices = expand(release.runs)
    for transfer in state.transfers.values():
        if transfer.pool == release.pool and transfer.request == release.request:
            awaited = indices[covers(union(transfer.runs), indices)]
            if len(awaited):
                state.hazard("release-during-transfer", release.seq, release.pool, release.request, slots=awaited)


def _end_claims(holding: Holding, indices: Array) -> None:
    """End the holding's claims on these slots, which are distinct."""
    pool = holding.pool
    owned = indices[pool.owner[indices] == holding.request]
    pool.owner[owned] = 0
    holding.claim_count -= len(owned)
    if not (len(holding.shared) or len(holding.displaced)):
        return

    def remaining(claimed: Array) -> Array:
        if not len(claimed):
            return claimed
        ending = pool.scratch[claimed] != 0
        pool.other_claims[claimed[ending]] -= 1
        holding.claim_count -= int(np.count_nonzero(ending))
        kept: Array = claimed[~ending]
        return kept

    pool.scratch[indices] = 1
    holding.shared = remaining(holding.shared)
    holding.displaced = remaining(holding.displaced)
    pool.scratch[indices] = 0


def free(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    indices = pool.slots(event.runs).indices
    distinct, times = np.unique(indices, return_counts=True)
    twice = distinct[(times > 1) | (pool.marks[distinct] & FREED != 0)]
    if len(twice):
        releasers = pool.released_by[twice]
        for request in np.unique(releasers).tolist():
            state.hazard("double-release", event.seq, pool.number, request, slots=twice[releasers == request])
    pool.marks[indices] |= FREED
