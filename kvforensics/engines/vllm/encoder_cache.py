"""Whose image, sound or video each request is really given, by the processor cache or by the encoder cache.

A request that gets another's image computes its own KV from it, so no read of a KV pool need be wrong. That is
recorded in a pool of its own, with one slot for each item that is cached under a client's uuid. The request that
brought the item writes the slot, and a request that is given it in place of what it sent reads the slot.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvforensics.engines.vllm import arrivals
from kvforensics.engines.vllm.cached_items import CachedItems, Contents
from kvforensics.engines.vllm.media import Item, Payload
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe

_SLOTS = 1 << 16  # reused in turn
_UNKNOWN_SLOT = 0  # stands for an item whose origin was not recorded, so a read of it is unverified


@dataclass
class _Progress:
    number: int
    request: Any
    items: list[Item]
    contents: Contents
    reached: int = 0  # positions before this one have been looked at


class EncoderCache:
    """The scheduler's side. It yields entries for the journal."""

    def __init__(self, hash_block_size: int) -> None:
        self._cached = CachedItems(hash_block_size)
        self._outputs: dict[str, Payload | None] = {}  # by the engine's identifier: what each was computed from
        self._prefilling: dict[str, _Progress] = {}

    def admit(self, number: int, request: Any) -> None:
        if request.mm_features:
            items = arrivals.items(request)
            sent = [item.sent for item in items]
            used = [item.payload.content if item.payload else None for item in items]
            self._prefilling[request.request_id] = _Progress(number, request, items, Contents(sent, used))

    def end(self, request: Any) -> None:
        self._prefilling.pop(request.request_id, None)

    def step(self, output: Any) -> Iterator[tuple[Any, ...]]:
        self._cached.note_filled_blocks()
        for identifier in output.free_encoder_mm_hashes:
            self._outputs.pop(identifier, None)
        for name, indices in output.scheduled_encoder_inputs.items():
            if progress := self._prefilling.get(name):
                for index in indices:
                    self._outputs[progress.request.mm_features[index].identifier] = progress.items[index].payload
        for name, progress in list(self._prefilling.items()):
            if count := output.num_scheduled_tokens.get(name):
                stop = progress.request.num_computed_tokens  # it already counts this step
                yield from self._advance(progress, stop - count, stop)
                if stop >= progress.request.num_prompt_tokens:
                    del self._prefilling[name]

    def _advance(self, progress: _Progress, start: int, stop: int) -> Iterator[tuple[Any, ...]]:
        request = progress.request
        if not progress.reached:
            misstamped = self._cached.follow_hit(request, start, progress.contents)
            if misstamped is not None:
                yield "limit_tokens", progress.number, list(request.all_token_ids[:misstamped])
        for index, (feature, item) in enumerate(zip(request.mm_features, progress.items, strict=False)):
            first = feature.mm_position.offset
            if first >= stop:
                break
            if first >= progress.reached:
                if item.lends and item.payload:
                    yield "bring_media", progress.number, first, item.payload.number
                if item.payload is None:
                    # Also after a prefix hit: that KV was computed from the same unknown item.
                    yield "borrow_media", progress.number, first, first + 1, None
            computed = range(max(first, start), min(first + feature.mm_position.length, stop))
            served = self._outputs.get(feature.identifier)
            if computed and (served is None or served.content != item.sent):
                yield "borrow_media", progress.number, computed.start, computed.stop, served.number if served else None
            if computed:
                progress.contents.used[index] = served.content if served else None
            if first >= progress.reached:
                self._cached.note(request, max(first, start), progress.contents)
        progress.reached = stop


class MediaPool:
    """A worker's side. What the journal says of a step is recorded after that step, whose tokens it needs."""

    def __init__(self, probe: Probe, name: str) -> None:
        self._probe = probe
        self._pool = KVPool(name, _SLOTS, page=1, stride=1)
        self._slots: dict[int, int] = {}  # by payload, oldest first
        self._brought: list[tuple[int, int, int]] = []
        self._borrowed: list[tuple[int, int, int, int | None]] = []

    def bring(self, request: int, position: int, payload: int) -> None:
        self._brought.append((request, position, payload))

    def borrow(self, request: int, start: int, stop: int, payload: int | None) -> None:
        self._borrowed.append((request, start, stop, payload))

    def record(self, step: int) -> None:
        if not (self._brought or self._borrowed):
            return
        if not self._pool.number:  # most servers never need it
            self._probe.add_pool(self._pool)
            self._probe.record_pages(Kind.OVERLAY, self._pool, 0, [_UNKNOWN_SLOT])
        for request, position, number in self._brought:
            if number not in self._slots:  # else another sample of the same prompt came first
                self._write(step, request, position, self._new_slot(number))
        for request, start, stop, payload in self._borrowed:
            slot = _UNKNOWN_SLOT if payload is None else self._slots.get(payload, _UNKNOWN_SLOT)
            self._read(step, request, start, stop, slot)
        self._brought.clear()
        self._borrowed.clear()

    def _new_slot(self, payload: int) -> int:
        slot = len(self._slots) + 1
        if slot == _SLOTS:
            slot = self._slots.pop(next(iter(self._slots)))
        self._slots[payload] = slot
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
