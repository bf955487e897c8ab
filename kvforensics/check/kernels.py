"""Compiled loops for the cases in which nothing is wrong. What one declines, it leaves to the general code.

Importing this takes a moment, and compiling it the first time a few seconds, so only long captures do.
Indices come from captures, and so from other people: runs must have passed `Pool.admit`, and the rest are checked.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event as numba_event

from kvforensics.check.pool import BY_OWNER, PRESUMED, UNFILLED
from kvforensics.events.model import FIRST_DIGEST
from kvforensics.events.runs import Array

Loop = TypeVar("Loop", bound=Callable[..., Any])

_compiling = numba_event.TimingListener()
numba_event.register("numba:compiler_lock", _compiling)


def compiling_seconds() -> float:
    """So far, with loading what was compiled before."""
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
    """Unsigned, so that the compiler need not allow for negative indices and can use vector instructions."""
    return range(np.uint64(runs[index, 0]), np.uint64(runs[index, 1]))


@_compiled(inline="always")
def _put(column: Array, runs: Array, value: int) -> None:
    for index in range(len(runs) if len(column) else 0):
        for slot in _span(runs, index):
            column[slot] = value


@_compiled(inline="always")
def _count(column: Array, runs: Array, value: int) -> int:
    matches = 0
    for index in range(len(runs)):
        for slot in _span(runs, index):
            matches += column[slot] == value
    return matches


@_compiled(inline="always")
def _size(runs: Array) -> int:
    slots = 0
    for index in range(len(runs)):
        slots += runs[index, 1] - runs[index, 0]
    return slots


@_compiled()
def expand(runs: Array, values: Array) -> None:
    for index in range(len(runs)):
        start, stop = runs[index, 0], runs[index, 1]
        part, values = values[: stop - start], values[stop - start :]
        for offset in range(len(part)):
            part[offset] = start + offset


@_compiled()
def alloc(runs: Array, request: int, seq: int, claims: Any, marks: Array, allocated: Array) -> int:
    """Allocate slots that nobody holds, and return how many they are; or 0 if any is held."""
    (owner, others, how), size, claimed = claims, _size(runs), 0
    if _count(owner, runs, 0) != size or _count(others, runs, 0) != size:
        return 0
    for index in range(len(runs)):
        for slot in _span(runs, index):
            claimed += owner[slot] == 0
            owner[slot] = request
    _put(allocated, runs, seq)
    _put(marks, runs, 0)
    _put(how, runs, UNFILLED)
    return claimed


@_compiled()
def release(
    runs: Array, request: int, seq: int, owner: Array, released: Array, released_by: Array
) -> tuple[int, Array]:
    """Release the runs that are wholly the request's own. Returns how many slots that was, and the other runs."""
    own = np.ones(len(runs), np.bool_)
    for index in range(len(runs)):
        foreign = 0
        for slot in _span(runs, index):
            foreign += owner[slot] != request
        own[index] = not foreign
        for slot in _span(runs, index):
            owner[slot] = owner[slot] if foreign else 0
    _put(released, runs[own], seq)
    _put(released_by, runs[own], request)
    return _size(runs[own]), runs[~own]


@_compiled()
def fill(runs: Array, request: int, at: int, seq: int, contexts: Array, claims: Any, stamps: Any) -> bool:
    """Stamp unfilled slots that the request alone holds."""
    (owner, others, how), (context, writer, position, computed, taint, fingerprint) = claims, stamps
    size = len(contexts)
    if _count(owner, runs, request) != size or _count(others, runs, 0) != size or _count(how, runs, UNFILLED) != size:
        return False
    done = 0
    for index in range(len(runs)):
        start, stop = runs[index, 0], runs[index, 1]
        stamped, placed, wanted = context[start:stop], position[start:stop], contexts[done : done + stop - start]
        for offset in range(min(len(wanted), len(stamped))):
            stamped[offset], placed[offset] = wanted[offset], at + done + offset
        done += stop - start
    _put(how, runs, BY_OWNER)
    _put(writer, runs, request)
    _put(computed, runs, seq)
    _put(taint, runs, 0)
    _put(fingerprint, runs, 0)
    return True


@_compiled()
def before_own_tail(slots: Array, expected: Array, request: int, claims: Any, stamps: Any) -> int:
    """How many entries of a table come before the tail that the request holds, wrote itself and reads rightly."""
    (owner, _, how), (context, writer, _, _, taint, _) = claims, stamps
    doubtful = 0
    for index in range(min(len(slots), len(expected))):
        slot = np.uint64(slots[index])
        if slot >= len(context):
            doubtful = index + 1
            continue
        wrong = (expected[index] < FIRST_DIGEST) | (context[slot] != expected[index]) | (how[slot] == UNFILLED)
        wrong |= how[slot] == PRESUMED
        if wrong | (owner[slot] != request) | (writer[slot] != request) or (len(taint) and taint[slot]):
            doubtful = index + 1
    return doubtful


@_compiled(boundscheck=True)
def decode(
    columns: Array, contexts: Array, known: int, step: int, seq: int, by_request: Any, claims: Any, stamps: Any
) -> bool:
    """Apply a step in which each request adds a token to a quiet table. `known` is 1 if its tokens came before."""
    (owner, others, how), (context, writer, position, computed, taint, fingerprint) = claims, stamps
    quiet_from, quiet_to, lengths, dirty_step, unsettled = by_request
    for row in range(columns.shape[1]):
        request, at, first, slot = columns[0, row], columns[1, row], columns[2, row], columns[3, row]
        if owner[slot] != request or others[slot] or how[slot] != UNFILLED or contexts[row] < FIRST_DIGEST:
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
