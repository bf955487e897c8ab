"""KV that moves between engines. A received slot is verified only against the sender's record."""

from dataclasses import replace

import numpy as np

from kvforensics.check import copy_route, fingerprints, writes
from kvforensics.check.gathered import Part, worst_part
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import PRESUMED, ShadowPool, SlotProvenance
from kvforensics.check.results import RawGap
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import ABANDONED, ALL_ZERO, BLANK, CORRUPT, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event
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
    if (other := state.transfers.get((event.source, transfer))) and other.request != event.request:
        pending_transfers.expect_another_receiver(transfer)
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
        # The two sides are one response, although nothing was received.
        pending = state.pending_transfers.waiting.get(event.info["transfer"])
        receiver = state.results.requests.get(started.request)
        if pending and receiver and pending.request != started.request:
            receiver.sender = receiver.sender or pending.request


def send(state: CheckerState, event: Event) -> None:
    state.results.requests[event.request].transferred = True
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    piece = writes.copy_out(state, pool, slots)
    # What is only offered stays here unless the request's last output, which says where it lies, leaves too.
    if not event.info.get("offered") and (state.last_bad_step[event.request] >= 0 or piece.taint.any()):
        state.results.requests[event.request].sent_taint = True
    if len(event.digests):  # of just those heads that this receiver takes
        has_fingerprint = piece.fingerprint != NO_FINGERPRINT
        piece.fingerprint[has_fingerprint] = event.digests[has_fingerprint]
        # So that their writer is known if they go astray. A store's load must not be verified by a part of the heads.
        if not pool.recent_writes.has_listener:
            pool.recent_writes.add(piece.select(has_fingerprint & (piece.context >= FIRST_DIGEST)))
    state.pending_transfers.add_piece(event, piece)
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
    sent = _what_was_sent(state, sequence, len(slots), pending, event)
    if event.info.get("part"):
        parts = state.pending_transfers.parts.setdefault((event.request, event.pool), [])
        parts += [Part(sent, _seen(event, len(sent.context)))] if sent is not None else []
        return
    if "parts" in event.info:
        _receive_gathered(state, sequence, pool, slots, event)
    elif sent is None:
        _receive_unrecorded(sequence, pool, slots, event)
        _fingerprint(state, event, slots, event.digests)
    elif pending and event.info.get("stored"):
        writes.copy_in(state, sequence, pool, pool.slots(to_runs(slots[: len(sent.context)])), sent, event.seq)
        # The transfer's id is the store's key. What the saver itself computed, it rightly saved under that key.
        copy_route.blame_the_key(pool, slots[: len(sent.context)][sent.writer == pending.request])
        _fingerprint(state, event, slots, event.digests)
    else:
        _receive_recorded(state, sequence, pool, slots, Part(sent, _seen(event, len(sent.context))), event)
    last_copy = sequence.holding(pool).last_copy
    if last_copy and count(last_copy[1]) < min(len(slots), event.stop - event.at):
        state.results.short_receipts[event.seq] = count(last_copy[1])


def _what_was_sent(
    state: CheckerState, sequence: Sequence, size: int, pending: PendingTransfer | None, event: Event
) -> SlotProvenance | None:
    """For as many of the `size` reserved slots as the sender filled. None if the sender is not on record."""
    skipped = event.info.get("position", 0) - pending.position if pending else 0  # the receiver had these already
    if pending and pending.complete and 0 <= skipped < pending.size:
        # KV from a store remains its writer's.
        sent = pending.provenance() if event.info.get("stored") else state.adopt(pending, sequence.number)
        sent = sent.select(slice(skipped, skipped + size))
        if event.info.get("sliced"):  # the sender has no fingerprints of just the part that was taken
            sent.fingerprint[:] = NO_FINGERPRINT
        if _is_first_token(event):  # only which token arrived matters. A wrong prompt on prefill shows in the KV
            sent.context[:] = _requested_contexts(sequence, len(sent.context), event)
            sent.position[:] = event.at
        return sent
    if vouched := min(event.info.get("vouched", 0), size):
        # With --peer, the sender's collector has confirmed that exactly the requested KV was sent.
        sent = SlotProvenance.zeros(vouched)
        sent.context[:] = _requested_contexts(sequence, vouched, event)
        sent.writer[:] = sequence.number
        sent.position[:] = event.at + np.arange(vouched)
        sent.computed[:] = event.seq
        return sent
    return None


