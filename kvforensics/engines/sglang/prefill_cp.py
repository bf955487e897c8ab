"""Prefill context parallelism. Each rank computes a share of a step's queries, but gathers and stores all of its KV.

So a rank is recorded as if it ran the whole step. Only the `interleave` strategy changes the tables that it reads.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from kvforensics.probe.cache.block_table import BlockTable, PagedBlockTable
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.ranks import Rank


def with_all_requests(table: BlockTable, extend_lens: Sequence[int], rank: Rank) -> BlockTable:
    """Interleaving deals out the step's tokens in turn. A request with none on this rank has no row in its tables."""
    if not isinstance(table, PagedBlockTable) or table.seq_lens is None or len(table.seq_lens) >= len(extend_lens):
        return table
    starts = np.array([0, *itertools.accumulate(extend_lens[:-1])])
    has_row = (rank.context_rank - starts) % rank.context_ranks < extend_lens
    device = table.entries.device
    rows = upload((has_row.cumsum() - 1).clip(0, len(table.seq_lens) - 1), device)
    seq_lens = table.seq_lens.index_select(0, rows) * upload(has_row.astype(np.int64), device)
    return PagedBlockTable(table.entries.index_select(0, rows), table.page_size, seq_lens)
