"""Compiled loops for the cases in which nothing is wrong. Where one returns false or 0, the general code takes over.

Importing this takes a moment, and compiling it the first time some seconds, so only long captures do.
Indices come from untrusted captures: runs must have passed `ShadowPool.check_bounds`, and the rest are checked here.
"""

from typing import Any

import numpy as np
from numba.core import event

from kvforensics.check.page_summaries import (
    add,
    count_equal,
    gather,
    get,
    next_other,
    prefetch_run,
    prefetch_summaries,
    put,
    put_one,
    replace,
    scatter,
    span,
)
from kvforensics.check.pool import BY_OWNER, PRESUMED, RIGHT_COPY, UNFILLED
from kvforensics.check.slot_columns import (
    ALLOCATED,
    COMPUTED,
    COPIED_FOR,
    FINGERPRINTED,
    MARKS,
    OTHER_CLAIMS,
    OWNER,
    POSITION,
    RELEASED,
    RELEASED_BY,
    REPLACED,
    TAINT,
    WRITE_KIND,
    WRITER,
    SlotColumns,
)
from kvforensics.compiling import compiled
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

# What `fingerprint` returns, unless it is 0.
UNCHANGED = 1
FIRST_SEEN = 2

# Beside a signed number, an unsigned one would become a float.
_START = np.uint64(0)
_NEXT = np.uint64(1)
_NO_BITS = np.uint64(0)
_STRIDE = np.uint64(12)
_FIRST_DIGEST = np.uint64(FIRST_DIGEST)
# Numba would compile a function anew for each plain integer that it is called with.
_ZERO, _ONE = np.arange(2)
_UNFILLED, _BY_OWNER, _RIGHT_COPY, _PRESUMED = np.array([UNFILLED, BY_OWNER, RIGHT_COPY, PRESUMED])

_compiling = event.TimingListener()
event.register("numba:compiler_lock", _compiling)


def compiling_seconds() -> float:
    """So far, including the time to load what was compiled before."""
    return float(_compiling.duration) if _compiling.done else 0.0


@compiled()
def _size(runs: Array) -> int:
    slots = 0
    for index in range(len(runs)):
        slots += max(runs[index, 1] - runs[index, 0], 0)
    return slots


@compiled()
def _gather_digests(column: Array, runs: Array, values: Array) -> None:
    done = _START
    for index in range(len(runs)):
        prefetch_run(column, runs, index)
        for slot in span(runs[index, 0], runs[index, 1]):
            values[done] = column[slot]
            done += _NEXT


@compiled()
def _scatter_digests(column: Array, runs: Array, values: Array) -> None:
    done = _START
    for index in range(len(runs)):
        prefetch_run(column, runs, index)
        for slot in span(runs[index, 0], runs[index, 1]):
            column[slot] = values[done]
            done += _NEXT


@compiled()
def _clear(column: Array, runs: Array) -> None:
    for index in range(len(runs)):
        prefetch_run(column, runs, index)
        for slot in span(runs[index, 0], runs[index, 1]):
            column[slot] = 0


@compiled()
def _has_contexts(pool: SlotColumns, runs: Array, expected: Array) -> bool:
    """Whether the slots hold just these contexts, and all are known."""
    differences = _NO_BITS
    unknown = 0
    done = _START
    for index in range(len(runs)):
        prefetch_run(pool.context, runs, index)
        for slot in span(runs[index, 0], runs[index, 1]):
            differences |= pool.context[slot] ^ expected[done]
            unknown += pool.context[slot] < _FIRST_DIGEST
            done += _NEXT
    return not differences and not unknown


@compiled()
def _is_unfilled_own(pool: SlotColumns, runs: Array, request: int) -> bool:
    size = _size(runs)
    return (
        count_equal(pool, OWNER, runs, request) == size
        and count_equal(pool, OTHER_CLAIMS, runs, _ZERO) == size
        and count_equal(pool, WRITE_KIND, runs, _UNFILLED) == size
    )


@compiled()
def expand(runs: Array, values: Array) -> None:
    done = _START
    for index in range(len(runs) if _size(runs) == len(values) else 0):
        for slot in range(runs[index, 0], runs[index, 1]):
            values[done] = slot
            done += _NEXT


# Claims


