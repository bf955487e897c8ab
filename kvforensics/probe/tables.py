"""Block tables as the kernel receives them, and which of them changed since the last step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.pool import Pool


class Tables(NamedTuple):
    """One pool's part of a step, on the device. All tensors are int64.

    Request i's table covers positions `firsts[i]` to `stops[i]`, and the first has `entries[starts[i]]`. An entry is
    the kernel's index of one slot or, if `paged`, of a page's first slot.
    """

    pool: Pool
    writes: Tensor
    entries: Tensor
    starts: Tensor
    firsts: Tensor
    stops: Tensor
    paged: bool = False
    read: bool = True

    def listed(self, row: int) -> tuple[int, Array]:
        """A request's first position, and its slots from there on. Waits for the device. Call within the step."""
        first, stop, page = int(self.firsts[row]), int(self.stops[row]), self.pool.page if self.paged else 1
        pages, offsets = np.divmod(np.arange(first, stop), page)
        entries = self.entries[int(self.starts[row]) :][: -(-stop // page) - first // page].cpu().numpy()
        return first, self.pool.slots_at(entries[pages - first // page] + offsets)


class Comparison:
    """Every entry is compared at every step, on the device and at fixed shapes, so nothing waits for a result."""

    def __init__(self) -> None:
        self._previous: tuple[Tensor, Tensor, Tensor, bool] | None = None

    def changed(self, tables: Tables, rows: Array | None) -> Tensor:
        """For each request, whether an entry differs from the one in row `rows[i]` of the last step's batch."""
        entries, starts, previous = tables.entries, tables.starts, self._previous
        origins = starts - (tables.firsts // tables.pool.page if tables.paged else tables.firsts)
        counts = (tables.stops + (tables.pool.page - 1)) // tables.pool.page if tables.paged else tables.stops
        self._previous = entries, origins, counts, tables.paged
        if previous is None or previous[3] != tables.paged or not len(previous[0]):
            return torch.ones_like(starts, dtype=torch.bool)
        old_entries, old_origins, old_counts, _ = previous
        if rows is not None:
            chosen = torch.from_numpy(rows).to(entries.device, non_blocking=True)
            old_origins, old_counts = old_origins[chosen], old_counts[chosen]

        # Indices are clamped throughout: one out of range would abort the engine's device.
        size = len(entries)
        starts = starts.clamp(0, size)
        strides = entries.new_ones(size + 1)
        strides.index_add_(0, starts, (old_origins - origins).diff(prepend=strides[:1]))
        differs = old_entries.take(strides.cumsum_(0)[:size].clamp_(0, len(old_entries) - 1)) != entries
        before = strides.zero_()
        torch.cumsum(differs, 0, out=before[1:])
        return before.take((origins + torch.minimum(old_counts, counts)).clamp_(0, size)) > before.take(starts)


class HostTables(NamedTuple):
    """`Tables` once they have landed."""

    pool: Pool
    entries: Array
    origins: Array
    firsts: Array
    stops: Array
    paged: bool

    def indices(self, rows: int | Array | slice, positions: Array) -> Array:
        """Where the kernel finds these positions."""
        pages, offsets = np.divmod(positions, self.pool.page) if self.paged else (positions, 0)
        indices: Array = self.entries[self.origins[rows] + pages] + offsets
        return indices

    def slots(self, row: int, positions: Array) -> Array:
        return self.pool.slots_at(self.indices(row, positions))
