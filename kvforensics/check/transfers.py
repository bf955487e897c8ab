"""KV that moves between engines. A received slot is verified only against the sender's record."""

from dataclasses import replace

import numpy as np

from kvforensics.check import copy_route, fingerprints, writes
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import PRESUMED, ShadowPool, SlotProvenance
from kvforensics.check.results import RawGap
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import ABANDONED, ALL_ZERO, BLANK, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import NO_RUNS, Array, count, to_runs


def reject(state: CheckerState, event: Event) -> None:
    state.results.requests[event.request].rejected = event.seq


def start(state: CheckerState, event: Event) -> None:
    """A receiver has reserved slots for a transfer."""
    transfer = event.info["transfer"]
    event = replace(event, runs=event.runs.copy())
    pending_transfers = state.pending_transfers
    if event.info.get("abandoned"):  # before the checkpoint that this is part of
        pending_transfers.abandon(transfer, event)
        return
    state.transfers[event.source, transfer] = event
    if pending_transfers.abandoned.pop(transfer, None):
        # The id is used again, so what another collector said of it was about the abandoned transfer.
        earlier = pending_transfers.waiting.get(transfer)
        if earlier and state.results.requests[earlier.request].info.get("remote"):
            pending_transfers.take(transfer)


def end(state: CheckerState, event: Event) -> None:
    started = state.transfers.pop((event.source, event.info["transfer"]), None)
    if started and event.ref == ABANDONED:
        # Any part of it may have been written, or may be yet.
        pool = state.pools[started.pool]
        writes.make_unknown(pool, pool.slots(started.runs).indices)
        state.pending_transfers.abandon(event.info["transfer"], started)


def send(state: CheckerState, event: Event) -> None:
    state.results.requests[event.request].transferred = True
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    state.pending_transfers.add_piece(event, writes.copy_out(state, pool, slots))
    if event.ref and event.at + slots.count < event.stop:
        state.hazard("short-transfer", event.seq, event.pool, event.request, slots=slots.indices)
        gap = RawGap(GapReason.UNSEEN_RECEIVER.message(), event.seq, event.pool, NO_RUNS)
        state.results.unreceived_transfers[event.info["transfer"]] = gap


def receive(state: CheckerState, event: Event) -> None:
    state.results.requests[event.request].transferred = True
    pool = state.pools[event.pool]
    sequence = state.sequence(event.request)
    slots = pool.slots(event.runs).indices
    pending = state.pending_transfers.receive(event)
    state.transfers.pop((event.source, event.info["transfer"]), None)
    state.results.unreceived_transfers.pop(event.info["transfer"], None)
    if pending and pending.complete and 0 <= event.info.get("position", 0) - pending.position < pending.size:
        _receive_recorded(state, sequence, pool, slots, pending, event)
    elif vouched := event.info.get("vouched"):
        _receive_vouched(state, sequence, pool, slots[:vouched], event)
    else:
        _receive_unrecorded(sequence, pool, slots, event)
    last_copy = sequence.holding(pool).last_copy
    if last_copy and count(last_copy[1]) < min(len(slots), event.stop - event.at):
        state.results.short_receipts[event.seq] = count(last_copy[1])
    if len(event.digests):
        fingerprints.fingerprint(state, replace(event, runs=to_runs(slots[: len(event.digests)]), step=0))


def _receive_recorded(
    state: CheckerState, sequence: Sequence, pool: ShadowPool, slots: Array, pending: PendingTransfer, event: Event
) -> None:
    skipped = event.info.get("position", 0) - pending.position  # the receiver had these already
    slots = slots[: pending.size - skipped]
    # KV from a store remains its writer's.
    sent = pending.provenance() if event.info.get("stored") else state.adopt(pending, sequence.number)
    received = sent.select(slice(skipped, skipped + len(slots)))
    if event.info.get("sliced"):  # it took only some of the sender's heads
        received.fingerprint[:] = NO_FINGERPRINT
    runs = event.runs if len(slots) == count(event.runs) else to_runs(slots)
    writes.copy_in(state, sequence, pool, pool.slots(runs), received, event.seq)
    if event.info.get("stored"):
        # The transfer's id is the store's key. What the saver itself computed, it rightly saved under that key.
        copy_route.blame_the_key(pool, slots[received.writer == pending.request])


def _requested_contexts(sequence: Sequence, size: int, receipt: Event) -> Array:
    """What each of the `size` reserved slots should receive. The rest of the last page is UNKNOWN."""
    requested = min(receipt.stop - receipt.at, size)
    contexts = np.full(size, UNKNOWN, np.uint64)
    contexts[:requested] = sequence.contexts(receipt.at, receipt.at + requested)
    return contexts


def _receive_vouched(state: CheckerState, sequence: Sequence, pool: ShadowPool, slots: Array, event: Event) -> None:
    """With --peer, the sender's collector has confirmed that exactly the requested KV was sent."""
    received = SlotProvenance.zeros(len(slots))
    received.context[:] = _requested_contexts(sequence, len(slots), event)
    received.writer[:] = sequence.number
    received.position[:] = event.at + np.arange(len(slots))
    received.computed[:] = event.seq
    pool.context_before_gap[slots] = UNKNOWN
    writes.copy_in(state, sequence, pool, pool.slots(to_runs(slots)), received, event.seq)


def _receive_unrecorded(sequence: Sequence, pool: ShadowPool, slots: Array, event: Event) -> None:
    """With no sender on record, presume that the requested KV came, unless the last owner's bytes are still there.

    Unchanged bytes alone prove nothing: a repeated prompt can be written over its own old bytes.
    """
    old = pool.provenance(slots)
    expected = _requested_contexts(sequence, len(slots), event)
    seen = np.full(len(slots), NO_FINGERPRINT, np.uint64)
    seen[: len(event.digests)] = event.digests
    unchanged = np.where(old.context == BLANK, seen == ALL_ZERO, (seen == old.fingerprint) & (seen != NO_FINGERPRINT))
    unfilled = unchanged & (old.context != UNKNOWN) & (old.context != expected) & (expected >= FIRST_DIGEST)
    filled = slots[~unfilled]
    pool.invalidate_watchers(filled)
    # If part of the transfer is missing, nothing is presumed of the rest.
    pool.context[filled] = UNKNOWN if unfilled.any() else expected
    pool.writer[filled] = sequence.number
    pool.position[filled] = event.at + np.flatnonzero(~unfilled)
    pool.computed[filled] = event.seq
    pool.write_kind[filled] = PRESUMED
    pool.context_before_gap[filled] = UNKNOWN
    writes.clear_rare_columns(pool, pool.slots(to_runs(filled)))
    pool.has_presumed = True
    pool.invalidate(None if pool.other_claims[filled].any() else sequence.number)
    requested_and_filled = np.count_nonzero(~unfilled[: event.stop - event.at])
    sequence.holding(pool).last_copy = event.seq, to_runs(filled[:requested_and_filled])
