"""The pool of the sliding-window (SWA) layers, whose slots are reached through `full_to_swa_index_mapping`.

SGLang frees and unlocks them in too many places to hook. Here a request holds a page until its window has passed it.
A `page_index` counts along a request, and `page_starts` has each page's first slot in the full pool.
"""

import numpy as np
from torch import Tensor

from kvforensics.events.model import NO_NUMBERS, Kind
from kvforensics.events.runs import Array, grown
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe


class SWATracker:
    def __init__(self, probe: Probe, pool: KVPool, full_to_swa: Tensor, window_size: int) -> None:
        self._probe = probe
        self.pool = pool
        self.pools_by_page = [pool]  # those that go by its page numbers, and so are held together
        self.full_to_swa = full_to_swa
        self.window_size = window_size
        self._submit = probe.source.d2h_queue.submit
        self._page_tables: dict[int, Array] = {}  # by request; 0 where it holds no page
        self._next_positions: dict[int, int] = {}  # by request, the least position that it may yet compute
        self._ref_counts = np.zeros(pool.slots // pool.page, np.int32)

    def translate(self, full_slots: Tensor) -> Tensor:
        return self.full_to_swa.take(full_slots.long().clamp(0, len(self.full_to_swa) - 2))

    def first_page(self, position: int) -> int:
        """The index of the first page that the token at this position attends to."""
        return max(0, position - self.window_size) // self.pool.page

    def advance(self, next_positions: dict[int, int]) -> None:
        def on_host() -> None:
            for number in next_positions.keys() & self._next_positions.keys():
                self._next_positions[number] = next_positions[number]

        self._submit((), on_host)

    def _record(self, kind: Kind, number: int, pages: Array) -> None:
        for pool in self.pools_by_page:
            self._probe.record_pages(kind, pool, number, pages[pages > 0].tolist())

    def _page_table(self, number: int, min_pages: int) -> Array:
        self._page_tables[number] = grown(self._page_tables.get(number, NO_NUMBERS), min_pages)
        return self._page_tables[number]

    def _hold(self, number: int, page_indices: Array, pages: Array) -> None:
        self._page_table(number, int(page_indices.max(initial=0)) + 1)[page_indices] = pages
        np.add.at(self._ref_counts, pages[pages > 0], 1)

    def _release(self, number: int, page_indices: Array | slice) -> None:
        page_table = self._page_tables.get(number, NO_NUMBERS)
        pages = page_table[page_indices][page_table[page_indices] > 0]
        page_table[page_indices] = 0
        np.subtract.at(self._ref_counts, pages, 1)
        self._record(Kind.RELEASE, number, pages)

    def allocate(self, owners: Array, page_indices: Array, page_starts: Tensor) -> None:
        """The arguments have one element for each new page."""

        def on_host(slots: Array) -> None:
            pages = slots // self.pool.page
            # Pages behind a window are released only once one is reused, to avoid an event per request per step.
            if self._ref_counts[pages].any():
                for number in self._page_tables:
                    self._release(number, slice(self.first_page(self._next_positions[number])))
            for number in np.unique(owners).tolist():
                self._next_positions.setdefault(number, 0)
                self._hold(number, page_indices[owners == number], pages[owners == number])
            if len(owners) and owners[0] == owners[-1]:
                self._record(Kind.ALLOC, int(owners[0]), pages)
            else:
                for pool in self.pools_by_page:
                    self._probe.append_pages(pool, owners[pages > 0], pages[pages > 0])

        self._submit([self.translate(page_starts)], on_host)

    def share(self, number: int, page_starts: Tensor, prefix_len: int = 0) -> None:
        """The pages within the window that differ from those the request held came from the radix cache."""

        def on_host(slots: Array) -> None:
            pages = slots // self.pool.page
            first = self.first_page(self._next_positions.setdefault(number, prefix_len))
            page_table = self._page_table(number, len(pages))
            changed = first + np.flatnonzero(page_table[first : len(pages)] != pages[first:])
            self._release(number, changed)
            self._hold(number, changed, pages[changed])
            self._record(Kind.SHARE, number, pages[changed])

        self._submit([self.translate(page_starts)], on_host)

    def mark_unknown(self, page_starts: Tensor) -> None:
        def on_host(slots: Array) -> None:
            self._record(Kind.OVERLAY, 0, slots // self.pool.page)

        self._submit([self.translate(page_starts)], on_host)

    def release(self, number: int) -> None:
        def on_host() -> None:
            self._release(number, slice(None))
            self._page_tables.pop(number, None)
            self._next_positions.pop(number, None)

        self._submit((), on_host)
