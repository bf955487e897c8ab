"""The one rule: each slot that a request reads holds KV computed for exactly its context."""

import numpy as np

from kvforensics.check import divergence, findings, taint
from kvforensics.check.pool import PRESUMED, UNFILLED, BlockTableRow, ShadowPool
from kvforensics.check.sequences import ALLOCATED, NO_CLAIM, NO_SLOT, FirstBadRead, Holding, LastRead, Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.model import BLANK, DISCARDED, FIRST_DIGEST, MAX_POSITION, UNKNOWN, Event
from kvforensics.events.runs import Array, grown


def table(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    sequence, entries = state.sequence(event.request), pool.slots(event.runs)
    holding = sequence.holding(pool)
    if event.ref:
        _occupy_row(state, holding, event.ref - 1)
    stop = event.at + entries.count
    quiet = holding.table[event.at : min(stop, pool.quiet_to[event.request])]
    if len(quiet) and len(changed := np.flatnonzero(quiet != entries.indices[: len(quiet)])):
        pool.quiet_to[event.request] = event.at + changed[0]
    if state.kernels:
        holding.table = grown(holding.table, max(stop, sequence.likely_length), NO_SLOT)
        state.kernels.expand(event.runs, holding.table[event.at : stop])
    else:
        holding.point(event.at, entries.indices)


def _occupy_row(state: CheckerState, holding: Holding, number: int) -> None:
    row = holding.pool.rows.setdefault(number, BlockTableRow())
    holding.row = number
    if row.occupant != holding.request and row.occupant in state.sequences:
        state.sequence(row.occupant).holding(holding.pool).leave(row)
    row.occupant = holding.request


def read(state: CheckerState, event: Event) -> None:
    pool, sequence = state.pools[event.pool], state.sequence(event.request)
    holding = sequence.holding(pool)
    if event.stop > MAX_POSITION:
        raise IndexError("a position past the limit")
    if event.stop <= event.at:
        return
    previous, holding.last_read = (
        holding.last_read,
        LastRead(event.seq, event.step, event.at, event.stop, event.ref == DISCARDED),
    )
    holding.table = grown(holding.table, event.stop, NO_SLOT)
    sequence.note_reads(event.at, event.stop)
    _judge(state, sequence, holding, previous.seq)
    if pool.has_nan:
        _check_tail(state, holding, event)


def judge_again(state: CheckerState, sequence: Sequence, holding: Holding, positions: Array) -> None:
    """Check some positions of the holding's last read, whose slots turn out to have held other bytes."""
    slots = holding.table[positions]
    expected = sequence.contexts(0, int(positions[-1]) + 1)[positions]
    right = (holding.pool.context[slots] == expected) & (expected >= FIRST_DIGEST)
    if dirt := _judge_closely(state, sequence, holding, positions, expected, right, holding.claims(slots)):
        taint.on_dirty_read(state, sequence, holding, min(dirt, holding.dirt or dirt), holding.last_read.seq)


def _judge(state: CheckerState, sequence: Sequence, holding: Holding, previous_read: int) -> None:
    """Check the holding's last read, but for the positions already known to be quiet."""
    pool, request, last = holding.pool, holding.request, holding.last_read
    quiet_from, quiet_to = int(pool.quiet_from[request]), int(pool.quiet_to[request])
    start = min(quiet_to, last.stop) if quiet_from <= last.first < quiet_to else last.first
    holding.dirt = None
    pool.quiet_from[request], pool.quiet_to[request] = last.first, last.stop
    slots, expected = holding.table[start : last.stop], sequence.contexts(start, last.stop)
    if not len(slots) or (state.kernels and _is_all_quiet(state, holding, start, slots, expected)):
        return
    right = pool.context[slots] == expected
    if expected.min() < FIRST_DIGEST or slots.min() == NO_SLOT:
        right &= (expected >= FIRST_DIGEST) & (slots != NO_SLOT)
    claims = holding.claims(slots)
    _check_hits(state, holding, slots, right)
    if pool.has_presumed and not last.discarded:
        state.unverified(request, start + np.flatnonzero(right & (pool.how[slots] == PRESUMED)))
    quiet = right & (claims != NO_CLAIM) & (pool.how[slots] != UNFILLED)
    if pool.has_taint:
        quiet &= pool.taint[slots] == 0
    if quiet.all():
        return
    loud = np.flatnonzero(~quiet)
    slots, expected, right, claims = slots[loud], expected[loud], right[loud], claims[loud]
    # After a gap, whole tables are unverified or unclaimed. Once that is noted, they need no look at each step.
    noted = _unverified(pool, slots, expected) & (not last.discarded)
    if noted.any() and sequence.contexts(0, 1)[0] >= FIRST_DIGEST:
        # A known stamp past the known tokens is judged by more than the slot itself.
        noted &= ~_past_known_tokens(pool, slots, expected)
    if sequence.known_since <= pool.last_gap:
        noted |= right & (claims == NO_CLAIM) & (pool.taint[slots] == 0)
    if noted.any():
        pool.watch(slots[noted & (slots != NO_SLOT)], request)
    if not noted.all():
        pool.quiet_to[request] = start + loud[~noted][0]
    dirt = _judge_closely(state, sequence, holding, start + loud, expected, right, claims)
    if dirt:
        taint.on_dirty_read(state, sequence, holding, dirt, previous_read)


def _is_all_quiet(state: CheckerState, holding: Holding, start: int, slots: Array, expected: Array) -> bool:
    assert state.kernels
    columns = holding.pool.columns()
    quiet, writers = state.kernels.other_writers(slots, expected, holding.shared[start:], holding.request, *columns)
    return bool(quiet) and not any(_crossings(state, holding.request, each) for each in set(writers[1:]))


def _crossings(state: CheckerState, reader: int, writer: int) -> list[str]:
    mine, theirs = state.results.requests[reader].info, state.results.requests[writer].info
    tenants = mine.get("tenant"), theirs.get("tenant")
    across_tenants = None not in tenants and tenants[0] != tenants[1]
    return ["cross-salt-hit"] * (mine.get("salt") != theirs.get("salt")) + ["cross-tenant-hit"] * across_tenants


def _unverified(pool: ShadowPool, slots: Array, expected: Array) -> Array:
    """Blank or corrupt bytes are wrong whatever the reader's tokens are."""
    held = pool.context[slots]
    unverified: Array = (slots == NO_SLOT) | (held == UNKNOWN) | ((expected < FIRST_DIGEST) & (held >= FIRST_DIGEST))
    return unverified


def _past_known_tokens(pool: ShadowPool, slots: Array, expected: Array) -> Array:
    past: Array = (slots != NO_SLOT) & (expected < FIRST_DIGEST) & (pool.context[slots] >= FIRST_DIGEST)
    return past


def _starts_from_cleared_state(holding: Holding, position: int, slot: int) -> bool:
    """A recurrent state is read at 0 before the request's first token, and again before its second."""
    pool = holding.pool
    cleared = slot != NO_SLOT and pool.context[slot] == BLANK and not pool.computed[slot]
    return bool(cleared and position == 0 and holding.state_length != 1)


def _judge_closely(
    state: CheckerState,
    sequence: Sequence,
    holding: Holding,
    positions: Array,
    expected: Array,
    right: Array,
    claims: Array,
) -> FirstBadRead | None:
    pool, request, seq = holding.pool, holding.request, holding.last_read.seq
    slots = holding.table[positions]
    unverified = _unverified(pool, slots, expected)
    past = _past_known_tokens(pool, slots, expected)
    if past.any() and len(known := divergence.known_prefix(sequence)):
        unverified[past] = ~divergence.cannot_be_right(state, known, pool, slots[slots != NO_SLOT], slots[past])
    if unverified.any() and not holding.last_read.discarded:
        state.unverified(request, positions[unverified])
    if sequence.claims_known(pool):
        dangling = slots[right & (claims == NO_CLAIM)]
        state.hazards_by("dangling-pointer", seq, pool.number, request, pool.writer[dangling], dangling)
    lucky = slots[right & (claims == ALLOCATED) & (pool.owner[slots] == request) & (pool.how[slots] == UNFILLED)]
    state.hazards_by("unfilled-page", seq, pool.number, request, pool.writer[lucky], lucky)
    dirty = np.where(right, pool.taint[slots] != 0, ~unverified)
    if pool.recurrent and _starts_from_cleared_state(holding, int(positions[0]), int(slots[0])):
        dirty[0] = False
    if not dirty.any():
        return None
    origin = findings.record(state, sequence, holding, positions[dirty], right[dirty], claims[dirty])
    return FirstBadRead(int(positions[dirty][0]), origin, holding.last_read.step)


def _check_hits(state: CheckerState, holding: Holding, slots: Array, right: Array) -> None:
    """Right KV that another tenant computed harms nobody, but its speed tells what that tenant sent."""
    pool = holding.pool
    writers = pool.writer[slots]
    [hits] = (right & (writers != holding.request)).nonzero()
    if not len(hits):
        return
    writers = writers[hits]
    for writer in {writers.item(0), *writers[1:][writers[1:] != writers[:-1]].tolist()}:
        for kind in _crossings(state, holding.request, writer):
            state.hazard(
                kind, holding.last_read.seq, pool.number, holding.request, writer, slots[hits[writers == writer]]
            )


def _check_tail(state: CheckerState, holding: Holding, event: Event) -> None:
    """A paged kernel loads the whole last page, and a NaN survives multiplication by a zero weight."""
    pool: ShadowPool = holding.pool
    last = int(holding.table[event.stop - 1])
    tail = np.arange(last + 1, last - last % pool.page + pool.page)
    if last != NO_SLOT and len(poisoned := tail[pool.nan[tail]]):
        state.hazard("nan-in-masked-tail", event.seq, pool.number, event.request, slots=poisoned)
