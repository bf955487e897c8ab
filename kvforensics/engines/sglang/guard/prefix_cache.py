"""Keeps later requests from the KV that the collector has ordered out of the prefix cache.

A tainted page stays on record for as long as it is in the radix tree, or may yet be inserted. Until it can be evicted,
a request that would meet it gets another `extra_key`, and so computes its prompt anew in another branch of the tree.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.sglang.guard.radix_trees import PlainTree, UnifiedTree

# Evicting walks the whole tree, so a busy engine tries again ever more rarely. In fences, of which a step has two.
_FIRST_RETRY = 8
_LAST_RETRY = 4096


class TaintedPages:
    """Each rank has one, and all get the same calls at the same turn of the scheduler's loop."""

    def __init__(self, scheduler: Any, tree: UnifiedTree | PlainTree) -> None:
        self._tree = tree
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._req_to_token = scheduler.req_to_token_pool.req_to_token
        self._page_size = self._allocator.page_size
        self._pages = torch.empty(0, dtype=torch.int64)
        self._states = torch.empty(0, dtype=torch.int64)
        self._has_news = False
        self._tried_at = 0
        self._retry_after = _FIRST_RETRY

    @property
    def is_empty(self) -> bool:
        return not (self._pages.numel() or self._states.numel())

    def holds_any(self, slots: Tensor) -> bool:
        return bool(torch.isin(slots.cpu() // self._page_size, self._pages).any())

    def add(self, slots: Tensor) -> None:
        self._pages = torch.unique(torch.cat([self._pages, slots.cpu() // self._page_size]))
        self._has_news = True
        self._retry_after = _FIRST_RETRY

    def add_window_slots(self, slots: Tensor) -> None:
        """The tree knows a sliding window's slot by the full-attention slot that maps to it."""
        mapping = self._allocator.full_to_swa_index_mapping.cpu()
        self.add(torch.isin(mapping, slots[slots > 0]).nonzero().flatten())

    def add_states(self, slots: Tensor) -> None:
        self._states = torch.unique(torch.cat([self._states, slots]))
        self._has_news = True

    def note_unlock(self) -> None:
        """A node that could not be evicted may be now. If a flush came first, its slots would stay on record."""
        self._has_news = not self.is_empty

    def would_meet(self, key: Any) -> bool:
        """Whether a request with this `RadixKey` would be given tainted KV."""
        if self._states.numel():
            state, path = self._tree.state_under(key)
            if torch.isin(state.cpu(), self._states).any():
                self.add(
                    path[-1:]
                )  # the tree does not say which node has a state, so it is evicted only once it is met
        return self.holds_any(self._tree.slots_under(key))

    def evict_if_due(self, fence: int, is_idle: bool, reqs: Iterable[Any]) -> None:
        """`reqs` may hold KV, and cache it later."""
        if fence < self._tried_at + self._retry_after and not (is_idle and (self._has_news or fence > self._tried_at)):
            return
        self._has_news = False
        self._tried_at = fence
        self._retry_after = min(2 * self._retry_after, _LAST_RETRY)
        cached = self._tree.all_slots().cpu()
        if self.holds_any(cached):
            # A wrong hit may have put a slot into two nodes. Freeing it twice would give it to two later requests.
            slots, counts = torch.unique(cached, return_counts=True)
            doubled = slots[counts > 1]
            self._tree.evict(lambda path: self.holds_any(path) and not torch.isin(path.cpu(), doubled).any())
            cached = self._tree.all_slots().cpu()
        # Any other page is free, and is written again before it is read.
        caching = [req.kv for req in reqs if req.kv.holds_kv and not req.skip_radix_cache_insert]
        rows = [self._req_to_token[kv.req_pool_idx, : kv.kv_allocated_len].cpu().long() for kv in caching]
        in_use = torch.cat([cached.long(), *rows]) // self._page_size
        self._pages = self._pages[torch.isin(self._pages, in_use)]
        if not self._pages.numel():
            self._states = self._states[torch.isin(self._states, self._tree.all_states().cpu().long())]
