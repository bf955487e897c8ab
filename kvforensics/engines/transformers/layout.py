"""Where Transformers keeps its KV, and what its kernels are given."""

from typing import Any

import torch

from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable, RaggedBlockTable, load_entries
from kvforensics.probe.cache.pool import KVPool

POOL_NAMES = {
    "FullAttentionCacheAllocator": "full-attention",
    "SlidingAttentionCacheAllocator": "sliding-window",
    "MLACacheAllocator": "latent",
}


def device_pool(allocator: Any, context_length: int) -> KVPool:
    """A block holds a page of keys and a page of values for each layer in turn, or a page of latents."""
    page, stride, cache = allocator.tokens_per_page, allocator.block_physical_stride, allocator.cache_tensor
    blocks, layers = len(allocator._copy_view), len(allocator.layer_indices)
    latent = allocator.rows_per_token == 1
    row = cache[0] if latent else cache[0, 0]
    parts, part_strides = ((layers,), (page,)) if latent else ((layers, 2), (2 * page, page))
    kv = cache.as_strided(
        ((blocks - 1) * stride + page, *parts, *row.shape),
        (row.numel(), *(rows * row.numel() for rows in part_strides), *row.stride()),
    )
    window = getattr(allocator, "sliding_window", 0)
    return KVPool(
        POOL_NAMES[type(allocator).__name__],
        blocks * page,
        page,
        stride,
        kv,
        trash=allocator.write_trash_index // stride * page,
        window=window,
        usable_slots=allocator.num_blocks * page,
        context_length=min(window or context_length, context_length),
    )


def host_pool(pool: KVPool, blocks: int) -> KVPool:
    return KVPool(f"{pool.name}-host", blocks * pool.page, pool.page, pool.page)


def tables(pool: KVPool, allocator: Any, inputs: dict[str, Any], requests: int) -> AttentionMetadata:
    bounds, listed = inputs["cu_seq_lens_q"], inputs["cu_seq_lens_k"][allocator.layer_type]
    if inputs["block_table"] is not None:
        # The flash kernel appends each request's token itself, at the end of its table.
        return AttentionMetadata(
            pool, None, PagedBlockTable(inputs["block_table"][allocator.index], pool.page), listed, bounds, True
        )
    writes, reads = inputs["write_index"][allocator.index], inputs["read_index"][allocator.index]
    if not reads.numel():
        # Nothing is cached yet, and attention takes this step's KV without going through the pool.
        return AttentionMetadata(pool, writes, RaggedBlockTable(listed, writes), listed, bounds, True, read=False)
    if not pool.window:
        return AttentionMetadata(pool, writes, RaggedBlockTable(listed, reads), listed, bounds, True)
    stops = load_entries(inputs["position_ids"], (bounds[1 : requests + 1].long() - 1).clamp_(min=0)) + 1
    own = reads == allocator.sentinel_index
    entries = torch.where(own, load_entries(writes, own.cumsum(0) - 1), reads)
    return AttentionMetadata(pool, writes, RaggedBlockTable(listed, entries, "all"), stops, bounds)
