"""Takes blocks out of the scheduler's prefix cache. Requests that hold them keep them."""

from collections.abc import Iterator
from typing import Any

from kvforensics.engines.vllm import layout
from kvforensics.events.guard import Eviction

_OTHER_POOLS = {"media", "host"}  # words in the names of pools that are not in the BlockPool


def blocks_of_slots(kv_cache_manager: Any, eviction: Eviction) -> set[int]:
    words = eviction.pool_name.split("-")
    if _OTHER_POOLS.intersection(words):
        return set()
    blocks: set[int] = set()
    for size in _slots_per_block(kv_cache_manager.coordinator.single_type_managers, words):
        for start, stop in eviction.runs:
            blocks.update(range(start // size, (stop - 1) // size + 1))
    return blocks


def _slots_per_block(managers: list[Any], pool_words: list[str]) -> set[int]:
    """A pool's name leaves out its group's id if the rank has one group of that kind. Other stages may have more."""
    kinds = [layout.manager_kind(manager) for manager in managers]
    names = [f"{kind or 'full'}{group_id}" for group_id, kind in enumerate(kinds)]
    groups = [group for group, name in enumerate(names) if name in pool_words]
    groups = groups or [group for group, kind in enumerate(kinds) if kind in pool_words]
    groups = groups or [group for group, kind in enumerate(kinds) if kind == layout.FULL]
    return {1 if kinds[group] == layout.STATE else managers[group].block_size for group in groups}


def blocks_of_request(kv_cache_manager: Any, request_id: str, position: int) -> set[int]:
    """Those from `position` on. vLLM caches a block as it schedules the step that fills it, before that step runs."""
    return {
        block.block_id
        for manager in kv_cache_manager.coordinator.single_type_managers
        for block in manager.req_to_blocks.get(request_id, [])[position // manager.block_size :]
    }


def evict(block_pool: Any, block_ids: set[int]) -> None:
    block_ids = {block for block in block_ids if block < len(block_pool.blocks)} - {block_pool.null_block.block_id}
    if not block_ids or not block_pool.enable_caching:
        return
    block_pool.evict_blocks(block_ids)
    # That removes the keys that each block knows to be its own. A wrong entry may be under any other.
    index = block_pool.cached_block_hash_to_block
    strays = list(_entries_for(index, block_ids))
    for key, block_id in strays:
        index.pop(key, block_id)
    block_pool._emit_block_removed_events([key for key, _ in strays])


def _entries_for(index: Any, block_ids: set[int]) -> Iterator[tuple[bytes, int]]:
    """A key leads to a block's id, or in 0.29.0 to the block. If it has several, they are a dictionary's keys."""
    duplicates = getattr(index, "_dup_ids", {})
    for key, value in index._cache.items():
        value = duplicates.get(key, value)
        if isinstance(value, dict):
            yield from ((key, block_id) for block_id in block_ids.intersection(value))
        elif (block_id := getattr(value, "block_id", value)) in block_ids:
            yield key, block_id
