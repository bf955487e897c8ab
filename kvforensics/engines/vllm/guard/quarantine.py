"""Keeps a store's wrong or tainted entries from later requests.

The connector interface cannot delay a save or remove an entry, but the scheduler may decline any hit.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from kvforensics.engines.common import cdiv, lru_put
from kvforensics.engines.stopped_prompts import StoppedPrompts
from kvforensics.probe.guard.requests import GuardedRequest

_MAX_FINISHED_BLOCKS = 1 << 18
_BLOCKS_PER_REQUEST = 16  # what a finished request's record counts as, beside its hashes


class _Keys(NamedTuple):
    block_hashes: list[bytes]
    prompt: int | None  # None once its stop is counted


class Quarantine:
    """A block is known by vLLM's hash, which covers the tokens so far, the adapter, the salt and the media."""

    def __init__(self, hash_block_size: int) -> None:
        self._block_size = hash_block_size
        # A request may be stopped after it has finished.
        self._finished: OrderedDict[GuardedRequest, _Keys] = OrderedDict()
        self._finished_blocks = 0
        self._blocks: OrderedDict[bytes, None] = OrderedDict()
        self._stops = StoppedPrompts()

    def add_request(self, request: Any) -> None:
        if self._stops and self._stops.skips_prefix_cache(self._prompt_key(request)):
            if hasattr(request, "prefix_cache_hit_limit"):
                request.prefix_cache_hit_limit = 0
            else:  # before 0.35.0
                request.skip_reading_prefix_cache = True

    def free_request(self, request: Any, guarded: GuardedRequest) -> None:
        while self._finished_blocks > _MAX_FINISHED_BLOCKS:
            _, oldest = self._finished.popitem(last=False)
            self._finished_blocks -= _size(oldest)
        keys = _Keys(list(request.block_hashes), self._prompt_key(request))
        self._finished[guarded] = keys
        self._finished_blocks += _size(keys)

    def add(self, guarded: GuardedRequest, position: int) -> None:
        """The request's KV is wrong from this position on, and a store may have it."""
        keys = self._finished.get(guarded)
        if keys is None:
            return
        if keys.prompt is not None:  # it may be stopped again, at an earlier position
            self._stops.count_stop(keys.prompt)
            self._finished[guarded] = keys._replace(prompt=None)
        for block_hash in reversed(keys.block_hashes[position // self._block_size :]):  # the first is kept longest
            lru_put(self._blocks, block_hash, None)

    def get_num_new_matched_tokens(
        self, original: Callable[..., tuple[int | None, bool]], request: Any, num_computed_tokens: int, /
    ) -> tuple[int | None, bool]:
        """In place of a connector's. A hit is declined whole, as stores do not allow a shorter one."""
        count, is_async = original(request, num_computed_tokens)
        if count and self._stops and self._covers(request, num_computed_tokens, num_computed_tokens + count):
            return 0, False
        return count, is_async

    def _covers(self, request: Any, start: int, stop: int) -> bool:
        hashes = request.block_hashes[start // self._block_size : cdiv(stop, self._block_size)]
        # The prompt counts too, as a block that is not full has no hash.
        return not self._blocks.keys().isdisjoint(hashes) or self._prompt_key(request) in self._stops

    def _prompt_key(self, request: Any) -> int:
        """It has the adapter's id and the salt by themselves, as the hash may be what confuses them."""
        length = request.num_prompt_tokens
        # With drafts, the last block's hash may wait for a token of the answer.
        num_hashes = min(len(request.block_hashes), max(length // self._block_size - 1, 0))
        last_hash = request.block_hashes[num_hashes - 1] if num_hashes else None
        last_tokens = tuple(request.all_token_ids[max(length - 2 * self._block_size, 0) : length])
        lora_id = request.lora_request.lora_int_id if request.lora_request else 0
        return hash((length, last_hash, last_tokens, lora_id, request.cache_salt))


def _size(keys: _Keys) -> int:
    return _BLOCKS_PER_REQUEST + len(keys.block_hashes)
