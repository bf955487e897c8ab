"""Compiled loops for the cases in which nothing is wrong. Where one returns false or 0, the general code takes over.

Importing this takes a moment, and compiling it the first time some seconds, so only long captures do.
Indices come from untrusted captures: runs must have passed `ShadowPool.check_bounds`, and the rest are checked here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from kvforensics.check.pool import BY_OWNER, PRESUMED, RIGHT_COPY, UNFILLED
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Beside a signed number, an unsigned one would become a float.
_ZERO = np.uint64(0)
_ONE = np.uint64(1)
_FIRST_DIGEST = np.uint64(FIRST_DIGEST)

_compiling = event.TimingListener()
event.register("numba:compiler_lock", _compiling)


def compiling_seconds() -> float:
    """So far, including the time to load what was compiled before."""
    return float(_compiling.duration) if _compiling.done else 0.0


def _compiled(**options: Any) -> Callable[[Loop], Loop]:
    def compile_lazily(loop: Loop) -> Loop:
        try:
            return cast(Loop, numba.njit(cache=True, **options)(loop))
        except RuntimeError:  # there is no folder to cache it in
            return cast(Loop, numba.njit(**options)(loop))

    return compile_lazily


@_compiled(inline="always")
def _span(runs: Array, index: int) -> range:
    """A run's slots. They are unsigned, so the compiler need not allow for negative indices, and can vectorise."""
    return range(np.uint64(runs[index, 0]), np.uint64(runs[index, 1]))


@_compiled()
def _size(runs: Array) -> int:
    slots = 0
    for index in range(len(runs)):
        slots += runs[index, 1] - runs[index, 0]
    return slots


@_compiled()
def _put(column: Array, runs: Array, value: int) -> None:
    for index in range(len(runs) if len(column) else 0):
        for slot in _span(runs, index):
            column[slot] = value


@_compiled()
def _add(column: Array, runs: Array, value: int) -> None:
    for index in range(len(runs)):
        for slot in _span(runs, index):
            column[slot] += value


@_compiled()
def _all_are(column: Array, runs: Array, value: int) -> bool:
    differences = column.dtype.type(0)
    wanted = column.dtype.type(value)
    for index in range(len(runs)):
        for slot in _span(runs, index):
            differences = column.dtype.type(differences | (column[slot] ^ wanted))
    return not differences


@_compiled()
def _is_unfilled_own(runs: Array, request: int, claims: Any) -> bool:
    owner, other_claims, write_kind = claims
    return _all_are(owner, runs, request) and _all_are(other_claims, runs, 0) and _all_are(write_kind, runs, UNFILLED)


@_compiled()
def gather(column: Array, runs: Array) -> Array:
    values = np.empty(_size(runs), column.dtype)
    done = _ZERO
    for index in range(len(runs)):
        for slot in _span(runs, index):
            values[done] = column[slot]
            done += _ONE
    return values


@_compiled()
def scatter(column: Array, runs: Array, values: Array) -> None:
    done = _ZERO
    for index in range(len(runs) if len(column) and _size(runs) == len(values) else 0):
        for slot in _span(runs, index):
            column[slot] = values[done]
            done += _ONE


@_compiled()
def expand(runs: Array, values: Array) -> None:
    done = _ZERO
    for index in range(len(runs) if _size(runs) == len(values) else 0):
        for slot in range(runs[index, 0], runs[index, 1]):
            values[done] = slot
            done += _ONE


@_compiled()
def alloc(runs: Array, request: int, seq: int, claims: Any, marks: Array, allocated: Array) -> int:
    """Allocate slots that nobody holds, and return how many they are; or 0 if any is held or listed twice."""
    owner, other_claims, write_kind = claims
    claimed = 0
    if not (_all_are(owner, runs, 0) and _all_are(other_claims, runs, 0)):
        return 0
    for index in range(len(runs)):
        for slot in _span(runs, index):
            claimed += owner[slot] == 0
            owner[slot] = request
    if claimed != _size(runs):
        _put(owner, runs, 0)
        return 0
    _put(allocated, runs, seq)
    _put(marks, runs, 0)
    _put(write_kind, runs, UNFILLED)
    return claimed


@_compiled()
def release(
    runs: Array, request: int, seq: int, owner: Array, released: Array, released_by: Array
) -> tuple[int, Array]:
    """Release the runs that are wholly the request's own. Returns how many slots that was, and the other runs."""
    own = np.empty_like(runs)
    other = np.empty_like(runs)
    owned = 0
    for index in range(len(runs)):
        foreign = 0
        for slot in _span(runs, index):
            foreign += owner[slot] != request
        if foreign:
            other[index - owned, 0] = runs[index, 0]
            other[index - owned, 1] = runs[index, 1]
        else:
            own[owned, 0] = runs[index, 0]
            own[owned, 1] = runs[index, 1]
            owned += 1
            for slot in _span(runs, index):
                owner[slot] = 0
    _put(released, own[:owned], seq)
    _put(released_by, own[:owned], request)
    return _size(own[:owned]), other[: len(runs) - owned]


@_compiled()
def share(runs: Array, request: int, owner: Array, other_claims: Array, scratch: Array) -> Array:
    """Claim slots for a request that has no claim on any, and return them; or nothing, if one is listed twice."""
    slots = np.empty(_size(runs), np.int64)
    distinct = 0
    for index in range(len(runs)):
        for slot in _span(runs, index):
            distinct += (scratch[slot] == 0) & (owner[slot] != request)
            scratch[slot] = 1
    _put(scratch, runs, 0)
    if distinct != len(slots):
        return slots[:0]
    _add(other_claims, runs, 1)
    expand(runs, slots)
    return slots


