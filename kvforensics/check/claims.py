"""The claims witness: who holds which slot. A request holds a slot once, however often it claims it."""

import numpy as np

from kvforensics.check.pool import CLAIMS_LOST, DOUBLED, FREED, GIVEN_TWICE, UNFILLED, ShadowPool
from kvforensics.check.sequences import NO_CLAIM, Holding
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.model import NO_NUMBERS, Event, split_grow
from kvforensics.events.runs import NO_RUNS, Array, covers, expand, repeated, to_runs, union


def alloc(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    pool.admit(event.runs)
    pool.result.has_claims = True
    columns = (pool.owner, pool.others, pool.how), pool.marks, pool.allocated
    claimed = event.request and state.kernels and state.kernels.alloc(event.runs, event.request, event.seq, *columns)
    claimed = claimed or _alloc_any(state, pool, event)
    if event.request:
        state.claimant(event.request).holding(pool).held += claimed


def grow(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    slots, sizes = pool.slots(event.runs), event.runs[:, 1] - event.runs[:, 0]
    if _any_held(pool, slots) or len(repeated(event.runs)):
        for each in split_grow(event):
            alloc(state, each)
        return
    pool.result.has_claims = True
    _hand_out(pool, slots, event.numbers.repeat(sizes), 0, event.seq)
    np.add.at(pool.held, event.numbers, sizes)


def _any_held(pool: ShadowPool, slots: Slots) -> bool:
    return bool(np.count_nonzero(slots.take(pool.owner)) or np.count_nonzero(slots.take(pool.others)))


def _distinct(pool: ShadowPool, runs: Array) -> Slots:
    return pool.slots(union(runs) if len(repeated(runs)) else runs)


def _alloc_any(state: CheckerState, pool: ShadowPool, event: Event) -> int:
    twice = repeated(event.runs)
    slots = pool.slots(union(event.runs) if len(twice) else event.runs)
    marks: Array | int = 0
    if _any_held(pool, slots):
        marks = _alloc_while_held(state, pool, event, slots.indices)
    _hand_out(pool, slots, event.request, marks, event.seq)
    if len(twice):
        indices = expand(union(twice))
        pool.marks[indices] |= GIVEN_TWICE
        state.hazard("double-allocation", event.seq, pool.number, event.request, event.request, indices)
    return slots.count


def _hand_out(pool: ShadowPool, slots: Slots, owners: Array | int, marks: Array | int, seq: int) -> None:
    slots.put(pool.owner, owners)
    slots.put(pool.marks, marks)
    slots.put(pool.how, UNFILLED)
    slots.put(pool.allocated, seq)


def _alloc_while_held(state: CheckerState, pool: ShadowPool, event: Event, indices: Array) -> Array:
    """Keep the earlier holders' claims beside the new one, and return the slots' marks."""
    pool.disturb()
    marks: Array = np.zeros(len(indices), np.uint8)
    if event.request:
        marks[_alloc_to_holder(state, pool, event, indices)] = GIVEN_TWICE
    owners = pool.owner[indices]
    doubled = (owners != 0) | (pool.others[indices] != 0)
    state.hazards_by("double-allocation", event.seq, pool.number, event.request, owners[doubled], indices[doubled])
    for owner in np.unique(owners[owners != 0]).tolist():
        if owner in state.sequences:
            holding, taken = state.sequences[owner].holding(pool), np.unique(indices[owners == owner])
            holding.displaced = np.concatenate([holding.displaced, taken])
            holding.history.append(("allocated", int(pool.allocated[taken].min()), to_runs(taken)))
            pool.others[taken] += 1
    marks[doubled] |= DOUBLED
    return marks


def _alloc_to_holder(state: CheckerState, pool: ShadowPool, event: Event, indices: Array) -> Array:
    """End the request's earlier claims on slots that it is allocated again, and return which slots those are."""
    holding = state.claimant(event.request).holding(pool)
    again: Array = holding.claims(indices) != NO_CLAIM
    # An engine may free part of a live request, such as its rejected drafts, with no release.
    never_freed = indices[again & (pool.marks[indices] & FREED == 0)]
    if len(never_freed):
        state.hazard("double-allocation", event.seq, pool.number, event.request, event.request, never_freed)
    owned = indices[pool.owner[indices] == event.request]
    owned = owned[pool.marks[owned] & FREED == 0]
    if len(owned):
        holding.history.append(("allocated", int(pool.allocated[owned].min()), to_runs(owned)))
    _drop(holding, indices)
    return again


def share(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    holding, new = state.claimant(event.request).holding(pool), NO_NUMBERS
    pool.admit(event.runs)
    pool.result.has_claims = True
    if state.kernels and not len(holding.shared) and not len(holding.displaced):
        holding.shared = new = state.kernels.share(event.runs, event.request, pool.owner, pool.others, pool.scratch)
    if not len(new):
        slots = _distinct(pool, event.runs)
        new = slots.indices[holding.claims(slots) == NO_CLAIM]
        pool.others[new] += 1
        holding.shared = np.concatenate([holding.shared, new])
    holding.held += len(new)
    holding.history.append(("shared", event.seq, event.runs.copy()))


def release(state: CheckerState, event: Event) -> None:
    pool, sequence, runs = state.pools[event.pool], state.claimant(event.request), event.runs
    holding = sequence.holding(pool)
    pool.admit(runs)
    pool.disturb(event.request)
    if state.transfers:
        _release_in_transfer(state, event, expand(runs))
    if state.kernels:
        columns = pool.owner, pool.released, pool.released_by
        given_up, runs = state.kernels.release(runs, event.request, event.seq, *columns)
        holding.held -= given_up
        if len(runs) and state.kernels.unshare(
            runs, holding.shared, event.request, event.seq, pool.others, *columns[1:]
        ):
            runs, holding.shared, holding.held = NO_RUNS, NO_NUMBERS, holding.held - len(holding.shared)
    unheld = _release_any(holding, runs, event.seq, sequence.claims_known(pool)) if len(runs) else NO_NUMBERS
    given_up_runs = event.runs.copy()
    if len(unheld):
        state.hazard("double-release", event.seq, pool.number, event.request, slots=unheld)
        slots = expand(event.runs)
        given_up_runs = to_runs(slots[pool.released[slots] == event.seq])
    holding.history.append(("released", event.seq, given_up_runs))
    if holding.held <= 0:
        # Whatever it computes after a preemption is computed afresh.
        holding.dirt = None
        holding.state_length = 0


def _release_any(holding: Holding, runs: Array, seq: int, claims_known: bool) -> Array:
    """Returns the slots that it is known not to have held, which stay as they are."""
    pool, indices, unheld = holding.pool, expand(runs), NO_NUMBERS
    if len(indices) == len(holding.shared) and np.array_equal(
        indices, holding.shared
    ):  # as when a request ends: its whole prefix hit, in order
        pool.others[indices] -= 1
        holding.shared, holding.held = NO_NUMBERS, holding.held - len(indices)
    else:
        if len(twice := repeated(runs)):
            indices = expand(union(runs))
        claims = holding.claims(indices)
        if claims_known and (len(twice) or np.count_nonzero(claims) < len(claims)):
            held = claims != NO_CLAIM
            unheld, indices = np.concatenate([expand(twice), indices[~held]]), indices[held]
        _drop(holding, indices)
    pool.released[indices], pool.released_by[indices] = seq, holding.request
    return unheld


def _release_in_transfer(state: CheckerState, event: Event, indices: Array) -> None:
    for transfer in state.transfers.values():
        if transfer.pool == event.pool and transfer.request == event.request:
            moving = indices[covers(union(transfer.runs), indices)]
            if len(moving):
                state.hazard("release-during-transfer", event.seq, event.pool, event.request, slots=moving)


def _drop(holding: Holding, indices: Array) -> None:
    """End the holding's claims on these slots, which are distinct."""
    pool = holding.pool
    mine = indices[pool.owner[indices] == holding.request]
    pool.owner[mine] = 0
    holding.held -= len(mine)
    if not (len(holding.shared) or len(holding.displaced)):
        return
    pool.scratch[indices] = 1
    for name in ("shared", "displaced"):
        if len(listed := getattr(holding, name)):
            ending = pool.scratch[listed] != 0
            pool.others[listed[ending]] -= 1
            holding.held -= int(np.count_nonzero(ending))
            setattr(holding, name, listed[~ending])
    pool.scratch[indices] = 0


def free(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    indices = pool.slots(event.runs).indices
    distinct, times = np.unique(indices, return_counts=True)
    twice = distinct[(times > 1) | (pool.marks[distinct] & FREED != 0)]
    if len(twice):
        for request in np.unique(pool.released_by[twice]).tolist():
            state.hazard(
                "double-release", event.seq, pool.number, request, slots=twice[pool.released_by[twice] == request]
            )
    pool.marks[indices] |= FREED


def forget_all(state: CheckerState, pool: ShadowPool, seq: int) -> None:
    """After a gap nobody is known to hold anything, and nobody who was live is known not to."""
    for sequence in state.sequences.values():
        if holding := sequence.holdings.get(pool.number):
            holding.forget_claims()
    pool.last_gap = seq
    pool.owner[:] = pool.held[:] = 0
    pool.marks[:] = CLAIMS_LOST
