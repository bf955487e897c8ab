"""The states and reuses of check/health.py after every change of a pool's log, in one loop that Numba can compile."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.loading.slot_change_log import ALLOCATED, CONTENT_SET, NOBODY, NOT_OBSERVED, SlotChangeLog
from kvforensics.check.health import EMPTY, NO, NOT_KNOWN, SLOT_STATE, YES
from kvforensics.events.runs import Array

_COMPILED_FROM = 200_000  # slots touched


class Census(NamedTuple):
    counts: Array  # a row for each change; the columns are HELD, UNSCRUBBED and UNOBSERVED
    waits: Array  # seconds from a release to the next allocation, ascending; NaN without times
    reused: Array  # how many slots waited that long


def _count(ends: Array, times: Array, entries: Any, size: int, slot_state: Array) -> tuple[Array, Array, Array]:
    starts, stops, ops, values = entries
    has_kv = np.full(size, NO, np.int8)
    claimed = np.full(size, NO, np.int8)
    freed_by = np.zeros(size, np.int32)  # the change, from 1, for as long as the slot stays free
    totals = np.zeros(4, np.int64)
    counts = np.zeros((len(ends), EMPTY), np.int32)
    # The first items only tell Numba the types.
    waits = [0.0]
    reused = [0]
    for change in range(len(ends)):
        last_freed_by = 0
        for entry in range(ends[change - 1] if change else 0, ends[change]):
            op = ops[entry]
            answer = NO if values[entry] == NOBODY else YES
            if values[entry] == NOT_OBSERVED:
                answer = NOT_KNOWN
            for slot in range(starts[entry], stops[entry]):
                totals[slot_state[claimed[slot], has_kv[slot]]] -= 1
                if op <= CONTENT_SET:
                    has_kv[slot] = answer
                else:
                    if op == ALLOCATED and freed_by[slot]:
                        if freed_by[slot] != last_freed_by:
                            last_freed_by = freed_by[slot]
                            freed_at = times[last_freed_by - 1]
                            waits.append(times[change] - freed_at if freed_at else np.nan)
                            reused.append(0)
                        reused[-1] += 1
                    if answer != NO or op == ALLOCATED:
                        freed_by[slot] = 0
                    elif claimed[slot] != NO:
                        freed_by[slot] = change + 1
                    claimed[slot] = answer
                totals[slot_state[claimed[slot], has_kv[slot]]] += 1
        for state in range(EMPTY):
            counts[change, state] = totals[state]
    return counts, np.array(waits)[1:], np.array(reused)[1:]


@cache
def _compiled() -> Callable[..., Any]:
    # Numba refuses a numpy that is newer than it. The results are the same without it.
    with contextlib.suppress(ImportError):
        import numba

        loop: Callable[..., Any] = numba.njit(_count)
        with contextlib.suppress(RuntimeError):  # there is no folder to cache it in
            loop = numba.njit(cache=True)(_count)
        return loop
    return _count


def take_census(log: SlotChangeLog) -> Census:
    loop = _compiled() if (log.stops - log.starts).sum(dtype=np.int64) >= _COMPILED_FROM else _count
    ends = np.ascontiguousarray(log.changes["end"])
    times = np.ascontiguousarray(log.changes["time"])
    entries = (log.starts, log.stops, log.ops, log.values)
    counts, waits, reused = loop(ends, times, entries, int(log.stops.max(initial=0)), SLOT_STATE)
    order = np.argsort(waits)
    return Census(counts, waits[order], reused[order])
