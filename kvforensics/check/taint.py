"""KV computed from wrong KV is wrong, although its tokens are right.

A step's writes and reads are one computation, so a bad read also taints what its own step wrote just before it.
Where events carry no step, that is taken to be the request's last write, if the wrong KV was there by then.
"""

import numpy as np

from kvforensics.check.pool import ShadowPool
from kvforensics.check.sequences import FirstBadRead, Holding, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.model import NO_FINGERPRINT, Event
from kvforensics.events.runs import Array


def _taint(pool: ShadowPool, indices: Array, request: int, bad_read: FirstBadRead) -> None:
    """Taint those of the slots that the request computed at or after the bad position."""
    affected = (pool.writer[indices] == request) & (pool.position[indices] >= bad_read.position)
    tainted = indices[affected & (pool.taint[indices] == 0)]
    if len(tainted):
        pool.taint[tainted] = bad_read.origin
        pool.has_taint = True
        if pool.recent_writes.has_listener:  # a store may yet save them, and their fingerprints came before the read
            pool.recent_writes.add(pool.provenance(tainted[pool.fingerprint[tainted] != NO_FINGERPRINT]))
        pool.invalidate_watchers(tainted)
        if pool.other_claims[tainted].any():
            pool.invalidate()
        else:  # a slot that is not watched is read at the position that it was computed for
            pool.checked_to[request] = min(pool.checked_to[request], pool.position[tainted].min())


def on_write(sequence: Sequence, pool: ShadowPool, slots: Slots, event: Event) -> None:
    sequence.holding(pool).last_write = event.seq, slots
    with_bad_reads = [holding for holding in sequence.holdings.values() if holding.first_bad_read]
    with_bad_reads.sort(key=lambda holding: holding.last_read.seq)  # the earliest becomes the origin
    for holding in with_bad_reads:
        bad_read = holding.first_bad_read
        if bad_read is None or bad_read.step != event.step:
            continue
        # A recurrent state is read and then written, at the same position if the request is new and has one token.
        recomputes = event.at < bad_read.position if holding.pool.recurrent else event.at <= bad_read.position
        if recomputes and not event.step:
            holding.first_bad_read = None
        else:
            _taint(pool, slots.indices, sequence.number, bad_read)


def on_bad_read(
    state: CheckerState, sequence: Sequence, holding: Holding, bad_read: FirstBadRead, previous_read: int
) -> None:
    holding.first_bad_read = bad_read
    state.last_bad_step[sequence.number] = bad_read.step
    if not holding.last_read.discarded:
        state.read_listener.on_bad_read(sequence.number, bad_read.position, holding.last_read.seq)
    if bad_read.step:
        for pool in (held.pool for held in sequence.holdings.values()):
            if pool.step == bad_read.step:
                written = [slots.indices if isinstance(slots, Slots) else slots for slots in pool.step_writes]
                _taint(pool, np.concatenate(written), sequence.number, bad_read)
    elif holding.last_write and not holding.pool.recurrent:  # a recurrent state is written after it is read
        pool = holding.pool
        seq, slots = holding.last_write
        bad_slot = holding.table[bad_read.position]
        if seq > previous_read and max(pool.computed[bad_slot], pool.replaced[bad_slot]) <= seq:
            _taint(pool, slots.indices[pool.computed[slots.indices] == seq], sequence.number, bad_read)