@compiled()
def alloc(runs: Array, request: int, seq: int, pool: SlotColumns) -> int:
    """Allocate slots that nobody holds, and return how many they are; or 0 if any is held or listed twice."""
    prefetch_summaries(pool, runs)
    size = _size(runs)
    if not request or count_equal(pool, OTHER_CLAIMS, runs, _ZERO) != size:
        return 0
    claimed = replace(pool, OWNER, runs, _ZERO, request)
    if claimed < len(runs):
        put(pool, OWNER, runs[:claimed], _ZERO)
        return 0
    put(pool, OTHER_CLAIMS, runs, _ZERO)  # so that it has summaries
    put(pool, ALLOCATED, runs, seq)
    put(pool, MARKS, runs, _ZERO)
    put(pool, WRITE_KIND, runs, _UNFILLED)
    return size


@compiled()
def grow(runs: Array, requests: Array, seq: int, claim_counts: Array, pool: SlotColumns) -> bool:
    """As `alloc`, with a request for each run."""
    for request in requests:
        if not 0 < request < len(claim_counts):
            return False
    if not 0 < len(requests) == len(runs) or not alloc(runs, requests[0], seq, pool):
        return False
    for index in range(len(runs)):
        size = runs[index, 1] - runs[index, 0]
        if size == 1:
            put_one(pool, OWNER, runs[index, 0], requests[index])
        else:
            put(pool, OWNER, runs[index : index + 1], requests[index])
        claim_counts[requests[index]] += size
    return True


@compiled()
def release(runs: Array, request: int, seq: int, other_runs: Array, pool: SlotColumns) -> tuple[int, int]:
    """Release the runs that are wholly the request's own, and put the others in `other_runs`.

    Returns how many slots it released, and how many runs it left.
    """
    prefetch_summaries(pool, runs)
    released = 0
    left = 0
    index = 0
    while index < len(runs):
        own = runs[index : index + replace(pool, OWNER, runs[index:], request, _ZERO)]
        if len(own):
            put(pool, RELEASED, own, seq)
            put(pool, RELEASED_BY, own, request)
            released += _size(own)
            index += len(own)
        if index < len(runs):
            other_runs[left, 0] = runs[index, 0]
            other_runs[left, 1] = runs[index, 1]
            left += 1
            index += 1
    return released, left


@compiled()
def share(runs: Array, request: int, scratch: Array, pool: SlotColumns) -> int:
    """Claim slots for a request that has no claim on any, and return how many; or 0 if one is listed twice."""
    distinct = 0
    for index in range(len(runs)):
        for slot in span(runs[index, 0], runs[index, 1]):
            distinct += scratch[slot] == 0
            scratch[slot] = 1
    _clear(scratch, runs)
    if distinct != _size(runs) or count_equal(pool, OWNER, runs, request):
        return 0
    add(pool, OTHER_CLAIMS, runs, _ONE)
    return distinct


@compiled()
def unshare(runs: Array, shared: Array, request: int, seq: int, pool: SlotColumns) -> bool:
    """Release just what the request shares, in the order of its hit."""
    if _size(runs) != len(shared):
        return False
    differing = 0
    done = _START
    for index in range(len(runs)):
        for slot in range(runs[index, 0], runs[index, 1]):
            differing += shared[done] != slot
            done += _NEXT
    if not differing:
        add(pool, OTHER_CLAIMS, runs, -_ONE)
        put(pool, RELEASED, runs, seq)
        put(pool, RELEASED_BY, runs, request)
    return not differing


# Writes and copies


@compiled()
def write(
    runs: Array,
    request: int,
    at: int,
    seq: int,
    contexts: Array,
    pool: SlotColumns,
    has_taint: bool,
    has_fingerprints: bool,
) -> bool:
    """Record a write to unfilled slots that the request alone holds."""
    if _size(runs) != len(contexts) or not _is_unfilled_own(pool, runs, request):
        return False
    _scatter_digests(pool.context, runs, contexts)
    put(pool, POSITION, runs, at)
    put(pool, WRITE_KIND, runs, _BY_OWNER)
    put(pool, WRITER, runs, request)
    put(pool, COMPUTED, runs, seq)
    if has_taint:
        put(pool, TAINT, runs, _ZERO)
    if has_fingerprints:
        _clear(pool.fingerprint, runs)
    return True


