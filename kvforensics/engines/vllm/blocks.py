"""Maps vLLM's block ids to pools. Each KV cache group is one pool, though all groups share one BlockPool's memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvforensics.engines.vllm import layout
from kvforensics.engines.vllm.runners import RunnerView
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder

# In place of a block's group id.
_UNUSED = -1
_UNKNOWN = -2  # it may have been allocated before this session began


class GroupPool(NamedTuple):
    group: layout.CacheGroup
    pool: KVPool
    state_recorder: RecurrentStateRecorder | None  # for a Mamba group

    def pages(self, block_ids: list[int]) -> list[int]:
        """The kernel's block size may be a fraction of the scheduler's."""
        pages_per_block = 1 if self.state_recorder else self.group.block_size // self.pool.page
        if pages_per_block == 1:
            return block_ids
        return [block * pages_per_block + page for block in block_ids for page in range(pages_per_block)]

    def runs(self, block_ids: list[int]) -> Array:
        return self.pool.page_runs(self.pages(block_ids))


class BlockTracker:
    """Knows which group and which request each block was last allocated to."""

    def __init__(self, probe: Probe, runner: RunnerView, rank: Rank) -> None:
        self._probe = probe
        self.pools: dict[int, GroupPool] = {}  # by group id; a group with no layer of ours has none
        cache_config = runner.model_runner.kv_cache_config
        max_model_len = runner.config.model_config.max_model_len
        groups = layout.cache_groups(runner.model_runner)
        gaps: set[str] = set()
        for group, suffix in zip(groups, layout.pool_suffixes(groups), strict=True):
            page = runner.kernel_block_size(group)
            pool, pool_gaps = layout.make_pool(
                rank.pool_name(suffix), group, cache_config.num_blocks, page, max_model_len
            )
            probe.add_pool(pool)
            gaps.update(pool_gaps)
            is_state = group.kind == layout.STATE
            state_recorder = probe.recurrent_state_recorder(pool, holds_checkpoints=True) if is_state else None
            self.pools[group.id] = GroupPool(group, pool, state_recorder)
        for why in sorted(gaps):
            probe.gap(why)

        # Most models have one group, so that no block's group need be looked up.
        self._only_pool = self.pools.get(0) if len(cache_config.kv_cache_groups) == 1 else None
        initial_group = _UNKNOWN if probe.source.warm else _UNUSED
        if self._only_pool:
            initial_group = 0
        self._group_ids = [initial_group] * cache_config.num_blocks
        self.owners = [0] * cache_config.num_blocks
        self._pending_cow: dict[tuple[int, int], int] = {}  # the request, by source and destination block

    def _pool_of(self, block: int) -> GroupPool | None:
        return self.pools.get(self._group_ids[block])

    def possible_pools(self, block: int) -> list[GroupPool]:
        """The pools whose KV the block may hold."""
        return [pool for group_id, pool in self.pools.items() if self._group_ids[block] in (group_id, _UNKNOWN)]

    def _by_pool(self, block_ids: list[int]) -> Iterator[tuple[GroupPool, list[int]]]:
        if self._only_pool and block_ids:
            yield self._only_pool, block_ids
            return
        for group_id, group_pool in self.pools.items():
            if in_group := [block for block in block_ids if self._group_ids[block] in (group_id, _UNKNOWN)]:
                yield group_pool, in_group

    def record(self, kind: Kind, request: int, block_ids: list[int]) -> None:
        for group_pool, in_group in self._by_pool(block_ids):
            self._probe.record_pages(kind, group_pool.pool, request, group_pool.pages(in_group))
            if kind == Kind.OVERLAY:
                self.mark_overwritten(group_pool, in_group)

    def mark_overwritten(self, group_pool: GroupPool, block_ids: list[int]) -> None:
        """Something other than a forward pass has written these blocks."""
        if recorder := group_pool.state_recorder:
            self._probe.source.d2h_queue.submit((), lambda: recorder.mark_overwritten(np.array(block_ids)))

    def allocate(self, request: int, group_id: int, block_ids: list[int]) -> None:
        if not self._only_pool:
            self._move_to_group(group_id, block_ids)
        owners = self.owners
        for block in block_ids:
            owners[block] = request
        if group_id != _UNKNOWN:
            self.record(Kind.ALLOC, request, block_ids)

    def _move_to_group(self, group_id: int, block_ids: list[int]) -> None:
        if unknown := [block for block in block_ids if self._group_ids[block] == _UNKNOWN]:
            self.record(Kind.OVERLAY, 0, unknown)
        regrouped = [block for block in block_ids if self._group_ids[block] not in (group_id, _UNUSED, _UNKNOWN)]
        from_unrecorded_group = [block for block in regrouped if not self._pool_of(block)]
        if new := self.pools.get(group_id):
            for old, moved in self._by_pool(regrouped):
                self._probe.reassign_pages(old.pool, old.pages(moved), new.pool, new.pages(moved))
                self.mark_overwritten(new, moved)
        else:
            self.record(Kind.OVERLAY, 0, regrouped)
        for block in block_ids:
            self._group_ids[block] = group_id
        self.record(Kind.OVERLAY, 0, from_unrecorded_group)

    def append_blocks(self, requests: list[int], block_ids: list[int]) -> None:
        """The fast path of a decode step: one new block for each request, in the only group."""
        only = self._only_pool
        if only is None or only.state_recorder or only.group.block_size != only.pool.page:
            for request, block in zip(requests, block_ids, strict=True):
                self.allocate(request, 0, [block])
            return
        for index, block in enumerate(block_ids):
            self.owners[block] = requests[index]
        self._probe.append_pages(only.pool, requests, block_ids)

    def expect_cow(self, request: int, src: int, dst: int) -> None:
        """A prefix hit ended within block `src`. The request holds it until the worker has copied it."""
        self._pending_cow[src, dst] = request

    def copy(self, src: int, dst: int) -> None:
        request = self._pending_cow.pop((src, dst), 0)
        if not request:
            self.allocate(0, self._group_ids[src], [dst])
        if group_pool := self._pool_of(dst if self._group_ids[src] == _UNKNOWN else src):
            pool = group_pool.pool
            self._probe.copy_pages(request, pool, group_pool.pages([src]), pool, group_pool.pages([dst]))
            self.mark_overwritten(group_pool, [dst])
        if request:
            self.record(Kind.RELEASE, request, [src])

    def release_cancelled_cow(self) -> None:
        for (src, _), request in self._pending_cow.items():
            self.record(Kind.RELEASE, request, [src])
        self._pending_cow.clear()
