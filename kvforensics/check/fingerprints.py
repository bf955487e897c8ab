"""The bytes witness: where bytes and stamps disagree, bytes decide."""

import numpy as np

from kvforensics.check import copy_route, reads, writes
from kvforensics.check.pool import BY_CACHE, RIGHT_COPY, UNSEEN, WRONG_COPY, ShadowPool, SlotProvenance
from kvforensics.check.state import CheckerState
from kvforensics.events.model import ALL_ZERO, BLANK, CORRUPT, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import Array, expand, to_runs


def fingerprint(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    slots, seen = pool.slots(event.runs).indices, event.digests
    pool.result.fingerprints += len(slots)
    pool.has_fingerprints = True
    known, contexts = pool.fingerprint[slots], pool.context[slots]
    if len(slots) and contexts[contexts.argmin()] >= FIRST_DIGEST:
        if known.tobytes() == seen.tobytes():  # as at a release
            pool.fingerprinted[slots] = event.seq
            return
        if not np.count_nonzero(known):  # as after a write
            pool.fingerprint[slots], pool.fingerprinted[slots] = seen, event.seq
            remember(pool, slots)
            return
    hidden = contexts == UNKNOWN
    if hidden.any():
        restored = slots[hidden & (known == seen)]
        pool.restamping(restored[pool.shelved[restored] != UNKNOWN])
        pool.context[restored] = pool.shelved[restored]
        pool.shelved[slots[hidden & (known != seen)]] = UNKNOWN
    changed = (known != seen) & (known != NO_FINGERPRINT) & ~hidden
    if changed.any():
        _changed(state, pool, event, slots[changed], seen[changed])
    pool.fingerprint[slots] = seen
    pool.fingerprinted[slots] = event.seq
    if pool.has_nan:
        pool.nan[slots[changed]] = False
    remember(pool, slots[(known == NO_FINGERPRINT) & (pool.context[slots] >= FIRST_DIGEST)])


def remember(pool: ShadowPool, slots: Array) -> None:
    """Keep a pool's worth of recent writes, so that their bytes are known after their own slots are reused."""
    if len(slots):
        pool.former_stamps.append(pool.stamps(slots))
        pool.former_count += max(len(slots), 64)
        while pool.former_count > max(pool.size, 1 << 16):
            pool.former_count -= max(len(pool.former_stamps.popleft().context), 64)


def writes_with_fingerprints(state: CheckerState, seen: Array) -> SlotProvenance:
    """The known writes that have any of these fingerprints."""
    candidates = [SlotProvenance.none(0)]
    for pool in state.pools.values():
        if pool.former_stamps:
            former = SlotProvenance.joined(pool.former_stamps)
            matches = np.isin(former.fingerprint, seen)
            candidates.append(SlotProvenance(*(column[matches] for column in former)))
        present = np.flatnonzero(np.isin(pool.fingerprint, seen))
        candidates.append(pool.stamps(present[pool.context[present] >= FIRST_DIGEST]))
    return SlotProvenance.joined(candidates)


def _identify(state: CheckerState, seen: Array, seq: int) -> SlotProvenance:
    """The latest known write with each fingerprint."""
    known, found = (
        SlotProvenance.joined([*state.find_remote_writes(seq, seen), writes_with_fingerprints(state, seen)]),
        SlotProvenance.none(len(seen)),
    )
    found.context[:] = CORRUPT
    if len(known.context):
        order = np.lexsort((known.taint != 0, known.computed, known.fingerprint))
        latest = order[np.searchsorted(known.fingerprint[order], seen, side="right") - 1]
        matches = (known.fingerprint[latest] == seen) & (seen != ALL_ZERO)
        for column, values in zip(found, known, strict=True):
            column[matches] = values[latest[matches]]
    found.context[seen == ALL_ZERO] = BLANK
    found.fingerprint[:] = seen
    return found


def _changed(state: CheckerState, pool: ShadowPool, event: Event, slots: Array, seen: Array) -> None:
    vouched = np.maximum(pool.fingerprinted[slots], pool.landed[slots])
    # The first look at a copy's destination shows what the copy really brought.
    copied = np.isin(pool.how[slots], (RIGHT_COPY, WRONG_COPY, BY_CACHE))
    by_copy = copied & (pool.landed[slots] > pool.fingerprinted[slots])
    stamps = _identify(state, seen, event.seq)
    # Any copy since the last look may have brought these bytes, so the earlier ones stay in the witness.
    route = copy_route.of(pool, slots)
    route.blame(route.fault != copy_route.NO_FAULT, copy_route.NO_FAULT, 0)
    route.forget_hops(~by_copy)
    pool.restamp(slots, stamps._replace(writer=state.receivers[stamps.writer]))
    copy_route.store(pool, pool.slots(to_runs(slots)), route)
    pool.how[slots] = np.where(by_copy, WRONG_COPY, UNSEEN)
    late = _land_late(state, pool, slots, event.seq)
    unseen = slots[~by_copy & ~late]
    pool.last_intact[unseen] = pool.fingerprinted[unseen]
    pool.landed[unseen] = pool.changed[unseen] = event.seq
    pool.disturb()
    state.hazards_by("unseen-write", event.seq, pool.number, 0, pool.writer[unseen], unseen)
    _revisit_reads(state, pool, event, slots, vouched)


def _land_late(state: CheckerState, pool: ShadowPool, slots: Array, seq: int) -> Array:
    """Which of the slots now hold just what a transfer that was given up on had for them."""
    late = np.zeros(len(slots), np.bool_)
    for transfer, start in state.pending_transfers.abandoned.items():
        if start.pool == pool.number and (parcel := state.pending_transfers.waiting.get(transfer)):
            places, stamps = expand(start.runs)[: parcel.size], state.adopt(parcel, start.request)
            [landed] = (
                np.isin(places, slots) & (pool.fingerprint[places] == stamps.fingerprint[: len(places)])
            ).nonzero()
            if len(landed):
                sequence, its = state.sequence(start.request), SlotProvenance(*(column[landed] for column in stamps))
                writes.land(state, sequence, pool, pool.slots(to_runs(places[landed])), its, seq)
                sequence.holding(pool).history.append(("sent", parcel.sent, to_runs(places[landed])))
                late |= np.isin(slots, places[landed])
    return late


def _revisit_reads(state: CheckerState, pool: ShadowPool, event: Event, slots: Array, vouched: Array) -> None:
    """A read in this very step met the changed bytes. One since the slot was last seen intact may have."""
    state.settle()
    order = np.argsort(slots)
    slots, vouched = slots[order], vouched[order]
    for sequence in list(state.sequences.values()):
        holding = sequence.holdings.get(pool.number)
        if holding is None or holding.last_read.seq <= vouched.min():
            continue
        last = holding.last_read
        table = holding.table[last.first : last.stop]
        nearest = np.searchsorted(slots, table).clip(max=len(slots) - 1)
        exposed = (slots[nearest] == table) & (vouched[nearest] < last.seq)
        if not exposed.any():
            continue
        if event.step and event.step == last.step:
            reads.judge_again(state, sequence, holding, last.first + np.flatnonzero(exposed))
        elif not last.discarded:
            state.unverified(sequence.number, last.first + np.flatnonzero(exposed))


def nan(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    pool.has_nan = True
    pool.slots(event.runs).put(pool.nan, 1)
