"""One compiled loop over a block of events, for requests with which nothing is wrong. See packed_requests.py.

Each event's effect on the pool is that of its loop in kernels.py. A function here that returns false has changed
nothing that the general code will not change in the same way, and leaves the event to it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kvforensics.check import kernels
from kvforensics.check.page_summaries import count_equal, get, put, span
from kvforensics.check.pool import FREED
from kvforensics.check.slot_columns import MARKS, OTHER_CLAIMS, OWNER, SlotColumns
from kvforensics.compiling import compiled
from kvforensics.events.model import DISCARDED, MAX_POSITION, TOKENS_REPEATED, Kind
from kvforensics.events.runs import Array

# Why the loop returned.
PAUSED = 0  # at the end of the block, or to have its limits checked or room made
REFUSED = 1  # the next event is left to the general code
PARTLY_APPLIED = 2  # the last event is a decode step, and the rows in `other_rows` are left to the general code

# Numba would compile a function anew for each other type of integer, and for each plain constant.
_signed: Callable[[Any], Any] = np.int64
_ZERO = _signed(0)
_FREED = _signed(FREED)
_SLOTS_BETWEEN_PAUSES = 1 << 24
_ROOM_FOR_AN_ANSWER = 128  # tokens, beside an eighth of the rest; a request that needs more is moved
_MAX_EXPECTED_PROMPT = 1 << 17
_REQUEST = int(Kind.REQUEST)
_TOKENS = int(Kind.TOKENS)
_END = int(Kind.END)
_ALLOC = int(Kind.ALLOC)
_GROW = int(Kind.GROW)
_SHARE = int(Kind.SHARE)
_RELEASE = int(Kind.RELEASE)
_FREE = int(Kind.FREE)
_WRITE = int(Kind.WRITE)
_TABLE = int(Kind.TABLE)
_READ = int(Kind.READ)
_DECODE = int(Kind.DECODE)
_FINGERPRINT = int(Kind.FINGERPRINT)
_COPY = int(Kind.COPY)
_CLAIM_KINDS = (_ALLOC, _GROW, _SHARE, _RELEASE, _FREE)
KINDS = (_REQUEST, _TOKENS, _END, *_CLAIM_KINDS, _WRITE, _TABLE, _READ, _DECODE, _FINGERPRINT, _COPY)

_helper = compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True)
_inlined = compiled(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)  # a call copies all its arrays


class BlockArrays(NamedTuple):
    """A block's events, and what the loop tells of them."""

    rows: Array
    bounds: Array  # of each event's runs (times two), numbers and digests
    runs: Array
    numbers: Array
    digests: Array
    before: int  # how many events come before the block
    lists_freed: bool  # whether to fill the next two
    freed_runs: Array  # what each RELEASE left with no holder
    freed_counts: Array  # by event, how many of those runs are its
    takes_row: Array  # by event: whether it is a TABLE that gives a row of the block table a new occupant
    other_rows: Array  # beside `digests`: the rows that were left of a decode step that is partly applied


class PoolArrays(NamedTuple):
    number: int
    source: int
    size: int
    columns: SlotColumns
    has_taint: bool
    has_fingerprints: bool
    has_watchers: bool
    has_open_transfers: bool
    takes_copies: bool  # whether a right copy from the other pool would change nothing but its slots
    holdings: Array  # of packed_requests.HOLDING, by request
    progress: Array  # one of packed_requests.POOL_PROGRESS
    occupants: Array  # by row of the engine's block table
    watcher: Array
    scratch: Array
    claim_counts: Array
    checked_from: Array
    checked_to: Array
    recent_writes: Any


class RequestArrays(NamedTuple):
    records: Array  # of packed_requests.RECORD
    lengths: Array
    last_bad_step: Array
    has_deferred: Array
    ring: Array
    ring_digests: Array  # the same memory
    changed: Array  # the requests whose records the loop has changed
    scratch: Array
    scratch_digests: Array


# `progress` is a record of packed_requests.PROGRESS.


