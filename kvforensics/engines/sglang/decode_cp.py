"""Decode context parallelism. The allocator's slot `s` is row `s // ranks` of the cache on rank `s % ranks`.

`req_to_token` and `out_cache_loc` have the allocator's slots, and so do our events. The kernels' tables have rows.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.sglang import backends
from kvforensics.engines.sglang.backends import KernelTables
from kvforensics.engines.sglang.runners import ModelInputs
from kvforensics.events.position_shard import PositionShard
from kvforensics.probe.cache.block_table import PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool


def sharded_pool(pool: KVPool, parallel: Any) -> KVPool:
    """The pool in the allocator's slots, given this rank's rows of it."""
    ranks = parallel.attn_dcp_size
    if ranks == 1:
        return pool
    shard = PositionShard(parallel.attn_dcp_rank, ranks)
    sizes = {name: getattr(pool, name) * ranks for name in ("slots", "page", "stride", "usable_slots")}
    return dataclasses.replace(pool, **sizes, trash=shard.widen(0), shard=shard)


def widened_tables(
    tables: KernelTables, shard: PositionShard, backend: Any, inputs: ModelInputs, prefix_lens: Tensor
) -> KernelTables:
    """Only FlashAttention's tables for a latent cache are read."""
    backend = backends.full_attn_backend(backend, inputs.forward_mode)
    if type(backend).__name__ != "FlashAttentionBackend" or not backend._use_mla_dcp():
        raise backends.unread_under_context_parallelism(backend)
    if inputs.forward_mode.is_decode():
        [table] = tables.full
        assert isinstance(table, PagedBlockTable) and table.seq_lens is not None
        stops = shard.stops(table.seq_lens).clamp_(min=0)
        return KernelTables([PagedBlockTable(table.entries, table.page_size * shard.ranks, stops)])

    # A prefill gathers all ranks' rows of the prefixes into a buffer. That takes whole pages, which a mixed step lacks.
    if any(length % shard.ranks for length in inputs.batch.extend_prefix_lens_cpu):
        raise backends.unread_under_context_parallelism(backend)
    rows = inputs.batch.attn_dcp_metadata.dcp_local_prefix_kv_indices
    slots = rows[:, None] * shard.ranks + torch.arange(shard.ranks, device=rows.device)
    kv_indptr = torch.nn.functional.pad(prefix_lens.cumsum(0), (1, 0))
    return KernelTables([RaggedBlockTable(kv_indptr, slots.flatten())])
