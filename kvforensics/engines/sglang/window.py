"""The pool of the sliding-window layers. Its slots are reached through a mapping from the full pool's.

The engine frees and unlocks them in many places. Here a request's claim lapses once its window has passed.
"""

from functools import partial

import numpy as np
from torch import Tensor

from kvforensics.events.model import NO_NUMBERS, Kind
from kvforensics.events.runs import Array, grown
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe


class Window:
    def __init__(self, probe: Probe, pool: KVPool, mapping: Tensor, size: int) -> None:
        self._probe, self.pool, self.mapping, self.size = probe, pool, mapping, size
        self._submit = probe.source.d2h_queue.submit
        self._pages: dict[int, Array] = {}  # by request, in position order; 0 where it holds none
        self._next: dict[int, int] = {}  # by request, the least position that it may yet compute
        self._claims = np.zeros(pool.slots // pool.page, np.int32)

    def slots(self, full_slots: Tensor) -> Tensor:
        return self.mapping.take(full_slots.long().clamp(0, len(self.mapping) - 2))

    def first_page(self, position: int) -> int:
        """The first that the token at this position attends to."""
        return max(0, position - self.size) // self.pool.page

    def advance(self, positions: dict[int, int]) -> None:
        self._submit((), lambda: self._next.update({key: at for key, at in positions.items() if key in self._next}))

    def _hold(self, number: int, places: Array, pages: Array) -> None:
        held = self._pages[number] = grown(self._pages.get(number, NO_NUMBERS), int(places.max(initial=0)) + 1)
        held[places] = pages
        np.add.at(self._claims, pages[pages > 0], 1)

    def _give_up(self, number: int, places: Array | slice) -> None:
        held = self._pages.get(number, NO_NUMBERS)
        pages = held[places][held[places] > 0]
        held[places] = 0
        np.subtract.at(self._claims, pages, 1)
        self._probe.record_pages(Kind.RELEASE, self.pool, number, pages.tolist())

    def allocate(self, numbers: Array, places: Array, full_slots: Tensor) -> None:
        """Each request has a new page, at that place in its row, which starts at that slot of the full pool."""

        def landed(slots: Array) -> None:
            pages = slots // self.pool.page
            # Only now are lapsed claims given up, which spares an event for each request and step.
            for number in self._pages if self._claims[pages].any() else ():
                self._give_up(number, slice(self.first_page(self._next[number])))
            for number in np.unique(numbers).tolist():
                self._next.setdefault(number, 0)
                self._hold(number, places[numbers == number], pages[numbers == number])
            if len(numbers) and numbers[0] == numbers[-1]:
                self._probe.record_pages(Kind.ALLOC, self.pool, int(numbers[0]), pages[pages > 0].tolist())
            else:
                self._probe.grow(self.pool, numbers[pages > 0], pages[pages > 0])

        self._submit([self.slots(full_slots)], landed)

    def share(self, number: int, row: Tensor, prefix: int = 0) -> None:
        """`row` has the first slot of each page. What differs from the request's claims came from the cache."""
        self._submit([self.slots(row)], partial(self._shared, number, prefix))

    def _shared(self, number: int, prefix: int, slots: Array) -> None:
        pages, first = slots // self.pool.page, self.first_page(self._next.setdefault(number, prefix))
        held = self._pages[number] = grown(self._pages.get(number, NO_NUMBERS), len(pages))
        places = first + np.flatnonzero(held[first : len(pages)] != pages[first:])
        self._give_up(number, places)
        self._hold(number, places, pages[places])
        self._probe.record_pages(Kind.SHARE, self.pool, number, [page for page in pages[places].tolist() if page])

    def forget(self, row: Tensor) -> None:
        def landed(slots: Array) -> None:
            self._probe.record_pages(Kind.OVERLAY, self.pool, 0, (slots[slots > 0] // self.pool.page).tolist())

        self._submit([self.slots(row)], landed)

    def release(self, number: int) -> None:
        def landed() -> None:
            self._give_up(number, slice(None))
            self._pages.pop(number, None)
            self._next.pop(number, None)

        self._submit((), landed)
