"""The shadow table: our copy, on the device, of each request's block table as of its last step.

The device compares the engine's tables with it, and logs only the entries that differ. The collector applies that log
to a copy of its own. This module decides where each request's entries lie.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.events.raw_step import CAPACITIES, IS_NEW, OFFSETS, Move
from kvforensics.events.runs import Array
from kvforensics.probe.device.allocator import FreeList

_MIN_GROWTH_ROOM = 2048  # a new region has room for this many more positions, or an eighth more if that is larger
_LOW_ROOM = 256  # once one request has less room than this, those with less than twice as much get a larger region
_MAX_MOVED_ENTRIES = 1 << 19  # in one step, since a moved region is logged whole
_MARGIN = 64  # positions, for a kernel that reads further than the scheduler meant


class ShadowFull(Exception):
    """The batch's block tables do not fit in the shadow table."""


class ShadowMemory:
    """One probe's shadow table. Offset 0 is in no region."""

    def __init__(self, device: Tensor) -> None:
        self.device = device
        self.size = len(device)
        self.free_list = FreeList(1, self.size)


class Regions(NamedTuple):
    """Where each request of a step has its entries in the shadow table."""

    columns: Array  # OFFSETS, CAPACITIES and IS_NEW, as the kernel takes them
    total_capacity: int
    max_capacity: int
    new_capacity: int  # of the new regions together
    moves: Sequence[Move] = ()


_NO_REGIONS = Regions(np.zeros((3, 0), np.int64), 0, 0, 0)


class ShadowTable:
    """One pool's regions, for the batches of one `StepRecorder`."""

    def __init__(self, memory: ShadowMemory, tokens_per_entry: int) -> None:
        self.memory = memory
        self._tokens_per_entry = tokens_per_entry
        self._regions = _NO_REGIONS
        self.headroom = 0  # positions that every request can grow by before `assign_regions` must look again

    def clear(self) -> None:
        self._release(self._regions.columns)

    def assign_regions(self, previous_rows: Array | None, growth: int, max_seq_lens: Callable[[], Array]) -> Regions:
        """`previous_rows` is as in `StepLayout`. No request has grown by more than `growth` since the last call."""
        self.headroom -= growth
        if previous_rows is None and self.headroom >= 0:
            return self._regions
        lengths = max_seq_lens() + _MARGIN
        if previous_rows is None:
            previous_rows = np.arange(len(lengths))

        # Each request's region so far, or zeros if it has none.
        continuing = previous_rows >= 0
        last_columns = self._regions.columns
        if last_columns.size:
            before = np.where(continuing, last_columns.take(previous_rows, 1), 0)
        else:
            before = np.zeros((3, len(previous_rows)), np.int64)
        room = before[CAPACITIES] * self._tokens_per_entry - lengths
        needs_region = ~continuing
        if np.count_nonzero(continuing & (room < _LOW_ROOM)):
            needs_region |= room < 0
            needs_region[_rows_to_move(room, before[CAPACITIES])] = True

        unused = np.ones(last_columns.shape[1], np.bool_)
        unused[previous_rows[~needs_region]] = False
        for row in unused.nonzero()[0].tolist():
            self.memory.free_list.free(int(last_columns[OFFSETS, row]), int(last_columns[CAPACITIES, row]))
        columns = np.where(needs_region, 0, before)
        try:
            self._allocate(columns, needs_region, lengths)
        except ShadowFull:  # the free memory may only be fragmented, so place every request anew
            needs_region = np.ones_like(needs_region)
            columns = np.zeros_like(columns)
            self._allocate(columns, needs_region, lengths)

        capacities = columns[CAPACITIES]
        self._regions = Regions(columns, int(capacities.sum()), int(capacities.max()), 0)
        self.headroom = int((capacities * self._tokens_per_entry - lengths).min()) - _LOW_ROOM
        moves = [
            (int(before[OFFSETS, row]), int(columns[OFFSETS, row]), int(min(before[CAPACITIES, row], capacities[row])))
            for row in (needs_region & continuing).nonzero()[0].tolist()
        ]
        columns = columns.copy()  # they are new in this step only
        columns[IS_NEW] = needs_region
        new_capacity = int(capacities @ needs_region)
        return Regions(columns, self._regions.total_capacity, self._regions.max_capacity, new_capacity, moves)

    def _allocate(self, columns: Array, needs_region: Array, lengths: Array) -> None:
        """Fill in the missing regions. If they do not fit, all of this table's regions are freed."""
        for row in needs_region.nonzero()[0].tolist():
            length = int(lengths[row])
            capacity = (length + max(_MIN_GROWTH_ROOM, length // 8)) // self._tokens_per_entry + 1
            offset = self.memory.free_list.allocate(capacity)
            if offset is None:
                self._release(columns)
                raise ShadowFull
            columns[OFFSETS, row] = offset
            columns[CAPACITIES, row] = capacity

    def _release(self, columns: Array) -> None:
        for offset, capacity, _ in columns.T.tolist():
            if capacity:
                self.memory.free_list.free(offset, capacity)
        self._regions = _NO_REGIONS
        self.headroom = 0


def _rows_to_move(room: Array, capacities: Array) -> Array:
    """The requests that are short of room, the shortest first, as far as one step should log."""
    rows = np.flatnonzero(room < 2 * _LOW_ROOM)
    rows = rows[room[rows].argsort()]
    moved_before = capacities[rows].cumsum() - capacities[rows]
    chosen: Array = rows[moved_before < _MAX_MOVED_ENTRIES]
    return chosen
