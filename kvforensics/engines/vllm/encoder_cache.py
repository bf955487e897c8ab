"""Whose image, audio or video each request is really given, by the processor cache or by the encoder cache.

That is recorded in the `MediaPool`, with one slot for each item that is cached under a client's uuid.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvforensics.engines.vllm import request_labels
from kvforensics.engines.vllm.mm_items import MMItem, ProcessedItem
from kvforensics.engines.vllm.mm_prefix_cache import ItemDigests, MMPrefixCache


@dataclass
class _Prefill:
    number: int
    request: Any
    items: list[MMItem]
    digests: ItemDigests
    num_seen_tokens: int = 0


class EncoderCacheTracker:
    """It runs in the scheduler, and yields entries for the journal."""

    def __init__(self, hash_block_size: int) -> None:
        self.has_seen_media = False  # until then, `step` has nothing to do
        self._prefix_cache = MMPrefixCache(hash_block_size)
        self._encoder_inputs: dict[str, ProcessedItem | None] = {}  # of each cached encoder output, by its mm hash
        self._prefills: dict[str, _Prefill] = {}  # by request id

    def admit(self, number: int, request: Any) -> None:
        if request.mm_features:
            self.has_seen_media = True
            items = request_labels.items_of(request)
            sent = [item.sent for item in items]
            used = [item.processed.digest if item.processed else None for item in items]
            self._prefills[request.request_id] = _Prefill(number, request, items, ItemDigests(sent, used))

    def end(self, request: Any) -> None:
        self._prefills.pop(request.request_id, None)

    def step(self, scheduler_output: Any) -> Iterator[tuple[Any, ...]]:
        self._prefix_cache.add_filled_blocks()
        for mm_hash in scheduler_output.free_encoder_mm_hashes:
            self._encoder_inputs.pop(mm_hash, None)
        for request_id, input_ids in scheduler_output.scheduled_encoder_inputs.items():
            if prefill := self._prefills.get(request_id):
                for input_id in input_ids:
                    mm_hash = prefill.request.mm_features[input_id].identifier
                    self._encoder_inputs[mm_hash] = prefill.items[input_id].processed
        for request_id, prefill in list(self._prefills.items()):
            if num_tokens := scheduler_output.num_scheduled_tokens.get(request_id):
                stop = prefill.request.num_computed_tokens  # it already counts this step
                yield from self._advance(prefill, stop - num_tokens, stop)
                if stop >= prefill.request.num_prompt_tokens:
                    del self._prefills[request_id]

    def _advance(self, prefill: _Prefill, start: int, stop: int) -> Iterator[tuple[Any, ...]]:
        request = prefill.request
        if not prefill.num_seen_tokens:
            mismatch = self._prefix_cache.apply_hit(request, start, prefill.digests)
            if mismatch is not None:
                yield "limit_tokens", prefill.number, list(request.all_token_ids[:mismatch])
        for index, (feature, item) in enumerate(zip(request.mm_features, prefill.items, strict=False)):
            offset = feature.mm_position.offset
            if offset >= stop:
                break
            is_new = offset >= prefill.num_seen_tokens
            if is_new and item.fills_cache and item.processed:
                yield "bring_media", prefill.number, offset, item.processed.id
            if is_new and item.processed is None:
                # Also after a prefix hit: that KV was computed from the same unknown item.
                yield "borrow_media", prefill.number, offset, offset + 1, None
            if computed := range(max(offset, start), min(offset + feature.mm_position.length, stop)):
                served = self._encoder_inputs.get(feature.identifier)
                if served is None or served.digest != item.sent:
                    yield "borrow_media", prefill.number, computed.start, computed.stop, served.id if served else None
                prefill.digests.used[index] = served.digest if served else None
            if is_new:
                self._prefix_cache.add(request, max(offset, start), prefill.digests)
        prefill.num_seen_tokens = stop