@_compiled()
def unshare(
    runs: Array, shared: Array, request: int, seq: int, other_claims: Array, released: Array, released_by: Array
) -> bool:
    """Release just what the request shares, in the order of its hit."""
    if _size(runs) != len(shared):
        return False
    differing = 0
    done = _ZERO
    for index in range(len(runs)):
        for slot in range(runs[index, 0], runs[index, 1]):
            differing += shared[done] != slot
            done += _ONE
    if not differing:
        _add(other_claims, runs, -1)
        _put(released, runs, seq)
        _put(released_by, runs, request)
    return not differing


@_compiled()
def write(runs: Array, request: int, at: int, seq: int, contexts: Array, claims: Any, provenance: Any) -> bool:
    """Record a write to unfilled slots that the request alone holds."""
    write_kind = claims[2]
    context, writer, position, computed, taint, fingerprint = provenance
    if not _is_unfilled_own(runs, request, claims):
        return False
    scatter(context, runs, contexts)
    for index in range(len(runs)):
        for slot in _span(runs, index):
            position[slot] = at
            at += 1
    _put(write_kind, runs, BY_OWNER)
    _put(writer, runs, request)
    _put(computed, runs, seq)
    _put(taint, runs, 0)
    _put(fingerprint, runs, 0)
    return True


@_compiled()
def mark_right_copy(
    runs: Array, request: int, seq: int, contexts: Array, incoming: Any, claims: Any, copies: Any
) -> bool:
    """Mark a copy as right if it brings a stretch of the request's own KV to unfilled slots that it alone holds."""
    write_kind = claims[2]
    context, position = incoming
    replaced, copied_for = copies
    size = len(context)
    first = position[0]
    if _size(runs) != size or first < 0 or first + size > len(contexts):
        return False
    expected = contexts[first : first + size]
    wrong = 0
    for offset in range(size):
        wrong += (context[offset] != expected[offset]) | (context[offset] < _FIRST_DIGEST)
        wrong += position[offset] != first + offset
    if wrong or not _is_unfilled_own(runs, request, claims):
        return False
    _put(write_kind, runs, RIGHT_COPY)
    _put(replaced, runs, seq)
    _put(copied_for, runs, request)
    return True


@_compiled()
def _runs_in(slots: Array, size: int) -> Array:
    """Empty if a slot is outside the pool."""
    runs = np.empty((len(slots), 2), np.int64)
    found = 0
    start = _ZERO
    while start < np.uint64(len(slots)):
        stop = start + _ONE
        while stop < np.uint64(len(slots)) and slots[stop] == slots[stop - _ONE] + 1:
            stop += _ONE
        if slots[start] < 0 or slots[stop - _ONE] >= size:
            return runs[:0]
        runs[found, 0] = slots[start]
        runs[found, 1] = slots[stop - _ONE] + 1
        found += 1
        start = stop
    return runs[:found]


@_compiled()
def check_read(slots: Array, expected: Array, shared: Array, request: int, claims: Any, provenance: Any) -> Any:
    """Whether the request holds all these slots and reads them rightly. If so, also the request and their writers.

    `shared` has the slots of its prefix hit from the same position on.
    """
    owner, _, write_kind = claims
    context, writer, _, _, taint, _ = provenance
    writers = [request]
    hit = min(len(shared), len(slots))
    wrong = 0
    done = _ZERO
    runs = _runs_in(slots, len(context))
    if not len(runs) or len(expected) != len(slots) or (len(taint) and not _all_are(taint, runs, 0)):
        return False, writers
    for offset in range(hit):
        wrong += shared[offset] != slots[offset]
    for index in range(len(runs)):
        for slot in _span(runs, index):
            wrong += (context[slot] != expected[done]) | (context[slot] < _FIRST_DIGEST)
            done += _ONE
    for index in range(len(runs)):
        for slot in _span(runs, index):
            wrong += (write_kind[slot] == UNFILLED) | (write_kind[slot] == PRESUMED)
    if wrong or not _all_are(owner, _runs_in(slots[hit:], len(context)) if hit else runs, request):
        return False, writers
    for index in range(len(runs)):
        last = writers[-1]
        changes = 0
        for slot in _span(runs, index):
            changes += writer[slot] != last
        for slot in range(runs[index, 0], runs[index, 1] if changes else 0):
            if writer[slot] != writers[-1]:
                writers.append(writer[slot])
    return True, writers


@_compiled(boundscheck=True)
def decode(
    columns: Array,
    contexts: Array,
    tokens_ahead: int,
    step: int,
    seq: int,
    by_request: Any,
    claims: Any,
    provenance: Any,
) -> bool:
    """Apply a step in which each request adds a token to a table that is checked up to it."""
    owner, other_claims, write_kind = claims
    context, writer, position, computed, taint, fingerprint = provenance
    checked_from, checked_to, lengths, last_bad_step, has_deferred = by_request
    for row in range(columns.shape[1]):
        request = columns[0, row]
        at = columns[1, row]
        first = columns[2, row]
        slot = columns[3, row]
        if (
            owner[slot] != request
            or other_claims[slot]
            or write_kind[slot] != UNFILLED
            or contexts[row] < _FIRST_DIGEST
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
        context[slot] = contexts[row]
        writer[slot] = request
        position[slot] = at
        computed[slot] = seq
        write_kind[slot] = BY_OWNER
        has_deferred[request] = True
        checked_from[request] = first
        checked_to[request] = at + 1
        lengths[request] = at + 1
        if len(taint):
            taint[slot] = 0
        if len(fingerprint):
            fingerprint[slot] = 0
    return True