@compiled()
def gather_provenance(
    runs: Array, provenance: Any, at: int, pool: SlotColumns, has_taint: bool, has_fingerprints: bool
) -> None:
    """Put the slots' provenance in the arrays of a `SlotProvenance`, from `at` on."""
    context, writer, position, computed, taint, fingerprint = provenance
    stop = at + _size(runs)
    if stop > len(context):
        raise IndexError("a run of slots ends before it starts")
    _gather_digests(pool.context, runs, context[at:stop])
    gather(pool, WRITER, runs, writer[at:stop])
    gather(pool, POSITION, runs, position[at:stop])
    gather(pool, COMPUTED, runs, computed[at:stop])
    if has_taint:
        gather(pool, TAINT, runs, taint[at:stop])
    else:
        taint[at:stop] = 0
    if has_fingerprints:
        _gather_digests(pool.fingerprint, runs, fingerprint[at:stop])
    else:
        fingerprint[at:stop] = 0


@compiled()
def was_any_copied(runs: Array, pool: SlotColumns) -> bool:
    return count_equal(pool, COPIED_FOR, runs, _ZERO) != _size(runs)


@compiled()
def copy_in(
    runs: Array,
    request: int,
    seq: int,
    contexts: Array,
    incoming: Any,
    pool: SlotColumns,
    has_taint: bool,
    has_fingerprints: bool,
) -> bool:
    """Record a copy that brings a stretch of the request's own untainted KV to unfilled slots that it alone holds."""
    context, writer, position, computed, taint, fingerprint = incoming
    size = len(context)
    first = np.int64(position[0])
    if _size(runs) != size or first < 0 or first + size > len(contexts):
        return False
    expected = contexts[first : first + size]
    wrong = 0
    for offset in range(size):
        wrong += (context[offset] != expected[offset]) | (context[offset] < _FIRST_DIGEST)
    for offset in range(size):
        wrong += (position[offset] != first + offset) | (taint[offset] != 0)
    if wrong or not _is_unfilled_own(pool, runs, request):
        return False
    _scatter_digests(pool.context, runs, context)
    scatter(pool, WRITER, runs, writer)
    scatter(pool, COMPUTED, runs, computed)
    put(pool, POSITION, runs, first)
    put(pool, WRITE_KIND, runs, _RIGHT_COPY)
    put(pool, REPLACED, runs, seq)
    put(pool, COPIED_FOR, runs, request)
    if has_taint:
        put(pool, TAINT, runs, _ZERO)
    if has_fingerprints:
        _scatter_digests(pool.fingerprint, runs, fingerprint)
    return True


@compiled()
def fingerprint(
    runs: Array,
    seen: Array,
    seq: int,
    low: int,
    high: int,
    recent: Any,
    recent_at: int,
    pool: SlotColumns,
    has_taint: bool,
) -> int:
    """Record fingerprints of known KV that are all unchanged, or all the first since their write.

    The latter writes are added to the arrays of `RecentWrites`. The runs may be unchecked: they must lie between
    `low` and `high`.
    """
    for index in range(len(runs)):
        if not low <= runs[index, 0] < runs[index, 1] <= high:
            return 0
    if _size(runs) != len(seen) or recent_at + len(seen) > len(recent[0]):
        return 0
    unknown = 0
    any_differ = _NO_BITS
    any_known = _NO_BITS
    done = _START
    for index in range(len(runs)):
        prefetch_run(pool.context, runs, index)
        prefetch_run(pool.fingerprint, runs, index)
        for slot in span(runs[index, 0], runs[index, 1]):
            unknown += pool.context[slot] < _FIRST_DIGEST
            any_differ |= pool.fingerprint[slot] ^ seen[done]
            any_known |= pool.fingerprint[slot]
            done += _NEXT
    if unknown or (any_differ and any_known):
        return 0
    prefetch_summaries(pool, runs)
    put(pool, FINGERPRINTED, runs, seq)
    if not any_differ:
        return UNCHANGED
    _scatter_digests(pool.fingerprint, runs, seen)
    gather_provenance(runs, recent, recent_at, pool, has_taint, np.bool_(True))  # type: ignore[arg-type]
    return FIRST_SEEN


# Reads


