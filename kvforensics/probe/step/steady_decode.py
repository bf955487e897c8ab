"""Most steps only add one token to each request of the step before. This tells so, and says so, in few calls.

Between steps the engine empties the processor's caches, so that each call to numpy costs microseconds.
"""

import functools

import numpy as np

from kvforensics.events.model import TOKENS_REPEATED, Event, Kind
from kvforensics.events.runs import Array
from kvforensics.probe.step.encoder import Step
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.transport.source import EventSource


@functools.lru_cache(maxsize=64)
def _one_token_each(requests: int) -> bytes:
    return np.arange(requests + 1, dtype=np.int64).tobytes()


def is_steady(step: Step, previous: Step, positions: Array, bounds: Array) -> bool:
    """If so, `Translation` would give just what `emit` does."""
    count = len(step.requests)
    if step.rows is not None or step.discarded or step.warm_ups or bounds.tobytes() != _one_token_each(count):
        return False
    if previous.ran is not None and np.count_nonzero(previous.ran) < count:
        return False
    at = positions[:count]
    starts, stops = at.tobytes(), (at + 1).tobytes()
    for now, before in zip(step.pools, previous.pools, strict=True):
        tables, old, written = now.tables, before.tables, now.write_indices
        if tables.edits or not now.read or old.stops.tobytes() != starts or tables.stops.tobytes() != stops:
            return False
        newest = tables.newest if tables.unit == 1 else tables.newest + at % tables.unit
        if newest.tobytes() != written[:count].tobytes():
            return False
        # No request writes to the trash, and all padding does.
        trashed = now.writes == tables.pool.trash
        if np.count_nonzero(trashed) != len(written) - count or (len(written) > count and trashed[:count].any()):
            return False
        # The last step's firsts were at most its stops.
        moved = tables.firsts.tobytes() != old.firsts.tobytes()
        if moved and np.count_nonzero((tables.firsts > at) | (tables.firsts < old.firsts)):
            return False
    return True


def emit(source: EventSource, witness: Fingerprinter, step: Step, tokens: Array, positions: Array) -> None:
    count = len(step.requests)
    for index, landed in enumerate(step.pools):
        columns = step.requests, positions[:count], landed.tables.firsts, landed.writes[:count], tokens[:count]
        pool, repeated = landed.tables.pool.number, TOKENS_REPEATED if index else 0
        source.emit(
            Event(Kind.DECODE, 0, pool, 0, count, step.number, repeated, step.time, numbers=np.concatenate(columns))
        )
    for landed in step.pools:
        plain = len(landed.writes) == count
        witness.finish_writes(landed.tables.pool, step.number, landed.writes, landed.fingerprints, plain)
