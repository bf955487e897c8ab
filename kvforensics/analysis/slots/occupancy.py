"""Whose KV lies in which slot at which moment. The cost is one pass over the change log, however wide the view."""

from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading.slot_change_log import (
    ALLOCATED,
    CONTENT_SET,
    COPIED,
    GARBLED,
    NOBODY,
    NOT_OBSERVED,
    WRITTEN,
    SlotChangeLog,
)
from kvforensics.analysis.slots.clock import Clock
from kvforensics.events.runs import Array

# RESERVED: held, with nothing in it. LEFT_OVER: released, with its KV still in it.
# HANDED_ON: allocated again and not yet written, so that it still has the KV of an earlier request.
# OVERWRITTEN: allocated to one request, and since filled for another.
EMPTY, RESERVED, IN_USE, LEFT_OVER, HANDED_ON, OVERWRITTEN, NOT_KNOWN, GARBAGE = range(8)


class SlotGrid(NamedTuple):
    """Rows are slots, columns are moments."""

    states: Array
    writers: Array
    holders: Array  # the last to claim the slot, while anyone holds it
    content_entries: Array  # the log's last entry that set the content, or -1
    holder_entries: Array  # and the last that set the holder

    def hide(self, columns: Array) -> None:
        """Mark the moments that this mask selects as not observed."""
        self.states[:, columns] = NOT_KNOWN
        self.writers[:, columns] = NOBODY
        self.holders[:, columns] = NOBODY
        self.content_entries[:, columns] = -1
        self.holder_entries[:, columns] = -1


def sample(log: SlotChangeLog, has_claims: bool, slots: range, moments: Array, clock: Clock) -> SlotGrid:
    """The state of each of these slots at each of these moments, which must ascend."""
    until = log.entries_until(clock.field, moments + clock.start)
    # For each cell, the last entry that set its content, that set its holder, that filled it and that allocated it.
    latest = np.full((4, len(moments), len(slots)), -1, np.int32 if len(log.ops) < 2**31 else np.int64)
    for entries, rows in log.touches(slots, int(until[-1])):
        ops = log.ops[entries]
        entries = entries.astype(latest.dtype)
        cells = np.searchsorted(until, entries, side="right") * len(slots) + rows
        for layer, chosen in enumerate([ops <= CONTENT_SET, ops > CONTENT_SET, ops <= COPIED, ops == ALLOCATED]):
            np.maximum.at(latest[layer].reshape(-1), cells[chosen], entries[chosen])
    content_entries, holder_entries, filled, allocated = np.maximum.accumulate(latest, axis=1).transpose(0, 2, 1)
    writers = log.values_of(content_entries)
    holders = log.values_of(holder_entries)

    held = holders > 0
    rules = {  # the first that applies wins
        NOT_KNOWN: writers == NOT_OBSERVED,
        GARBAGE: writers == GARBLED,
        RESERVED: (writers == NOBODY) & held,
        EMPTY: writers == NOBODY,
        OVERWRITTEN: _is_overwritten(
            log, held & (holder_entries == allocated) & (writers != holders), filled, allocated
        ),
        IN_USE: (held & (filled > allocated)) | (holders == NOT_OBSERVED) | (not has_claims),
        HANDED_ON: held,
    }
    states = np.select(list(rules.values()), list(map(np.uint8, rules)), np.uint8(LEFT_OVER))
    return SlotGrid(states, writers.clip(0), holders.clip(0), content_entries, holder_entries)


def _is_overwritten(log: SlotChangeLog, has_other_writer: Array, filled: Array, allocated: Array) -> Array:
    """A transfer or a copy that was made for the holder rightly brings another writer's KV."""
    overwritten: Array = has_other_writer & (filled > allocated)
    entries = filled[overwritten]
    overwritten[overwritten] = (log.ops[entries] == WRITTEN) | (log.change_of(entries)["request"] == NOBODY)
    return overwritten
