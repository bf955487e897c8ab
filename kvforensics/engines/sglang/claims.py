"""Records which request holds which pages, in each pool on the device.

Slot indices lie on the device too, so each event is made by a callback, once they have been copied to the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.engines.common import cdiv
from kvforensics.engines.sglang.layout import DevicePools
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe


class ClaimRecorder:
    def __init__(self, probe: Probe, pools: DevicePools) -> None:
        self._probe = probe
        self._pool = pools.full
        self._swa = pools.swa
        self._mamba = pools.mamba
        self._pooled = pools.pooled
        self._req_to_token = pools.req_to_token
        self._d2h_queue = probe.source.d2h_queue
        self._deferred: tuple[list[int], Tensor] | None = None  # the arguments of a `decode` that is not yet recorded
        self._promised: dict[int, slice] = {}  # by request: pages of its row that the host tier has yet to fill in
        self.holders: set[int] = set()
        self._mamba_holders: dict[int, int] = {}  # by slot, as far as the callbacks have run
        if self._mamba:
            probe.copies.owners[self._mamba.pool] = self.mamba_holder

    def _submit(self, tensors: list[Tensor], callback: Callable[..., None]) -> None:
        self.record_deferred()
        self._d2h_queue.submit(tensors, callback)

    def page_starts(self, req: Any, seq_len: int | None = None) -> Tensor:
        """A copy of the first slot of each page in the request's row of `req_to_token`."""
        seq_len = req.kv.kv_allocated_len if seq_len is None else seq_len
        return self._req_to_token[req.kv.req_pool_idx, : seq_len : self._pool.page].clone()

    def _claim(self, kind: Kind, number: int, slots: Array) -> None:
        """Record an ALLOC, SHARE or RELEASE of each page whose first slot is among `slots`."""
        page_size = self._pool.page
        pages = slots if page_size == 1 else slots[slots % page_size == 0] // page_size
        self._probe.record_pages(kind, self._pool, number, pages)

    def mamba_holder(self, slot: int) -> int:
        """The request whose state the slot is, or 0. Call from a callback of `d2h_queue`."""
        return self._mamba_holders.get(slot, 0)

    def _claim_mamba(self, kind: Kind, number: int, slot: Array) -> None:
        assert self._mamba is not None
        self._mamba_holders[slot.item()] = number if kind == Kind.ALLOC else 0
        self._probe.record_pages(kind, self._mamba.pool, number, [slot.item()])

    def extend(self, number: int, req: Any, prefix_len: int, new_slots: Tensor) -> None:
        """The prefix came from the radix cache or an earlier chunk, and `new_slots` from the allocator."""
        if number not in self.holders:
            self.holders.add(number)
            if self._pooled:
                self._pooled.claim(Kind.ALLOC, number, req.kv.req_pool_idx)
            if prefix_len:
                hit = self.page_starts(req, prefix_len)
                self._submit([hit], partial(self._claim, Kind.SHARE, number))
                if self._swa:
                    self._swa.share(number, hit, prefix_len)
            if self._mamba:
                self._submit([req.kv.mamba_pool_idx], partial(self._claim_mamba, Kind.ALLOC, number))
        self._submit([new_slots], partial(self._claim, Kind.ALLOC, number))
        if self._swa:
            page_size = self._pool.page
            page_indices = np.arange(cdiv(prefix_len, page_size), cdiv(prefix_len + len(new_slots), page_size))
            new_page_starts = new_slots[-prefix_len % page_size :: page_size]
            self._swa.allocate(np.full(len(page_indices), number), page_indices, new_page_starts)

    def grow(self, numbers: list[int], reqs: list[Any], old_lens: list[int]) -> None:
        """`old_lens` has each `kv_allocated_len` from before the engine made room for a decode step."""
        page_size = self._pool.page
        new_lens = np.array([req.kv.kv_allocated_len for req in reqs])
        old_pages = -(-np.array(old_lens) // page_size)
        num_new_pages = -(-new_lens // page_size) - old_pages
        if self._swa:
            self._swa.advance({number: req.seqlen - 1 for number, req in zip(numbers, reqs, strict=True)})
        if not num_new_pages.any():
            return
        # From here on, one element for each new page.
        owners, rows = np.repeat([numbers, [req.kv.req_pool_idx for req in reqs]], num_new_pages, axis=1)
        offsets = old_pages + num_new_pages - num_new_pages.cumsum()
        page_indices = np.arange(len(owners)) + offsets.repeat(num_new_pages)
        table = self._req_to_token
        entries = (rows * table.shape[1] + page_indices * page_size).clip(0, table.numel() - 1)
        new_page_starts = table.take(upload(entries, table.device))

        def on_host(slots: Array) -> None:
            self._probe.append_pages(self._pool, owners, slots.astype(np.int64) // page_size)

        self._submit([new_page_starts], on_host)
        if self._swa:
            self._swa.allocate(owners, page_indices, new_page_starts)

    def decode(self, numbers: list[int], out_cache_loc: Tensor) -> None:
        """A faster `grow`, for one slot a request and no sliding window."""
        if out_cache_loc.numel() != len(numbers):
            return  # a beam search, whose step is a gap

        def on_host(slots: Array) -> None:
            page_size = self._pool.page
            starts_page = slots % page_size == 0
            self._probe.append_pages(self._pool, np.array(numbers)[starts_page], slots[starts_page] // page_size)

        self._submit([out_cache_loc], on_host)

    def defer_decode(self, numbers: list[int], out_cache_loc: Tensor) -> None:
        """Like `decode`, but the slots may go to the host with the step's results, which saves a copy of their own."""
        self.record_deferred()
        self._deferred = numbers, out_cache_loc

    def take_deferred(self, numbers: list[int]) -> Tensor | None:
        """The slots that these requests have just been given, which the caller must now record."""
        deferred = self._deferred
        if deferred and deferred[0] is numbers:
            self._deferred = None
            return deferred[1]
        self.record_deferred()
        return None

    def record_deferred(self) -> None:
        if deferred := self._deferred:
            self._deferred = None
            self.decode(*deferred)

    def allocate_for_cache(self, slots: Tensor) -> None:
        """HiCache has allocated device slots to load into. They belong to no request yet."""
        self._submit([slots], partial(self._claim, Kind.ALLOC, 0))

    def promise(self, number: int, positions: range) -> None:
        """On a decode server, the row has no slots for these positions until they are loaded from the host tier."""
        self._promised[number] = slice(positions.start // self._pool.page, positions.stop // self._pool.page)

    def share_promised(self, number: int, req: Any) -> None:
        if pages := self._promised.pop(number, None):
            self._submit([self.page_starts(req)[pages]], partial(self._claim, Kind.SHARE, number))

    def deduplicate(self, number: int, old_page_starts: Tensor, new_page_starts: Tensor) -> None:
        """Where the radix cache already had some of the request's KV, it has swapped its own pages in."""

        def on_host(old: Array, new: Array) -> None:
            [swapped] = (old != new).nonzero()
            self._claim(Kind.SHARE, number, new[swapped])
            self._claim(Kind.RELEASE, number, old[swapped])

        self._submit([old_page_starts, new_page_starts], on_host)
        if self._swa:
            self._swa.share(number, new_page_starts)

    def release(self, number: int, req: Any) -> None:
        self.holders.discard(number)
        if self._pooled:
            self._pooled.claim(Kind.RELEASE, number, req.kv.req_pool_idx)
        held = self.page_starts(req)
        if missing := self._promised.pop(number, None):
            held = torch.cat([held[: missing.start], held[missing.stop :]])
        self._submit([held], partial(self._claim, Kind.RELEASE, number))
        if self._swa:
            self._swa.release(number)
        if self._mamba:
            self._submit([req.kv.mamba_pool_idx], partial(self._claim_mamba, Kind.RELEASE, number))
