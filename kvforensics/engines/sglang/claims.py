"""Claims on every pool of the device, from slots that lie there. A request holds whole pages."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvforensics.engines.sglang.window import Window
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe


class Claims:
    def __init__(self, probe: Probe, pool: KVPool, table: Tensor, window: Window | None, state: KVPool | None) -> None:
        self._probe, self._pool, self._table, self._window, self._state = probe, pool, table, window, state
        self._submit = probe.source.d2h_queue.submit
        self.holders: set[int] = set()
        self.state_holders: dict[int, int] = {}  # by slot, as far as claims have landed

    def row(self, request: Any, stop: int | None = None) -> Tensor:
        """A copy of the first slot of each page in the request's row."""
        stop = request.kv.kv_allocated_len if stop is None else stop
        return self._table[request.kv.req_pool_idx, : stop : self._pool.page].clone()

    def _claim(self, kind: Kind, number: int, slots: Array) -> None:
        """On the pages that start among the slots."""
        page = self._pool.page
        self._probe.record_pages(kind, self._pool, number, slots if page == 1 else slots[slots % page == 0] // page)

    def _new_places(self, start: int, stop: int) -> Array:
        """The places in a row of the pages that start between two positions."""
        return np.arange(-(-start // self._pool.page), -(-stop // self._pool.page))

    def extend(self, number: int, request: Any, prefix: int, fresh: Tensor) -> None:
        """`prefix` positions came from the cache or an earlier chunk, and `fresh` from the allocator."""
        if number not in self.holders:
            self.holders.add(number)
            if prefix:
                self._submit([hit := self.row(request, prefix)], partial(self._claim, Kind.SHARE, number))
                if self._window:
                    self._window.share(number, hit, prefix)
            if self._state:
                self._submit([request.kv.mamba_pool_idx], partial(self._claim_state, Kind.ALLOC, number))
        self._submit([fresh], partial(self._claim, Kind.ALLOC, number))
        if self._window:
            places, page = self._new_places(prefix, prefix + len(fresh)), self._pool.page
            self._window.allocate(np.full(len(places), number), places, fresh[-prefix % page :: page])

    def grow(self, numbers: list[int], requests: list[Any], lengths: list[int]) -> None:
        """The requests' rows had these lengths before the engine made room for a decode step."""
        page, stops = self._pool.page, np.array([request.kv.kv_allocated_len for request in requests])
        firsts = -(-np.array(lengths) // page)
        counts = -(-stops // page) - firsts
        if self._window:
            self._window.advance({number: each.seqlen - 1 for number, each in zip(numbers, requests, strict=True)})
        if not counts.any():
            return
        owners, rows = np.repeat([numbers, [request.kv.req_pool_idx for request in requests]], counts, axis=1)
        places = np.arange(len(owners)) + (firsts + counts - counts.cumsum()).repeat(counts)
        entries = (rows * self._table.shape[1] + places * page).clip(0, self._table.numel() - 1)
        fresh = self._table.take(upload(entries, self._table.device))
        self._submit([fresh], lambda slots: self._probe.grow(self._pool, owners, slots.astype(np.int64) // page))
        if self._window:
            self._window.allocate(owners, places, fresh)

    def decode(self, numbers: Array, fresh: Tensor) -> None:
        """As `grow` without a window, when the allocator has given each request one slot."""
        if fresh.numel() != len(numbers):
            return  # a beam search, whose step is a gap

        def landed(slots: Array) -> None:
            slots, page = slots.astype(np.int64, copy=False), self._pool.page
            if page == 1:
                self._probe.grow(self._pool, numbers, slots)
            else:
                new = slots % page == 0
                self._probe.grow(self._pool, numbers[new], slots[new] // page)

        self._submit([fresh], landed)

    def for_cache(self, slots: Tensor) -> None:
        """The prefix cache has been allocated slots to load into."""
        self._submit([slots], partial(self._claim, Kind.ALLOC, 0))

    def repoint(self, number: int, before: Tensor, after: Tensor) -> None:
        """The prefix cache already had some of the request's KV, and has swapped its own in."""

        def landed(old: Array, new: Array) -> None:
            self._claim(Kind.SHARE, number, new[old != new])
            self._claim(Kind.RELEASE, number, old[old != new])

        self._submit([before, after], landed)
        if self._window:
            self._window.share(number, after)

    def _claim_state(self, kind: Kind, number: int, slot: Array) -> None:
        assert self._state is not None
        self.state_holders[slot.item()] = number if kind == Kind.ALLOC else 0
        self._probe.record_pages(kind, self._state, number, [slot.item()])

    def release(self, number: int, request: Any) -> None:
        self.holders.discard(number)
        self._submit([self.row(request)], partial(self._claim, Kind.RELEASE, number))
        if self._window:
            self._window.release(number)
        if self._state:
            self._submit([request.kv.mamba_pool_idx], partial(self._claim_state, Kind.RELEASE, number))
