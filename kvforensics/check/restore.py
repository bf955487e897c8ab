"""Taking up where an earlier segment's checker left off, and what another collector says of a transfer."""

import numpy as np

from kvforensics.check import fingerprints
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import PRESUMED, BlockTableRow, ShadowPool, SlotProvenance
from kvforensics.check.results import CAUSES, RawGap, TaintOrigin
from kvforensics.check.sequences import FirstBadRead, Holding, LastRead
from kvforensics.check.state import CheckerState
from kvforensics.events import carried
from kvforensics.events.model import FIRST_DIGEST, MAX_POSITION, NO_FINGERPRINT, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, count, expand, single
from kvforensics.events.senders import SenderTree

NOT_WRITTEN = "what came just before could not be written, as the disk was full or failed"
_REMEMBERED_AT_ONCE = 1 << 14


def checkpoint(state: CheckerState, event: Event) -> None:
    state.results.since = min(state.results.since or event.time, event.time)
    if event.info.get("lost"):
        state.results.gaps.append(RawGap(NOT_WRITTEN, event.seq, 0, NO_RUNS))


def past(state: CheckerState, event: Event) -> None:
    """An earlier event, for a witness to point to. Those of one block count from 1."""
    state.past[max(event.stop, 1) :] = [event.seq]
    if event.at == Kind.DECODE:
        for pool in state.pools.values():
            pool.merged_steps.append(event.seq)


def origin(state: CheckerState, event: Event) -> None:
    reader, writer = _requests(state, event.numbers).tolist()
    state.carried_origins[event.stop] = state.origin_number(TaintOrigin(CAUSES[event.ref], reader, writer))


def _requests(state: CheckerState, numbers: Array) -> Array:
    if numbers.min(initial=0) < -1 or numbers.max(initial=0) > state.highest_request:
        raise IndexError("an unknown request")
    return numbers


def carry(state: CheckerState, event: Event) -> None:
    if event.pool:
        _carry_pool(state, state.pools[event.pool], event)
        return
    if event.stop > MAX_POSITION:
        raise IndexError("a position past the limit")
    sequence, info = state.sequences[event.request], event.info
    result, (sender, receiver) = sequence.result, _requests(state, event.numbers).tolist()
    result.carried, result.status, result.ended, result.sender = True, info["status"], event.time, sender
    result.in_gap, result.rejected = bool(info.get("in_gap")), state.past[event.ref]
    result.was_read = bool(info.get("was_read"))
    state.receivers[event.request], state.lengths[event.request] = receiver or event.request, event.stop
    if not info.get("kept"):
        result.length = event.stop
        del state.sequences[event.request]
        return
    sequence.known_since = state.past[event.at]
    sequence.set_contexts(event.stop, event.digests)
    if result.status != "open":
        state.retire(event.request)


def _carry_pool(state: CheckerState, pool: ShadowPool, event: Event) -> None:
    """After its columns."""
    pool.last_gap, pool.restored, pool.result.has_claims = state.past[event.at], event.seq, bool(event.ref)
    pool.note_write(event.step, pool.slots(event.runs))
    pool.has_taint, pool.has_nan = bool(pool.taint.any()), bool(pool.nan.any())
    pool.has_presumed, pool.has_fingerprints = bool((pool.how == PRESUMED).any()), bool(pool.fingerprint.any())
    pool.has_provenance = bool(pool.fault.any() or pool.hop_1.any())
    written = pool.context >= FIRST_DIGEST
    if written.any():
        pool.admit(single(int(written.argmax()), len(written) - int(written[::-1].argmax())))
    known = np.flatnonzero(written & (pool.fingerprint != NO_FINGERPRINT))
    for start in range(0, len(known), _REMEMBERED_AT_ONCE):
        fingerprints.remember(pool, known[start : start + _REMEMBERED_AT_ONCE])


def senders(state: CheckerState, event: Event) -> None:
    tree = SenderTree.from_event(event)
    _requests(state, tree.texts.request)
    if state.senders:
        state.senders.restore(tree)


def parcel(state: CheckerState, event: Event) -> None:
    """Its columns follow. A sender's own record of the same transfer comes first."""
    if event.stop > MAX_POSITION:
        raise IndexError("a position past the limit")
    info, state.unpacking = event.info, SlotProvenance.none(event.stop)
    if info["transfer"] not in state.pending_transfers.waiting:
        sent = PendingTransfer(
            event.request, info.get("position", 0), [state.unpacking], event.stop, state.past[event.at]
        )
        sent.complete, sent.receipts = bool(event.ref), info.get("receipts", 0)
        state.pending_transfers.keep(info["transfer"], sent)


def column(state: CheckerState, event: Event) -> None:
    name, holder = carried.COLUMNS[event.ref], state.pools[event.pool] if event.pool else state.unpacking
    if not hasattr(holder, name) or event.stop > len(target := getattr(holder, name)):
        raise IndexError("a column that fits nowhere")
    values = carried.run_length_values(event.numbers)
    if name in carried.REQUEST_COLUMNS:
        _requests(state, values)
    if name in carried.PAST_COLUMNS:
        target[: event.stop] = carried.run_length_decode(event.numbers, np.array(state.past)[values], event.stop)
    elif name == "taint":
        origins = np.array([each and state.carried_origins[each] for each in values.tolist()], np.int32)
        target[: event.stop] = carried.run_length_decode(event.numbers, origins, event.stop)
    else:
        target[: event.stop] = carried.column_values(event)


def holding(state: CheckerState, event: Event) -> None:
    pool, role, seq = state.pools[event.pool], carried.ROLES[event.ref], state.past[event.at]
    slots = pool.slots(event.runs)
    if role == "owns":
        slots.put(pool.owner, event.request)
        return
    held = state.claimant(event.request).holding(pool)
    if role == "read":
        _last_read(state, held, event)
    elif role == "wrote":
        held.last_write = seq, slots
    elif role == "copied":
        held.last_copy = seq, event.runs.copy()
    elif role == "state":
        held.state_length = event.stop
    elif role in carried.CLAIM_ROLES:
        setattr(held, "shared" if role == "shares" else role, slots.indices)
        pool.others[slots.indices] += 1
    else:
        held.history.append((role, seq, event.runs.copy()))


def _last_read(state: CheckerState, held: Holding, event: Event) -> None:
    info = event.info
    held.held, held.row = event.stop, info.get("row")
    held.last_read = LastRead(
        state.past[event.at], event.step, info["first"], info["stop"], bool(info.get("discarded"))
    )
    if "dirty_from" in info:
        held.dirt = FirstBadRead(info["dirty_from"], state.carried_origins[info["origin"]], event.step)
        state.dirty_step[event.request] = event.step


def row(state: CheckerState, event: Event) -> None:
    if (size := count(event.runs)) > 2 * MAX_POSITION:
        raise IndexError("a position past the limit")
    restored = state.pools[event.pool].rows[event.ref] = BlockTableRow()
    restored.occupant, restored.slots = event.request, expand(event.runs)
    restored.left_by = carried.run_length_decode(
        event.numbers, _requests(state, carried.run_length_values(event.numbers)), size
    )
