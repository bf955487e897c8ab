"""What the guard needs of SGLang's two kinds of radix tree. Neither can delete a given node, or one that is locked."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from torch import Tensor

_NO_SLOTS = torch.empty(0, dtype=torch.int64)


class UnifiedTree:
    """`UnifiedRadixCache` and its subclasses. The tree itself is in Rust by default, and shows only node ids."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._core = cache.tree_core
        self._match_prefix = UnifiedRadixCache.match_prefix  # without a subclass's look into its store

    def all_slots(self) -> Tensor:
        slots: Tensor = self._cache.all_values_flatten()
        return slots

    def all_states(self) -> Tensor:
        return self._cache.all_mamba_values_flatten() if self._cache.supports_mamba() else _NO_SLOTS

    def slots_under(self, key: Any) -> Tensor:
        """What a request with this key would be given: as a hit, or in place of its own when its prompt is cached."""
        key = copy.copy(key)
        key.limit = None
        if not hasattr(self._core, "match_full_device_prefix"):  # before 0.5.22
            return self._path(self._match(key))
        length, node, _ = self._core.match_full_device_prefix(key)
        return self._path(node)[:length]

    def state_under(self, key: Any) -> tuple[Tensor, Tensor]:
        """The recurrent state that a hit would start from, and the slots that lead to it."""
        node = self._match(key)
        state = self._core.get_component_device_value(node, ComponentType.MAMBA)
        return _NO_SLOTS if state is None else state, self._path(node)

    def evict(self, is_tainted: Callable[[Tensor], bool]) -> None:
        """Takes SGLang's own walk from the leaves up, and passes over the leaves whose path is not tainted."""
        cache = self._cache
        evicted = dict.fromkeys(cache.tree_components, 0)
        self._core.evict_device_start(ComponentType.FULL, sys.maxsize)
        try:
            while True:
                node, goes_on = cache._evict_device_next_node(ComponentType.FULL, evicted)
                if node is None and not goes_on:
                    return
                # One with a copy in the host tier would stay in the tree, and be loaded into slots that look clean.
                if node is None or self._core.is_backuped(node) or not is_tainted(self._path(node)):
                    continue
                if cache._evict_device_leaf(node, evicted) is not None:  # it asks to be written back first
                    cache._drop_subtree_no_host(node, evicted)
        finally:
            self._core.evict_device_end(ComponentType.FULL)

    def _match(self, key: Any) -> Any:
        return self._match_prefix(self._cache, MatchPrefixParams(key=copy.copy(key))).last_device_node

    def _path(self, node: Any) -> Tensor:
        slots: Tensor = self._core.collect_full_device_indices(node, self._cache.root_node_handle())
        return slots


class PlainTree:
    """`RadixCache` and its subclasses."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._match_prefix = RadixCache.match_prefix

    def all_slots(self) -> Tensor:
        return self._cache.all_values_flatten() if self._cache.root_node.children else _NO_SLOTS

    def all_states(self) -> Tensor:
        return _NO_SLOTS

    def slots_under(self, key: Any) -> Tensor:
        key = copy.copy(key)
        key.limit = None
        return self._path(self._match_prefix(self._cache, MatchPrefixParams(key=key)).last_device_node)

    def state_under(self, key: Any) -> tuple[Tensor, Tensor]:
        return _NO_SLOTS, _NO_SLOTS

    def evict(self, is_tainted: Callable[[Tensor], bool]) -> None:
        cache = self._cache
        # By id, so that each rank frees the same slots in the same order.
        for node in sorted(cache.evictable_leaves, key=lambda leaf: leaf.id):
            while node in cache.evictable_leaves and is_tainted(self._path(node)):
                cache.token_to_kv_pool_allocator.free_segment(node.value, start_pos=0)
                cache._delete_leaf(node)
                cache.kv_events.record_remove(node)
                node = node.parent

    def _path(self, node: Any) -> Tensor:
        values = []
        while node is not self._cache.root_node:
            values.append(node.value)
            node = node.parent
        return torch.cat(values[::-1]) if values else _NO_SLOTS


def radix_tree(cache: Any) -> UnifiedTree | PlainTree | None:
    """None if requests share no KV."""
    if cache.disable:
        return None
    if isinstance(cache, UnifiedRadixCache):
        return UnifiedTree(cache)
    return PlainTree(cache) if isinstance(cache, RadixCache) else None
