"""Paged engines with prefix caching, chunked prefill and an event for every decode step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.paging import PAGE, Paged, runs_of
from benchmarks.traffic import BLOCK, Arrival
from kvforensics.events.model import LAST_PIECE, Kind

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
    table: list[int]
    done: int


def _tokens(arrival: Arrival) -> np.ndarray:
    return (np.array(arrival.blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: arrival.prompt]


class Simulation:
    """Each request in `faulty` has one page of its table point at a free page, which holds what another left.

    With no `decodes`, a request stays where it was prefilled. Else its KV is copied to a decode pool, or sent if that
    pool is recorded elsewhere.
    """

    def __init__(self, prefills: list[Paged], decodes: list[Paged], faulty: set[int]) -> None:
        self._prefills, self._faulty = prefills, faulty
        self._pools = [*prefills, *decodes]
        self._running: dict[Paged, list[_Running]] = {pool: [] for pool in decodes or prefills}
        self.steps = 0
        self.planted: set[tuple[str, str]] = set()  # reader, writer

    def run(self, arrivals: list[Arrival]) -> Iterator[None]:
        """Yields after each step."""
        for pool in self._pools:
            pool.time = _START
            pool.say(Kind.POOL, info={"name": pool.name, "slots": pool.pages * PAGE, "page": PAGE})
        if not all(pool.has_room(max(each.prompt + each.answer for each in arrivals)) for pool in self._pools):
            raise SystemExit("a request is longer than a pool")
        waiting = deque(enumerate(arrivals, 1))
        while waiting or any(self._running.values()):
            self.steps += 1
            for pool in self._pools:
                pool.step, pool.time = self.steps, _START + self.steps * STEP_SECONDS
            batches = {pool: list(running) for pool, running in self._running.items() if running}
            while waiting and waiting[0][1].seconds <= self.steps * STEP_SECONDS and self._admit(*waiting[0]):
                waiting.popleft()
            for pool, batch in batches.items():
                self._decode(pool, batch)
            yield

    def _admit(self, number: int, arrival: Arrival) -> bool:
        # A conversation goes back to where its prefix is cached.
        prefill = self._prefills[arrival.blocks[min(1, len(arrival.blocks) - 1)] % len(self._prefills)]
        decode = prefill if prefill in self._running else min(self._running, key=lambda each: len(self._running[each]))
        if not (prefill.has_room(arrival.prompt) and decode.has_room(arrival.prompt)):
            return False
        running = self._prefill(prefill, number, arrival)
        if decode is not prefill:
            self._hand_over(prefill, decode, running)
        self._running[decode].append(running)
        return True

    def _arrive(self, pool: Paged, number: int, arrival: Arrival) -> None:
        pool.say(Kind.REQUEST, number, stop=arrival.prompt, info={"name": f"r{number}", "tenant": "one", "context": ""})

    def _prefill(self, pool: Paged, number: int, arrival: Arrival) -> _Running:
        self._arrive(pool, number, arrival)
        keys = [(block, page) for block in arrival.blocks for page in range(_PAGES_A_BLOCK)]
        keys, tokens = keys[: (arrival.prompt - 1) // PAGE], _tokens(arrival)
        table, done = pool.hit(number, keys), 0
        hits = len(table)
        for at in range(hits * PAGE, arrival.prompt, _CHUNK):
            stop = min(at + _CHUNK, arrival.prompt)
            pool.allocate(number, table, stop)
            pool.say(Kind.TOKENS, number, at=done, numbers=tokens[done:stop])
            pool.say(Kind.TABLE, number, at=done, runs=runs_of(table, done, stop))
            pool.say(Kind.WRITE, number, at=at, runs=runs_of(table, at, stop))
            pool.say(Kind.READ, number, stop=stop)
            done = stop
        for page in table[max(hits, _PAGES_A_BLOCK) : len(keys)]:
            pool.writers[page] = number
        pool.cache(keys, table)
        return _Running(number, arrival, table, done)

    def _hand_over(self, prefill: Paged, decode: Paged, running: _Running) -> None:
        number, length, source, running.table = running.number, running.done, running.table, []
        if apart := decode.emit is not prefill.emit:
            self._arrive(decode, number, running.arrival)
            decode.say(Kind.TOKENS, number, numbers=_tokens(running.arrival))
        decode.allocate(number, running.table, length)
        sent, reserved, transfer = runs_of(source, 0, length), runs_of(running.table, 0, length), f"t{number}"
        if apart:
            decode.say(Kind.TRANSFER_START, number, runs=reserved, info={"transfer": transfer})
            prefill.say(Kind.SEND, number, stop=length, ref=LAST_PIECE, runs=sent, info={"transfer": transfer})
            decode.say(Kind.RECEIVE, number, stop=length, runs=reserved, info={"transfer": transfer})
        else:
            decode.say(Kind.COPY, number, ref=prefill.number, runs=reserved, numbers=sent.ravel())
        decode.say(Kind.TABLE, number, runs=reserved)
        for origin, page in zip(source, running.table, strict=True):
            decode.writers[page] = prefill.writers[origin]
        prefill.release(number, source)
        if apart:
            prefill.say(Kind.END, number, info={"status": "finished"})

    def _plant(self, pool: Paged, running: _Running) -> None:
        page = next((page for page in reversed(pool.free) if pool.writers[page] not in (0, running.number)), None)
        if page is not None:
            pool.say(Kind.TABLE, running.number, runs=np.array([[page, page + 1]]) * PAGE)
            self.planted.add((f"r{running.number}", f"r{pool.writers[page]}"))

    def _decode(self, pool: Paged, batch: list[_Running]) -> None:
        rows = []
        for each in batch:
            if each.done % PAGE == 0:
                pool.allocate(each.number, each.table, each.done + 1)
            if each.number in self._faulty and each.done == each.arrival.prompt:
                self._plant(pool, each)
            rows.append((each.number, each.done, 0, each.table[-1] * PAGE + each.done % PAGE, -each.number))
            each.done += 1
        pool.say(Kind.DECODE, stop=len(rows), numbers=np.array(rows).T.ravel())
        for each in batch:
            if each.done >= each.arrival.prompt + each.arrival.answer:
                self._running[pool] = [other for other in self._running[pool] if other is not each]
                pool.release(each.number, each.table)
                pool.say(Kind.END, each.number, info={"status": "finished"})
