"""Exact counts of a pool's slots after each change, and how long slots lay released before they were reused."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.loading.slot_change_log import ALLOCATED, NOBODY, RESTAMPED, UNOBSERVED, SlotChangeLog
from kvforensics.events.runs import Array

HELD, UNSCRUBBED, UNKNOWN, _EMPTY = range(4)
_COMPILED_FROM = 200_000  # slots touched


class Census(NamedTuple):
    counts: Array  # a row for each change; the columns are HELD, UNSCRUBBED and UNKNOWN
    waits: Array  # seconds from a release to the next allocation, ascending; NaN without times
    reused: Array  # how many slots waited that long


def _count(ends: Array, times: Array, entries: Any, size: int) -> tuple[Array, Array, Array]:
    starts, stops, ops, values = entries
    content, claim, standing = np.zeros(size, np.int8), np.zeros(size, np.int8), np.full(size, _EMPTY, np.int8)
    released = np.zeros(size, np.int32)  # the change that freed it, from 1, until it is claimed again
    totals, counts = np.zeros(4, np.int64), np.zeros((len(ends), 3), np.int32)
    waits, reused = [0.0], [0]
    for change in range(len(ends)):
        last_release = 0
        for entry in range(ends[change - 1] if change else 0, ends[change]):
            op, value = ops[entry], values[entry]
            known = UNOBSERVED if value == UNOBSERVED else int(value != NOBODY)
            for slot in range(starts[entry], stops[entry]):
                if op <= RESTAMPED:
                    content[slot] = known
                else:
                    if op == ALLOCATED and released[slot]:
                        if released[slot] != last_release:
                            last_release = released[slot]
                            since = times[last_release - 1]
                            waits.append(times[change] - since if since else np.nan)
                            reused.append(0)
                        reused[-1] += 1
                    if known or op == ALLOCATED:
                        released[slot] = 0
                    elif claim[slot]:
                        released[slot] = change + 1
                    claim[slot] = known
                if claim[slot] > 0:
                    now = HELD
                elif claim[slot] < 0 or content[slot] < 0:
                    now = UNKNOWN
                else:
                    now = UNSCRUBBED if content[slot] else _EMPTY
                totals[standing[slot]] -= 1
                totals[now] += 1
                standing[slot] = now
        for column in range(3):
            counts[change, column] = totals[column]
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


def census(trail: SlotChangeLog) -> Census:
    loop = _compiled() if (trail.stops - trail.starts).sum(dtype=np.int64) >= _COMPILED_FROM else _count
    ends, times = (np.ascontiguousarray(trail.changes[field]) for field in ("end", "time"))
    counts, waits, reused = loop(ends, times, tuple(trail[1:]), int(trail.stops.max(initial=0)))
    order = np.argsort(waits)
    return Census(counts, waits[order], reused[order])
