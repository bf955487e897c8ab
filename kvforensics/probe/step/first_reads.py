"""The slots that a step read for the first time. They are fingerprinted again, to show any change since their write."""

import numpy as np

from kvforensics.events import raw_step
from kvforensics.events.runs import Array
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.plan import PoolPlan


def recheck_first_reads(fingerprinter: Fingerprinter, plan: PoolPlan, results: Array, log: Array) -> None:
    """`log` has the block-table entries that are new or have changed. The step's own writes need no second look."""
    shape = plan.pool.shape
    section = plan.section
    if plan.moves:  # these are logged whole, though their requests have read them before
        bounds = np.sort([bound for _, target, size in plan.moves for bound in (target, target + size)])
        log = log[bounds.searchsorted(log >> 32, "right") % 2 == 0]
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
    except raw_step.UnknownLayout:  # the collector records the gap
        return
    if shape.window and shape.trash >= 0:
        excluded = np.append(excluded, shape.trash)
    fingerprinter.on_first_reads(plan.pool, slots, excluded)
