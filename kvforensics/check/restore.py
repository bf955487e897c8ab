"""Handlers for the events of a checkpoint. Another collector's transfers and regained KV come as such events too."""

import numpy as np

from kvforensics.check import fingerprints
from kvforensics.check.causes import CAUSES_BY_CODE
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import CLAIMS_LOST, PRESUMED, UNCLEAR, BlockTableRow, ShadowPool, SlotProvenance
from kvforensics.check.results import RawGap, TaintOrigin
from kvforensics.check.sequences import FirstBadRead, Holding, LastRead
from kvforensics.check.state import CheckerState
from kvforensics.events import carried
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import FIRST_DIGEST, MAX_POSITION, NO_FINGERPRINT, UNKNOWN, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, count, expand, single
from kvforensics.events.senders import SenderTree

_SLOTS_PER_BATCH = 1 << 14


def checkpoint(state: CheckerState, event: Event) -> None:
    state.results.checkpoints[event.seq] = event.time
    state.results.since = min(state.results.since or event.time, event.time)
    if event.info.get("lost"):
        state.results.gaps.append(RawGap(GapReason.NOT_WRITTEN.message(), event.seq, 0, NO_RUNS))


def past(state: CheckerState, event: Event) -> None:
    """An earlier event, for a witness to point to. The index in `stop` starts again at 1 with each group of them."""
    state.past[max(event.stop, 1) :] = [event.seq]
    if event.at == Kind.DECODE:
        for pool in state.pools.values():
            pool.merged_steps.append(event.seq)


def origin(state: CheckerState, event: Event) -> None:
    reader, writer = _known_requests(state, event.numbers).tolist()
    if event.ref not in CAUSES_BY_CODE:
        raise IndexError("an unknown cause")
    state.carried_origins[event.stop] = state.origin_number(TaintOrigin(CAUSES_BY_CODE[event.ref].name, reader, writer))


def _known_requests(state: CheckerState, numbers: Array) -> Array:
    if numbers.min(initial=0) < -1 or numbers.max(initial=0) > state.highest_request:
        raise IndexError("an unknown request")
    return numbers


def carry(state: CheckerState, event: Event) -> None:
    """A CARRIED event has the scalar state of one pool or one request."""
    if event.pool:
        _carry_pool(state, state.pools[event.pool], event)
        return
    if event.stop > MAX_POSITION:
        raise IndexError("a position past the limit")
    sequence = state.sequences[event.request]
    info = event.info
    result = sequence.result
    sender, receiver = _known_requests(state, event.numbers).tolist()
    result.carried = True
    result.status = info["status"]
    result.ended = event.time
    result.sender = sender
    result.in_gap = bool(info.get("in_gap"))
    result.rejected = state.past[event.ref]
    result.was_read = bool(info.get("was_read"))
    result.sent_taint = bool(info.get("sent_taint"))
    result.unwatched = bool(info.get("unwatched"))
    state.receivers[event.request] = receiver or event.request
    state.lengths[event.request] = event.stop
    if not info.get("kept"):
        result.length = event.stop
        del state.sequences[event.request]
        return
    sequence.known_since = state.past[event.at]
    sequence.set_contexts(event.stop, event.digests)
    if result.status != "open":
        state.retire(event.request)


def _carry_pool(state: CheckerState, pool: ShadowPool, event: Event) -> None:
    """This event follows the pool's columns."""
    pool.last_gap = state.past[event.at]
    pool.restored = event.seq
    pool.result.has_claims = bool(event.ref)
    pool.note_write(event.step, pool.slots(event.runs))
    pool.has_taint = bool(pool.taint.any())
    pool.has_nan = bool(pool.nan.any())
    pool.has_presumed = bool((pool.write_kind == PRESUMED).any())
    pool.has_fingerprints = bool(pool.fingerprint.any())
    pool.has_routes = bool(pool.fault.any() or pool.hop_1.any())
    written = pool.context >= FIRST_DIGEST
    if written.any():
        pool.check_bounds(single(int(written.argmax()), len(written) - int(written[::-1].argmax())))
    known = np.flatnonzero(written & (pool.fingerprint != NO_FINGERPRINT))
    for start in range(0, len(known), _SLOTS_PER_BATCH):
        fingerprints.remember_writes(pool, known[start : start + _SLOTS_PER_BATCH])


def senders(state: CheckerState, event: Event) -> None:
    tree = SenderTree.from_event(event)
    _known_requests(state, tree.texts.request)
    if state.senders:
        state.senders.restore(tree)