def _is_first_token(receipt: Event) -> bool:
    """Its receiver says whether it is the same token as the slot had before, which the fingerprints conceal."""
    return "unchanged" in receipt.info


def _seen(receipt: Event, size: int) -> Array:
    """The fingerprints of the first `size` reserved slots."""
    seen = np.full(size, NO_FINGERPRINT, np.uint64)
    seen[: len(receipt.digests)] = receipt.digests[:size]
    return seen


def _fingerprint(state: CheckerState, receipt: Event, slots: Array, digests: Array) -> None:
    if len(digests):
        fingerprints.fingerprint(state, replace(receipt, runs=to_runs(slots[: len(digests)]), digests=digests, step=0))


def _copy_in(
    state: CheckerState, sequence: Sequence, pool: ShadowPool, slots: Array, sent: SlotProvenance, event: Event
) -> None:
    filled = slots[: len(sent.context)]
    if "vouched" in event.info:
        pool.context_before_gap[filled] = UNKNOWN
    runs = event.runs if len(filled) == len(slots) else to_runs(filled)
    writes.copy_in(state, sequence, pool, pool.slots(runs), sent, event.seq)


def _receive_recorded(
    state: CheckerState, sequence: Sequence, pool: ShadowPool, slots: Array, arrived: Part, event: Event
) -> None:
    differs = arrived.differs
    filled = slots[: len(differs)]
    if event.info.get("unchanged") and differs.all() and (pool.context[filled] >= FIRST_DIGEST).all():
        return  # they hold what they held before, and not what was sent
    replaced = differs & (pool.fingerprint[filled] != arrived.seen) if differs.any() else differs
    _copy_in(state, sequence, pool, slots, arrived.sent, event)
    _fingerprint(state, event, slots, event.digests)
    _reject_other_heads(pool, filled[replaced], arrived.sent.context[replaced])


def _receive_gathered(state: CheckerState, sequence: Sequence, pool: ShadowPool, slots: Array, event: Event) -> None:
    parts = state.pending_transfers.parts.pop((event.request, event.pool), [])
    if len(parts) != event.info["parts"]:
        _receive_unrecorded(sequence, pool, slots, event)
    else:
        worst = worst_part(parts, _requested_contexts(sequence, len(slots), event))
        differs = worst.differs
        wrong = slots[: len(differs)][differs]
        worst.sent.fingerprint[~differs] = NO_FINGERPRINT
        _copy_in(state, sequence, pool, slots, worst.sent, event)
        _fingerprint(state, event, wrong, worst.seen[differs])
        _reject_other_heads(pool, wrong, worst.sent.context[differs])
        pool.fingerprint[wrong] = NO_FINGERPRINT  # it was of one part only
    _fingerprint(state, event, slots, event.digests)


def _reject_other_heads(pool: ShadowPool, slots: Array, sent_contexts: Array) -> None:
    """These slots got other bytes than were sent. If those are KV of the same text, they are other heads or layers."""
    mixed_up = slots[(pool.context[slots] == sent_contexts) & (sent_contexts >= FIRST_DIGEST)]
    pool.context[mixed_up] = CORRUPT
    pool.writer[mixed_up] = 0
    pool.taint[mixed_up] = 0


def _requested_contexts(sequence: Sequence, size: int, receipt: Event) -> Array:
    """What each of the `size` reserved slots should receive. The rest of the last page is UNKNOWN."""
    requested = min(receipt.stop - receipt.at, size)
    contexts = np.full(size, UNKNOWN, np.uint64)
    contexts[:requested] = sequence.contexts(receipt.at, receipt.at + requested)
    return contexts


def _receive_unrecorded(sequence: Sequence, pool: ShadowPool, slots: Array, event: Event) -> None:
    """With no sender on record, presume that the requested KV came, unless the last owner's bytes are still there.

    Unchanged bytes alone prove nothing: a repeated prompt can be written over its own old bytes.
    """
    old = pool.provenance(slots)
    expected = _requested_contexts(sequence, len(slots), event)
    seen = _seen(event, len(slots))
    unchanged = np.where(old.context == BLANK, seen == ALL_ZERO, (seen == old.fingerprint) & (seen != NO_FINGERPRINT))
    unfilled = unchanged & (old.context != UNKNOWN) & (old.context != expected) & (expected >= FIRST_DIGEST)
    if _is_first_token(event):  # two prompts may well have the same one
        unfilled[:] = False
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
