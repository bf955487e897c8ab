"""All that a checker needs to go on, as events. Requests that nothing points to any more are left behind."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kvforensics.check import past
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.results import CAUSES, FOREIGN, TaintOrigin
from kvforensics.check.sequences import NO_SLOT, Holding, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events import carried
from kvforensics.events.model import UNKNOWN, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, to_runs

WITHOUT_STAMPS = "--keep is too small to carry the pools' stamps from one segment to the next"
_RECENT = 16  # ended requests, parcels and abandoned transfers; more follow while they fit in a share of the pools
_SHARE = 8


class CheckerCheckpoint(NamedTuple):
    events: list[Event]
    former: Array  # the number that each request had


def take(state: CheckerState, moments: Array, now: float, with_stamps: bool = True) -> CheckerCheckpoint:
    """The state is spent afterwards. `moments` has a row for each event that it was fed."""
    state.settle()
    abandoned = dict(list(state.pending_transfers.abandoned.items())[-4 * _RECENT :])
    _forget_the_ended(state, {each.request for each in (*abandoned.values(), *state.transfers.values())})
    if not with_stamps:
        if state.senders:
            for sequence in state.sequences.values():
                state.senders.add(sequence)
        state.sequences = {number: each for number, each in state.sequences.items() if each.result.status == "open"}
    body = [*_body(state, abandoned)] if with_stamps else []
    body += [replace(each) for each in state.transfers.values() if each.request in state.sequences]
    for event in body:
        event.time = now
    body = [*origin_events(state.origins, body), *body]

    wanted = np.zeros(len(state.results.requests) + 1, np.bool_)
    wanted[[*state.sequences, *(each.result.sender for each in state.sequences.values())]] = True
    for event in body:
        wanted[event.request] = True
        if (named := carried.requests_in(event)) is not None:
            wanted[named.clip(0)] = True
    doubtful = {each.reader for each in state.results.findings.values()}
    for finding in state.results.findings.values():
        if finding.kind == FOREIGN and finding.writer:
            state.results.requests[finding.writer].was_read = True
    facts = [_facts(state, number + 1, doubtful, with_stamps) for number in np.flatnonzero(wanted[1:]).tolist()]
    earlier = past.recall([*facts, *body], moments, set(state.pools))
    # Those that only did something that a witness may name.
    bystanders = {each.request for each in earlier if each.request and not wanted[each.request]}
    facts += [replace(_facts(state, number, doubtful, with_stamps), ref=0) for number in sorted(bystanders)]

    former = np.array(sorted(each.request for each in facts), np.int64)
    numbers = np.zeros(len(wanted), np.int64)
    numbers[former] = np.arange(len(former)) + 1
    arrivals = [_arrival(state, number) for number in former.tolist()]
    events = [*_sources(state, now), *_pools(state, now, with_stamps), *arrivals, *earlier, *facts, *body]
    if state.senders:
        events.append(state.senders.for_checkpoint(state.sequences.values(), former).to_event())
    for event in events:
        carried.renumber(event, numbers)
    if not with_stamps:
        events.append(Event(Kind.GAP, time=now, info={"why": WITHOUT_STAMPS}))
    return CheckerCheckpoint(events, former)


def _room(state: CheckerState) -> int:
    return sum(pool.size for pool in state.pools.values()) // _SHARE


def _forget_the_ended(state: CheckerState, needed: set[int]) -> None:
    """All but the latest, and those that something may still happen to."""
    room, ended = _room(state), [each for each in state.sequences.values() if each.result.status != "open"]
    ended.sort(key=lambda each: (each.result.ended, each.number), reverse=True)
    for index, sequence in enumerate(ended):
        room -= max(sequence.result.length, 64)
        holds = any(holding.held > 0 for holding in sequence.holdings.values())
        if room < 0 and index >= _RECENT * len(state.pools) and not holds and sequence.number not in needed:
            state.forget(sequence.number)


def _sources(state: CheckerState, now: float) -> Iterator[Event]:
    """Those still running, and those that closed to say that their engine goes unrecorded."""
    with_pools = {pool.source for pool in state.results.pools.values()}
    for source, info in state.results.sources.items():
        gaps, closed = state.standing_gaps.get(source, {}), source in state.closed_sources
        gaps = {why: lasting for why, lasting in gaps.items() if source not in with_pools or (lasting and not closed)}
        if gaps or not closed:
            yield Event(Kind.SOURCE, source=source, info=info)
            for why, lasting in gaps.items():
                yield Event(Kind.GAP, time=now, source=source, info={"why": why, "lasting": lasting})
            if closed:
                yield Event(Kind.CLOSE, source=source)


def _pools(state: CheckerState, now: float, with_stamps: bool) -> Iterator[Event]:
    for number, pool in state.pools.items():
        info = pool.result.info | {"warm": not with_stamps}
        yield Event(Kind.POOL, pool=number, time=now, source=pool.source, info=info)


def _arrival(state: CheckerState, number: int) -> Event:
    result = state.results.requests[number]
    source = 0 if result.source in state.closed_sources else result.source
    return Event(Kind.REQUEST, number, stop=result.prompt_length, time=result.arrived, source=source, info=result.info)


def _facts(state: CheckerState, number: int, doubtful: set[int], with_stamps: bool) -> Event:
    """A request with something wrong or unverified behind it cannot come out clean."""
    result, sequence = state.results.requests[number], state.sequences.get(number)
    in_gap = result.in_gap or number in doubtful or len(result.unverified) > 0 or not with_stamps
    event = Event(Kind.CARRIED, number, stop=result.length, ref=result.rejected, time=result.ended)
    event.at = sequence.known_since if sequence and with_stamps else 0
    event.numbers = np.array([result.sender, state.receivers[number]], np.int64)
    event.info = {"status": result.status, "in_gap": in_gap, "kept": sequence is not None}
    if result.was_read:
        event.info["was_read"] = True
    return event


def _body(state: CheckerState, abandoned: dict[str, Event]) -> Iterator[Event]:
    for pool in state.pools.values():
        for event in _pool(pool):
            event.source = pool.source
            yield event
    for sequence in state.sequences.values():
        for event in _sequence(state, sequence):
            event.source = 0 if sequence.result.source in state.closed_sources else sequence.result.source
            yield event
    room, chosen = _room(state), []
    for index, (transfer, parcel) in enumerate(reversed(state.pending_transfers.waiting.items())):
        room -= parcel.size
        under_way = state.results.requests[parcel.request].status == "open" or transfer in abandoned
        if room >= 0 or index < _RECENT or under_way:
            chosen.append((transfer, parcel))
    for transfer, parcel in reversed(chosen):
        yield from parcel_events(transfer, parcel)
    # Last, as a reader of several captures turns to the sender's at these.
    for start in abandoned.values():
        if start.pool in state.pools:
            yield replace(start, info=start.info | {"abandoned": True})


def _pool(pool: ShadowPool) -> Iterator[Event]:
    for name in carried.COLUMNS:
        values = getattr(pool, name)[: pool.size]
        if name == "shelved":
            values = np.where(pool.context[: pool.size] == UNKNOWN, values, np.uint64(UNKNOWN))
        if values.any():
            yield carried.column_event(name, values, pool.number)
    written = [each.runs if isinstance(each, Slots) else to_runs(each) for each in pool.step_writes]
    yield Event(
        Kind.CARRIED,
        pool=pool.number,
        at=pool.last_gap,
        step=pool.step,
        ref=int(pool.result.has_claims),
        runs=np.concatenate([NO_RUNS, *written]),
    )
    yield from _owners(pool)
    room = max(pool.size // _SHARE, 1 << 12)
    for number, row in sorted(pool.rows.items(), key=lambda pair: -pair[1].occupant):
        length = int(np.flatnonzero(row.slots != NO_SLOT).max(initial=-1)) + 1 if room > 0 else 0
        runs = to_runs(row.slots[:length])
        room -= len(runs)
        numbers = carried.run_length_encode(row.left_by[:length])
        yield Event(Kind.ROW, row.occupant, pool.number, ref=number, runs=runs, numbers=numbers)


def _owners(pool: ShadowPool) -> Iterator[Event]:
    stretches = carried.run_length_encode(pool.owner).view("<i4").reshape(-1, 2)
    stops, owners = stretches[:, 0].cumsum(dtype=np.int64), stretches[:, 1]
    order = np.argsort(owners, kind="stable")
    runs = np.column_stack([stops - stretches[:, 0], stops])[order]
    requests, firsts = np.unique(owners[order], return_index=True)
    for request, its in zip(requests.tolist(), np.split(runs, firsts[1:]), strict=True):
        if request:
            yield Event(Kind.HOLDING, request, pool.number, ref=carried.ROLES.index("owns"), runs=its)


def _sequence(state: CheckerState, sequence: Sequence) -> Iterator[Event]:
    if length := sequence.result.length:
        yield Event(Kind.TOKENS, sequence.number, digests=sequence.contexts(0, length))
    for holding in sequence.holdings.values():
        if holding.pool.number in state.pools:
            yield from _holding(holding)


def _holding(holding: Holding) -> Iterator[Event]:
    def fact(role: str, seq: int, runs: Array, **fields: Any) -> Event:
        place = holding.request, holding.pool.number
        return Event(Kind.HOLDING, *place, at=seq, ref=carried.ROLES.index(role), runs=runs, **fields)

    for start, stop in to_runs(np.flatnonzero(holding.table != NO_SLOT)).tolist():
        yield Event(Kind.TABLE, holding.request, holding.pool.number, start, runs=to_runs(holding.table[start:stop]))
    read, dirt = holding.last_read, holding.dirt
    info = {"first": read.first, "stop": read.stop, "discarded": read.discarded, "row": holding.row}
    if dirt and dirt.step == read.step:
        info |= {"dirty_from": dirt.position, "origin": dirt.origin}
    yield fact("read", read.seq, NO_RUNS, stop=max(holding.held, 0), step=read.step, info=info)
    if holding.last_write and not read.step:  # with steps, the pool knows what the last one wrote
        yield fact("wrote", holding.last_write[0], holding.last_write[1].runs)
    if holding.last_copy:
        yield fact("copied", *holding.last_copy)
    if holding.state_length:
        yield fact("state", 0, NO_RUNS, stop=holding.state_length)
    for role, slots in (("shares", holding.shared), ("displaced", holding.displaced)):
        if len(slots):
            yield fact(role, 0, to_runs(slots))
    yield from (fact(*entry) for entry in holding.history)


def parcel_events(transfer: str, parcel: PendingTransfer) -> Iterator[Event]:
    info = {"transfer": transfer, "position": parcel.position, "receipts": parcel.receipts}
    yield Event(Kind.PARCEL, parcel.request, at=parcel.sent, stop=parcel.size, ref=int(parcel.complete), info=info)
    yield from map(carried.column_event, SlotProvenance._fields, parcel.stamps())


def origin_events(origins: list[TaintOrigin], events: list[Event]) -> Iterator[Event]:
    """For the taints that the events name."""
    named = [np.array([each.info["origin"] for each in events if "origin" in each.info], np.int64)]
    named += [
        carried.run_length_values(each.numbers)
        for each in events
        if each.kind == Kind.COLUMN and carried.COLUMNS[each.ref] == "taint"
    ]
    for number in filter(None, np.unique(np.concatenate(named)).tolist()):
        cause, *parties = origins[number - 1]
        yield Event(Kind.ORIGIN, stop=number, ref=CAUSES.index(cause), numbers=np.array(parties, np.int64))
