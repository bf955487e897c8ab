"""A paged engine with a prefix cache, chunked prefill and an event for every decode step. It computes no KV."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.traffic import BLOCK, Arrival
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, to_runs

PAGE, PAGES = 64, 32_000
STEP_SECONDS = 0.025
_CHUNK = 8192
_PAGES_A_BLOCK = BLOCK // PAGE
_START = 1.7e9


def evenly(count: int, among: int) -> set[int]:
    return {among * n // (count + 1) for n in range(1, count + 1)}


@dataclass
class _Running:
    number: int
    arrival: Arrival
    pages: list[int]
    done: int

    def slots(self, first: int, stop: int) -> Array:
        pages = np.array(self.pages[first // PAGE : -(-stop // PAGE)])
        return (pages[:, None] * PAGE + np.arange(PAGE)).ravel()[first % PAGE :][: stop - first]


class Simulation:
    """Each request in `faulty` has one page of its table point at a free page, which holds what another left."""

    def __init__(self, emit: Callable[[Event], None], faulty: set[int]) -> None:
        self._emit, self._faulty = emit, faulty
        self.steps = 0
        self.planted: set[tuple[str, str]] = set()  # reader, writer
        self._clock = 0.0
        self._free = OrderedDict.fromkeys(np.random.default_rng(0).permutation(PAGES).tolist())
        self._holders, self._writer = [0] * PAGES, [0] * PAGES
        self._by_key: dict[tuple[int, int], int] = {}
        self._key_of: dict[int, tuple[int, int]] = {}
        self._running: list[_Running] = []

    def run(self, arrivals: list[Arrival]) -> Iterator[None]:
        """Yields after each step."""
        self._say(Kind.POOL, info={"name": "kv", "slots": PAGES * PAGE, "page": PAGE})
        waiting = deque(enumerate(arrivals, 1))
        while waiting or self._running:
            self.steps += 1
            self._clock += STEP_SECONDS
            decoding = list(self._running)
            while waiting and waiting[0][1].seconds <= self._clock and len(self._free) > PAGES // 8:
                self._prefill(*waiting.popleft())
            if decoding:
                self._decode(decoding)
            yield

    def _say(self, kind: Kind, request: int = 0, **fields: Any) -> None:
        pool = 0 if kind in (Kind.REQUEST, Kind.TOKENS, Kind.END) else 1
        self._emit(Event(kind, request, pool, step=self.steps, time=_START + self._clock, **fields))

    def _say_pages(self, kind: Kind, request: int, pages: list[int]) -> None:
        if pages:
            self._say(kind, request, runs=to_runs(np.array(pages)) * PAGE)

    def _allocate(self, running: _Running, length: int) -> None:
        pages = [self._free.popitem(last=False)[0] for _ in range(-(-length // PAGE) - len(running.pages))]
        for page in pages:
            self._holders[page], self._writer[page] = 1, running.number
            if page in self._key_of:
                del self._by_key[self._key_of.pop(page)]
        running.pages += pages
        self._say_pages(Kind.ALLOC, running.number, pages)

    def _prefill(self, number: int, arrival: Arrival) -> None:
        info = {"name": f"r{number}", "tenant": "one", "context": ""}
        self._say(Kind.REQUEST, number, stop=arrival.prompt, info=info)
        tokens = (np.array(arrival.blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: arrival.prompt]
        keys = [(block, page) for block in arrival.blocks for page in range(_PAGES_A_BLOCK)]
        keys, running = keys[: (arrival.prompt - 1) // PAGE], _Running(number, arrival, [], 0)
        while len(running.pages) < len(keys) and (page := self._by_key.get(keys[len(running.pages)])) is not None:
            running.pages.append(page)
            self._holders[page] += 1
            self._free.pop(page, None)
        self._say_pages(Kind.SHARE, number, running.pages)
        for at in range(len(running.pages) * PAGE, arrival.prompt, _CHUNK):
            stop = min(at + _CHUNK, arrival.prompt)
            self._allocate(running, stop)
            self._say(Kind.TOKENS, number, at=running.done, numbers=tokens[running.done : stop])
            self._say(Kind.TABLE, number, at=running.done, runs=to_runs(running.slots(running.done, stop)))
            self._say(Kind.WRITE, number, at=at, runs=to_runs(running.slots(at, stop)))
            self._say(Kind.READ, number, stop=stop)
            running.done = stop
        for key, page in zip(keys, running.pages, strict=False):
            if key not in self._by_key and page not in self._key_of:
                self._by_key[key], self._key_of[page] = page, key
        self._running.append(running)

    def _plant(self, running: _Running) -> None:
        page = next(page for page in reversed(self._free) if self._key_of.get(page, (0, 0))[1])
        self._say(Kind.TABLE, running.number, runs=np.array([[page, page + 1]]) * PAGE)
        self.planted.add((f"r{running.number}", f"r{self._writer[page]}"))

    def _decode(self, batch: list[_Running]) -> None:
        rows = []
        for each in batch:
            if each.done % PAGE == 0:
                self._allocate(each, each.done + 1)
            if each.number in self._faulty and each.done == each.arrival.prompt:
                self._plant(each)
            rows.append((each.number, each.done, 0, each.pages[-1] * PAGE + each.done % PAGE, -each.number))
            each.done += 1
        self._say(Kind.DECODE, stop=len(rows), numbers=np.array(rows).T.ravel())
        for each in batch:
            if each.done >= each.arrival.prompt + each.arrival.answer:
                self._finish(each)

    def _finish(self, running: _Running) -> None:
        self._running = [each for each in self._running if each is not running]
        self._say_pages(Kind.RELEASE, running.number, running.pages)
        self._say(Kind.END, running.number, info={"status": "finished"})
        for page in reversed(running.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
