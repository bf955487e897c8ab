"""A decode step, checked for the whole batch at once where nothing can be wrong.

A request whose table is quiet, and which writes its next token to a slot that it alone holds, reads rightly, or
unverified if its context is unknown.
"""

from collections.abc import Iterable

import numpy as np

from kvforensics.check.pool import BY_OWNER, UNFILLED
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST, NO_FINGERPRINT, TOKENS_REPEATED, Event, decode_columns, split_decode


def decode(state: CheckerState, event: Event) -> Iterable[Event]:
    """Apply the step for the requests that need no closer look, and return plain events for the rest."""
    pool, columns, contexts = state.pools[event.pool], decode_columns(event)[:4], event.digests
    pool.restamping(columns[3])
    if state.kernels and not pool.has_nan:
        by_request = pool.quiet_from, pool.quiet_to, state.lengths, state.dirty_step, state.unsettled
        known = int(event.ref == TOKENS_REPEATED)
        if state.kernels.decode(columns, contexts, known, event.step, event.seq, by_request, *pool.columns()):
            pool.note_write(event.step, columns[3])
            state.defer(event, columns, contexts)
            return ()
    requests, positions, firsts, slots = columns[0], columns[1], columns[2], columns[3]
    if pool.has_nan or np.count_nonzero(pool.owner[slots] != requests) or np.count_nonzero(pool.others[slots]):
        return split_decode(event, pool.ring)

    loud = pool.quiet_to[requests] != positions
    loud |= pool.quiet_from[requests] > firsts
    loud |= state.lengths[requests] != (positions + 1 if event.ref == TOKENS_REPEATED else positions)
    if pool.ring:
        loud |= contexts < FIRST_DIGEST
    how = pool.how[slots]
    if np.count_nonzero(how):
        overwritten = pool.position[slots]
        loud |= (how != UNFILLED) & (overwritten >= firsts) & (overwritten < positions)
    if state.origins:
        loud |= state.dirty_step[requests] == event.step

    rest: Iterable[Event] = ()
    if np.count_nonzero(loud):
        # In a ring, the rest would have to read before these writes.
        if pool.ring or loud.all():
            return split_decode(event, pool.ring)
        rest = split_decode(event, pool.ring, loud)
        columns, contexts = columns[:, ~loud], contexts[~loud]
        requests, positions, firsts, slots = columns

    pool.context[slots] = contexts
    pool.writer[slots] = requests
    pool.position[slots] = positions
    pool.computed[slots] = event.seq
    pool.how[slots] = BY_OWNER
    if pool.has_taint:
        pool.taint[slots] = 0
    if pool.has_fingerprints:
        pool.fingerprint[slots] = NO_FINGERPRINT
    if contexts[contexts.argmin()] < FIRST_DIGEST:
        pool.watch(slots[contexts < FIRST_DIGEST], requests[contexts < FIRST_DIGEST])
    pool.note_write(event.step, slots)
    pool.quiet_from[requests] = firsts
    pool.quiet_to[requests] = state.lengths[requests] = positions + 1
    state.unsettled[requests] = True
    state.defer(event, columns, contexts)
    return rest
