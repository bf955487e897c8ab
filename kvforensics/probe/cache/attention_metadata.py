"""Block tables as the kernel receives them: views of the engine's own, which hold only until its next step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.block_table import MAX_INDEX, NO_INDEX, BlockTable, Extents, leading
from kvforensics.probe.cache.pool import KVPool


class AttentionMetadata(NamedTuple):
    """One pool's part of a step, on the device. Tensors are int32 or int64."""

    pool: KVPool
    writes: Tensor | None  # None where the kernel appends each request's token at the end of its table
    listing: BlockTable
    lengths: Tensor
    bounds: Tensor  # of the requests' tokens in this step
    cumulative: bool = False  # whether `lengths` are bounds too
    overlays: Sequence[BlockTable] = ()  # a backend's own copies; an entry that differs from the listing's counts
    window_left: int = -1  # from 0 on, a request reads only so many positions before its first token of the step
    unit: int = 1  # so many positions are known to share an entry
    read: bool = True
    skips_negative_slots: bool = False  # the kernel skips a write to a negative index; for us index 0 takes it

    def extents(self, rows: int) -> tuple[Tensor, Tensor, list[Extents]]:
        """The positions that each request reads, and those that each listing has."""
        lengths = leading(self.lengths, rows + 1).diff() if self.cumulative else leading(self.lengths, rows)
        prefixes = lengths - leading(self.bounds, rows + 1).diff()
        listed = [each.extents(prefixes, lengths) for each in (self.listing, *self.overlays)]
        firsts = torch.zeros_like(lengths) if self.window_left < 0 else (prefixes - self.window_left).clamp_(min=0)
        stops = lengths.clamp(min=0)
        for each in listed:
            firsts, stops = torch.maximum(firsts, each.firsts), torch.maximum(stops, each.stops)
        return torch.minimum(firsts, stops), stops, listed

    def indices(self, listed: list[Extents], rows: Tensor, positions: Tensor) -> Tensor:
        """Where the kernel finds these positions of these rows."""

        def read(listing: BlockTable, extents: Extents, otherwise: Tensor | int) -> Tensor:
            firsts, stops, origins = (each.index_select(0, rows) for each in extents)
            covered = (positions >= firsts) & (positions < stops)
            return torch.where(covered, listing.indices(origins, positions), otherwise)

        indices = scheduled = read(self.listing, listed[0], NO_INDEX)
        for overlay, extents in zip(self.overlays, listed[1:], strict=True):
            own = read(overlay, extents, scheduled)
            indices = torch.where(own != scheduled, own, indices)
        return indices.masked_fill_((indices < 0) | (indices > MAX_INDEX), NO_INDEX)

    def written(self, rows: int) -> Tensor:
        if self.writes is not None:
            return self.writes.clamp(min=0) if self.skips_negative_slots else self.writes
        _, stops, listed = self.extents(rows)
        return self.indices(listed, torch.arange(rows, device=stops.device), stops - 1).clamp_(min=0)

    def listed(self, row: int) -> tuple[int, Array]:
        """A request's first position, and its slots from there on. Waits for the device. Call within the step."""
        firsts, stops, listed = self.extents(row + 1)
        positions = torch.arange(int(firsts[row]), int(stops[row]), device=stops.device)
        indices = self.indices(listed, torch.full_like(positions, row), positions)
        return int(firsts[row]), self.pool.slots_at(indices.cpu().numpy())


class HostTables(NamedTuple):
    """`AttentionMetadata` once they have landed. `entries` hold only until the next step lands."""

    pool: KVPool
    entries: Array
    origins: Array
    firsts: Array
    stops: Array
    unit: int
    newest: Array  # each request's last entry
    edits: dict[int, Array]  # by row, the entries that differ from what the row last had there, if it had anything

    def slots(self, row: int, positions: Array) -> Array:
        places, offsets = np.divmod(positions, self.unit)
        return self.pool.slots_at(self.entries[self.origins[row] + places] + offsets)

    def edited(self, row: int, first: int, stop: int) -> Array:
        """Which of these positions, all of which the last step listed, have another entry now."""
        positions = (self.edits[row][:, None] * self.unit + np.arange(self.unit)).ravel()
        within: Array = positions[(positions >= first) & (positions < stop)]
        return within
