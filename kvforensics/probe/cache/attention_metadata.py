"""What the attention kernels of one pool are given in one step: which slots they write, and which they read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.block_table import MAX_INDEX, NO_INDEX, BlockTable, Extents, first_n
from kvforensics.probe.cache.pool import KVPool


class AttentionMetadata(NamedTuple):
    """The tensors are the engine's own (int32 or int64, on the device), so they are valid only until its next step."""

    pool: KVPool
    slot_mapping: Tensor | None  # None if the kernel writes each request's one token at the end of its block table
    block_table: BlockTable
    seq_lens: Tensor
    query_start_loc: Tensor
    seq_lens_cumulative: bool = False  # `seq_lens` is given as `cu_seqlens_k`
    # The attention backend's own copies of the block table. Where one differs from `block_table`, it is what is read.
    backend_tables: Sequence[BlockTable] = ()
    window_left: int = -1  # unless -1, a request reads only this many positions before its first token of the step
    tokens_per_entry: int = 1  # the page size, if all tables are paged alike: then one entry a page is compared
    reads_cache: bool = True
    skips_negative_slots: bool = False  # the kernel ignores a negative `slot_mapping` entry; we record it as index 0
    chunk_size: int = 0  # unless 0, a token attends only within its own chunk of this many positions

    def extents(self, num_reqs: int) -> tuple[Tensor, Tensor, list[Extents]]:
        """The positions `[first, stop)` that each request reads, and the extents of each table."""
        if self.seq_lens_cumulative:
            seq_lens = first_n(self.seq_lens, num_reqs + 1).diff()
        else:
            seq_lens = first_n(self.seq_lens, num_reqs)
        prefix_lens = seq_lens - first_n(self.query_start_loc, num_reqs + 1).diff()
        table_extents = [table.extents(prefix_lens, seq_lens) for table in (self.block_table, *self.backend_tables)]
        firsts = torch.zeros_like(seq_lens) if self.window_left < 0 else (prefix_lens - self.window_left).clamp_(min=0)
        if self.chunk_size:
            firsts = torch.maximum(firsts, prefix_lens // self.chunk_size * self.chunk_size)
        stops = seq_lens.clamp(min=0)
        for extents in table_extents:
            firsts = torch.maximum(firsts, extents.firsts)
            stops = torch.maximum(stops, extents.stops)
        return torch.minimum(firsts, stops), stops, table_extents

    def indices(self, table_extents: list[Extents], rows: Tensor, positions: Tensor) -> Tensor:
        """The index that the kernel reads for each pair of a batch row and a position."""

        def look_up(table: BlockTable, extents: Extents, default: Tensor | int) -> Tensor:
            firsts, stops, origins = (column.index_select(0, rows) for column in extents)
            covered = (positions >= firsts) & (positions < stops)
            return torch.where(covered, table.indices(origins, positions), default)

        scheduled = look_up(self.block_table, table_extents[0], NO_INDEX)
        indices = scheduled
        for table, extents in zip(self.backend_tables, table_extents[1:], strict=True):
            in_backend = look_up(table, extents, scheduled)
            indices = torch.where(in_backend != scheduled, in_backend, indices)
        return indices.masked_fill_((indices < 0) | (indices > MAX_INDEX), NO_INDEX)

    def written_indices(self, num_reqs: int) -> Tensor:
        if self.slot_mapping is not None:
            return self.slot_mapping.clamp(min=0) if self.skips_negative_slots else self.slot_mapping
        _, stops, table_extents = self.extents(num_reqs)
        return self.indices(table_extents, torch.arange(num_reqs, device=stops.device), stops - 1).clamp_(min=0)

    def request_slots(self, row: int) -> tuple[int, Array]:
        """The first position that a request reads, and its slots from there on. Synchronizes with the device."""
        firsts, stops, table_extents = self.extents(row + 1)
        positions = torch.arange(int(firsts[row]), int(stops[row]), device=stops.device)
        indices = self.indices(table_extents, torch.full_like(positions, row), positions)
        return int(firsts[row]), self.pool.shape.slots_in_table(indices.cpu().numpy())
