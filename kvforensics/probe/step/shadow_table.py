"""The shadow table: our copy of each request's block table as of its last step, on the device and on the host.

The device compares the engine's tables with its copy, and logs only the entries that differ. The host applies that log
to its own copy. So once a step's results have arrived, the two agree wherever the device's is not `UNSEEN`.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.events.model import NO_NUMBERS
from kvforensics.events.runs import Array
from kvforensics.probe.device.kernel_args import CAPACITIES, IS_NEW, OFFSETS

_MIN_GROWTH_ROOM = 2048  # a new region has room for this many more positions, or an eighth more if that is larger
_LOW_ROOM = 512  # once one request has outgrown its region, all with less room than this are moved too
_MARGIN = 64  # positions, for a kernel that reads further than the scheduler meant


class ShadowFull(Exception):
    """The batch's block tables do not fit in the shadow table."""


class ShadowMemory:
    """One probe's shadow table, with a first-fit allocator of regions. Offset 0 is in no region."""

    def __init__(self, device: Tensor) -> None:
        self.device = device
        self.host = np.empty(len(device), np.int32)
        self._free_bounds = [1, len(device)]  # start, stop, start, stop...

    def allocate(self, size: int) -> int:
        bounds = self._free_bounds
        for index in range(0, len(bounds), 2):
            start, stop = bounds[index : index + 2]
            if start + size <= stop:
                bounds[index : index + 2] = [start + size, stop] if start + size < stop else []
                return start
        raise ShadowFull

    def free(self, start: int, size: int) -> None:
        for bound in (start, start + size):
            index = bisect.bisect_left(self._free_bounds, bound)
            if self._free_bounds[index : index + 1] == [bound]:  # merges with a free neighbour
                del self._free_bounds[index]
            else:
                self._free_bounds.insert(index, bound)


class Regions(NamedTuple):
    """Where each request of a step has its entries in the shadow table."""

    columns: Array  # OFFSETS, CAPACITIES and IS_NEW, as the kernel takes them
    total_capacity: int
    max_capacity: int
    new_capacity: int  # of the new regions together
    moves: Sequence[tuple[int, int, int]] = ()  # old offset, new offset, size


_NO_REGIONS = Regions(np.zeros((3, 0), np.int64), 0, 0, 0)


class ShadowTable:
    """One pool's regions, for the batches of one `StepRecorder`."""

    def __init__(self, memory: ShadowMemory, tokens_per_entry: int) -> None:
        self.memory = memory
        self._tokens_per_entry = tokens_per_entry
        self._regions = _NO_REGIONS
        self._headroom = 0  # positions that every request can still grow by

    def clear(self) -> None:
        self._release(self._regions.columns)

    def assign_regions(self, previous_rows: Array | None, growth: int, max_seq_lens: Callable[[], Array]) -> Regions:
        """`previous_rows` is as in `HostStep`. No request has grown by more than `growth` positions since that step."""
        self._headroom -= growth
        if previous_rows is None and self._headroom >= 0:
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
        any_outgrown = np.count_nonzero(continuing & (room < 0))
        needs_region = room < _LOW_ROOM if any_outgrown else ~continuing

        unused = np.ones(last_columns.shape[1], np.bool_)
        unused[previous_rows[~needs_region]] = False
        for row in unused.nonzero()[0].tolist():
            self.memory.free(int(last_columns[OFFSETS, row]), int(last_columns[CAPACITIES, row]))
        columns = np.where(needs_region, 0, before)
        try:
            self._allocate(columns, needs_region, lengths)
        except ShadowFull:  # the free memory may only be fragmented, so place every request anew
            needs_region = np.ones_like(needs_region)
            columns = np.zeros_like(columns)
            self._allocate(columns, needs_region, lengths)

        capacities = columns[CAPACITIES]
        self._regions = Regions(columns, int(capacities.sum()), int(capacities.max()), 0)
        self._headroom = int((capacities * self._tokens_per_entry - lengths).min())
        moves = [
            (before[OFFSETS, row], columns[OFFSETS, row], min(before[CAPACITIES, row], capacities[row]))
            for row in (needs_region & continuing).nonzero()[0].tolist()
        ]
        columns = columns.copy()  # they are new in this step only
        columns[IS_NEW] = needs_region
        new_capacity = int(capacities @ needs_region)
        return Regions(columns, self._regions.total_capacity, self._regions.max_capacity, new_capacity, moves)

    def _allocate(self, columns: Array, needs_region: Array, lengths: Array) -> None:
        """Fill in the missing regions. If they do not fit, all of this table's regions are freed."""
        try:
            for row in needs_region.nonzero()[0].tolist():
                length = int(lengths[row])
                capacity = (length + max(_MIN_GROWTH_ROOM, length // 8)) // self._tokens_per_entry + 1
                columns[OFFSETS, row] = self.memory.allocate(capacity)
                columns[CAPACITIES, row] = capacity
        except ShadowFull:
            self._release(columns)
            raise

    def _release(self, columns: Array) -> None:
        for offset, capacity, _ in columns.T.tolist():
            if capacity:
                self.memory.free(offset, capacity)
        self._regions = _NO_REGIONS
        self._headroom = 0

    def apply_log(self, regions: Regions, log: Array, last_offsets: Array, last_entries: Array) -> dict[int, Array]:
        """Bring the host's copy up to date. Returns, by batch row, which of a request's entries have changed."""
        host = self.memory.host
        edits = {}
        if regions.moves:
            # All are read before any is written, as a new region may overlap another request's old one.
            moved = [(target, host[origin : origin + size].copy()) for origin, target, size in regions.moves]
            for target, entries in moved:
                host[target : target + len(entries)] = entries
        if len(log):
            offsets = log >> 32
            values = log.astype(np.int32)
            any_continuing = regions.new_capacity < regions.total_capacity or regions.moves
            changed = np.sort(offsets[host[offsets] != values]) if any_continuing else NO_NUMBERS
            host[offsets] = values
            region_offsets, capacities, _ = regions.columns
            starts = changed.searchsorted(region_offsets)
            stops = changed.searchsorted(region_offsets + capacities)
            for row in (stops > starts).nonzero()[0].tolist():
                edits[row] = changed[starts[row] : stops[row]] - region_offsets[row]
        host[last_offsets] = last_entries
        return edits
