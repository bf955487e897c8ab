"""Whose KV could have been read without a record: what was in a pool at a gap, and what an unverified read met."""

from collections.abc import Iterable

import numpy as np

from kvforensics.check.pool import PRESUMED, ShadowPool
from kvforensics.check.results import BlindSpot, CheckResults, Extent, UnverifiedReads
from kvforensics.check.sequences import NO_SLOT, Holding, Sequence
from kvforensics.events.model import FIRST_DIGEST, UNKNOWN
from kvforensics.events.runs import Array


def note_pools(
    results: CheckResults, seq: int, extent: Extent, sources: Iterable[int], pools: Iterable[ShadowPool]
) -> BlindSpot:
    """From this event on, these pools are not observed. Call it before their contexts are made unknown."""
    affected = frozenset(sources)
    since = max((results.source_times.get(source, 0.0) for source in affected), default=0.0)
    spot = BlindSpot(seq, extent, affected, since)
    for pool in pools:
        # What was already there at the pool's last blind spot is in doubt since then.
        before = pool.result.last_blind_spot
        # A checkpoint restores slots outside the bounds of those that events have used.
        low, high = (0, pool.size) if pool.restored else (pool.result.low, pool.result.high)
        changed = (pool.computed[low:high] > before) | (pool.replaced[low:high] > before)
        _add_contents(spot, pool, low + np.flatnonzero(changed))
        if extent != Extent.EDGE:
            pool.result.last_blind_spot = seq
    results.blind_spots.append(spot)
    return spot


def note_slots(results: CheckResults, seq: int, pool: ShadowPool, slots: Array, tiers: list[ShadowPool]) -> None:
    _add_contents(note_pools(results, seq, Extent.SLOTS, [pool.source], tiers), pool, slots)


def _add_contents(spot: BlindSpot, pool: ShadowPool, slots: Array) -> None:
    slots = slots[pool.writer[slots] != 0]
    contexts = pool.context[slots]
    contexts = np.where(contexts == UNKNOWN, pool.context_before_gap[slots], contexts)
    spot.contexts.append(contexts[contexts >= FIRST_DIGEST])
    spot.requests.update(np.unique(pool.writer[slots]).tolist())


def note_unverified(results: CheckResults, sequence: Sequence, positions: Array) -> None:
    for holding in sequence.holdings.values():
        last = holding.last_read
        read = positions[(last.first <= positions) & (positions < min(last.stop, len(holding.table)))]
        if len(read):
            reads = results.unverified_reads.setdefault(sequence.number, UnverifiedReads())
            _note_what_was_read(holding, holding.table[read], reads)


def _note_what_was_read(holding: Holding, slots: Array, reads: UnverifiedReads) -> None:
    pool = holding.pool
    if slots.min() == NO_SLOT:
        reads.of_unknown_origin = True
        slots = slots[slots != NO_SLOT]
    writers = pool.writer[slots]
    written_since_gap = (writers != 0) & (pool.computed[slots] > pool.last_gap)
    unknown = (pool.context[slots] == UNKNOWN) & ~written_since_gap
    # Unknown KV in a pool that began empty was there at one of its gaps, or was written in one.
    explained_by_gap = pool.result.last_blind_spot >= 0 and not pool.result.info.get("warm")
    if (unknown.any() and not explained_by_gap) or (pool.write_kind[slots] == PRESUMED).any():
        reads.of_unknown_origin = True
    others = slots[(writers != holding.request) & (writers != 0)]
    reads.writers.update(np.unique(pool.writer[others]).tolist())
    contexts = pool.context[others]
    reads.contexts.update(contexts[contexts >= FIRST_DIGEST].tolist())
