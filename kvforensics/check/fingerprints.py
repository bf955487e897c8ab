"""Fingerprints of the KV bytes. Where they contradict the recorded provenance, the bytes decide."""

from types import ModuleType

import numpy as np

from kvforensics.check import copy_route, reads, writes
from kvforensics.check.pool import BY_CACHE, PRESUMED, RIGHT_COPY, UNRECORDED, WRONG_COPY, ShadowPool, SlotProvenance
from kvforensics.check.state import CheckerState
from kvforensics.events.model import ALL_ZERO, BLANK, CORRUPT, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import Array, expand, to_runs


def fingerprint(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    if state.kernels and _fingerprint_compiled(state.kernels, pool, event):
        return
    slots = pool.slots(event.runs).indices
    seen = event.digests
    known = pool.fingerprint[slots]
    contexts = pool.context[slots]
    pool.result.fingerprints += len(slots)
    pool.has_fingerprints = True
    if len(slots) and contexts[contexts.argmin()] >= FIRST_DIGEST:
        if known.tobytes() == seen.tobytes():  # as at a release
            pool.fingerprinted[slots] = event.seq
            return
        if not np.count_nonzero(known):  # as after a write
            pool.fingerprint[slots] = seen
            pool.fingerprinted[slots] = event.seq
            remember_writes(pool, slots)
            return
    unknown = contexts == UNKNOWN
    if unknown.any():
        restored = slots[unknown & (known == seen)]
        changes_a_read = (pool.context_before_gap[restored] != UNKNOWN) & ~pool.restore_is_harmless[restored]
        pool.invalidate_watchers(restored[changes_a_read])
        pool.context[restored] = pool.context_before_gap[restored]
        pool.context_before_gap[slots[unknown & (known != seen)]] = UNKNOWN
    changed = (known != seen) & (known != NO_FINGERPRINT) & ~unknown
    if changed.any():
        _apply_change(state, pool, event, slots[changed], seen[changed])
    pool.fingerprint[slots] = seen
    pool.fingerprinted[slots] = event.seq
    if pool.has_nan:
        pool.nan[slots[changed]] = False
    remember_writes(pool, slots[(known == NO_FINGERPRINT) & (pool.context[slots] >= FIRST_DIGEST)])


def _fingerprint_compiled(kernels: ModuleType, pool: ShadowPool, event: Event) -> bool:
    result = pool.result
    recent = pool.recent_writes
    if pool.has_presumed and recent.has_listener:  # see `remember_writes`
        return False
    count = len(event.digests)
    outcome = kernels.fingerprint(
        event.runs,
        event.digests,
        event.seq,
        result.low,
        result.high,
        recent.arrays,
        recent.start_for(count),
        pool.columns,
        pool.has_taint,
    )
    if not outcome:
        return False
    if outcome == kernels.FIRST_SEEN:
        recent.advance(count)
    result.fingerprints += count
    pool.has_fingerprints = True
    return True


def remember_writes(pool: ShadowPool, slots: Array) -> None:
    """Keep a pool's worth of recent writes, so that their bytes are known after their own slots are reused."""
    if pool.has_presumed and pool.recent_writes.has_listener:  # a guess must not come back from a store as a fact
        slots = slots[pool.write_kind[slots] != PRESUMED]
    if len(slots):
        pool.recent_writes.add(pool.provenance(slots))


def writes_with_fingerprints(state: CheckerState, seen: Array) -> SlotProvenance:
    """The known writes that have any of these fingerprints."""
    candidates = [SlotProvenance.zeros(0)]
    for pool in state.pools.values():
        recent = pool.recent_writes.provenance()
        candidates.append(recent.select(np.isin(recent.fingerprint, seen)))
        present = np.flatnonzero(np.isin(pool.fingerprint, seen))
        candidates.append(pool.provenance(present[pool.context[present] >= FIRST_DIGEST]))
    return SlotProvenance.concatenate(candidates)


def _identify(state: CheckerState, seen: Array, seq: int) -> SlotProvenance:
    """The latest known write with each fingerprint, or else CORRUPT."""
    known = SlotProvenance.concatenate([*state.find_remote_writes(seq, seen), writes_with_fingerprints(state, seen)])
    found = SlotProvenance.zeros(len(seen))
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


def _apply_change(state: CheckerState, pool: ShadowPool, event: Event, slots: Array, seen: Array) -> None:
    """The slots hold other bytes than those on record."""
    last_known = np.maximum(pool.fingerprinted[slots], pool.replaced[slots])
    # The first fingerprint of a copy's destination shows what the copy really brought.
    copied = np.isin(pool.write_kind[slots], (RIGHT_COPY, WRONG_COPY, BY_CACHE))
    by_copy = copied & (pool.replaced[slots] > pool.fingerprinted[slots])
    provenance = _identify(state, seen, event.seq)
    # Any copy since the last fingerprint may have brought these bytes, so the earlier ones stay in the witness.
    route = copy_route.of(pool, slots)
    route.clear_fault(route.fault != copy_route.NO_FAULT)
    route.clear_hops(~by_copy)
    pool.set_provenance(slots, provenance._replace(writer=state.receivers[provenance.writer]))
    copy_route.store(pool, pool.slots(to_runs(slots)), route)
    pool.write_kind[slots] = np.where(by_copy, WRONG_COPY, UNRECORDED)
    late = _apply_abandoned_transfers(state, pool, slots, event.seq)
    unrecorded = slots[~by_copy & ~late]
    pool.last_intact[unrecorded] = pool.fingerprinted[unrecorded]
    pool.replaced[unrecorded] = event.seq
    pool.changed[unrecorded] = event.seq
    pool.invalidate()
    state.hazards_by("unseen-write", event.seq, pool.number, 0, pool.writer[unrecorded], unrecorded)
    _revisit_reads(state, pool, event, slots, last_known)


def _apply_abandoned_transfers(state: CheckerState, pool: ShadowPool, slots: Array, seq: int) -> Array:
    """Returns which of the slots now hold just what an abandoned transfer was to write there."""
    late = np.zeros(len(slots), np.bool_)
    for transfer, start in state.pending_transfers.abandoned.items():
        pending = state.pending_transfers.waiting.get(transfer)
        if start.pool != pool.number or not pending:
            continue
        targets = expand(start.runs)[: pending.size]
        sent = state.adopt(pending, start.request)
        has_sent_bytes = pool.fingerprint[targets] == sent.fingerprint[: len(targets)]
        arrived = np.flatnonzero(np.isin(targets, slots) & has_sent_bytes)
        if len(arrived):
            sequence = state.sequence(start.request)
            runs = to_runs(targets[arrived])
            writes.copy_in(state, sequence, pool, pool.slots(runs), sent.select(arrived), seq)
            sequence.holding(pool).history.append(("sent", pending.sent, runs))
            late |= np.isin(slots, targets[arrived])
    return late


def _revisit_reads(state: CheckerState, pool: ShadowPool, event: Event, slots: Array, last_known: Array) -> None:
    """A read in this very step met the changed bytes. Any other since the slot's `last_known` event may have."""
    state.flush_decodes()
    order = np.argsort(slots)
    slots = slots[order]
    last_known = last_known[order]
    for sequence in list(state.sequences.values()):
        holding = sequence.holdings.get(pool.number)
        if holding is None or holding.last_read.seq <= last_known.min():
            continue
        read = holding.last_read
        table = holding.table[read.first : read.stop]
        nearest = np.searchsorted(slots, table).clip(max=len(slots) - 1)
        positions = read.first + np.flatnonzero((slots[nearest] == table) & (last_known[nearest] < read.seq))
        if not len(positions):
            continue
        since = int(last_known[nearest[positions - read.first]].min())
        contexts = pool.context[holding.table[positions]]
        wrong = (contexts != sequence.contexts_at(positions)) | (pool.taint[holding.table[positions]] != 0)
        if wrong.any():  # also if the last read was discarded, as earlier ones were not
            state.read_listener.on_changed_kv(sequence.number, int(positions[wrong][0]), since)
        if event.step and event.step == read.step:
            reads.check_again(state, sequence, holding, positions)
        elif not read.discarded:
            state.mark_unverified(sequence.number, positions, since)


def nan(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    pool.has_nan = True
    pool.slots(event.runs).put(pool.nan, 1)
