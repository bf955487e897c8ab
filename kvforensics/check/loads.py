"""KV that a store outside the engine has loaded. Nothing is known of the store, so its bytes alone identify it."""

from typing import NamedTuple

import numpy as np

from kvforensics.check import copy_route, saves, writes
from kvforensics.check.pool import PRESUMED, RIGHT_COPY, UNCLEAR, UNFILLED, WRONG_COPY, ShadowPool, SlotProvenance
from kvforensics.check.saves import Matches, SaveIndex
from kvforensics.check.sequences import Sequence
from kvforensics.check.state import CheckerState
from kvforensics.events.model import (
    ALL_ZERO,
    BLANK,
    CORRUPT,
    FIRST_DIGEST,
    MAX_POSITION,
    NO_FINGERPRINT,
    UNKNOWN,
    Event,
    received_fingerprints,
)
from kvforensics.events.runs import Array, to_runs


class _Loaded(NamedTuple):
    slots: Array
    fingerprints: Array


def _loaded(pool: ShadowPool, receipt: Event) -> _Loaded:
    slots = pool.slots(receipt.runs).indices
    seen = np.full(len(slots), NO_FINGERPRINT, np.uint64)
    seen[: len(receipt.digests)] = received_fingerprints(receipt)
    return _Loaded(slots, seen)


def _unchanged(pool: ShadowPool, loaded: _Loaded) -> Array:
    """Which slots still have the bytes that are on record for them."""
    contexts = pool.context[loaded.slots]
    same = (loaded.fingerprints == pool.fingerprint[loaded.slots]) & (loaded.fingerprints != NO_FINGERPRINT)
    unchanged: Array = np.where(contexts == BLANK, loaded.fingerprints == ALL_ZERO, same & (contexts != UNKNOWN))
    return unchanged


def _is_prefix_hit(pool: ShadowPool, loaded: _Loaded) -> Array:
    """A store may load a prefix hit again, so a load's slots include it. Mostly they are as they were."""
    filled = pool.write_kind[loaded.slots] != UNFILLED
    hit: Array = filled & (_unchanged(pool, loaded) | (loaded.fingerprints == NO_FINGERPRINT))
    return hit


