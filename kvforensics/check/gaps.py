"""What is no longer known after a gap, or after the events stop."""

from collections.abc import Collection

import numpy as np

from kvforensics.check import blind_spots, writes
from kvforensics.check.pool import CLAIMS_LOST, ShadowPool
from kvforensics.check.results import Extent, RawGap
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.gap_reasons import read_gap
from kvforensics.events.model import UNKNOWN, Event


def gap(state: CheckerState, event: Event) -> None:
    why = read_gap(event.info)
    state.results.gaps.append(RawGap(why, event.seq, state.declared_pool(event), event.runs.copy()))
    if not event.info.get("lost"):
        state.standing_gaps.setdefault(event.source, {})[why] = bool(event.info.get("lasting"))
    if event.info.get("lasting"):
        state.partly_observed.add(event.source)
    if len(event.runs):
        pool = state.pools[event.pool]
        slots = pool.slots(event.runs).indices
        blind_spots.note_slots(state.results, event.seq, pool, slots, _other_tiers(state, pool))
        writes.make_unknown(pool, slots)
        return
    if event.pool:
        extent = Extent.POOL
        pools = [pool for pool in state.pools.values() if pool.number == event.pool]
        tiers = [tier for pool in pools for tier in _other_tiers(state, pool)]
    else:
        extent = Extent.MODE if event.info.get("lasting") else Extent.EVENTS
        pools = _pools_of(state, [event.source])
        tiers = []
    spot = blind_spots.note_pools(state.results, event.seq, extent, [event.source], [*pools, *tiers])
    for pool in pools:
        _forget_contexts(pool)
        forget_claims(state, pool, event.seq)
    state.flush_decodes()
    for sequence in _in_flight(state, [event.source]):
        spot.requests.add(sequence.number)
        if not event.pool or event.pool in sequence.holdings:
            sequence.result.in_gap = True


def _used_slots(pool: ShadowPool) -> slice:
    """The slots that may differ from how the pool's last gap left them."""
    return slice(pool.result.low, pool.result.high) if pool.last_gap and not pool.restored else slice(0, None)


def _forget_contexts(pool: ShadowPool) -> None:
    used = _used_slots(pool)
    contexts = pool.context[used]
    before_gap = pool.context_before_gap[used]
    known = contexts != UNKNOWN
    np.copyto(before_gap, contexts, where=known & (before_gap != contexts))  # zeros that are written take memory
    np.copyto(contexts, UNKNOWN, where=known)
    pool.invalidate()


def forget_claims(state: CheckerState, pool: ShadowPool, seq: int) -> None:
    """It is unknown which slots the running requests hold."""
    for request in np.flatnonzero(pool.claim_counts).tolist():
        if (sequence := state.sequences.get(request)) and (holding := sequence.holdings.get(pool.number)):
            holding.forget_claims()
    pool.claim_counts[:] = 0
    pool.owner[pool.result.low : pool.result.high] = 0
    pool.marks[_used_slots(pool)] = CLAIMS_LOST
    pool.last_gap = seq


def _pools_of(state: CheckerState, sources: Collection[int]) -> list[ShadowPool]:
    return [pool for pool in state.pools.values() if pool.source in sources]


def _other_tiers(state: CheckerState, pool: ShadowPool) -> list[ShadowPool]:
    """The pools from which an unrecorded copy may have come. A checkpoint does not say which those are."""
    others = [other for other in _pools_of(state, [pool.source]) if other is not pool]
    if pool.restored:
        return others
    linked = {number for link in state.copy_links if pool.number in link for number in link}
    linked |= {number for link in state.copy_links if linked.intersection(link) for number in link}
    return [other for other in others if other.number in linked]


def _in_flight(state: CheckerState, sources: Collection[int]) -> list[Sequence]:
    return [sequence for sequence in state.running() if sequence.result.source in sources]


def stop_observing(state: CheckerState, seq: int, extent: Extent, sources: Collection[int] | None) -> list[Sequence]:
    """Returns the requests in flight, whose remaining reads are not on record."""
    if sources is None:
        sources = {0, *state.results.sources}
    spot = blind_spots.note_pools(state.results, seq, extent, sources, _pools_of(state, sources))
    in_flight = _in_flight(state, sources)
    for sequence in in_flight:
        spot.requests.add(sequence.number)
        if not sequence.result.in_gap:
            spot.verified_so_far.add(sequence.number)
        sequence.result.in_gap = True
    return in_flight
