"""KV that moves between engines. A received slot is verified only against the sender's record."""

from dataclasses import replace

import numpy as np

from kvforensics.check import copy_route, fingerprints, writes
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import PRESUMED, ShadowPool, SlotProvenance
from kvforensics.check.results import RawGap
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.model import ABANDONED, ALL_ZERO, BLANK, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import NO_RUNS, Array, count, to_runs

UNSEEN_RECEIVER = "a transfer sent less than its receiver had reserved, and that receiver is not in this capture"


def reject(state: CheckerState, event: Event) -> None:
    state.results.requests[event.request].rejected = event.seq


def start(state: CheckerState, event: Event) -> None:
    transfer, event = event.info["transfer"], replace(event, runs=event.runs.copy())
    if event.info.get("abandoned"):  # before the checkpoint that this is part of
        state.pending_transfers.abandon(transfer, event)
    else:
        state.transfers[event.source, transfer] = event
        earlier = state.pending_transfers.abandoned.pop(transfer, None) and state.pending_transfers.waiting.get(
            transfer
        )
        # The id is used again, and what another collector said of it was about the transfer that was given up on.
        if earlier and state.results.requests[earlier.request].info.get("remote"):
            state.pending_transfers.take(transfer)


def end(state: CheckerState, event: Event) -> None:
    started = state.transfers.pop((event.source, event.info["transfer"]), None)
    if started and event.ref == ABANDONED:
        # Any part of it may have landed, or may yet.
        pool = state.pools[started.pool]
        writes.shelve(pool, pool.slots(started.runs).indices)
        state.pending_transfers.abandon(event.info["transfer"], started)


def send(state: CheckerState, event: Event) -> None:
    pool, transfer = state.pools[event.pool], event.info["transfer"]
    slots = pool.slots(event.runs)
    state.pending_transfers.add(transfer, event, writes.outgoing(state, pool, slots))
    if event.ref and event.at + slots.count < event.stop:
        state.hazard("short-transfer", event.seq, event.pool, event.request, slots=slots.indices)
        state.results.unreceived_transfers[transfer] = RawGap(UNSEEN_RECEIVER, event.seq, event.pool, NO_RUNS)


def receive(state: CheckerState, event: Event) -> None:
    pool, sequence, transfer = state.pools[event.pool], state.sequence(event.request), event.info["transfer"]
    slots, parcel = pool.slots(event.runs).indices, state.pending_transfers.receive(event)
    state.transfers.pop((event.source, transfer), None)
    state.results.unreceived_transfers.pop(transfer, None)
    if parcel and parcel.complete and 0 <= (skipped := event.info.get("position", 0) - parcel.position) < parcel.size:
        _deliver(state, sequence, pool, slots[: parcel.size - skipped], parcel, skipped, event)
    elif vouched := event.info.get("vouched"):
        _accept(state, sequence, pool, slots[:vouched], event)
    else:
        _presume(sequence, pool, slots, event)
    if (last := sequence.holding(pool).last_copy) and count(last[1]) < min(len(slots), event.stop - event.at):
        state.results.short_receipts[event.seq] = count(last[1])
    if len(event.digests):
        fingerprints.fingerprint(state, replace(event, runs=to_runs(slots[: len(event.digests)]), step=0))


def _deliver(
    state: CheckerState,
    sequence: Sequence,
    pool: ShadowPool,
    slots: Array,
    parcel: PendingTransfer,
    skipped: int,
    event: Event,
) -> None:
    """The receiver already had the parcel's `skipped` first slots. What a store gives it remains its writer's."""
    sent = parcel.stamps() if event.info.get("stored") else state.adopt(parcel, sequence.number)
    stamps = SlotProvenance(*(column[skipped : skipped + len(slots)] for column in sent))
    if event.info.get("sliced"):  # it took only some of the sender's heads
        stamps.fingerprint[:] = NO_FINGERPRINT
    runs = event.runs if len(slots) == count(event.runs) else to_runs(slots)
    writes.land(state, sequence, pool, pool.slots(runs), stamps, event.seq)
    if event.info.get("stored"):
        # The transfer's id is the store's key. What the saver itself computed, it rightly filed under that key.
        copy_route.blame_the_key(pool, slots[stamps.writer == parcel.request])


def _accept(state: CheckerState, sequence: Sequence, pool: ShadowPool, slots: Array, event: Event) -> None:
    """The sender's collector had told ours that it sent just what was asked for. The rest of a page is unknown."""
    asked, nothing = min(event.stop - event.at, len(slots)), np.zeros(len(slots), np.uint64)
    contexts, positions = nothing + np.uint64(UNKNOWN), event.at + np.arange(len(slots))
    contexts[:asked] = sequence.contexts(event.at, event.at + asked)
    writers, computed = np.full(len(slots), sequence.number), np.full(len(slots), event.seq)
    pool.shelved[slots] = UNKNOWN
    stamps = SlotProvenance(contexts, writers, positions, computed, nothing, nothing)
    stamps = SlotProvenance(
        *(column.astype(its.dtype) for column, its in zip(stamps, SlotProvenance.none(0), strict=True))
    )
    writes.land(state, sequence, pool, pool.slots(to_runs(slots)), stamps, event.seq)


def _presume(sequence: Sequence, pool: ShadowPool, slots: Array, event: Event) -> None:
    """With no sender on record, take the KV to be what was asked for, unless the last owner's bytes are still there.

    Unchanged bytes alone prove nothing: a repeated prompt can land on its own old bytes.
    """
    old, asked = pool.stamps(slots), min(event.stop - event.at, len(slots))
    expected, seen = np.full(len(slots), UNKNOWN, np.uint64), np.full(len(slots), NO_FINGERPRINT, np.uint64)
    expected[:asked], seen[: len(event.digests)] = sequence.contexts(event.at, event.at + asked), event.digests
    unchanged = np.where(old.context == BLANK, seen == ALL_ZERO, (seen == old.fingerprint) & (seen != NO_FINGERPRINT))
    unfilled = unchanged & (old.context != UNKNOWN) & (old.context != expected) & (expected >= FIRST_DIGEST)
    filled = slots[~unfilled]
    pool.restamping(filled)
    # What came with a transfer that went wrong is nobody's in particular.
    pool.context[filled] = UNKNOWN if unfilled.any() else expected
    pool.writer[filled], pool.position[filled] = sequence.number, event.at + np.flatnonzero(~unfilled)
    pool.computed[filled], pool.how[filled], pool.shelved[filled] = event.seq, PRESUMED, UNKNOWN
    writes.clear_rare(pool, pool.slots(to_runs(filled)))
    pool.has_presumed = True
    pool.disturb(None if pool.others[filled].any() else sequence.number)
    sequence.holding(pool).last_copy = event.seq, to_runs(filled[: np.count_nonzero(~unfilled[:asked])])
