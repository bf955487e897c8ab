"""Compiled loops for the cases in which nothing is wrong. What one declines, it leaves to the general code.

Importing this takes a moment, and compiling it the first time some seconds, so only long captures do.
Indices come from captures, and so from other people: runs must have passed `Pool.admit`, and the rest are checked.
"""

from typing import Any

import numpy as np

from kvforensics.check.compiling import compiled, span
from kvforensics.check.compiling import compiling_seconds as compiling_seconds
from kvforensics.check.pool import BY_OWNER, PRESUMED, RIGHT_COPY, UNFILLED
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

# Beside a signed number, an unsigned one would become a float.
_ZERO, _ONE, _FIRST_DIGEST = np.uint64(0), np.uint64(1), np.uint64(FIRST_DIGEST)


@compiled()
def _size(runs: Array) -> int:
    slots = 0
    for index in range(len(runs)):
        slots += runs[index, 1] - runs[index, 0]
    return slots


@compiled()
def _put(column: Array, runs: Array, value: int) -> None:
    for index in range(len(runs) if len(column) else 0):
        for slot in span(runs, index, column):
            column[slot] = value


@compiled()
def _add(column: Array, runs: Array, value: int) -> None:
    for index in range(len(runs)):
        for slot in span(runs, index, column):
            column[slot] += value


@compiled()
def _all_are(column: Array, runs: Array, value: int) -> bool:
    differences, wanted = column.dtype.type(0), column.dtype.type(value)
    for index in range(len(runs)):
        for slot in span(runs, index, column):
            differences = column.dtype.type(differences | (column[slot] ^ wanted))
    return not differences


@compiled()
def _is_unfilled_own(runs: Array, request: int, claims: Any) -> bool:
    owner, others, how = claims
    return _all_are(owner, runs, request) and _all_are(others, runs, 0) and _all_are(how, runs, UNFILLED)


@compiled()
def gather(column: Array, runs: Array) -> Array:
    values, done = np.empty(_size(runs), column.dtype), _ZERO
    for index in range(len(runs)):
        for slot in span(runs, index, column):
            values[done] = column[slot]
            done += _ONE
    return values


@compiled()
def scatter(column: Array, runs: Array, values: Array) -> None:
    done = _ZERO
    for index in range(len(runs) if len(column) and _size(runs) == len(values) else 0):
        for slot in span(runs, index, column):
            column[slot] = values[done]
            done += _ONE


@compiled()
def expand(runs: Array, values: Array) -> None:
    done = _ZERO
    for index in range(len(runs) if _size(runs) == len(values) else 0):
        for slot in range(runs[index, 0], runs[index, 1]):
            values[done] = slot
            done += _ONE


@compiled()
def alloc(runs: Array, request: int, seq: int, claims: Any, marks: Array, allocated: Array) -> int:
    """Allocate slots that nobody holds, and return how many they are; or 0 if any is held or listed twice."""
    (owner, others, how), claimed = claims, 0
    if not (_all_are(owner, runs, 0) and _all_are(others, runs, 0)):
        return 0
    for index in range(len(runs)):
        for slot in span(runs, index, owner):
            claimed += owner[slot] == 0
            owner[slot] = request
    if claimed != _size(runs):
        _put(owner, runs, 0)
        return 0
    _put(allocated, runs, seq)
    _put(marks, runs, 0)
    _put(how, runs, UNFILLED)
    return claimed


@compiled()
def release(runs: Array, request: int, seq: int, owner: Array, released: Array, by: Array) -> tuple[int, Array]:
    """Release the runs that are wholly the request's own. Returns how many slots that was, and the other runs."""
    own, other, owned = np.empty_like(runs), np.empty_like(runs), 0
    for index in range(len(runs)):
        foreign = 0
        for slot in span(runs, index, owner):
            foreign += owner[slot] != request
        if foreign:
            other[index - owned, 0], other[index - owned, 1] = runs[index, 0], runs[index, 1]
        else:
            own[owned, 0], own[owned, 1], owned = runs[index, 0], runs[index, 1], owned + 1
            for slot in range(np.uint64(runs[index, 0]), np.uint64(runs[index, 1])):
                owner[slot] = 0
    _put(released, own[:owned], seq)
    _put(by, own[:owned], request)
    return _size(own[:owned]), other[: len(runs) - owned]


@compiled()
def share(runs: Array, request: int, owner: Array, others: Array, scratch: Array) -> Array:
    """Claim slots for a request that has no claim on any, and return them; or nothing, if one is listed twice."""
    slots, distinct = np.empty(_size(runs), np.int64), 0
    for index in range(len(runs)):
        for slot in span(runs, index, owner):
            distinct += (scratch[slot] == 0) & (owner[slot] != request)
            scratch[slot] = 1
    _put(scratch, runs, 0)
    if distinct != len(slots):
        return slots[:0]
    _add(others, runs, 1)
    expand(runs, slots)
    return slots


@compiled()
def unshare(runs: Array, shared: Array, request: int, seq: int, others: Array, released: Array, by: Array) -> bool:
    """Release just what the request shares, in the order of its hit."""
    if _size(runs) != len(shared):
        return False
    differing, done = 0, _ZERO
    for index in range(len(runs)):
        for slot in range(runs[index, 0], runs[index, 1]):
            differing += shared[done] != slot
            done += _ONE
    if not differing:
        _add(others, runs, -1)
        _put(released, runs, seq)
        _put(by, runs, request)
    return not differing