def look_up(state: CheckerState, index: SaveIndex, receipt: Event) -> tuple[Matches, Array]:
    """The writes that a load's slots match, and which of those slots need one."""
    pool = state.pools[receipt.pool]
    for other in state.pools.values():
        other.recent_writes.pass_on()
    loaded = _loaded(pool, receipt)
    wanted = np.where(_is_prefix_hit(pool, loaded), np.uint64(NO_FINGERPRINT), loaded.fingerprints)
    contexts_at = state.sequence(receipt.request).contexts_at
    found = index.find(pool, wanted, contexts_at)
    saves.mark_damaged(found.writes, wanted, loaded.slots // pool.page)
    saves.resolve_doubts(found, contexts_at)
    return found, wanted >= FIRST_DIGEST


def saved(state: CheckerState, event: Event) -> None:
    """What the collector has found of a stretch of the load that follows. It remembers earlier segments too."""
    size = len(event.digests)
    if event.at + size > MAX_POSITION or event.digests.min(initial=CORRUPT) < CORRUPT:
        raise ValueError("saved KV without its context ids, or past the last position")
    if not event.request and event.digests.max(initial=CORRUPT) > CORRUPT:
        raise ValueError("saved KV without its writer")
    stretch = SlotProvenance.zeros(size)
    stretch.context[:] = event.digests
    stretch.writer[:] = event.request
    stretch.position[:] = event.at + np.arange(size)
    stretch.computed[:] = event.seq if event.request else 0
    stretch.taint[:] = state.carried_origins[event.ref] if event.ref else 0
    load = event.source, event.info["transfer"]
    if load not in state.saved_stretches:
        state.saved_stretches = {load: []}
    state.saved_stretches[load].append((event, stretch))


def _identify(state: CheckerState, receipt: Event, loaded: _Loaded) -> Matches:
    found = Matches.none(len(loaded.slots))
    for event, stretch in state.saved_stretches.pop((receipt.source, receipt.info["transfer"]), ()):
        where = slice(event.stop, event.stop + len(stretch.context))
        found.put(where, stretch)
        found.is_repeated[where] = bool(event.info.get("repeated"))
    # An analysis of several captures knows more than one collector did: other savers, and what tainted their KV.
    if state.save_index and "store" in state.pools[receipt.pool].result.info:
        indexed, _ = look_up(state, state.save_index, receipt)
        contexts_at = state.sequence(receipt.request).contexts_at
        was_right = _is_right(contexts_at(found.writes.position), found.writes)
        is_right = _is_right(contexts_at(indexed.writes.position), indexed.writes)
        better = is_right | (~was_right & (indexed.writes.context >= FIRST_DIGEST))
        better |= found.writes.context == UNKNOWN
        found.put(better, indexed.writes.select(better))
        found.is_repeated[better] |= indexed.is_repeated[better]
    found.writes.context[loaded.fingerprints == ALL_ZERO] = BLANK
    found.writes.fingerprint[:] = loaded.fingerprints
    return found


def _spread_over_rows(found: Matches, loaded: _Loaded, sequence: Sequence, page: int) -> None:
    """In a cache that pools tokens, only a row's last slot has bytes. If that is right, so are the row's others."""
    [with_bytes] = loaded.fingerprints.nonzero()
    [empty] = (loaded.fingerprints[: with_bytes.max(initial=0)] == NO_FINGERPRINT).nonzero()
    lasts = with_bytes[with_bytes.searchsorted(empty)]
    rows = found.writes.select(lasts)
    right = _is_right(sequence.contexts_at(rows.position), rows)
    right &= loaded.slots[lasts] // page == loaded.slots[empty] // page
    rows.position[:] -= lasts - empty
    rows.context[:] = sequence.contexts_at(rows.position)
    rows.fingerprint[:] = NO_FINGERPRINT
    found.put(empty[right], rows.select(right))
    found.is_repeated[empty] = found.is_repeated[lasts]


def _is_right(expected: Array, provenance: SlotProvenance) -> Array:
    right: Array = (expected == provenance.context) & (expected >= FIRST_DIGEST)
    return right


def load(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    sequence = state.sequence(event.request)
    state.transfers.pop((event.source, event.info["transfer"]), None)
    loaded = _loaded(pool, event)
    slots = loaded.slots
    pool.result.fingerprints += len(event.digests)
    found = _identify(state, event, loaded)
    is_hit = _is_prefix_hit(pool, loaded)
    unchanged = _unchanged(pool, loaded) & ~is_hit
    # Unchanged bytes that match no save show that the load was short if they are wrong, and nothing if they are right.
    old = pool.provenance(slots)
    lacks_a_match = unchanged & (found.writes.context == UNKNOWN)
    unchanged &= ~(lacks_a_match & _is_right(sequence.contexts_at(old.position), old))
    found.put(lacks_a_match & unchanged, old.select(lacks_a_match & unchanged))
    _spread_over_rows(found, loaded, sequence, pool.page)
    arrived = found.writes
    expected = sequence.contexts_at(arrived.position)
    right = _is_right(expected, arrived)

    in_place = (arrived.position == event.at + np.arange(len(slots))) & (arrived.context >= FIRST_DIGEST)
    changed = ~unchanged & ~is_hit
    # A slot's old KV may happen to be what the store wrote over it, as is likely if the rest is that writer's too.
    rewritten = in_place & np.isin(arrived.writer, arrived.writer[changed & in_place & ~right])
    rewritten |= in_place & (expected == UNKNOWN)  # as when a request's adapter has yet to be loaded
    filled = changed | (unchanged & (right | rewritten))
    pool.recent_writes.add(arrived.select(filled & right))  # so they are not forgotten
    # The bytes cannot say which of several requests' equal KV was saved, so the hit is blamed on none of them.
    arrived.writer[right & found.is_repeated & (arrived.taint == 0)] = sequence.number
    _fill(state, sequence, pool, slots[filled], arrived.select(filled), right[filled], event.seq)

    unfilled = ~filled & ~is_hit
    if not filled.any() and in_place[unfilled].all():  # a wrong entry and a load that did nothing look the same
        pool.write_kind[slots[unfilled]] = UNCLEAR
        pool.clear_routes(slots[unfilled])
    elif unfilled.any():
        state.results.short_receipts[event.seq] = int(np.count_nonzero(~unfilled))
    if (filled & (arrived.context == UNKNOWN) & (loaded.fingerprints != NO_FINGERPRINT)).any():
        state.results.has_unmatched_loads = True


def _fill(
    state: CheckerState,
    sequence: Sequence,
    pool: ShadowPool,
    slots: Array,
    arrived: SlotProvenance,
    right: Array,
    seq: int,
) -> None:
    writes.copy_in(state, sequence, pool, pool.slots(to_runs(slots)), arrived, seq)
    pool.context_before_gap[slots] = UNKNOWN
    pool.fingerprinted[slots] = seq
    if pool.has_nan:
        pool.nan[slots] = False
    # A prefix cache may load into slots of its own, which the request then shares.
    rightful = np.isin(pool.owner[slots], (0, sequence.number)) | right
    pool.write_kind[slots[rightful]] = np.where(right[rightful], RIGHT_COPY, WRONG_COPY)
    pool.clear_routes(slots[right])
    copy_route.blame_the_key(pool, slots[arrived.context >= FIRST_DIGEST])
    pool.write_kind[slots[arrived.context == UNKNOWN]] = PRESUMED
