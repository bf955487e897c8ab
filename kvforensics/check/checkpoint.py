"""A checker's state as events, from which another can resume. Requests that nothing refers to are left out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kvforensics.check import past
from kvforensics.check.causes import CAUSES
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.results import FOREIGN, TaintOrigin
from kvforensics.check.sequences import NO_SLOT, Holding, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events import carried
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.model import UNKNOWN, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, to_runs

# This many ended requests and pending transfers are kept, and more while their slots fit in a fraction of the pools.
_RECENT = 16
_POOL_FRACTION = 8


class CheckerCheckpoint(NamedTuple):
    events: list[Event]
    old_numbers: Array  # the number that each of its requests had before


def take(state: CheckerState, event_rows: Array, now: float, with_slot_state: bool = True) -> CheckerCheckpoint:
    """The state cannot be used afterwards. `event_rows` has a `past.EVENT_ROW` for each event that it was fed.

    Without `with_slot_state`, the checkpoint is far smaller and ends in a gap: it leaves out what the slots hold, who
    holds them, and the requests' tokens and block tables.
    """
    state.flush_decodes()
    abandoned = dict(list(state.pending_transfers.abandoned.items())[-4 * _RECENT :])
    _forget_ended_requests(state, {start.request for start in (*abandoned.values(), *state.transfers.values())})
    if not with_slot_state:
        if state.senders:
            for sequence in state.sequences.values():
                state.senders.add(sequence)
        state.sequences = {number: kept for number, kept in state.sequences.items() if kept.result.status == "open"}
    body = [*_slot_state(state, abandoned)] if with_slot_state else []
    body += [replace(start) for start in state.transfers.values() if start.request in state.sequences]
    for event in body:
        event.time = now
    body = [*origin_events(state.origins, body), *body]

    wanted = np.zeros(len(state.results.requests) + 1, np.bool_)
    wanted[[*state.sequences, *(sequence.result.sender for sequence in state.sequences.values())]] = True
    for event in body:
        wanted[event.request] = True
        if (named := carried.requests_in(event)) is not None:
            wanted[named.clip(0)] = True
    with_findings = {finding.reader for finding in state.results.findings.values()}
    for finding in state.results.findings.values():
        if finding.kind == FOREIGN and finding.writer:
            state.results.requests[finding.writer].was_read = True
    outcomes = [
        _outcome(state, number + 1, with_findings, with_slot_state) for number in np.flatnonzero(wanted[1:]).tolist()
    ]
    earlier = past.replace_references([*outcomes, *body], event_rows, set(state.pools))
    # Requests that are needed only because a witness may name one of their events.
    bystanders = {event.request for event in earlier if event.request and not wanted[event.request]}
    outcomes += [
        replace(_outcome(state, number, with_findings, with_slot_state), ref=0) for number in sorted(bystanders)
    ]

    old_numbers = np.array(sorted(event.request for event in outcomes), np.int64)
    numbers = np.zeros(len(wanted), np.int64)
    numbers[old_numbers] = np.arange(len(old_numbers)) + 1
    arrivals = [_arrival(state, number) for number in old_numbers.tolist()]
    events = [
        *_sources(state, now),
        *_pool_declarations(state, now, with_slot_state),
        *arrivals,
        *earlier,
        *outcomes,
        *body,
    ]
    if state.senders:
        events.append(state.senders.for_checkpoint(state.sequences.values(), old_numbers).to_event())
    for event in events:
        carried.renumber(event, numbers)
    if not with_slot_state:
        events.append(Event(Kind.GAP, time=now, info=gap_info(GapReason.CHECKPOINT_TOO_SMALL.message())))
    return CheckerCheckpoint(events, old_numbers)


def _slot_budget(state: CheckerState) -> int:
    return sum(pool.size for pool in state.pools.values()) // _POOL_FRACTION


def _forget_ended_requests(state: CheckerState, needed: set[int]) -> None:
    """Keeps the latest, those that still hold slots, and those `needed`."""
    budget = _slot_budget(state)
    ended = [sequence for sequence in state.sequences.values() if sequence.result.status != "open"]
    ended.sort(key=lambda sequence: (sequence.result.ended, sequence.number), reverse=True)
    for index, sequence in enumerate(ended):
        budget -= max(sequence.result.length, 64)
        holds = any(holding.claim_count > 0 for holding in sequence.holdings.values())
        if budget < 0 and index >= _RECENT * len(state.pools) and not holds and sequence.number not in needed:
            state.forget(sequence.number)


def _sources(state: CheckerState, now: float) -> Iterator[Event]:
    """The sources that are still open, and those that closed after reporting that their engine cannot be recorded."""
    with_pools = {pool.source for pool in state.results.pools.values()}
    for source, info in state.results.sources.items():
        gaps = state.standing_gaps.get(source, {})
        closed = source in state.closed_sources
        gaps = {why: lasting for why, lasting in gaps.items() if source not in with_pools or (lasting and not closed)}
        if gaps or not closed:
            yield Event(Kind.SOURCE, source=source, info=info)
            for why, lasting in gaps.items():
                yield Event(Kind.GAP, time=now, source=source, info=gap_info(why, lasting=lasting))
            if closed:
                yield Event(Kind.CLOSE, source=source)


def _pool_declarations(state: CheckerState, now: float, with_slot_state: bool) -> Iterator[Event]:
    for number, pool in state.pools.items():
        info = pool.result.info | {"warm": not with_slot_state}
        yield Event(Kind.POOL, pool=number, time=now, source=pool.source, info=info)


def _arrival(state: CheckerState, number: int) -> Event:
    result = state.results.requests[number]
    source = 0 if result.source in state.closed_sources else result.source
    return Event(Kind.REQUEST, number, stop=result.prompt_length, time=result.arrived, source=source, info=result.info)


def _outcome(state: CheckerState, number: int, with_findings: set[int], with_slot_state: bool) -> Event:
    """A request that has had a wrong or unverified read must not be found clean after the checkpoint."""
    result = state.results.requests[number]
    sequence = state.sequences.get(number)
    in_gap = result.in_gap or number in with_findings or len(result.unverified) > 0 or not with_slot_state
    event = Event(Kind.CARRIED, number, stop=result.length, ref=result.rejected, time=result.ended)
    event.at = sequence.known_since if sequence and with_slot_state else 0
    event.numbers = np.array([result.sender, state.receivers[number]], np.int64)
    event.info = {"status": result.status, "in_gap": in_gap, "kept": sequence is not None}
    if result.was_read:
        event.info["was_read"] = True
    if result.sent_taint:
        event.info["sent_taint"] = True
    return event


def _slot_state(state: CheckerState, abandoned: dict[str, Event]) -> Iterator[Event]:
    """The pools' columns, each request's tokens, block table and claims, and the transfers under way."""
    for pool in state.pools.values():
        for event in _pool_state(pool):
            event.source = pool.source
            yield event
    for sequence in state.sequences.values():
        for event in _sequence(state, sequence):
            event.source = 0 if sequence.result.source in state.closed_sources else sequence.result.source
            yield event
    budget = _slot_budget(state)
    chosen = []
    for index, (transfer, pending) in enumerate(reversed(state.pending_transfers.waiting.items())):
        budget -= pending.size
        under_way = state.results.requests[pending.request].status == "open" or transfer in abandoned
        if budget >= 0 or index < _RECENT or under_way:
            chosen.append((transfer, pending))
    for transfer, pending in reversed(chosen):
        yield from transfer_events(transfer, pending)
    # These come last, as a reader of several captures switches to the sender's capture at them.
    for start in abandoned.values():
        if start.pool in state.pools:
            yield replace(start, info=start.info | {"abandoned": True})


def _pool_state(pool: ShadowPool) -> Iterator[Event]:
    for name in carried.COLUMNS:
        values = pool.stored_column(name)[: pool.size]
        if name == "shelved":  # `context_before_gap`, which matters only where the context is unknown
            values = np.where(pool.context[: pool.size] == UNKNOWN, values, np.uint64(UNKNOWN))
        if values.any():
            yield carried.column_event(name, values, pool.number)
    written = [slots.runs if isinstance(slots, Slots) else to_runs(slots) for slots in pool.step_writes]
    yield Event(
        Kind.CARRIED,
        pool=pool.number,
        at=pool.last_gap,
        step=pool.step,
        ref=int(pool.result.has_claims),
        runs=np.concatenate([NO_RUNS, *written]),
    )
    yield from _owners(pool)
    budget = max(pool.size // _POOL_FRACTION, 1 << 12)
    for number, row in sorted(pool.rows.items(), key=lambda pair: -pair[1].occupant):
        length = int(np.flatnonzero(row.slots != NO_SLOT).max(initial=-1)) + 1 if budget > 0 else 0
        runs = to_runs(row.slots[:length])
        budget -= len(runs)
        numbers = carried.run_length_encode(row.left_by[:length])
        yield Event(Kind.ROW, row.occupant, pool.number, ref=number, runs=runs, numbers=numbers)


def _owners(pool: ShadowPool) -> Iterator[Event]:
    stretches = carried.run_length_encode(pool.owner).view("<i4").reshape(-1, 2)
    stops = stretches[:, 0].cumsum(dtype=np.int64)
    owners = stretches[:, 1]
    order = np.argsort(owners, kind="stable")
    runs = np.column_stack([stops - stretches[:, 0], stops])[order]
    requests, firsts = np.unique(owners[order], return_index=True)
    for request, owned in zip(requests.tolist(), np.split(runs, firsts[1:]), strict=True):
        if request:
            yield Event(Kind.HOLDING, request, pool.number, ref=carried.ROLES.index("owns"), runs=owned)


def _sequence(state: CheckerState, sequence: Sequence) -> Iterator[Event]:
    if length := sequence.result.length:
        yield Event(Kind.TOKENS, sequence.number, digests=sequence.contexts(0, length))
    for holding in sequence.holdings.values():
        if holding.pool.number in state.pools:
            yield from _holding(holding)


def _holding(holding: Holding) -> Iterator[Event]:
    def holding_event(role: str, seq: int, runs: Array, **fields: Any) -> Event:
        place = holding.request, holding.pool.number
        return Event(Kind.HOLDING, *place, at=seq, ref=carried.ROLES.index(role), runs=runs, **fields)

    for start, stop in to_runs(np.flatnonzero(holding.table != NO_SLOT)).tolist():
        yield Event(Kind.TABLE, holding.request, holding.pool.number, start, runs=to_runs(holding.table[start:stop]))
    read = holding.last_read
    bad_read = holding.first_bad_read
    info = {"first": read.first, "stop": read.stop, "discarded": read.discarded, "row": holding.row}
    if bad_read and bad_read.step == read.step:
        info |= {"dirty_from": bad_read.position, "origin": bad_read.origin}
    yield holding_event("read", read.seq, NO_RUNS, stop=max(holding.claim_count, 0), step=read.step, info=info)
    if holding.last_write and not read.step:  # with steps, the pool knows what the last one wrote
        yield holding_event("wrote", holding.last_write[0], holding.last_write[1].runs)
    if holding.last_copy:
        yield holding_event("copied", *holding.last_copy)
    if holding.state_length:
        yield holding_event("state", 0, NO_RUNS, stop=holding.state_length)
    for role, slots in (("shares", holding.shared), ("displaced", holding.displaced)):
        if len(slots):
            yield holding_event(role, 0, to_runs(slots))
    yield from (holding_event(*entry) for entry in holding.history)


def transfer_events(transfer: str, pending: PendingTransfer) -> Iterator[Event]:
    info = {"transfer": transfer, "position": pending.position, "receipts": pending.receipts}
    yield Event(Kind.PARCEL, pending.request, at=pending.sent, stop=pending.size, ref=int(pending.complete), info=info)
    yield from map(carried.column_event, SlotProvenance._fields, pending.provenance())


def origin_events(origins: list[TaintOrigin], events: list[Event]) -> Iterator[Event]:
    """An ORIGIN event for each taint origin that the events refer to."""
    named = [np.array([event.info["origin"] for event in events if "origin" in event.info], np.int64)]
    named += [
        carried.run_length_values(event.numbers)
        for event in events
        if event.kind == Kind.COLUMN and carried.COLUMNS[event.ref] == "taint"
    ]
    for number in filter(None, np.unique(np.concatenate(named)).tolist()):
        cause, *requests = origins[number - 1]
        yield Event(Kind.ORIGIN, stop=number, ref=CAUSES[cause].code, numbers=np.array(requests, np.int64))
