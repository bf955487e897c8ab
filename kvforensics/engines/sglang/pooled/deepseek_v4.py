"""DeepSeek V4's pools, and what its attention backend gives the kernels. Most tables have a row for each token."""

from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.sglang.pooled.tables import (
    PooledTables,
    StateAccess,
    StateRing,
    StepTokens,
    rows_at,
    values_and_scales,
)
from kvforensics.probe.cache.block_table import BlockTable, PagedBlockTable, RaggedBlockTable, first_n
from kvforensics.probe.cache.layered import LayeredKV

_OVERLAPPING_RATIO = 4  # its entries also cover the group before their own
_SWA_WINDOW = 128  # fixed in the backend, and includes the token itself


def has_default_layout(cache: Any) -> bool:
    """A paged window, and a compressor's state with a row for each token. Not V4.1's ratios, nor ROCm's unified KV."""
    states = [state for state in cache.compress_state_pools if state is not None]
    has_known_ratios = set(cache.compression_ratios) <= {0, 4, 128}
    return cache.swa_kv_pool is not None and has_known_ratios and not any(state.online for state in states)


def _latent_parts(pool: Any) -> list[Tensor]:
    layout = pool.kv_layout
    if layout.is_interleaved:
        page_bytes = pool.page_size * layout.bytes_per_token
        return [layer[:, :page_bytes].unflatten(1, (pool.page_size, -1)) for layer in pool.kv_buffer]
    sizes = pool.page_size, layout.data_bytes, layout.scale_bytes
    return [part for layer in pool.kv_buffer for part in values_and_scales(layer, *sizes)]


def window_bytes(pool: Any) -> LayeredKV:
    return LayeredKV([], torch.uint8, _latent_parts(pool))


def compressed_bytes(cache: Any, num_pages: int) -> LayeredKV:
    """The entries of each ratio, and the indexer's keys. They all go by the page numbers of `req_to_token`."""
    parts = [part for pool in cache.kv_pools.values() for part in _latent_parts(pool)]
    for pool in cache.index_pools.values():
        sizes = pool.page_size, pool.index_head_dim, pool.get_bytes_per_token() - pool.index_head_dim
        parts += [part for layer in pool.index_k_with_scale_buffer for part in values_and_scales(layer, *sizes)]
    return LayeredKV([], torch.uint8, [part[:num_pages] for part in parts], cache.page_size)


def state_rings(cache: Any) -> list[StateRing]:
    """The indexer's compressor uses the same slots as attention's."""
    rings: dict[int, StateRing] = {}
    for state in (*cache.compress_state_pools, *cache.indexer_compress_state_pools):
        if state is not None:
            ring = rings.setdefault(state.ratio, StateRing(state.ratio, state.ring_size, [], not state.request_scoped))
            ring.layers.append(state.kv_score_buffer.kv_score)
    return list(rings.values())


def read_tables(metadata: Any, tokens: StepTokens) -> PooledTables:
    core = metadata.core_attn_metadata
    ratios = core.present_ratios
    entry_slots = {ratio: first_n(getattr(core, f"c{ratio}_out_loc"), tokens.num_tokens) for ratio in ratios}
    states = {ratio: _state_access(getattr(metadata, f"c{ratio}_compress_metadata"), tokens) for ratio in ratios}
    return PooledTables(_entry_tables(metadata, tokens), entry_slots, states, [_window_table(metadata, tokens)])


def _entry_tables(metadata: Any, tokens: StepTokens) -> list[BlockTable]:
    """To a table in token slots, an entry is a page of `ratio` slots. A request's last token reads the most entries."""
    core = metadata.core_attn_metadata
    gathers = metadata.sparse_prefill_cache.compressed if metadata.sparse_prefill_cache else {}
    tables: list[BlockTable] = []
    if indexer := metadata.indexer_metadata:
        seq_lens = rows_at(indexer.compressed_seq_lens, tokens.last_tokens) * 4
        tables.append(PagedBlockTable(rows_at(indexer.page_table, tokens.last_tokens), core.page_size, seq_lens))
    if gather := gathers.get(4):
        slots = gather.flat_token_ids[:, None] * 4 + tokens.arange(0, 4)
        kv_indptr = torch.nn.functional.pad(gather.compressed_base * 4, (0, 1), value=slots.numel())
        tables.append(RaggedBlockTable(kv_indptr, slots.flatten()))
    if core.has_c128:
        if gather := gathers.get(128):
            entries = gather.flat_token_ids.view(len(gather.compressed_base), -1)
        else:
            entries = rows_at(core.c128_page_indices, tokens.last_tokens)
        tables.append(PagedBlockTable(entries, 128, rows_at(core.seq_lens_casual, tokens.last_tokens) // 128 * 128))
    return tables


def _window_table(metadata: Any, tokens: StepTokens) -> BlockTable:
    """A prefill step gathers each request's window first. Otherwise a row lists slots from its token backwards."""
    if gathered := metadata.sparse_prefill_cache:
        return RaggedBlockTable(gathered.swa_offsets, gathered.swa_token_ids, "all")
    table = metadata.core_attn_metadata.swa_page_indices
    earlier = rows_at(table[:, 1:_SWA_WINDOW], tokens.first_tokens).flip(1)
    own = first_n(table[:, 0], tokens.num_tokens)
    return tokens.tail_table(earlier, tokens.prefix_lens.clamp(max=_SWA_WINDOW - 1), own)


def _state_access(plan: Any, tokens: StepTokens) -> StateAccess:
    """The plans are the structs of SGLang's compress_v2.cuh. They name the state in pages of one group."""
    ratio = plan.compress_ratio
    group_ends, ends_group = tokens.first_group_ends(ratio)
    if plan.is_decode:
        rows = plan.plan_d.view(torch.int32)
        written = first_n(rows[:, 1], tokens.num_tokens)
    else:
        compressions = plan.plan_c.view(torch.int32)
        compressed_tokens = torch.where(compressions[:, 0] < 0, -1, compressions[:, 1] & 0xFFFF)
        rows = tokens.by_token(compressed_tokens, compressions)
        written = tokens.by_token(*plan.plan_w.view(torch.int32).unbind(1))

    # Later groups of the step read nothing from the state that the first does not.
    _, _, previous_page, page = rows_at(rows, group_ends)[:, :, None].unbind(1)
    overlap = ratio if ratio == _OVERLAPPING_RATIO else 0
    waiting = tokens.prefix_lens % ratio
    offsets = waiting[:, None] + tokens.arange(1 - ratio - overlap, 0)  # from the start of the group
    earlier = torch.where(offsets < 0, previous_page, page) * ratio + offsets % ratio
    return StateAccess(earlier, torch.minimum(waiting + overlap, tokens.prefix_lens) * ends_group, written)
