"""The one rule: each slot that a request reads holds KV computed for exactly its context."""

import numpy as np

from kvforensics.check import divergence, findings, taint
from kvforensics.check.bad_ranges import HAS_BAD_RANGES, BadRange, BadRanges
from kvforensics.check.pool import PRESUMED, UNFILLED, BlockTableRow, ShadowPool
from kvforensics.check.sequences import ALLOCATED, NO_CLAIM, NO_SLOT, FirstBadRead, Holding, LastRead, Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.model import BLANK, DISCARDED, FIRST_DIGEST, MAX_POSITION, UNKNOWN, Event
from kvforensics.events.runs import Array, grown


def table(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    sequence = state.sequence(event.request)
    entries = pool.slots(event.runs)
    holding = sequence.holding(pool)
    if event.ref:
        _occupy_row(state, holding, event.ref - 1)
    stop = event.at + entries.count
    checked = holding.table[event.at : min(stop, pool.checked_to[event.request])]
    if len(checked) and len(changed := np.flatnonzero(checked != entries.indices[: len(checked)])):
        pool.checked_to[event.request] = event.at + changed[0]
    if state.kernels:
        holding.table = grown(holding.table, max(stop, sequence.likely_length), NO_SLOT)
        state.kernels.expand(event.runs, holding.table[event.at : stop])
    else:
        holding.set_table(event.at, entries.indices)


def _occupy_row(state: CheckerState, holding: Holding, number: int) -> None:
    row = holding.pool.rows.setdefault(number, BlockTableRow())
    holding.row = number
    if row.occupant != holding.request and row.occupant in state.sequences:
        state.sequence(row.occupant).holding(holding.pool).leave_row(row)
    row.occupant = holding.request


def read(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    sequence = state.sequence(event.request)
    holding = sequence.holding(pool)
    if event.stop > MAX_POSITION:
        raise IndexError("a position past the limit")
    if event.stop <= event.at:
        return
    previous_read = holding.last_read.seq
    holding.last_read = LastRead(event.seq, event.step, event.at, event.stop, event.ref == DISCARDED)
    holding.table = grown(holding.table, event.stop, NO_SLOT)
    sequence.note_reads(event.at, event.stop)
    _check_last_read(state, sequence, holding, previous_read)
    if pool.has_nan:
        _check_page_tail(state, holding, event)


def check_again(state: CheckerState, sequence: Sequence, holding: Holding, positions: Array) -> None:
    """Check some positions of the holding's last read, whose slots turn out to have held other bytes."""
    slots = holding.table[positions]
    expected = sequence.contexts_at(positions)
    right = (holding.pool.context[slots] == expected) & (expected >= FIRST_DIGEST)
    if ranges := _check_suspects(state, sequence, holding, positions, expected, right, holding.claims(slots)):
        bad_read = FirstBadRead(ranges[0].start, ranges[0].origin, holding.last_read.step)
        earliest = min(bad_read, holding.first_bad_read or bad_read)
        taint.on_bad_read(state, sequence, holding, earliest, holding.last_read.seq)


def _check_last_read(state: CheckerState, sequence: Sequence, holding: Holding, previous_read: int) -> None:
    """Skips the positions that were checked at an earlier read, and notes which the next read can skip."""
    pool = holding.pool
    request = holding.request
    read = holding.last_read
    checked_from = int(pool.checked_from[request])
    checked_to = int(pool.checked_to[request])
    known = state.bad_ranges.get(request, {}).get(pool.number) if checked_from == HAS_BAD_RANGES else None
    if known:
        checked_from = known.checked_from
    start = min(checked_to, read.stop) if checked_from <= read.first < checked_to else read.first
    if known:
        start = _keep_unchanged(known, sequence, holding, start)
    holding.first_bad_read = None
    pool.checked_from[request] = read.first
    pool.checked_to[request] = read.stop
    known = _check_from(state, sequence, holding, start, known)
    if known is None:
        return
    state.bad_ranges.setdefault(request, {})[pool.number] = known
    if bad_read := findings.repeat(state, known, read.seq, read.step):
        known.checked_from = read.first
        known.last_read = read.seq
        pool.checked_from[request] = HAS_BAD_RANGES
        was_checked = pool.checked_to[request] == read.stop
        taint.on_bad_read(state, sequence, holding, bad_read, previous_read)
        if was_checked:
            _add_own_taint(known, sequence, holding, bad_read.origin)


def _add_own_taint(known: BadRanges, sequence: Sequence, holding: Holding, origin: int) -> None:
    """The read has tainted what its step wrote. If that is just the end of the table, it needs no second look."""
    pool = holding.pool
    start = int(pool.checked_to[holding.request])
    stop = holding.last_read.stop
    if known.ranges[-1].stop <= start < stop:
        slots = holding.table[start:stop]
        expected = sequence.contexts(start, stop)
        right = (pool.context[slots] == expected) & (expected >= FIRST_DIGEST) & (slots != NO_SLOT)
        if (right & (pool.taint[slots] == origin)).all():
            known.add(BadRange(start, stop, None, origin))
            pool.checked_to[holding.request] = stop


def _keep_unchanged(known: BadRanges, sequence: Sequence, holding: Holding, start: int) -> int:
    """Drop the ranges that must be checked again, and return where checking starts. `start` is the latest place."""
    read = holding.last_read
    known.keep_only(read.first, start)
    if not known.ranges:
        return start
    new_contexts = sequence.contexts(start, max(sequence.result.length, read.stop))
    # KV that is read past the known tokens is judged together with the wrong KV before it.
    past_known_tokens = start < read.stop and new_contexts[: read.stop - start].min() < FIRST_DIGEST
    if past_known_tokens:
        slots = holding.table[start : read.stop]
        past_known_tokens = _is_past_known_tokens(holding.pool, slots, new_contexts[: len(slots)]).any()
    if read.discarded or past_known_tokens or known.depends_on_tokens(start, new_contexts):
        start = known.ranges[0].start
        known.keep_only(read.first, start)
    return start


def _check_from(
    state: CheckerState, sequence: Sequence, holding: Holding, start: int, known: BadRanges | None
) -> BadRanges | None:
    """Check the last read from `start` on. Returns `known` with what it adds; None if nothing is amiss."""
    pool = holding.pool
    request = holding.request
    read = holding.last_read
    slots = holding.table[start : read.stop]
    expected = sequence.contexts(start, read.stop)
    if not len(slots) or (state.kernels and _passes_compiled_check(state, holding, start, slots, expected)):
        return known

    right = pool.context[slots] == expected
    if expected.min() < FIRST_DIGEST or slots.min() == NO_SLOT:
        right &= (expected >= FIRST_DIGEST) & (slots != NO_SLOT)
    claims = holding.claims(slots)
    _check_prefix_hits(state, holding, slots, right)
    if pool.has_presumed and not read.discarded:
        state.mark_unverified(request, start + np.flatnonzero(right & (pool.write_kind[slots] == PRESUMED)), read.seq)
    held = right & (claims != NO_CLAIM) & (pool.write_kind[slots] != UNFILLED)
    passed = held & (pool.taint[slots] == 0) if pool.has_taint else held
    if passed.all():
        return known

    # Suspects are noted once, and skipped until their slots change. A claim prompts that for KV that is rightly held.
    if not held.all():
        watched = ~held & (slots != NO_SLOT)
        _watch(sequence, pool, slots[watched], expected[watched], claims[watched])
    suspects = np.flatnonzero(~passed)
    positions = start + suspects
    slots = slots[suspects]
    expected = expected[suspects]
    right = right[suspects]
    if read.discarded or pool.recurrent:
        pool.checked_to[request] = positions[0]
    elif (past := _is_past_known_tokens(pool, slots, expected)).any() and sequence.contexts(0, 1)[0] >= FIRST_DIGEST:
        pool.checked_to[request] = positions[past][0]  # it is judged by more than its own slot
    ranges = _check_suspects(state, sequence, holding, positions, expected, right, claims[suspects])
    if not (ranges or right.any()):
        return known
    known = known or BadRanges()
    for bad in ranges:
        known.add(bad)
    if not right.all():
        later = slots[(pool.position[slots] > positions) & (pool.context[slots] >= FIRST_DIGEST) & (slots != NO_SLOT)]
        contexts = pool.context[later]
        known.note_later_kv(pool.position[later], contexts, sequence.contexts_at(pool.position[later]) == contexts)
    return known


def _watch(sequence: Sequence, pool: ShadowPool, slots: Array, expected: Array, claims: Array) -> None:
    request = sequence.number
    is_first = pool.watcher[slots] == 0
    pool.watch(slots, request)
    # After a gap the sweep restores a few slots of every request at a time. Its own right KV needs no second look.
    harmless = (pool.context_before_gap[slots] == expected) & (expected >= FIRST_DIGEST) & (pool.taint[slots] == 0)
    harmless &= (pool.writer[slots] == request) & (is_first | pool.restore_is_harmless[slots])
    harmless &= (claims == NO_CLAIM) & (not sequence.claims_known(pool))
    pool.restore_is_harmless[slots] = True
    pool.restore_is_harmless[slots[~harmless]] = False  # a table may have a slot twice


def _passes_compiled_check(state: CheckerState, holding: Holding, start: int, slots: Array, expected: Array) -> bool:
    assert state.kernels
    columns = holding.pool.kernel_columns()
    passed, writers = state.kernels.check_read(slots, expected, holding.shared[start:], holding.request, *columns)
    return bool(passed) and not any(_hit_hazards(state, holding.request, writer) for writer in set(writers[1:]))


def _is_unverifiable(pool: ShadowPool, slots: Array, expected: Array) -> Array:
    """Where the slot, its KV or the reader's tokens are unknown. Blank or corrupt bytes are wrong for any tokens."""
    contexts = pool.context[slots]
    tokens_unknown = (expected < FIRST_DIGEST) & (contexts >= FIRST_DIGEST)
    unverifiable: Array = (slots == NO_SLOT) | (contexts == UNKNOWN) | tokens_unknown
    return unverifiable


def _is_past_known_tokens(pool: ShadowPool, slots: Array, expected: Array) -> Array:
    past: Array = (slots != NO_SLOT) & (expected < FIRST_DIGEST) & (pool.context[slots] >= FIRST_DIGEST)
    return past


def _starts_from_cleared_state(holding: Holding, position: int, slot: int) -> bool:
    """A recurrent state is read at 0 before the request's first token, and again before its second."""
    pool = holding.pool
    cleared = slot != NO_SLOT and pool.context[slot] == BLANK and not pool.computed[slot]
    return bool(cleared and position == 0 and holding.state_length != 1)


def _check_suspects(
    state: CheckerState,
    sequence: Sequence,
    holding: Holding,
    positions: Array,
    expected: Array,
    right: Array,
    claims: Array,
) -> list[BadRange]:
    """Sort positions into unverified ones, hazards and findings."""
    pool = holding.pool
    request = holding.request
    read = holding.last_read
    if pool.shard:  # another rank's position is read through that rank's table; taint reaches all ranks' KV
        judged = pool.shard.holds(positions) | (right & (pool.taint[holding.table[positions]] != 0))
        positions, expected, right, claims = (column[judged] for column in (positions, expected, right, claims))
    slots = holding.table[positions]
    unverified = _is_unverifiable(pool, slots, expected)
    past = _is_past_known_tokens(pool, slots, expected)
    if past.any() and len(known := divergence.known_prefix(sequence)):
        unverified[past] = ~divergence.cannot_be_right(state, known, pool, slots[slots != NO_SLOT], slots[past])
    if unverified.any() and not read.discarded:
        state.mark_unverified(request, positions[unverified], read.seq)

    if sequence.claims_known(pool):
        dangling = slots[right & (claims == NO_CLAIM)]
        state.hazards_by("dangling-pointer", read.seq, pool.number, request, pool.writer[dangling], dangling)
    owned = (claims == ALLOCATED) & (pool.owner[slots] == request)
    right_by_luck = slots[right & owned & (pool.write_kind[slots] == UNFILLED)]
    state.hazards_by("unfilled-page", read.seq, pool.number, request, pool.writer[right_by_luck], right_by_luck)

    bad = np.where(right, pool.taint[slots] != 0, ~unverified)
    if pool.recurrent and _starts_from_cleared_state(holding, int(positions[0]), int(slots[0])):
        bad[0] = False
    if not bad.any():
        return []
    return findings.record(state, sequence, holding, positions[bad], right[bad], claims[bad])


def _check_prefix_hits(state: CheckerState, holding: Holding, slots: Array, right: Array) -> None:
    """Right KV that another tenant computed gives a right answer, but its speed reveals what that tenant sent."""
    pool = holding.pool
    reader = holding.request
    writers = pool.writer[slots]
    [hits] = (right & (writers != reader)).nonzero()
    if not len(hits):
        return
    writers = writers[hits]
    for writer in {writers.item(0), *writers[1:][writers[1:] != writers[:-1]].tolist()}:
        for kind in _hit_hazards(state, reader, writer):
            hit = slots[hits[writers == writer]]
            state.hazard(kind, holding.last_read.seq, pool.number, reader, writer, hit, pool.context.item(hit[0]))


def _hit_hazards(state: CheckerState, reader: int, writer: int) -> list[str]:
    reader_labels = state.results.requests[reader].info
    writer_labels = state.results.requests[writer].info
    if "run" in writer_labels:  # regained KV, which the reader itself may have computed again in the gap
        return []
    kinds = []
    if reader_labels.get("salt") != writer_labels.get("salt"):
        kinds.append("cross-salt-hit")
    tenants = reader_labels.get("tenant"), writer_labels.get("tenant")
    if None not in tenants and tenants[0] != tenants[1]:
        kinds.append("cross-tenant-hit")
    return kinds


def _check_page_tail(state: CheckerState, holding: Holding, event: Event) -> None:
    """A paged kernel loads the whole last page, and a NaN survives multiplication by a zero weight."""
    pool = holding.pool
    last = int(holding.table[event.stop - 1])
    tail = np.arange(last + 1, last - last % pool.page + pool.page)
    if last != NO_SLOT and len(with_nan := tail[pool.nan[tail]]):
        state.hazard("nan-in-masked-tail", event.seq, pool.number, event.request, slots=with_nan)
