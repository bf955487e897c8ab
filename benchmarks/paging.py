"""One simulated engine's pool of pages, with a prefix cache. It computes no KV."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, to_runs

PAGE = 64
PAGES = 32_000
Key = tuple[int, int]  # a block of a prompt, and a page of that block


def runs_of(pages: list[int], first: int, stop: int) -> Array:
    """The slots for some positions of a table."""
    if stop <= first:
        return NO_RUNS
    runs = to_runs(np.array(pages[first // PAGE : -(-stop // PAGE)])) * PAGE
    runs[0, 0] += first % PAGE
    runs[-1, 1] -= -stop % PAGE
    return runs


class SimulatedPool:
    def __init__(self, sink: Callable[[Event], None], name: str, number: int = 1, pages: int = PAGES) -> None:
        self.sink = sink
        self.name = name
        self.number = number
        self.pages = pages
        self.step = 0
        self.time = 0.0
        self.free = OrderedDict.fromkeys(np.random.default_rng(number - 1).permutation(pages).tolist())
        self.writers = [0] * pages  # who computed each full page of a prompt, but for those of its first block
        self._ref_counts = [0] * pages
        self._by_key: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    def emit(self, kind: Kind, request: int = 0, **fields: Any) -> None:
        pool = 0 if kind in (Kind.REQUEST, Kind.TOKENS, Kind.END) else self.number
        self.sink(Event(kind, request, pool, step=self.step, time=self.time, **fields))

    def _emit_pages(self, kind: Kind, request: int, pages: list[int]) -> None:
        if pages:
            self.emit(kind, request, runs=to_runs(np.array(pages)) * PAGE)

    def has_room(self, tokens: int) -> bool:
        """Some is kept back for the answers that are under way."""
        return len(self.free) > tokens // PAGE + self.pages // 16

    def allocate(self, request: int, table: list[int], length: int) -> None:
        pages = [self.free.popitem(last=False)[0] for _ in range(-(-length // PAGE) - len(table))]
        for page in pages:
            self._ref_counts[page] = 1
            self.writers[page] = 0
            if page in self._key_of:
                del self._by_key[self._key_of.pop(page)]
        table += pages
        self._emit_pages(Kind.ALLOC, request, pages)

    def hit(self, request: int, keys: list[Key]) -> list[int]:
        table: list[int] = []
        while len(table) < len(keys) and (page := self._by_key.get(keys[len(table)])) is not None:
            table.append(page)
            self._ref_counts[page] += 1
            self.free.pop(page, None)
        self._emit_pages(Kind.SHARE, request, table)
        return table

    def cache(self, keys: list[Key], table: list[int]) -> None:
        for key, page in zip(keys, table, strict=False):
            if key not in self._by_key and page not in self._key_of:
                self._by_key[key] = page
                self._key_of[page] = key

    def release(self, request: int, table: list[int]) -> None:
        self._emit_pages(Kind.RELEASE, request, table)
        for page in reversed(table):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self.free[page] = None
