"""A request that has read wrong KV reads it again at each later step. Such a step must not cost its whole context."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvforensics.check import decode, findings
from kvforensics.check.bad_ranges import HAS_BAD_RANGES, BadRange, BadRanges
from kvforensics.check.pool import ShadowPool
from kvforensics.check.sequences import Holding
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST, Event, Kind, decode_columns

CLAIM_KINDS = frozenset(map(int, (Kind.ALLOC, Kind.GROW, Kind.SHARE)))


class _Unchanged(NamedTuple):
    """A request of a decode step, whose bad ranges are as they were at its last read."""

    holding: Holding
    known: BadRanges
    taint: int  # from its bad read of another pool, earlier in the step; 0 if it had none


def before_claim(state: CheckerState, event: Event) -> None:
    """A new claim can change the cause of a wrong read, or make a hazard of a right one."""
    pool = state.pools[event.pool]
    if not pool.result.has_claims:
        pool.invalidate()
    elif event.kind != Kind.SHARE:
        pool.invalidate_watchers(pool.slots(event.runs))
    elif event.request in state.bad_ranges:
        for holding in state.sequences[event.request].holdings.values():
            holding.pool.invalidate(event.request)


def decode_step(state: CheckerState, event: Event) -> Iterable[Event]:
    """As `decode.decode`, but a request whose bad ranges are unchanged is checked with the rest of the batch."""
    pool = state.pools[event.pool]
    requests, positions, firsts, slots = decode_columns(event)[:4]
    rows = np.flatnonzero(pool.checked_from[requests] == HAS_BAD_RANGES)
    if not len(rows) or not event.step or pool.ring:
        return decode.decode(state, event)
    rows = rows[(pool.checked_to[requests[rows]] == positions[rows]) & (event.digests[rows] >= FIRST_DIGEST)]
    unchanged: dict[int, _Unchanged] = {}  # by row
    for row, request, position in zip(rows.tolist(), requests[rows].tolist(), positions[rows].tolist(), strict=True):
        found = _unchanged(state, pool, request, position, event.step)
        if found and not found.known.depends_on_tokens(position, event.digests[row : row + 1]):
            unchanged[row] = found
    rows = np.fromiter(unchanged, np.int64)

    # For `decode`, they look like requests whose reads were all right.
    chosen = requests[rows]
    last_bad_steps = state.last_bad_step[chosen]
    state.last_bad_step[chosen] = -1
    pool.checked_from[chosen] = [found.known.checked_from for found in unchanged.values()]
    rest = decode.decode(state, event)
    state.last_bad_step[chosen] = last_bad_steps
    pool.checked_from[chosen] = HAS_BAD_RANGES

    rows = rows[pool.checked_to[chosen] > positions[rows]]  # the others are among `rest`
    columns = zip(rows.tolist(), positions[rows].tolist(), firsts[rows].tolist(), strict=True)
    taints = np.array([_repeat(state, event, unchanged[row], position, first) for row, position, first in columns])
    if taints.any():
        pool.taint[slots[rows]] = taints
        pool.has_taint = True
        state.last_bad_step[requests[rows[taints != 0]]] = event.step
    return rest


def _unchanged(state: CheckerState, pool: ShadowPool, request: int, position: int, step: int) -> _Unchanged | None:
    """None if its read may taint more than the step's new slot in this pool."""
    known = state.bad_ranges.get(request, {}).get(pool.number)
    if known is None:
        return None
    holdings = state.sequences[request].holdings
    holding = holdings[pool.number]
    if holding.last_write and holding.last_write[0] > known.last_read:
        return None
    if len(holdings) == 1:
        return None if holding.first_bad_read and holding.first_bad_read.step == step else _Unchanged(holding, known, 0)
    bad_reads = [held.first_bad_read for held in holdings.values()]
    earlier = [bad_read for bad_read in bad_reads if bad_read and bad_read.step == step]
    if not earlier:
        has_written = any(held.pool.step == step for held in holdings.values() if held is not holding)
        return None if has_written else _Unchanged(holding, known, 0)
    agree = all(bad_read.origin == earlier[0].origin and bad_read.position <= position for bad_read in earlier)
    return _Unchanged(holding, known, earlier[0].origin) if agree else None


def _repeat(state: CheckerState, event: Event, unchanged: _Unchanged, position: int, first: int) -> int:
    """Count the step's read of the bad ranges, and return the taint of its new slot."""
    holding, known, taint = unchanged
    known.checked_from = first
    known.last_read = event.seq
    known.keep_only(first, position)
    if known.ranges or taint:
        taint = taint or known.ranges[0].origin
        known.add(BadRange(position, position + 1, None, taint))
    else:  # a sliding window has left them all behind
        holding.pool.checked_from[holding.request] = first
    holding.first_bad_read = findings.repeat(state, known, event.seq, event.step)
    return taint