def pending_transfer(state: CheckerState, event: Event) -> None:
    """Its columns follow. The sender's own record of the same transfer takes precedence."""
    if event.stop > MAX_POSITION:
        raise IndexError("a position past the limit")
    info = event.info
    state.restoring_transfer = SlotProvenance.zeros(event.stop)
    if info["transfer"] not in state.pending_transfers.waiting:
        sent = PendingTransfer(
            event.request, info.get("position", 0), [state.restoring_transfer], event.stop, state.past[event.at]
        )
        sent.complete = bool(event.ref)
        sent.receipts = info.get("receipts", 0)
        state.pending_transfers.keep(info["transfer"], sent)


def column(state: CheckerState, event: Event) -> None:
    name = carried.COLUMNS[event.ref]
    if event.pool:
        target: Array | None = state.pools[event.pool].stored_column(name)
    else:
        target = getattr(state.restoring_transfer, name, None)
    if target is None or event.stop > len(target):
        raise IndexError("a column that fits nowhere")
    values = carried.run_length_values(event.numbers)
    if name in carried.REQUEST_COLUMNS:
        _known_requests(state, values)
    if name in carried.PAST_COLUMNS:
        target[: event.stop] = carried.run_length_decode(event.numbers, np.array(state.past)[values], event.stop)
    elif name == "taint":
        origins = np.array([state.carried_origins[taint] if taint else 0 for taint in values.tolist()], np.int32)
        target[: event.stop] = carried.run_length_decode(event.numbers, origins, event.stop)
    else:
        target[: event.stop] = carried.column_values(event)


def holding(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    role = carried.ROLES[event.ref]
    seq = state.past[event.at]
    slots = pool.slots(event.runs)
    if role == "owns":
        slots.put(pool.owner, event.request)
        return
    if role == "repeated":
        _mark_repeated(state, event)
        return
    restored = state.sequence_for_claims(event.request).holding(pool)
    if role == "read":
        _last_read(state, restored, event)
    elif role == "wrote":
        restored.last_write = seq, slots
    elif role == "copied":
        restored.last_copy = seq, event.runs.copy()
    elif role == "state":
        restored.state_length = event.stop
    elif role in carried.CLAIM_ROLES:
        setattr(restored, "shared" if role == "shares" else role, slots.indices)
        pool.other_claims[slots.indices] += 1
    else:
        restored.history.append((role, seq, event.runs.copy()))


def _mark_repeated(state: CheckerState, event: Event) -> None:
    """The request's wrong reads of the pool so far are in the previous segment too."""
    state.flush_decodes()
    for finding in state.results.findings.values():
        if finding.reader == event.request and finding.pool == event.pool:
            finding.repeated_steps = finding.steps


def _last_read(state: CheckerState, restored: Holding, event: Event) -> None:
    info = event.info
    restored.claim_count = event.stop
    restored.row = info.get("row")
    restored.last_read = LastRead(
        state.past[event.at], event.step, info["first"], info["stop"], bool(info.get("discarded"))
    )
    if "dirty_from" in info:
        restored.first_bad_read = FirstBadRead(info["dirty_from"], state.carried_origins[info["origin"]], event.step)
        state.last_bad_step[event.request] = event.step


def row(state: CheckerState, event: Event) -> None:
    size = count(event.runs)
    if size > 2 * MAX_POSITION:
        raise IndexError("a position past the limit")
    left_by = _known_requests(state, carried.run_length_values(event.numbers))
    restored = BlockTableRow()
    restored.occupant = event.request
    restored.slots = expand(event.runs)
    restored.left_by = carried.run_length_decode(event.numbers, left_by, size)
    state.pools[event.pool].rows[event.ref] = restored


def regained(state: CheckerState, event: Event) -> None:
    """The slots' latest fingerprints equal those of KV that the request computed in an earlier recording."""
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs).indices
    if len(event.digests) != len(slots) or event.digests.min(initial=FIRST_DIGEST) < FIRST_DIGEST:
        raise ValueError("regained slots without their context ids")
    if event.request not in state.results.requests or event.at + len(slots) > MAX_POSITION:
        raise IndexError("an unknown request, or a position past the limit")
    [unknown] = (pool.context[slots] == UNKNOWN).nonzero()
    slots = slots[unknown]
    provenance = SlotProvenance.zeros(len(slots))
    provenance.context[:] = event.digests[unknown]
    provenance.writer[:] = event.request
    provenance.position[:] = event.at + unknown
    provenance.computed[:] = event.seq
    provenance.taint[:] = state.carried_origins[event.ref] if event.ref else 0
    provenance.fingerprint[:] = pool.fingerprint[slots]
    pool.set_provenance(slots, provenance)
    # A slot that was allocated in this recording is still unfilled, and holds what its earlier owner left.
    pool.write_kind[slots[pool.marks[slots] & CLAIMS_LOST != 0]] = UNCLEAR
    fingerprints.remember_writes(pool, slots[provenance.fingerprint != NO_FINGERPRINT])
