"""Adds a cache's pooled entries, and its compressors' state, to what is recorded of each step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.sglang.pooled import deepseek_v4, kpool
from kvforensics.engines.sglang.pooled.tables import PooledTables, StateAccess, StateRing, StepTokens
from kvforensics.engines.sglang.swa import SWATracker
from kvforensics.events.model import Kind
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import first_n
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank


def is_deepseek_v4(cache: Any) -> bool:
    return type(cache).__name__ == "DeepSeekV4TokenToKVPool"


def pools_tokens(cache: Any) -> bool:
    return is_deepseek_v4(cache) or getattr(cache, "index_kpool", 1) > 1


def _state_pool(name: str, ring: StateRing) -> KVPool:
    """A page is one ring."""
    slots = len(ring.layers[0]) // ring.size * ring.size
    kv = LayeredKV([[layer[:slots].view(torch.uint8) for layer in ring.layers]], torch.uint8)
    return KVPool(name, slots, ring.size, ring.size, kv, trash=0, window=ring.size, usable_slots=slots - ring.size)


class PooledRecorder:
    def __init__(self, probe: Probe, cache: Any, rank: Rank, swa: SWATracker | None) -> None:
        self._probe = probe
        self._is_deepseek_v4 = is_deepseek_v4(cache)
        self._rings = deepseek_v4.state_rings(cache) if self._is_deepseek_v4 else kpool.state_rings(cache)
        self._follows_states = True
        self._per_request: list[KVPool] = []
        self.states: dict[int, KVPool] = {}  # by ratio
        for ring in self._rings:
            pool = probe.add_pool(_state_pool(rank.pool_name(f"compressor{ring.ratio}"), ring))
            self.states[ring.ratio] = pool
            if swa and ring.per_swa_page:
                swa.pools_by_page.append(pool)
            else:
                self._per_request.append(pool)

    def claim(self, kind: Kind, number: int, req_pool_idx: int) -> None:
        """A request takes or releases its row of `req_to_token`, and with it that row's rings."""
        for pool in self._per_request:
            self._probe.source.d2h_queue.submit(
                (), partial(self._probe.record_pages, kind, pool, number, [req_pool_idx])
            )

    def sleep(self) -> None:
        for pool in self.states.values():
            self._probe.sleep(pool)

    def clear_rejected_drafts(self, rows: Tensor, seq_lens: Tensor, accept_lens: Tensor, num_drafts: int) -> None:
        """The engine fills their slots with a constant, which is no request's KV."""
        if pool := self.states.get(128):
            drafts = torch.arange(num_drafts, device=rows.device)
            slots = rows[:, None] * pool.page + (seq_lens[:, None] + drafts) % pool.page
            self._probe.record_padding_writes(pool, slots.masked_fill_(drafts < accept_lens[:, None], 0).flatten())

    def describe(
        self, by_token: list[AttentionMetadata], backend_metadata: Any, mode: Any, req_pool_indices: Tensor
    ) -> list[AttentionMetadata]:
        """`by_token` is of the full pool and any window. `backend_metadata` is None if it cannot be read."""
        full, *windows = by_token
        assert full.slot_mapping is not None
        tokens = StepTokens(full.query_start_loc, full.seq_lens.diff(), len(full.slot_mapping))
        if backend_metadata is None:
            self._stop_following_states()
            tables = PooledTables([], {}, {})
        elif self._is_deepseek_v4:
            tables = deepseek_v4.read_tables(backend_metadata, tokens)
        else:
            tables = kpool.read_tables(backend_metadata, tokens, self._rings[0], mode, req_pool_indices)

        # An entry that the kernel does not write to the scheduler's slot counts as its token's write.
        slot_mapping = full.slot_mapping
        scheduled = full.block_table.indices(full.seq_lens[tokens.rows], tokens.positions)
        for ratio, entries in tables.entry_slots.items():
            slots = entries * ratio + (ratio - 1)
            slot_mapping = torch.where(tokens.ends_group(ratio) & (slots != scheduled), slots, slot_mapping)
        return [
            full._replace(slot_mapping=slot_mapping, backend_tables=[*full.backend_tables, *tables.full]),
            *(window._replace(backend_tables=[*window.backend_tables, *tables.swa]) for window in windows),
            *(
                self._describe_state(pool, tables.states.get(ratio), full, tokens)
                for ratio, pool in self.states.items()
            ),
        ]

    def _stop_following_states(self) -> None:
        """The step is a lasting gap. What it has written would be mistaken for a fault."""
        if self._follows_states:
            self._follows_states = False
            self.sleep()

    def _describe_state(
        self, pool: KVPool, access: StateAccess | None, full: AttentionMetadata, tokens: StepTokens
    ) -> AttentionMetadata:
        if access is None or not self._follows_states:
            nothing = torch.zeros_like(tokens.seq_lens)
            access = StateAccess(nothing[:, None], nothing, torch.zeros_like(tokens.indices))
        written = first_n(access.written, tokens.num_tokens)
        written = written.masked_fill(written < pool.page, pool.trash)
        table = tokens.tail_table(access.earlier, access.num_read, written)
        return AttentionMetadata(pool, written, table, full.seq_lens, full.query_start_loc, seq_lens_cumulative=True)
