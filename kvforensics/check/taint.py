"""KV computed from wrong KV is wrong, although its tokens are right.

A step's writes and reads are one computation, so a bad read also taints what its own step wrote just before it.
Where events carry no step, that is taken to be the request's last write, if the wrong KV was there by then.
"""

import numpy as np

from kvforensics.check.pool import ShadowPool
from kvforensics.check.sequences import FirstBadRead, Holding, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.model import Event
from kvforensics.events.runs import Array


def _spread(pool: ShadowPool, indices: Array, request: int, dirt: FirstBadRead) -> None:
    reached = (pool.writer[indices] == request) & (pool.position[indices] >= dirt.position) & (pool.taint[indices] == 0)
    if reached.any():
        pool.taint[indices[reached]] = dirt.origin
        pool.has_taint = True
        pool.restamping(indices[reached])
        pool.disturb(None if pool.others[indices[reached]].any() else request)


def on_write(sequence: Sequence, pool: ShadowPool, slots: Slots, event: Event) -> None:
    sequence.holding(pool).last_write = event.seq, slots
    dirty = [each for each in sequence.holdings.values() if each.dirt]
    dirty.sort(key=lambda each: each.last_read.seq)  # the first bad read is the origin
    for holding in dirty:
        dirt = holding.dirt
        if dirt is None or dirt.step != event.step:
            continue
        # A recurrent state is read and then written, at the same position if the request is new and has one token.
        anew = event.at < dirt.position if holding.pool.recurrent else event.at <= dirt.position
        if not event.step and anew:
            holding.dirt = None  # it is computing the bad position anew
        else:
            _spread(pool, slots.indices, sequence.number, dirt)


def on_dirty_read(
    state: CheckerState, sequence: Sequence, holding: Holding, dirt: FirstBadRead, previous_read: int
) -> None:
    holding.dirt, state.dirty_step[sequence.number] = dirt, dirt.step
    if dirt.step:
        for pool in (each.pool for each in sequence.holdings.values() if each.pool.step == dirt.step):
            written = [slots.indices if isinstance(slots, Slots) else slots for slots in pool.step_writes]
            _spread(pool, np.concatenate(written), sequence.number, dirt)
    elif holding.last_write and not holding.pool.recurrent:  # whose write follows its read
        pool, (seq, slots), bad_slot = holding.pool, holding.last_write, holding.table[dirt.position]
        if seq > previous_read and max(pool.computed[bad_slot], pool.landed[bad_slot]) <= seq:
            _spread(pool, slots.indices[pool.computed[slots.indices] == seq], sequence.number, dirt)
