"""The slots that a step read for the first time. They are fingerprinted again, to show any change since their write."""

import numpy as np

from kvforensics.events import raw_step
from kvforensics.events.runs import Array
from kvforensics.probe.step.plan import PoolPlan


def first_reads(plan: PoolPlan, results: Array, log: Array) -> tuple[Array, Array] | None:
    """The slots in `log`, which has the block-table entries that are new or have changed, and those to leave out.

    The step's own writes need no second look. Returns None if an entry is no slot: the collector records that gap.
    """
    shape = plan.pool.shape
    section = plan.section
    if plan.moves:  # these are logged whole, though their requests have read them before
        log = log[~_is_in(log, [bound for _, target, size in plan.moves for bound in (target, target + size)])]
    indices = log.astype(np.int32).astype(np.int64)
    unread = indices[:0]
    if section.tokens_per_entry > 1:
        offsets = np.arange(section.tokens_per_entry)
        indices = (indices[:, None] + offsets).ravel()
        # A request's last page is not read to its end.
        columns = section.columns(results)
        is_unread = offsets > (columns[raw_step.STOPS, :, None] - 1) % section.tokens_per_entry
        is_unread &= columns[raw_step.LAST_OFFSETS, :, None] != 0
        unread = (columns[raw_step.LAST_ENTRIES, :, None] + offsets)[is_unread]
    try:
        slots = shape.stored_here(shape.slots_in_table(indices))
        excluded = np.append(shape.slots_at(section.slot_mapping(results)), shape.slots_in_table(unread))
    except raw_step.UnknownLayout:
        return None
    if shape.window and shape.trash >= 0:
        excluded = np.append(excluded, shape.trash)
    return slots, excluded


def is_in_rows(plan: PoolPlan, results: Array, log: Array, rows: list[int]) -> Array:
    """Which records of the log are for these batch rows."""
    columns = plan.section.columns(results)
    offsets = columns[raw_step.OFFSETS, rows]
    return _is_in(log, np.append(offsets, offsets + columns[raw_step.CAPACITIES, rows]))


def _is_in(log: Array, bounds: Array | list[int]) -> Array:
    """`bounds` has the start and the stop of some regions of the shadow table."""
    is_in: Array = np.sort(bounds).searchsorted(log >> 32, "right") % 2 == 1
    return is_in
