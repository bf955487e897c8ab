"""Everything recorded that changes what a slot holds. Tokens are here too: they decide what is right."""

from types import ModuleType

import numpy as np

from kvforensics.check import copy_route, taint
from kvforensics.check.copy_route import CopySource
from kvforensics.check.pool import (
    BY_CACHE,
    BY_OWNER,
    BY_SHARER,
    LATE,
    RIGHT_COPY,
    STRAY,
    THE_CACHE,
    UNCLEAR,
    UNFILLED,
    WRONG_COPY,
    ShadowPool,
    SlotProvenance,
)
from kvforensics.check.sequences import ALLOCATED, NO_CLAIM, SHARED, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.model import BLANK, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import Array

_OTHER_LAYERS = np.uint64(0x9E3779B97F4A7C15)  # added to a context id, it gives one that is no context's


def tokens(state: CheckerState, event: Event) -> None:
    sequence = state.sequence(event.request)
    for holding in sequence.holdings.values():
        quiet_to = holding.pool.quiet_to
        quiet_to[event.request] = min(quiet_to[event.request], event.at)
    if state.senders and event.at < min(sequence.result.length, sequence.result.prompt_length):
        state.senders.add(sequence)  # its prompt is being replaced, and who sent the old one must not be forgotten
    sequence.set_contexts(event.at, event.digests)
    state.lengths[event.request] = sequence.result.length


