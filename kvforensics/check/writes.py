"""The recorded events that change what a slot holds. Tokens are here too, as they decide what is right."""

from types import ModuleType

import numpy as np

from kvforensics.check import copy_route, taint
from kvforensics.check.copy_route import CopyRoute, CopySource
from kvforensics.check.pool import (
    BY_CACHE,
    BY_OWNER,
    BY_SHARER,
    LATE,
    PROVENANCE_DTYPES,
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
        checked_to = holding.pool.checked_to
        checked_to[event.request] = min(checked_to[event.request], event.at)
    if state.senders and event.at < min(sequence.result.length, sequence.result.prompt_length):
        state.senders.add(sequence)  # its prompt is being replaced, and who sent the old one must not be forgotten
    sequence.set_contexts(event.at, event.digests)
    state.lengths[event.request] = sequence.result.length


def write(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    pool.invalidate_watchers(slots)
    if not event.request:  # padding, or a dummy run
        _blank(pool, slots)
        slots.put(pool.write_kind, STRAY)
        slots.put(pool.computed, event.seq)
        return
    sequence = state.sequence(event.request)
    stop = event.at + slots.count
    contexts = sequence.contexts(event.at, stop)
    kernels = None if pool.has_nan else state.kernels
    if not (
        kernels and kernels.write(event.runs, event.request, event.at, event.seq, contexts, *pool.kernel_columns())
    ):
        slots.put(pool.write_kind, _begin_write(sequence, pool, slots))
        slots.put(pool.context, contexts)
        slots.put(pool.writer, event.request)
        slots.put(pool.position, np.arange(event.at, stop, dtype=np.int32))
        slots.put(pool.computed, event.seq)
        clear_rare_columns(pool, slots)
    pool.note_write(event.step, slots)
    if pool.recurrent and slots.count:
        sequence.holding(pool).state_length = stop
    taint.on_write(sequence, pool, slots, event)


def _begin_write(sequence: Sequence, pool: ShadowPool, slots: Slots) -> Array | int:
    """Invalidate the requests that may be reading these slots, and return each slot's new `write_kind`."""
    holding = sequence.holding(pool)
    claims = holding.claims(slots)
    owns_all = not np.count_nonzero(claims != ALLOCATED)
    if np.count_nonzero(slots.take(pool.other_claims)):
        pool.invalidate()
    elif not owns_all:
        pool.checked_to[slots.take(pool.owner)] = 0  # any other reader watches them
    elif np.count_nonzero(filled := slots.take(pool.write_kind) != UNFILLED):
        # A checked slot is read at the position that it was computed for. Drafts are overwritten at every step.
        overwritten = slots.take(pool.position)[filled]
        pool.checked_to[sequence.number] = min(pool.checked_to[sequence.number], overwritten.min())
    if owns_all:
        return BY_OWNER
    unheld = claims == NO_CLAIM
    never_held = STRAY if sequence.claims_known(pool) else UNCLEAR
    return np.select(
        [unheld & holding.has_released(slots.indices), unheld, claims == SHARED],
        [LATE, never_held, BY_SHARER],
        BY_OWNER,
    )


def clear_rare_columns(pool: ShadowPool, slots: Slots) -> None:
    if pool.has_taint:
        slots.put(pool.taint, 0)
    if pool.has_fingerprints:
        slots.put(pool.fingerprint, NO_FINGERPRINT)
    if pool.has_nan:
        slots.put(pool.nan, 0)


def _blank(pool: ShadowPool, slots: Slots, context: int = BLANK) -> None:
    pool.invalidate_watchers(slots)
    if np.count_nonzero(slots.take(pool.write_kind)) and pool.is_held(slots).any():
        pool.invalidate()
    slots.put(pool.context, context)
    slots.put(pool.writer, 0)
    clear_rare_columns(pool, slots)


def copy(state: CheckerState, event: Event) -> None:
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    source_pool = state.pools[event.ref]
    source = CopySource(source_pool, source_pool.slots(event.numbers.reshape(-1, 2)))
    if event.pool != event.ref:
        state.copy_links.add((event.pool, event.ref))
    provenance = copy_out(state, source_pool, source.slots)
    if event.info.get("replicated"):  # another rank computed the bytes, and they may differ from this one's
        provenance.fingerprint[:] = NO_FINGERPRINT
    if event.request:
        copy_in(state, state.sequence(event.request), pool, slots, provenance, event.seq, source)
    else:
        _copy_in_for_cache(state, pool, slots, provenance, event.seq, source)
    if pool.has_nan or source_pool.has_nan:
        pool.has_nan = True
        slots.put(pool.nan, source.slots.take(source_pool.nan))


def copy_out(state: CheckerState, pool: ShadowPool, slots: Slots) -> SlotProvenance:
    """The provenance that a copy of these slots takes along."""
    if state.kernels:
        columns = tuple(np.empty(slots.count, dtype) for dtype in PROVENANCE_DTYPES)
        state.kernels.gather_provenance(slots.runs, columns, 0, *pool.kernel_columns())
        provenance = SlotProvenance(*columns)
    else:
        provenance = pool.provenance(slots.indices)
    if pool.has_fingerprints:
        # What a gap hid in the source cannot be restored in the copy.
        provenance.fingerprint[provenance.context == UNKNOWN] = NO_FINGERPRINT
    return provenance


def copy_in(
    state: CheckerState,
    sequence: Sequence,
    pool: ShadowPool,
    slots: Slots,
    provenance: SlotProvenance,
    seq: int,
    source: CopySource | None = None,
) -> None:
    """Copied KV arrives for a request. `source` is where it was read, if that is a pool of this engine."""
    holding = sequence.holding(pool)
    kernels = state.kernels
    route = None  # it is found first, as source and target may overlap
    if kernels and source and kernels.was_any_copied(source.slots.runs, source.pool.columns):
        route = copy_route.of_right_copy(source)
    if kernels and slots.count and _copy_in_compiled(kernels, sequence, pool, slots, provenance, seq):
        copy_route.store(pool, slots, route)
    else:
        contexts = sequence.contexts(0, sequence.result.length + 1)
        expected = contexts.take(provenance.position, mode="clip")
        right = (expected == provenance.context) & (provenance.context >= FIRST_DIGEST)
        kinds = _begin_write(sequence, pool, slots)
        if np.all(kinds == BY_OWNER) and right.all():
            route = copy_route.of_right_copy(source)
        else:
            route = copy_route.of_copy(state, sequence, source, holding, slots, right, seq)
        slots.put(pool.write_kind, np.where(kinds == BY_OWNER, np.where(right, RIGHT_COPY, WRONG_COPY), kinds))
        _store_copy(pool, slots, provenance, route, seq, sequence.number)
    holding.last_copy = seq, slots.runs.copy()
    if pool.recurrent and slots.count:
        holding.state_length = int(provenance.position[-1]) + 1 if provenance.context[-1] != BLANK else 0


def _copy_in_compiled(
    kernels: ModuleType, sequence: Sequence, pool: ShadowPool, slots: Slots, provenance: SlotProvenance, seq: int
) -> bool:
    pool.has_fingerprints = pool.has_fingerprints or bool(provenance.fingerprint.any())
    contexts = sequence.all_contexts()
    if not kernels.copy_in(slots.runs, sequence.number, seq, contexts, tuple(provenance), *pool.kernel_columns()):
        return False
    pool.invalidate_watchers(slots)
    pool.clear_routes(slots)
    return True


def _copy_in_for_cache(
    state: CheckerState, pool: ShadowPool, slots: Slots, provenance: SlotProvenance, seq: int, source: CopySource
) -> None:
    held = pool.is_held(slots)
    route = copy_route.of_cache_copy(state, source, pool, slots, held, seq)
    if held.any():
        pool.invalidate()
    slots.put(pool.write_kind, np.where(held, STRAY, BY_CACHE))
    _store_copy(pool, slots, provenance, route, seq, THE_CACHE)


def _store_copy(
    pool: ShadowPool, slots: Slots, provenance: SlotProvenance, route: CopyRoute | None, seq: int, request: int
) -> None:
    pool.set_provenance(slots.indices, provenance)
    slots.put(pool.replaced, seq)
    slots.put(pool.copied_for, request)
    copy_route.store(pool, slots, route)


def scrub(state: CheckerState, event: Event) -> None:
    """A scrub is no write: a page that was zeroed on allocation is still unfilled."""
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    _blank(pool, slots)
    slots.put(pool.replaced, event.seq)
    slots.put(pool.copied_for, 0)
    if pool.recurrent:  # this tells a cleared state, and any copy of it, from one that padding wrote
        slots.put(pool.computed, 0)


def overlay(state: CheckerState, event: Event) -> None:
    """Another pool has used this memory, in another layout. If it is known which slots, their KV is wrong for all."""
    pool = state.pools[event.pool]
    slots = pool.slots(event.runs)
    _blank(pool, slots, UNKNOWN)
    if event.ref:
        other_pool = state.pools[event.ref]
        provenance = other_pool.provenance(other_pool.slots(event.numbers.reshape(-1, 2)).indices)
        provenance.context[provenance.context >= FIRST_DIGEST] += _OTHER_LAYERS
        provenance.fingerprint[:] = NO_FINGERPRINT
        provenance.taint[:] = 0
        pool.set_provenance(slots.indices, provenance)


def make_unknown(pool: ShadowPool, indices: Array | slice) -> None:
    """The slots' contexts stay unknown until they are rewritten, or an unchanged fingerprint restores them."""
    contexts = pool.context[indices]
    pool.context_before_gap[indices] = np.where(contexts == UNKNOWN, pool.context_before_gap[indices], contexts)
    pool.context[indices] = UNKNOWN
    pool.invalidate()