@compiled(forceinline=True)
def _continues(slots: Array, start: Any) -> bool:
    """Whether the next _STRIDE slots all continue a run. Tested together, they take a few vector instructions."""
    if start + _STRIDE > np.uint64(len(slots)):
        return False
    differences = 0
    for offset in range(_STRIDE):
        differences |= slots[start + offset] - slots[start + offset - _NEXT] - 1
    return not differences


@compiled(allocates=True)
def _runs_in(slots: Array, size: int) -> Array:
    """Empty if a slot is outside the pool."""
    runs = np.empty((len(slots), 2), np.int64)
    found = 0
    start = _START
    while start < np.uint64(len(slots)):
        stop = start + _NEXT
        while _continues(slots, stop):
            stop += _STRIDE
        while stop < np.uint64(len(slots)) and slots[stop] == slots[stop - _NEXT] + 1:
            stop += _NEXT
        if slots[start] < 0 or slots[stop - _NEXT] >= size:
            return runs[:0]
        runs[found, 0] = slots[start]
        runs[found, 1] = slots[stop - _NEXT] + 1
        found += 1
        start = stop
    return runs[:found]


@compiled(allocates=True)
def check_read(
    slots: Array,
    expected: Array,
    shared: Array,
    request: int,
    pool: SlotColumns,
    has_taint: bool,
    has_fingerprints: bool,
) -> Any:
    """Whether the request holds all these slots and reads them rightly. If so, also the request and their writers.

    `shared` has the slots of its prefix hit from the same position on.
    """
    writers = [request]
    size = len(slots)
    hit = min(len(shared), size)
    runs = _runs_in(slots, len(pool.context))
    if not len(runs) or len(expected) != size or not _has_contexts(pool, runs, expected):
        return False, writers
    if has_taint and count_equal(pool, TAINT, runs, _ZERO) != size:
        return False, writers
    if count_equal(pool, WRITE_KIND, runs, _UNFILLED) or count_equal(pool, WRITE_KIND, runs, _PRESUMED):
        return False, writers
    wrong = 0
    for offset in range(hit):
        wrong += shared[offset] != slots[offset]
    own_runs = _runs_in(slots[hit:], len(pool.context)) if hit else runs
    if wrong or count_equal(pool, OWNER, own_runs, request) != size - hit:
        return False, writers
    index = next_other(pool, WRITER, runs, _ZERO, request)
    while index < len(runs):
        for slot in range(runs[index, 0], runs[index, 1]):
            if get(pool, WRITER, slot) != writers[-1]:
                writers.append(get(pool, WRITER, slot))
        index = next_other(pool, WRITER, runs, index + 1, writers[-1])
    return True, writers


@compiled(boundscheck=True)
def decode(
    columns: Array,
    contexts: Array,
    tokens_ahead: int,
    step: int,
    seq: int,
    by_request: Any,
    pool: SlotColumns,
    has_taint: bool,
    has_fingerprints: bool,
) -> bool:
    """Apply a step in which each request adds a token to a table that is checked up to it."""
    checked_from, checked_to, lengths, last_bad_step, has_deferred = by_request
    for row in range(columns.shape[1]):
        request = columns[0, row]
        at = columns[1, row]
        first = columns[2, row]
        slot = columns[3, row]
        if not 0 <= slot < len(pool.context) or contexts[row] < _FIRST_DIGEST:
            return False
        if (
            get(pool, OWNER, slot) != request
            or get(pool, OTHER_CLAIMS, slot)
            or get(pool, WRITE_KIND, slot) != UNFILLED
        ):
            return False
        if checked_to[request] != at or checked_from[request] > first:
            return False
        if lengths[request] != at + tokens_ahead or last_bad_step[request] == step:
            return False
    for row in range(columns.shape[1]):
        request = columns[0, row]
        at = columns[1, row]
        first = columns[2, row]
        slot = columns[3, row]
        pool.context[slot] = contexts[row]
        put_one(pool, WRITER, slot, request)
        put_one(pool, POSITION, slot, at)
        put_one(pool, COMPUTED, slot, seq)
        put_one(pool, WRITE_KIND, slot, _BY_OWNER)
        has_deferred[request] = True
        checked_from[request] = first
        checked_to[request] = at + 1
        lengths[request] = at + 1
        if has_taint:
            put_one(pool, TAINT, slot, _ZERO)
        if has_fingerprints:
            pool.fingerprint[slot] = 0
    return True