@compiled()
def fill(runs: Array, request: int, at: int, seq: int, contexts: Array, claims: Any, stamps: Any) -> bool:
    """Stamp unfilled slots that the request alone holds."""
    how, (context, writer, position, computed, taint, fingerprint) = claims[2], stamps
    if not _is_unfilled_own(runs, request, claims):
        return False
    scatter(context, runs, contexts)
    for index in range(len(runs)):
        for slot in span(runs, index, position):
            position[slot] = at
            at += 1
    _put(how, runs, BY_OWNER)
    _put(writer, runs, request)
    _put(computed, runs, seq)
    _put(taint, runs, 0)
    _put(fingerprint, runs, 0)
    return True


@compiled()
def land(runs: Array, request: int, seq: int, contexts: Array, brought: Any, claims: Any, arrivals: Any) -> bool:
    """Mark a copy as right if it brings a stretch of the request's own KV to unfilled slots that it alone holds."""
    how, (context, position), (landed, copied_for) = claims[2], brought, arrivals
    size, first = len(context), position[0]
    if _size(runs) != size or first < 0 or first + size > len(contexts):
        return False
    expected, wrong = contexts[first : first + size], 0
    for offset in range(size):
        wrong += (context[offset] != expected[offset]) | (context[offset] < _FIRST_DIGEST)
        wrong += position[offset] != first + offset
    if wrong or not _is_unfilled_own(runs, request, claims):
        return False
    _put(how, runs, RIGHT_COPY)
    _put(landed, runs, seq)
    _put(copied_for, runs, request)
    return True


@compiled()
def _runs_in(slots: Array, size: int) -> Array:
    """None, if a slot is outside the pool."""
    runs, found, start = np.empty((len(slots), 2), np.int64), 0, _ZERO
    while start < np.uint64(len(slots)):
        stop = start + _ONE
        while stop < np.uint64(len(slots)) and slots[stop] == slots[stop - _ONE] + 1:
            stop += _ONE
        if slots[start] < 0 or slots[stop - _ONE] >= size:
            return runs[:0]
        runs[found, 0], runs[found, 1], found, start = slots[start], slots[stop - _ONE] + 1, found + 1, stop
    return runs[:found]


@compiled()
def other_writers(slots: Array, expected: Array, shared: Array, request: int, claims: Any, stamps: Any) -> Any:
    """Whether the request holds all these slots and reads them rightly and, if so, who wrote them after itself.

    `shared` has the slots of its prefix hit from the same position on.
    """
    (owner, _, how), (context, writer, _, _, taint, _) = claims, stamps
    writers, hit, wrong, done = [request], min(len(shared), len(slots)), 0, _ZERO
    runs = _runs_in(slots, len(context))
    if not len(runs) or len(expected) != len(slots) or (len(taint) and not _all_are(taint, runs, 0)):
        return False, writers
    for offset in range(hit):
        wrong += shared[offset] != slots[offset]
    for index in range(len(runs)):
        for slot in span(runs, index, context):
            wrong += (context[slot] != expected[done]) | (context[slot] < _FIRST_DIGEST)
            done += _ONE
    for index in range(len(runs)):
        for slot in span(runs, index, how):
            wrong += (how[slot] == UNFILLED) | (how[slot] == PRESUMED)
    if wrong or not _all_are(owner, _runs_in(slots[hit:], len(context)) if hit else runs, request):
        return False, writers
    for index in range(len(runs)):
        last, changes = writers[-1], 0
        for slot in span(runs, index, writer):
            changes += writer[slot] != last
        for slot in range(runs[index, 0], runs[index, 1] if changes else 0):
            if writer[slot] != writers[-1]:
                writers.append(writer[slot])
    return True, writers


@compiled(boundscheck=True)
def decode(
    columns: Array, contexts: Array, known: int, step: int, seq: int, by_request: Any, claims: Any, stamps: Any
) -> bool:
    """Apply a step in which each request adds a token to a quiet table. `known` is 1 if its tokens came before."""
    (owner, others, how), (context, writer, position, computed, taint, fingerprint) = claims, stamps
    quiet_from, quiet_to, lengths, dirty_step, unsettled = by_request
    for row in range(columns.shape[1]):
        request, at, first, slot = columns[0, row], columns[1, row], columns[2, row], columns[3, row]
        if owner[slot] != request or others[slot] or how[slot] != UNFILLED or contexts[row] < _FIRST_DIGEST:
            return False
        if quiet_to[request] != at or quiet_from[request] > first:
            return False
        if lengths[request] != at + known or dirty_step[request] == step:
            return False
    for row in range(columns.shape[1]):
        request, at, first, slot = columns[0, row], columns[1, row], columns[2, row], columns[3, row]
        context[slot], writer[slot], position[slot], computed[slot] = contexts[row], request, at, seq
        how[slot], unsettled[request] = BY_OWNER, True
        quiet_from[request], quiet_to[request], lengths[request] = first, at + 1, at + 1
        if len(taint):
            taint[slot] = 0
        if len(fingerprint):
            fingerprint[slot] = 0
    return True
