"""What the readers of a backend's pooling metadata share. All of it runs on the device, and clamps its indices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvforensics.probe.cache.block_table import BlockTable, RaggedBlockTable


class StateRing(NamedTuple):
    """The state of the compressors of one ratio."""

    ratio: int
    size: int  # the slots of one ring. Ring 0 is for padding
    layers: list[Tensor]  # indexed by slot
    per_swa_page: bool = False  # otherwise there is a ring for each row of `req_to_token`


class StateAccess(NamedTuple):
    """How one step uses a `StateRing`. It reads before it writes."""

    earlier: Tensor  # by request, the slots of the positions just before its first token
    num_read: Tensor  # by request, how many of the last of those it reads
    written: Tensor  # by token; 0 if the token is not kept


class PooledTables(NamedTuple):
    full: list[BlockTable]  # the tables of entries, in token slots
    entry_slots: dict[int, Tensor]  # by ratio and token: the entry that the token writes, if it ends a group
    states: dict[int, StateAccess]  # by ratio
    swa: Sequence[BlockTable] = ()


class StepTokens:
    """Where each token of a step belongs. Padding counts as further tokens of the last request."""

    def __init__(self, query_start_loc: Tensor, seq_lens: Tensor, num_tokens: int) -> None:
        self.query_start_loc = query_start_loc
        self.num_reqs = len(seq_lens)
        self.num_tokens = num_tokens
        self.seq_lens = seq_lens
        self.prefix_lens = seq_lens - query_start_loc.diff()
        self.first_tokens = query_start_loc[:-1]
        self.last_tokens = query_start_loc[1:] - 1
        self.indices = self.arange(0, num_tokens)
        self.rows = torch.searchsorted(query_start_loc[1:-1], self.indices, right=True)
        self.positions = self.indices + (self.prefix_lens - self.first_tokens)[self.rows]
        self.is_padding = self.indices >= query_start_loc[-1]

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.seq_lens.device)

    def ends_group(self, ratio: int) -> Tensor:
        """By token."""
        return (self.positions % ratio == ratio - 1) & ~self.is_padding

    def first_group_ends(self, ratio: int) -> tuple[Tensor, Tensor]:
        """By request: the token that ends the group which the step begins in, and whether the step has that token."""
        tokens = self.first_tokens + (ratio - 1 - self.prefix_lens % ratio)
        return tokens, tokens <= self.last_tokens

    def by_token(self, tokens: Tensor, values: Tensor) -> Tensor:
        """A plan's rows, each moved to the token that it is for. Other tokens get zeros."""
        tokens = tokens.long().masked_fill((tokens < 0) | (tokens >= self.num_tokens), self.num_tokens)
        moved = values.new_zeros((self.num_tokens + 1, *values.shape[1:]))
        return moved.index_put_((tokens,), values)[:-1]

    def tail_table(self, earlier: Tensor, counts: Tensor, own: Tensor) -> RaggedBlockTable:
        """For each request, the last `counts` slots of its row of `earlier`, and then those of its tokens in `own`."""
        back = self.arange(-earlier.shape[1], 0)
        counts_so_far = counts.cumsum(0)
        entries = self.indices.new_zeros(earlier.numel() + self.num_tokens + 1)
        offsets = (self.first_tokens + counts_so_far)[:, None] + back
        entries[offsets.masked_fill_(back < -counts[:, None], len(entries) - 1)] = earlier.long()
        entries[self.indices + counts_so_far[self.rows]] = own.long()
        return RaggedBlockTable(self.query_start_loc + torch.nn.functional.pad(counts_so_far, (1, 0)), entries, "all")


def rows_at(table: Tensor, rows: Tensor) -> Tensor:
    return table[rows.clamp(0, len(table) - 1)]


def values_and_scales(layer: Tensor, rows: int, value_bytes: int, scale_bytes: int) -> list[Tensor]:
    """Views by page and row, of a layer whose pages have all their rows' values first, and then their scales."""
    pages = layer.view(torch.uint8)
    scales_at = rows * value_bytes
    parts = pages[:, :scales_at], pages[:, scales_at : scales_at + rows * scale_bytes]
    return [torch.unflatten(part, 1, (rows, -1)) for part in parts]