@_helper
def _take(requests: RequestArrays, progress: Any, size: int) -> int:
    """Where `size` new entries of the ring start, or -1."""
    capacity = len(requests.ring)
    start = progress.ring_used
    if start % capacity + size > capacity:
        start += capacity - start % capacity
    if start + size > progress.ring_limit:
        return -1
    progress.ring_used = start + size
    return int(start % capacity)


@_helper
def _copy(source: Array, target: Array) -> None:
    for index in span(0, len(source)):
        target[index] = source[index]


@_inlined
def _new_room(record: Any, room: int, positions: int) -> int:
    needed: int = max(positions, min(record.prompt_length, _MAX_EXPECTED_PROMPT), room + room // 2)
    return needed + needed // 8 + _ROOM_FOR_AN_ANSWER


@_helper
def _make_room(requests: RequestArrays, progress: Any, record: Any, positions: int) -> bool:
    """Have its contexts reach this far."""
    if positions <= record.room:
        return True
    room = _new_room(record, record.room, positions)
    start = _take(requests, progress, room)
    if start < 0:
        return False
    _copy(requests.ring[record.contexts : record.contexts + record.length], requests.ring[start:])
    record.contexts = start
    record.room = room
    return True


@_helper
def _make_table_room(requests: RequestArrays, progress: Any, request: int, holding: Any, positions: int) -> bool:
    if positions <= holding.room:
        return True
    room = _new_room(requests.records[request], holding.room, positions)
    start = _take(requests, progress, room)
    if start < 0:
        return False
    _copy(requests.ring[holding.table : holding.table + holding.table_length], requests.ring[start:])
    holding.table = start
    holding.room = room
    return True


@_inlined
def _note_holding(record: Any, holding: Any, seq: int) -> None:
    if not holding.first_event:
        holding.first_event = seq
        record.holding_count += 1


@_helper
def _keep_runs(requests: RequestArrays, progress: Any, runs: Array) -> int:
    """Copy them to the ring, after their count. Returns where, or -1."""
    start = _take(requests, progress, 1 + 2 * len(runs))
    if start >= 0:
        requests.ring[start] = len(runs)
        for index in range(len(runs)):
            requests.ring[start + 1 + 2 * index] = runs[index, 0]
            requests.ring[start + 2 + 2 * index] = runs[index, 1]
    return start


@_inlined
def _is_packed(requests: RequestArrays, request: int) -> bool:
    """Whether its record is all there is to know of it."""
    if not 0 < request < min(len(requests.records), len(requests.has_deferred)):
        return False
    record = requests.records[request]
    return bool(record.is_packed and not requests.has_deferred[request])


@_inlined
def _note_change(requests: RequestArrays, progress: Any, request: int, seq: int) -> None:
    record = requests.records[request]
    record.last_event = seq
    if not record.is_changed:
        record.is_changed = True
        requests.changed[progress.changed] = request
        progress.changed += 1


@_helper
def _count_slots(pool: PoolArrays, progress: Any, runs: Array) -> int:
    """0 if any is outside the pool, or watched for a request that must be checked again when it changes."""
    touched = pool.progress[0]
    size = 0
    watchers = 0
    for index in range(len(runs)):
        start = runs[index, 0]
        stop = runs[index, 1]
        if not 0 <= start < stop <= pool.size:
            return 0
        touched.low = min(touched.low, start)
        touched.high = max(touched.high, stop)
        size += stop - start
        for slot in span(start, stop if pool.has_watchers else start):
            watchers |= pool.watcher[slot]
    progress.work += size
    return 0 if watchers else size


@_helper
def _tokens(requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, at: int, contexts: Array) -> bool:
    record = requests.records[request]
    # Replaced tokens undo the checks in all its pools, and this is only one of them.
    if at < record.length and record.holding_count > (pool.holdings[request].first_event != 0):
        return False
    if at > record.length or not _make_room(requests, progress, record, at + len(contexts)):
        return False
    _copy(contexts, requests.ring_digests[record.contexts + at :])
    record.length = at + len(contexts)
    requests.lengths[request] = record.length
    pool.checked_to[request] = min(pool.checked_to[request], at)
    return True


@_helper
def _share(
    requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, seq: int, runs: Array, size: int
) -> bool:
    holding = pool.holdings[request]
    if holding.share_event or holding.release_event:
        return False
    kept_runs = _keep_runs(requests, progress, runs)
    start = _take(requests, progress, size)
    if min(kept_runs, start) < 0 or not kernels.share(runs, request, pool.scratch, pool.columns):
        return False
    kernels.expand(runs, requests.ring[start : start + size])
    holding.shared = start
    holding.shared_count = size
    holding.share_event = seq
    holding.share_runs = kept_runs
    pool.claim_counts[request] += size
    return True


@_helper
def _split_runs(runs: Array, slots: int, parts: Array) -> tuple[Array, Array]:
    """The runs of the first so many slots, and those of the rest, both in `parts`."""
    count = 0
    in_first = 0
    for index in range(len(runs)):
        start = runs[index, 0]
        while start < runs[index, 1]:
            stop = min(runs[index, 1], start + slots) if slots > 0 else runs[index, 1]
            parts[count, 0] = start
            parts[count, 1] = stop
            count += 1
            in_first += slots > 0
            slots -= stop - start
            start = stop
    return parts[:in_first], parts[in_first:count]


@_helper
def _release(
    requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, seq: int, runs: Array, size: int
) -> bool:
    """Of its whole prefix hit, in order, and then of slots that it owns."""
    holding = pool.holdings[request]
    most_parts = len(runs) + 1
    if holding.release_event or pool.has_open_transfers or 4 * most_parts > len(requests.scratch):
        return False
    scratch = requests.scratch[: 4 * most_parts].reshape(-1, 2)
    hit, own = _split_runs(runs, holding.shared_count, scratch[:most_parts])
    kept_runs = _keep_runs(requests, progress, runs)
    if kept_runs < 0 or count_equal(pool.columns, OWNER, own, request) != size - holding.shared_count:
        return False
    _, listed_twice = kernels.release(own, request, seq, scratch[most_parts:], pool.columns)
    shared = requests.ring[holding.shared : holding.shared + holding.shared_count]
    if listed_twice or not kernels.unshare(hit, shared, request, seq, pool.columns):
        put(pool.columns, OWNER, own, request)
        return False
    holding.table_is_own = pool.checked_from[request] == 0 and pool.checked_to[request] == holding.table_length
    holding.shared_count = 0
    holding.release_event = seq
    holding.release_runs = kept_runs
    pool.claim_counts[request] -= size
    pool.checked_to[request] = 0
    return True


@_helper
def _list_freed(columns: SlotColumns, runs: Array, freed: Array) -> int:
    """Put the runs of the slots that nobody holds in `freed`, and return how many they are."""
    count = 0
    for index in range(len(runs)):
        run = runs[index : index + 1]
        start = runs[index, 0]
        stop = runs[index, 1]
        unshared = count_equal(columns, OTHER_CLAIMS, run, _ZERO)
        unowned = count_equal(columns, OWNER, run, _ZERO)
        if not unshared or not unowned:
            continue
        # Without a holder in the run, only its end is looked at.
        for slot in range(stop if unshared == unowned == stop - start else start, stop + 1):
            if slot == stop or get(columns, OWNER, slot) or get(columns, OTHER_CLAIMS, slot):
                if start < slot:
                    freed[count, 0] = start
                    freed[count, 1] = slot
                    count += 1
                start = slot + 1
    return count


@_helper
def _write(
    requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, seq: int, runs: Array, at: int, stop: int
) -> bool:
    record = requests.records[request]
    holding = pool.holdings[request]
    kept_runs = _keep_runs(requests, progress, runs)
    if kept_runs < 0 or stop > record.length:
        return False
    contexts = requests.ring_digests[record.contexts + at : record.contexts + stop]
    if not kernels.write(runs, request, at, seq, contexts, pool.columns, pool.has_taint, pool.has_fingerprints):
        return False
    holding.write_event = seq
    holding.write_runs = kept_runs
    return True


@_helper
def _table(
    requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, runs: Array, at: int, stop: int
) -> bool:
    holding = pool.holdings[request]
    if at > holding.table_length or not _make_table_room(requests, progress, request, holding, stop):
        return False
    table = requests.ring[holding.table : holding.table + stop]
    checked_to = pool.checked_to[request]
    position = at
    for index in range(len(runs) if at < checked_to else 0):
        for slot in range(runs[index, 0], runs[index, 1]):
            if position < checked_to and table[position] != slot:
                checked_to = position
            position += 1
    pool.checked_to[request] = checked_to
    kernels.expand(runs, table[at:])
    holding.table_length = max(holding.table_length, stop)
    holding.table_is_own = False
    return True


@_inlined
def _may_take_row(requests: RequestArrays, pool: PoolArrays, request: int, ref: int) -> bool:
    """What the last occupant left in the row is noted only after the loop, so the loop must not change its table."""
    if ref > len(pool.occupants) or (pool.holdings[request].row_ref and pool.holdings[request].row_ref != ref):
        return False
    occupant = pool.occupants[ref - 1]
    return bool(occupant == request or not _is_packed(requests, occupant) or requests.records[occupant].has_ended)


@_helper
def _free(columns: SlotColumns, runs: Array) -> bool:
    """Of slots with no mark, as any other may be freed twice."""
    for index in range(len(runs)):
        run = runs[index : index + 1]
        if count_equal(columns, MARKS, run, _ZERO) != runs[index, 1] - runs[index, 0]:
            put(columns, MARKS, runs[:index], _ZERO)
            return False
        put(columns, MARKS, run, _FREED)
    return True


@_inlined
def _extends_reads(record: Any, first: int) -> bool:
    """Whether all the positions that it has read are still one run, with a read from `first` on."""
    return bool(not record.reads or record.read_start <= first <= record.read_stop)


@_inlined
def _note_read(record: Any, holding: Any, seq: int, step: int, first: int, stop: int) -> None:
    if not record.reads:
        record.read_start = first
    record.read_stop = max(record.read_stop, stop)
    record.reads += 1
    holding.last_read_event = seq
    holding.last_read_step = step
    holding.last_read_first = first
    holding.last_read_stop = stop
    holding.last_read_discarded = False


@compiled(allocates=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _reads_rightly(
    slots: Array, expected: Array, shared: Array, request: int, records: Array, columns: SlotColumns, has_taint: bool
) -> bool:
    """And only KV of its own tenant and salt, as any other may be a hazard."""
    passed, writers = kernels.check_read(slots, expected, shared, request, columns, has_taint, has_taint)
    for writer in writers:
        passed &= 0 < writer < len(records) and records[writer].labels == records[request].labels
    return bool(passed)


@_helper
def _check(requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, first: int, stop: int) -> bool:
    """Whether a read of these positions would be right. If so, they are noted as checked."""
    record = requests.records[request]
    holding = pool.holdings[request]
    if not 0 <= first < stop <= min(record.length, holding.table_length, MAX_POSITION):
        return False
    checked_to = pool.checked_to[request]
    start = min(checked_to, stop) if pool.checked_from[request] <= first < checked_to else first
    progress.work += stop - start
    slots = requests.ring[holding.table + start : holding.table + stop]
    expected = requests.ring_digests[record.contexts + start : record.contexts + stop]
    shared = requests.ring[holding.shared + start : holding.shared + holding.shared_count]
    records = requests.records
    if start < stop and not _reads_rightly(slots, expected, shared, request, records, pool.columns, pool.has_taint):
        return False
    pool.checked_from[request] = first
    pool.checked_to[request] = stop
    return True


@_helper
def _read(requests: RequestArrays, pool: PoolArrays, progress: Any, request: int, seq: int, row: Any) -> bool:
    record = requests.records[request]
    holding = pool.holdings[request]
    first = _signed(row.at)
    stop = _signed(row.stop)
    if not _extends_reads(record, first) or not _check(requests, pool, progress, request, first, stop):
        return False
    _note_read(record, holding, seq, row.step, first, stop)
    holding.last_read_discarded = row.ref == DISCARDED
    return True


@_helper
def _sort_rows(requests: RequestArrays, pool: PoolArrays, progress: Any, columns: Array, other_rows: Array) -> int:
    """Mark a decode step's rows that are for the general code. Returns how many are not, or 0 to leave it all."""
    packed = 0
    for row in range(columns.shape[1]):
        request = columns[0, row]
        at = columns[1, row]
        first = columns[2, row]
        slot = columns[3, row]
        if not 0 <= slot < pool.size:
            return 0
        is_watched = pool.has_watchers and pool.watcher[slot] != 0  # only a request that is not packed watches
        other_rows[row] = is_watched or not _is_packed(requests, request)
        if not other_rows[row] and pool.checked_to[request] != at:  # as when its KV has just been copied here
            other_rows[row] = not _check(requests, pool, progress, request, first, at)
        if other_rows[row]:
            # Its write would come before the others' reads, so it must not concern them.
            if get(pool.columns, OWNER, slot) != request or get(pool.columns, OTHER_CLAIMS, slot):
                return 0
        else:
            record = requests.records[request]
            holding = pool.holdings[request]
            if record.has_ended or not 0 <= first <= at <= holding.table_length or not _extends_reads(record, first):
                return 0
            if at >= record.room and not _make_room(requests, progress, record, at + 1):
                return 0
            if at >= holding.room and not _make_table_room(requests, progress, request, holding, at + 1):
                return 0
            packed += 1
    return packed


@_helper
def _decode(requests: RequestArrays, pool: PoolArrays, progress: Any, block: BlockArrays, index: int) -> int:
    """Returns how many of its rows were applied."""
    event = block.rows[index]
    seq = block.before + index + 1
    size = _signed(event.stop)
    numbers = block.numbers[block.bounds[index, 1] : block.bounds[index + 1, 1]]
    all_contexts = block.digests[block.bounds[index, 2] : block.bounds[index + 1, 2]]
    if event.ref == TOKENS_REPEATED or not 0 < size <= len(requests.scratch) // 4:
        return 0
    if len(all_contexts) != size or len(numbers) % size or len(numbers) < 4 * size:
        return 0
    all_columns = numbers[: 4 * size].reshape(4, size)
    other_rows = block.other_rows[block.bounds[index, 2] :]
    packed = _sort_rows(requests, pool, progress, all_columns, other_rows)
    if not packed:
        return 0
    columns = requests.scratch[: 4 * packed].reshape(4, packed)
    contexts = requests.scratch_digests[:packed]
    done = 0
    for row in range(size):
        if not other_rows[row]:
            for column in range(4):
                columns[column, done] = all_columns[column, row]
            contexts[done] = all_contexts[row]
            done += 1
    by_request = pool.checked_from, pool.checked_to, requests.lengths, requests.last_bad_step, requests.has_deferred
    if not kernels.decode(
        columns, contexts, _ZERO, event.step, seq, by_request, pool.columns, pool.has_taint, pool.has_fingerprints
    ):
        return 0
    for row in range(packed):
        request = columns[0, row]
        at = columns[1, row]
        record = requests.records[request]
        holding = pool.holdings[request]
        requests.has_deferred[request] = False
        requests.ring_digests[record.contexts + at] = contexts[row]
        requests.ring[holding.table + at] = columns[3, row]
        _note_holding(record, holding, seq)
        record.length = at + 1
        holding.table_length = max(holding.table_length, at + 1)
        _note_read(record, holding, seq, event.step, columns[2, row], at + 1)
        _note_change(requests, progress, request, seq)
    return packed


@_helper
def _fingerprint(pool: PoolArrays, seq: int, runs: Array, seen: Array) -> bool:
    if not pool.has_fingerprints:
        return False
    progress = pool.progress[0]
    recent = pool.recent_writes
    outcome = kernels.fingerprint(
        runs, seen, seq, progress.low, progress.high, recent, progress.recent_writes, pool.columns, pool.has_taint
    )
    if outcome == kernels.FIRST_SEEN:
        progress.recent_writes += len(seen)
    if outcome:
        progress.fingerprints += len(seen)
    return outcome != 0


@_helper
def _copy_across(
    requests: RequestArrays,
    pool: PoolArrays,
    source: PoolArrays,
    progress: Any,
    block: BlockArrays,
    copied: Any,
    index: int,
) -> bool:
    """A right copy for a request, of KV that was computed in the other pool."""
    row = block.rows[index]
    seq = block.before + index + 1
    request = _signed(row.request)
    runs = block.runs[block.bounds[index, 0] // 2 : block.bounds[index + 1, 0] // 2]
    numbers = block.numbers[block.bounds[index, 1] : block.bounds[index + 1, 1]]
    is_described = block.bounds[index + 1, -1] > block.bounds[index, -1]
    if not pool.takes_copies or row.pool != pool.number or row.ref != source.number or row.ref == row.pool:
        return False
    if is_described or len(numbers) % 2 or not _is_packed(requests, request) or requests.records[request].has_ended:
        return False
    source_runs = numbers.reshape(-1, 2)
    size = _count_slots(pool, progress, runs)
    if not 0 < size <= len(copied[0]) or _count_slots(source, progress, source_runs) != size:
        return False
    kept_runs = _keep_runs(requests, progress, runs)
    if kept_runs < 0 or kernels.was_any_copied(source_runs, source.columns):
        return False
    record = requests.records[request]
    contexts = requests.ring_digests[record.contexts : record.contexts + record.length]
    incoming = (
        copied[0][:size],
        copied[1][:size],
        copied[2][:size],
        copied[3][:size],
        copied[4][:size],
        copied[5][:size],
    )
    kernels.gather_provenance(source_runs, incoming, _ZERO, source.columns, source.has_taint, source.has_fingerprints)
    if not kernels.copy_in(runs, request, seq, contexts, incoming, pool.columns, pool.has_taint, pool.has_fingerprints):
        return False
    holding = pool.holdings[request]
    holding.copy_event = seq
    holding.copy_runs = kept_runs
    _note_holding(record, holding, seq)
    _note_change(requests, progress, request, seq)
    return True


@_helper
def _on_slots(requests: RequestArrays, pool: PoolArrays, progress: Any, block: BlockArrays, index: int) -> bool:
    row = block.rows[index]
    seq = block.before + index + 1
    request = _signed(row.request)
    at = _signed(row.at)
    runs = block.runs[block.bounds[index, 0] // 2 : block.bounds[index + 1, 0] // 2]
    if row.kind == _FINGERPRINT:
        seen = block.digests[block.bounds[index, 2] : block.bounds[index + 1, 2]]
        return len(runs) > 0 and _fingerprint(pool, seq, runs, seen)
    size = _count_slots(pool, progress, runs)
    if size and row.kind == _FREE:
        return _free(pool.columns, runs)
    if not size or (request == 0) != (row.kind == _GROW):
        return False
    if row.kind == _WRITE:
        return _write(requests, pool, progress, request, seq, runs, at, at + size)
    if row.kind == _TABLE:
        ref = _signed(row.ref)  # its row of the engine's block table, from 1
        if ref and not _may_take_row(requests, pool, request, ref):
            return False
        if not _table(requests, pool, progress, request, runs, at, at + size):
            return False
        if ref:
            block.takes_row[index] = pool.occupants[ref - 1] != request
            pool.occupants[ref - 1] = request
            pool.holdings[request].row_ref = ref
        return True
    if row.kind == _RELEASE:
        if not block.lists_freed:
            return _release(requests, pool, progress, request, seq, runs, size)
        freed = block.freed_runs[progress.freed_runs :]
        if size > len(freed) or not _release(requests, pool, progress, request, seq, runs, size):
            return False
        block.freed_counts[index] = _list_freed(pool.columns, runs, freed)
        progress.freed_runs += block.freed_counts[index]
        return True
    if row.kind == _SHARE:
        return _share(requests, pool, progress, request, seq, runs, size)
    if row.kind == _GROW:
        owners = block.numbers[block.bounds[index, 1] : block.bounds[index + 1, 1]]
        return kernels.grow(runs, owners, seq, pool.claim_counts, pool.columns)
    claimed = kernels.alloc(runs, request, seq, pool.columns)
    pool.claim_counts[request] += claimed
    return claimed != 0


@_helper
def _apply(requests: RequestArrays, pool: PoolArrays, progress: Any, block: BlockArrays, index: int) -> bool:
    """Any event but a decode step or a copy."""
    row = block.rows[index]
    seq = block.before + index + 1
    request = _signed(row.request)
    if row.kind == _REQUEST:
        record = requests.records[request]
        if not record.can_be_packed:
            return False
        record.is_packed = True
        record.prompt_length = row.stop
        record.ring_start = progress.ring_used
        return True
    if request and not _is_packed(requests, request):
        return False
    record = requests.records[request]
    # An ended request may be forgotten at any later END.
    if record.has_ended and (row.kind != _RELEASE or (progress.last_ended and progress.last_ended != request)):
        return False
    if row.kind == _TOKENS:
        contexts = block.digests[block.bounds[index, 2] : block.bounds[index + 1, 2]]
        return request != 0 and _tokens(requests, pool, progress, request, _signed(row.at), contexts)
    if row.kind == _END:
        if request:
            record.has_ended = True
            progress.last_ended = request
        return bool(request)
    if row.pool != pool.number:
        return False
    if row.kind == _READ:
        applied = request != 0 and _read(requests, pool, progress, request, seq, row)
    else:
        applied = _on_slots(requests, pool, progress, block, index)
    if applied and request and row.kind != _FINGERPRINT and row.kind != _FREE:
        _note_holding(record, pool.holdings[request], seq)
    return applied


@compiled(nogil=True)  # the next block is being read meanwhile
def apply_events(
    requests: RequestArrays,
    pools: tuple[PoolArrays, PoolArrays],
    progress_array: Array,
    block: BlockArrays,
    copied: Any,
    start: int,
    pause_at: int,
) -> tuple[int, int]:
    """From event `start` on, until the ring is used up to `pause_at`. Returns the next event, and why it stopped.

    The two pools may be the same. `copied` has the arrays of a `SlotProvenance`, as room for what a copy carries.
    """
    progress = progress_array[0]
    for index in range(start, len(block.rows)):
        if index > start and (progress.work > _SLOTS_BETWEEN_PAUSES or progress.ring_used > pause_at):
            return index, PAUSED
        row = block.rows[index]
        pool = pools[1] if row.pool == pools[1].number else pools[0]
        if row.kind not in KINDS or row.source != pool.source:
            return index, REFUSED
        is_whole = True
        if row.kind == _DECODE:
            applied = _decode(requests, pool, progress, block, index) if row.pool == pool.number else 0
            if not applied:
                return index, REFUSED
            is_whole = applied == row.stop
        elif row.kind == _COPY:
            source = pools[1] if row.ref == pools[1].number else pools[0]
            if not _copy_across(requests, pool, source, progress, block, copied, index):
                return index, REFUSED
        elif not _apply(requests, pool, progress, block, index):
            return index, REFUSED
        elif row.request:
            _note_change(requests, progress, _signed(row.request), block.before + index + 1)
        progress.last_time = max(progress.last_time, row.time)
        if row.kind != _REQUEST:  # that may date from a gap
            progress.source_time = max(progress.source_time, row.time)
        if not is_whole:
            return index + 1, PARTLY_APPLIED
    return len(block.rows), PAUSED
