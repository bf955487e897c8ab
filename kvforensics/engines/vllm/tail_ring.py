"""GLM-5.3-Flash's tail cache: one block for each request, a ring of the indexer keys that are not yet pooled."""

from typing import Any

import torch

from kvforensics.engines.vllm.blocks import GroupPool
from kvforensics.engines.vllm.runners import RunnerInputs
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable


class TailRing:
    def __init__(self, group_pool: GroupPool, model_runner: Any) -> None:
        self._group, self._pool, _ = group_pool
        self._name, layer = next(iter(self._group.layers.items()))
        self._indexer_name = self._name.removesuffix("tail_cache") + "k_cache"
        self._tokens_per_row: int = layer._index_kpool
        # It stays in place, so that a repeat of a step's launches reads the new values.
        self._slot_mapping = torch.zeros(model_runner.max_num_tokens, dtype=torch.int64, device=model_runner.device)

    def update(self, attn_metadata: dict[str, Any]) -> None:
        """Call in each step. Of a prefill, the kernel stores only the last `index_kpool` tokens."""
        slots = attn_metadata[self._name].slot_mapping
        written = self._slot_mapping[: len(slots)].copy_(slots)
        self._slot_mapping[len(slots) :] = -1
        indexer = attn_metadata[self._indexer_name]
        if indexer.num_prefills:
            blocks = slots[indexer.num_decode_tokens :] // self._pool.page
            is_followed = blocks[: -self._tokens_per_row] == blocks[self._tokens_per_row :]
            written[indexer.num_decode_tokens :][: len(is_followed)].masked_fill_(is_followed, -1)

    def attention_metadata(self, inputs: RunnerInputs) -> AttentionMetadata:
        """A step reads the keys of the row that it continues."""
        table = inputs.block_tables[self._group.id]
        same_block_throughout = table.as_strided((len(table), 2), (table.stride(0), 0))
        return AttentionMetadata(
            self._pool,
            self._slot_mapping[: len(inputs.positions)],
            PagedBlockTable(same_block_throughout, self._pool.page),
            inputs.seq_lens,
            inputs.query_start_loc,
            tokens_per_entry=self._pool.page,
            skips_negative_slots=True,
            chunk_size=self._tokens_per_row,
        )
