"""FlashAttention's tables for chunked local attention, as in Llama 4.

Each chunk in which a request has queries is a row of its own, a *virtual batch*. A request's rows are consecutive.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.probe.cache.block_table import RaggedBlockTable
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.device.kernel_args import PackRowsJob


class LocalTables(NamedTuple):
    block_table: Tensor
    seqused_k: Tensor
    query_start_loc: Tensor
    page_size: int
    chunk_size: int

    def by_request(self, query_start_loc: Tensor, prefix_lens: Tensor) -> RaggedBlockTable:
        """The slots that each request reads, from the start of the chunk that has its first query."""
        device = self.block_table.device
        slots = self.block_table
        if self.page_size > 1:
            offsets = torch.arange(self.page_size, device=device, dtype=slots.dtype)
            slots = (slots[:, :, None] * self.page_size + offsets).flatten(1)
        num_rows, width = slots.shape
        rows = torch.arange(num_rows, device=device)
        row_indptr = torch.empty(num_rows + 1, dtype=torch.int64, device=device)
        entries = torch.empty(slots.numel() + 1, dtype=torch.int32, device=device)
        job = PackRowsJob(slots, rows, self.seqused_k, 0, None, np.full(num_rows, width), row_indptr, entries)
        device_buffers(device).ops.pack_rows(job)

        first_rows = torch.searchsorted(self.query_start_loc, query_start_loc).clamp_(max=num_rows)
        kv_indptr = row_indptr.index_select(0, first_rows)
        # By the kernel's own lengths, so that one which is too long shows as a read past the request's end.
        stops = prefix_lens // self.chunk_size * self.chunk_size + kv_indptr.diff()
        whole = RaggedBlockTable(torch.nn.functional.pad(stops.cumsum(0), (1, 0)), entries)
        return RaggedBlockTable(kv_indptr, entries, tail_of=whole)
