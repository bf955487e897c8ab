"""The sparse (DSA) backend's plans for an indexer that pools its keys. SGLang calls a request's ring its *tail*."""

from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.sglang.pooled.tables import PooledTables, StateAccess, StateRing, StepTokens, rows_at
from kvforensics.probe.cache.block_table import BlockTable, PagedBlockTable, first_n, load_entries


def state_rings(cache: Any) -> list[StateRing]:
    tails = [tail for tail in (*cache._compress_tail_k, *cache._compress_tail_score) if len(tail)]
    return [StateRing(cache.index_kpool, tails[0].shape[1], [tail.flatten(0, 1) for tail in tails])]


def read_tables(
    metadata: Any, tokens: StepTokens, ring: StateRing, mode: Any, req_pool_indices: Tensor
) -> PooledTables:
    if mode.is_decode():
        return _decode(metadata, tokens, ring, req_pool_indices)
    if mode.is_target_verify():
        return _verify(metadata, tokens, ring)
    return _extend(metadata, tokens, ring)


def _slots(ring: StateRing, rows: Tensor, positions: Tensor) -> Tensor:
    return rows * ring.size + positions % ring.size


def _keeping_every_token(tokens: StepTokens, ring: StateRing, rows: Tensor, write_starts: Tensor) -> StateAccess:
    _, ends_group = tokens.first_group_ends(ring.ratio)
    earlier = _slots(ring, rows[:, None], write_starts[:, None] + tokens.arange(1 - ring.ratio, 0))
    positions = tokens.positions + (write_starts - tokens.prefix_lens)[tokens.rows]
    written = _slots(ring, rows[tokens.rows], positions).masked_fill_(tokens.is_padding, 0)
    return StateAccess(earlier, tokens.prefix_lens % ring.ratio * ends_group, written)


def _decode(metadata: Any, tokens: StepTokens, ring: StateRing, req_pool_indices: Tensor) -> PooledTables:
    """The kernel has no plan. It finds its entry through the first of the `ratio` pages that share a page of keys."""
    ratio = ring.ratio
    page_size = metadata.page_size * ratio
    table = metadata.real_page_table
    pages = load_entries(table, tokens.rows * table.stride(0) + tokens.positions // page_size * ratio) // ratio
    entries = (pages * page_size + tokens.positions % page_size) // ratio
    keys: list[BlockTable] = []  # without a table of its own, as on ROCm, the indexer reads through `real_page_table`
    if metadata.pooled_real_page_table is not None:
        keys = [
            PagedBlockTable(metadata.pooled_real_page_table, page_size, metadata.pooled_cache_seqlens_int32 * ratio)
        ]
    state = _keeping_every_token(tokens, ring, first_n(req_pool_indices, tokens.num_reqs), tokens.prefix_lens)
    return PooledTables(keys, {ratio: entries}, {ratio: state})


def _verify(metadata: Any, tokens: StepTokens, ring: StateRing) -> PooledTables:
    """The plan has an entry for each group that a request's drafts may end. The table has a row for each draft."""
    ratio = ring.ratio
    plan = metadata.kpool_write_plan
    groups = tokens.positions // ratio - (tokens.prefix_lens // ratio)[tokens.rows]
    entries = load_entries(plan.write_loc, tokens.rows * plan.write_loc.stride(0) + groups)
    table = metadata.pooled_real_page_table[:: plan.num_draft_tokens]
    seq_lens = rows_at(plan.pool_seqlens_per_q, tokens.last_tokens) * ratio
    rows = first_n(plan.req, tokens.num_reqs)
    state = _keeping_every_token(tokens, ring, rows, first_n(plan.write_start, tokens.num_reqs))
    return PooledTables(
        [PagedBlockTable(table, metadata.page_size * ratio, seq_lens)], {ratio: entries}, {ratio: state}
    )


def _extend(metadata: Any, tokens: StepTokens, ring: StateRing) -> PooledTables:
    """The plan has a row for each group that ends, and one for each request that has tokens left over."""
    ratio = ring.ratio
    plan = metadata.kpool_extend_plan
    writes = plan.writes
    columns = [writes.write_loc, writes.req, writes.tail_logical_base.long(), writes.n_from_tail.long()]
    groups = tokens.by_token(writes.chunk_src + ratio - 1 - writes.n_from_tail, torch.stack(columns, 1))
    group_ends, ends_group = tokens.first_group_ends(ratio)
    _, rows, group_starts, num_read = rows_at(groups, group_ends).unbind(1)
    earlier = _slots(ring, rows[:, None], (group_starts + num_read)[:, None] + tokens.arange(1 - ratio, 0))

    tails = plan.tails
    offsets = tokens.arange(0, ratio)
    kept = (tails.chunk_src[:, None] + offsets).masked_fill_(offsets >= tails.n_write[:, None], -1)
    slots = _slots(ring, tails.req[:, None], tails.dst_logical_start[:, None] + offsets)
    written = tokens.by_token(kept.flatten(), slots.flatten())
    state = StateAccess(earlier, num_read.clamp(0, ratio - 1) * ends_group, written)

    # The pages of all requests' keys are concatenated. A token reads the keys from `ks` to `ke`.
    first_keys = rows_at(plan.ragged_q_ks, tokens.last_tokens)
    seq_lens = (rows_at(plan.ragged_q_ke, tokens.last_tokens) - first_keys) * ratio
    page_indices = tokens.arange(0, metadata.real_page_table.shape[1] // ratio + 1)
    page_offsets = (first_keys // metadata.page_size)[:, None] + page_indices
    pages = load_entries(plan.ragged_concat_page_table, page_offsets.flatten()).view_as(page_offsets)
    keys = PagedBlockTable(pages, metadata.page_size * ratio, seq_lens)
    return PooledTables([keys], {ratio: groups[:, 0]}, {ratio: state})
