"""Whose image, audio or video each request is really given, by the processor cache or by the encoder cache.

A request that gets another's image computes its own KV from it, so no read of a KV pool need be wrong. That is
recorded in a pool of its own, with one slot for each item that is cached under a client's uuid. The request that
sent the item writes the slot, and a request that is given it in place of its own item reads the slot.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvforensics.engines.vllm import request_labels
from kvforensics.engines.vllm.mm_items import MMItem, ProcessedItem
from kvforensics.engines.vllm.mm_prefix_cache import ItemDigests, MMPrefixCache
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe

_SLOTS = 1 << 16  # reused oldest first
_UNKNOWN_SLOT = 0  # stands for an item whose origin was not recorded, so a read of it is unverified


@dataclass
class _Prefill:
    number: int
    request: Any
    items: list[MMItem]
    digests: ItemDigests
    num_seen_tokens: int = 0


class EncoderCacheTracker:
    """The scheduler's side. It yields entries for the journal."""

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


class MediaPool:
    """A worker's side. Writes and reads are queued until their step is recorded, as they need its tokens."""

    def __init__(self, probe: Probe, name: str) -> None:
        self._probe = probe
        self._pool = KVPool(name, _SLOTS, page=1, stride=1)
        self._slots: dict[int, int] = {}  # by processed item's id, oldest first
        self._writes: list[tuple[int, int, int]] = []
        self._reads: list[tuple[int, int, int, int | None]] = []

    def queue_write(self, request: int, position: int, item_id: int) -> None:
        self._writes.append((request, position, item_id))

    def queue_read(self, request: int, start: int, stop: int, item_id: int | None) -> None:
        self._reads.append((request, start, stop, item_id))

    def record(self, step: int) -> None:
        if not (self._writes or self._reads):
            return
        if not self._pool.number:  # added on first use, as most servers never need it
            self._probe.add_pool(self._pool)
            self._probe.record_pages(Kind.OVERLAY, self._pool, 0, [_UNKNOWN_SLOT])
        for request, position, written_id in self._writes:
            if written_id not in self._slots:  # else another sample of the same prompt came first
                self._write(step, request, position, self._new_slot(written_id))
        for request, start, stop, read_id in self._reads:
            slot = _UNKNOWN_SLOT if read_id is None else self._slots.get(read_id, _UNKNOWN_SLOT)
            self._read(step, request, start, stop, slot)
        self._writes.clear()
        self._reads.clear()

    def _new_slot(self, item_id: int) -> int:
        slot = len(self._slots) + 1
        if slot == _SLOTS:
            slot = self._slots.pop(next(iter(self._slots)))
        self._slots[item_id] = slot
        return slot

    def _write(self, step: int, request: int, position: int, slot: int) -> None:
        self._probe.record_pages(Kind.ALLOC, self._pool, request, [slot])
        runs = single(slot, slot + 1)
        self._probe.source.emit(Event(Kind.WRITE, request, self._pool.number, position, step=step, runs=runs))
        self._probe.record_pages(Kind.RELEASE, self._pool, request, [slot])

    def _read(self, step: int, request: int, start: int, stop: int, slot: int) -> None:
        self._probe.record_pages(Kind.SHARE, self._pool, request, [slot])
        table = np.repeat(single(slot, slot + 1), stop - start, axis=0)
        self._probe.source.emit(Event(Kind.TABLE, request, self._pool.number, start, step=step, runs=table))
        self._probe.source.emit(Event(Kind.READ, request, self._pool.number, start, stop, step=step))
        self._probe.record_pages(Kind.RELEASE, self._pool, request, [slot])