def write(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    pool.restamping(slots)
    if not event.request:
        _blank(pool, slots)
        slots.put(pool.how, STRAY)
        slots.put(pool.computed, event.seq)
        return
    sequence = state.sequence(event.request)
    contexts, kernels = sequence.contexts(event.at, event.at + slots.count), None if pool.has_nan else state.kernels
    if not (kernels and kernels.fill(event.runs, event.request, event.at, event.seq, contexts, *pool.columns())):
        slots.put(pool.how, standing(sequence, pool, slots))
        slots.put(pool.context, contexts)
        slots.put(pool.writer, event.request)
        slots.put(pool.position, np.arange(event.at, event.at + slots.count, dtype=np.int32))
        slots.put(pool.computed, event.seq)
        clear_rare(pool, slots)
    pool.note_write(event.step, slots)
    if pool.recurrent and slots.count:
        sequence.holding(pool).state_length = event.at + slots.count
    taint.on_write(sequence, pool, slots, event)


def standing(sequence: Sequence, pool: ShadowPool, slots: Slots) -> Array | int:
    """By what right the request writes these slots. Disturbs whoever may be reading them."""
    holding = sequence.holding(pool)
    claims = holding.claims(slots)
    owned = not np.count_nonzero(claims != ALLOCATED)
    if not owned or np.count_nonzero(slots.take(pool.others)):
        pool.disturb()
    elif np.count_nonzero(filled := slots.take(pool.how) != UNFILLED):
        # A quiet slot's stamp has the position at which it is read. Drafts are overwritten at every step.
        overwritten = slots.take(pool.position)[filled]
        pool.quiet_to[sequence.number] = min(pool.quiet_to[sequence.number], overwritten.min())
    if owned:
        return BY_OWNER
    unheld = claims == NO_CLAIM
    never_held = STRAY if sequence.claims_known(pool) else UNCLEAR
    return np.select(
        [unheld & holding.has_released(slots.indices), unheld, claims == SHARED],
        [LATE, never_held, BY_SHARER],
        BY_OWNER,
    )


def clear_rare(pool: ShadowPool, slots: Slots) -> None:
    if pool.has_taint:
        slots.put(pool.taint, 0)
    if pool.has_fingerprints:
        slots.put(pool.fingerprint, NO_FINGERPRINT)
    if pool.has_nan:
        slots.put(pool.nan, 0)


def _blank(pool: ShadowPool, slots: Slots, context: int = BLANK) -> None:
    pool.restamping(slots)
    if np.count_nonzero(slots.take(pool.how)) and (slots.take(pool.owner).any() or slots.take(pool.others).any()):
        pool.disturb()
    slots.put(pool.context, context)
    slots.put(pool.writer, 0)
    clear_rare(pool, slots)


def outgoing(state: CheckerState, pool: ShadowPool, slots: Slots) -> SlotProvenance:
    if not state.kernels:
        stamps = pool.stamps(slots.indices)
    else:
        columns, gather = zip(pool.columns()[1], SlotProvenance.none(0), strict=True), state.kernels.gather
        stamps = SlotProvenance(
            *(gather(its, slots.runs) if len(its) else np.zeros(slots.count, none.dtype) for its, none in columns)
        )
    if pool.has_fingerprints:
        # What a gap hid in the source cannot be restored in the copy.
        stamps.fingerprint[stamps.context == UNKNOWN] = NO_FINGERPRINT
    return stamps


def land(
    state: CheckerState,
    sequence: Sequence,
    pool: ShadowPool,
    slots: Slots,
    stamps: SlotProvenance,
    seq: int,
    source: CopySource | None = None,
) -> None:
    """`source` is where the stamps were taken, if that is a pool of this engine."""
    inherited = copy_route.of_right_copy(source) if state.kernels else None  # first, as the two may overlap
    if state.kernels and slots.count and _land_rightly(state.kernels, sequence, pool, slots, stamps, seq):
        copy_route.store(pool, slots, inherited)
    else:
        _land_any(state, sequence, pool, slots, stamps, seq, source)
    holding = sequence.holding(pool)
    holding.last_copy = seq, slots.runs.copy()
    if pool.recurrent and slots.count:
        holding.state_length = int(stamps.position[-1]) + 1 if stamps.context[-1] != BLANK else 0


def _land_rightly(
    kernels: ModuleType, sequence: Sequence, pool: ShadowPool, slots: Slots, stamps: SlotProvenance, seq: int
) -> bool:
    contexts, brought = sequence.contexts(0, sequence.result.length), (stamps.context, stamps.position)
    arrivals = pool.landed, pool.copied_for
    if not kernels.land(slots.runs, sequence.number, seq, contexts, brought, pool.columns()[0], arrivals):
        return False
    pool.restamping(slots)
    pool.clear_provenance(slots)
    pool.has_taint |= bool(stamps.taint.max())
    pool.has_fingerprints |= bool(stamps.fingerprint.max())
    for column, values in zip(pool.columns()[1], stamps, strict=True):
        if len(column):
            kernels.scatter(column, slots.runs, values)
    return True


def _land_any(
    state: CheckerState,
    sequence: Sequence,
    pool: ShadowPool,
    slots: Slots,
    stamps: SlotProvenance,
    seq: int,
    source: CopySource | None,
) -> None:
    contexts = sequence.contexts(0, sequence.result.length + 1)
    right = (contexts.take(stamps.position, mode="clip") == stamps.context) & (stamps.context >= FIRST_DIGEST)
    how = standing(sequence, pool, slots)
    if np.all(how == BY_OWNER) and right.all():
        route = copy_route.of_right_copy(source)
    else:
        route = copy_route.of_copy(state, sequence, source, sequence.holding(pool), slots, right, seq)
    slots.put(pool.how, np.where(how == BY_OWNER, np.where(right, RIGHT_COPY, WRONG_COPY), how))
    pool.restamp(slots.indices, stamps)
    slots.put(pool.landed, seq)
    slots.put(pool.copied_for, sequence.number)
    copy_route.store(pool, slots, route)


def _land_for_cache(
    state: CheckerState, pool: ShadowPool, slots: Slots, stamps: SlotProvenance, seq: int, source: CopySource
) -> None:
    held = (slots.take(pool.owner) != 0) | (slots.take(pool.others) != 0)
    route = copy_route.of_cache_copy(state, source, pool, slots, held, seq)
    if held.any():
        pool.disturb()
    slots.put(pool.how, np.where(held, STRAY, BY_CACHE))
    pool.restamp(slots.indices, stamps)
    slots.put(pool.landed, seq)
    slots.put(pool.copied_for, THE_CACHE)
    copy_route.store(pool, slots, route)


def copy(state: CheckerState, event: Event) -> None:
    pool, source = state.pools[event.pool], state.pools[event.ref]
    slots, origins = pool.slots(event.runs), source.slots(event.numbers.reshape(-1, 2))
    stamps = outgoing(state, source, origins)
    if event.info.get("replicated"):  # another rank computed the bytes, and they may differ from this one's
        stamps.fingerprint[:] = NO_FINGERPRINT
    if event.request:
        land(state, state.sequence(event.request), pool, slots, stamps, event.seq, CopySource(source, origins))
    else:
        _land_for_cache(state, pool, slots, stamps, event.seq, CopySource(source, origins))
    if pool.has_nan or source.has_nan:
        pool.has_nan = True
        slots.put(pool.nan, origins.take(source.nan))


def scrub(state: CheckerState, event: Event) -> None:
    """A scrub is no write: a page that was zeroed on allocation is still unfilled."""
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    _blank(pool, slots)
    slots.put(pool.landed, event.seq)
    slots.put(pool.copied_for, 0)
    if pool.recurrent:  # this tells a cleared state, and any copy of it, from one that padding wrote
        slots.put(pool.computed, 0)


def overlay(state: CheckerState, event: Event) -> None:
    """The memory has served another pool, in another layout. If it says which slots, their KV is nobody's right KV."""
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    _blank(pool, slots, UNKNOWN)
    if event.ref:
        former = state.pools[event.ref]
        stamps = former.stamps(former.slots(event.numbers.reshape(-1, 2)).indices)
        stamps.context[stamps.context >= FIRST_DIGEST] += _OTHER_LAYERS
        stamps.fingerprint[:] = stamps.taint[:] = 0
        pool.restamp(slots.indices, stamps)


def shelve(pool: ShadowPool, indices: Array | slice) -> None:
    """Make stamps unknown until they are rewritten, or an unchanged fingerprint restores them."""
    contexts = pool.context[indices]
    pool.shelved[indices] = np.where(contexts == UNKNOWN, pool.shelved[indices], contexts)
    pool.context[indices] = UNKNOWN
    pool.disturb()
