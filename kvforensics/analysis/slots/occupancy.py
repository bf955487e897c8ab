"""Whose KV lies in which slot at which moment. The cost is one pass over the trail, however wide the view."""

from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading.slot_change_log import (
    ALLOCATED,
    COPIED,
    GARBLED,
    NOBODY,
    RESTAMPED,
    UNOBSERVED,
    SlotChangeLog,
)
from kvforensics.analysis.slots.clock import Clock
from kvforensics.events.runs import Array

# HANDED_ON: allocated anew and not yet written, so that it still holds the KV of an earlier request.
EMPTY, RESERVED, IN_USE, LEFT_OVER, HANDED_ON, NOT_KNOWN, GARBAGE = range(7)


class Grid(NamedTuple):
    """Rows are slots, columns are moments. `written` and `claimed` are entries of the trail, or -1."""

    states: Array
    writers: Array
    holders: Array  # the last to claim the slot, while anyone holds it
    written: Array
    claimed: Array

    def hide(self, moments: Array) -> None:
        """Nothing is known of the columns that this mask selects."""
        self.states[:, moments] = NOT_KNOWN
        self.writers[:, moments] = self.holders[:, moments] = 0
        self.written[:, moments] = self.claimed[:, moments] = -1


def sample(trail: SlotChangeLog, has_claims: bool, slots: range, moments: Array, clock: Clock) -> Grid:
    """`moments` must ascend."""
    until = trail.entries_until(clock.field, moments + clock.start)
    # For each cell, the last entry that set its content, that set its claim, that filled it and that allocated it.
    latest = np.full((4, len(moments), len(slots)), -1, np.int32 if len(trail.ops) < 2**31 else np.int64)
    for entries, rows in trail.touches(slots, int(until[-1])):
        ops, entries = trail.ops[entries], entries.astype(latest.dtype)
        cells = np.searchsorted(until, entries, side="right") * len(slots) + rows
        for layer, chosen in enumerate([ops <= RESTAMPED, ops > RESTAMPED, ops <= COPIED, ops == ALLOCATED]):
            np.maximum.at(latest[layer].reshape(-1), cells[chosen], entries[chosen])
    written, claimed, filled, allocated = np.maximum.accumulate(latest, axis=1).transpose(0, 2, 1)
    writers, holders = _values(trail, written), _values(trail, claimed)

    held, in_use = holders > 0, (holders > 0) & (filled > allocated) | (holders == UNOBSERVED) | (not has_claims)
    rules = [writers == UNOBSERVED, writers == GARBLED, (writers == NOBODY) & held, writers == NOBODY, in_use, held]
    choices = np.array([NOT_KNOWN, GARBAGE, RESERVED, EMPTY, IN_USE, HANDED_ON], np.uint8)
    states = np.select(rules, list(choices), np.uint8(LEFT_OVER))
    return Grid(states, writers.clip(0), holders.clip(0), written, claimed)


def _values(trail: SlotChangeLog, entries: Array) -> Array:
    return np.where(entries < 0, NOBODY, trail.values[entries]) if len(trail.values) else np.zeros_like(entries)


def last_writes(trail: SlotChangeLog, slots: Array, seqs: Array) -> tuple[Array, Array]:
    """For each slot as of its own event: its writer or what stands for one, and whether a copy brought the KV."""
    order = np.argsort(slots)
    until, latest = trail.entries_until("seq", seqs[order]), np.full(len(slots), -1)
    for entries, rows in trail.touches(slots[order], int(until.max(initial=0))):
        chosen = (entries < until[rows]) & (trail.ops[entries] <= RESTAMPED)
        np.maximum.at(latest, order[rows[chosen]], entries[chosen])
    copied = np.zeros(len(slots), np.bool_)
    copied[latest >= 0] = trail.ops[latest[latest >= 0]] == COPIED
    return _values(trail, latest), copied
