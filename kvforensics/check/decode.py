"""A decode step, checked for the whole batch at once where nothing can be wrong.

Take a request whose table is checked up to its new token, and which writes that token to a slot that it alone holds.
Its read is right, or unverified if its context is unknown.
"""

from collections.abc import Iterable

import numpy as np

from kvforensics.check.pool import BY_OWNER, UNFILLED
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST, NO_FINGERPRINT, TOKENS_REPEATED, Event, decode_columns, split_decode


def decode(state: CheckerState, event: Event) -> Iterable[Event]:
    """Apply the step for the requests that need no closer look, and return single-request events for the rest."""
    pool = state.pools[event.pool]
    columns = decode_columns(event)[:4]
    contexts = event.digests
    slots = columns[3]
    tokens_ahead = int(event.ref == TOKENS_REPEATED)  # 1 if an earlier event has brought this step's tokens
    pool.invalidate_watchers(slots)
    if state.kernels and not pool.has_nan:
        by_request = pool.checked_from, pool.checked_to, state.lengths, state.last_bad_step, state.has_deferred
        by_slot = pool.kernel_columns()
        if state.kernels.decode(columns, contexts, tokens_ahead, event.step, event.seq, by_request, *by_slot):
            pool.note_write(event.step, slots)
            state.defer_decode(event, columns, contexts)
            return ()
    requests = columns[0]
    positions = columns[1]
    firsts = columns[2]  # the first position that each request reads
    if pool.has_nan or np.count_nonzero(pool.owner[slots] != requests) or np.count_nonzero(pool.other_claims[slots]):
        return split_decode(event, pool.ring)

    suspect = pool.checked_to[requests] != positions
    suspect |= pool.checked_from[requests] > firsts
    suspect |= state.lengths[requests] != (positions + 1 if tokens_ahead else positions)
    if pool.ring:
        suspect |= contexts < FIRST_DIGEST
    write_kinds = pool.write_kind[slots]
    if np.count_nonzero(write_kinds):
        overwritten = pool.position[slots]
        suspect |= (write_kinds != UNFILLED) & (overwritten >= firsts) & (overwritten < positions)
    if state.origins:
        suspect |= state.last_bad_step[requests] == event.step

    rest: Iterable[Event] = ()
    if np.count_nonzero(suspect):
        # In a ring, the rest would have to read before these writes.
        if pool.ring or suspect.all():
            return split_decode(event, pool.ring)
        rest = split_decode(event, pool.ring, suspect)
        columns = columns[:, ~suspect]
        contexts = contexts[~suspect]
        requests, positions, firsts, slots = columns

    pool.context[slots] = contexts
    pool.writer[slots] = requests
    pool.position[slots] = positions
    pool.computed[slots] = event.seq
    pool.write_kind[slots] = BY_OWNER
    if pool.has_taint:
        pool.taint[slots] = 0
    if pool.has_fingerprints:
        pool.fingerprint[slots] = NO_FINGERPRINT
    if contexts[contexts.argmin()] < FIRST_DIGEST:
        pool.watch(slots[contexts < FIRST_DIGEST], requests[contexts < FIRST_DIGEST])
    pool.note_write(event.step, slots)
    lengths = positions + 1
    pool.checked_from[requests] = firsts
    pool.checked_to[requests] = lengths
    state.lengths[requests] = lengths
    state.has_deferred[requests] = True
    state.defer_decode(event, columns, contexts)
    return rest
