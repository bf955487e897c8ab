"""Where Transformers keeps its KV, and what its kernels are given."""

from typing import Any

import torch

from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import BlockTable, PagedBlockTable, RaggedBlockTable, load_entries
from kvforensics.probe.cache.pool import KVPool

_POOL_NAMES = {
    "FullAttentionCacheAllocator": "full-attention",
    "SlidingAttentionCacheAllocator": "sliding-window",
    "MLACacheAllocator": "latent",
}


def device_pool(allocator: Any, context_length: int) -> KVPool:
    """A block holds a page of keys and a page of values for each layer in turn, or a page of MLA latents."""
    page = allocator.tokens_per_page
    block_stride = allocator.block_physical_stride
    cache = allocator.cache_tensor
    num_blocks = len(allocator._copy_view)
    num_layers = len(allocator.layer_indices)
    if allocator.rows_per_token == 1:
        row = cache[0]
        layer_shape = [num_layers]
        layer_strides = [page]
    else:
        row = cache[0, 0]
        layer_shape = [num_layers, 2]
        layer_strides = [2 * page, page]
    kv = cache.as_strided(
        ((num_blocks - 1) * block_stride + page, *layer_shape, *row.shape),
        (row.numel(), *(rows * row.numel() for rows in layer_strides), *row.stride()),
    )
    window = getattr(allocator, "sliding_window", 0)
    return KVPool(
        _POOL_NAMES[type(allocator).__name__],
        num_blocks * page,
        page,
        block_stride,
        kv,
        trash=allocator.write_trash_index // block_stride * page,
        window=window,
        usable_slots=allocator.num_blocks * page,
        context_length=min(window or context_length, context_length),
    )


def attention_metadata(pool: KVPool, allocator: Any, batch_data: dict[str, Any], num_reqs: int) -> AttentionMetadata:
    cu_seq_lens_q = batch_data["cu_seq_lens_q"]
    cu_seq_lens_k = batch_data["cu_seq_lens_k"][allocator.layer_type]
    table: BlockTable
    if batch_data["block_table"] is not None:
        # The flash kernel appends each request's token itself, at the end of its table.
        table = PagedBlockTable(batch_data["block_table"][allocator.index], pool.page)
        return AttentionMetadata(pool, None, table, cu_seq_lens_k, cu_seq_lens_q, seq_lens_cumulative=True)
    write_index = batch_data["write_index"][allocator.index]
    read_index = batch_data["read_index"][allocator.index]
    # If nothing is cached yet, attention takes this step's KV without going through the pool.
    reads_cache = read_index.numel() > 0
    if not (reads_cache and pool.window):
        table = RaggedBlockTable(cu_seq_lens_k, read_index if reads_cache else write_index)
        return AttentionMetadata(
            pool, write_index, table, cu_seq_lens_k, cu_seq_lens_q, seq_lens_cumulative=True, reads_cache=reads_cache
        )
    # In a sliding window's `read_index`, a sentinel stands for each of this step's own tokens.
    last_tokens = (cu_seq_lens_q[1 : num_reqs + 1].long() - 1).clamp_(min=0)
    seq_lens = load_entries(batch_data["position_ids"], last_tokens) + 1
    is_new = read_index == allocator.sentinel_index
    entries = torch.where(is_new, load_entries(write_index, is_new.cumsum(0) - 1), read_index)
    table = RaggedBlockTable(cu_seq_lens_k, entries, tail_of="all")
    return AttentionMetadata(pool, write_index, table, seq_lens, cu_seq_lens_q)
