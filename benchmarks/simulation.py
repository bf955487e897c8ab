"""Paged engines with prefix caching, chunked prefill and an event for every decode step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.paging import PAGE, SimulatedPool, runs_of
from benchmarks.traffic import BLOCK, Arrival
from kvforensics.events.model import LAST_PIECE, Kind

STEP_SECONDS = 0.025
_CHUNK = 8192
_PAGES_A_BLOCK = BLOCK // PAGE
_START = 1.7e9


def evenly_spaced(count: int, among: int) -> set[int]:
    return {among * n // (count + 1) for n in range(1, count + 1)}


@dataclass
class _RunningRequest:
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

    def __init__(self, prefills: list[SimulatedPool], decodes: list[SimulatedPool], faulty: set[int]) -> None:
        self._prefills = prefills
        self._faulty = faulty
        self._pools = [*prefills, *decodes]
        self._running: dict[SimulatedPool, list[_RunningRequest]] = {pool: [] for pool in decodes or prefills}
        self.steps = 0
        self.planted: set[tuple[str, str]] = set()  # reader, writer

    def run(self, arrivals: list[Arrival]) -> Iterator[None]:
        """Yields after each step."""
        for pool in self._pools:
            pool.time = _START
            pool.emit(Kind.POOL, info={"name": pool.name, "slots": pool.pages * PAGE, "page": PAGE})
        if not all(pool.has_room(max(arrival.prompt + arrival.answer for arrival in arrivals)) for pool in self._pools):
            raise SystemExit("a request is longer than a pool")
        waiting = deque(enumerate(arrivals, 1))
        while waiting or any(self._running.values()):
            self.steps += 1
            for pool in self._pools:
                pool.step = self.steps
                pool.time = _START + self.steps * STEP_SECONDS
            batches = {pool: list(running) for pool, running in self._running.items() if running}
            while waiting and waiting[0][1].seconds <= self.steps * STEP_SECONDS and self._admit(*waiting[0]):
                waiting.popleft()
            for pool, batch in batches.items():
                self._decode(pool, batch)
            yield

    def _admit(self, number: int, arrival: Arrival) -> bool:
        # A conversation goes back to where its prefix is cached.
        prefill = self._prefills[arrival.blocks[min(1, len(arrival.blocks) - 1)] % len(self._prefills)]
        decode = prefill if prefill in self._running else min(self._running, key=lambda pool: len(self._running[pool]))
        if not (prefill.has_room(arrival.prompt) and decode.has_room(arrival.prompt)):
            return False
        running = self._prefill(prefill, number, arrival)
        if decode is not prefill:
            self._transfer(prefill, decode, running)
        self._running[decode].append(running)
        return True

    def _arrive(self, pool: SimulatedPool, number: int, arrival: Arrival) -> None:
        pool.emit(
            Kind.REQUEST, number, stop=arrival.prompt, info={"name": f"r{number}", "tenant": "one", "context": ""}
        )

    def _prefill(self, pool: SimulatedPool, number: int, arrival: Arrival) -> _RunningRequest:
        self._arrive(pool, number, arrival)
        keys = [(block, page) for block in arrival.blocks for page in range(_PAGES_A_BLOCK)]
        keys = keys[: (arrival.prompt - 1) // PAGE]
        tokens = _tokens(arrival)
        table = pool.hit(number, keys)
        done = 0
        hits = len(table)
        for at in range(hits * PAGE, arrival.prompt, _CHUNK):
            stop = min(at + _CHUNK, arrival.prompt)
            pool.allocate(number, table, stop)
            pool.emit(Kind.TOKENS, number, at=done, numbers=tokens[done:stop])
            pool.emit(Kind.TABLE, number, at=done, runs=runs_of(table, done, stop))
            pool.emit(Kind.WRITE, number, at=at, runs=runs_of(table, at, stop))
            pool.emit(Kind.READ, number, stop=stop)
            done = stop
        for page in table[max(hits, _PAGES_A_BLOCK) : len(keys)]:
            pool.writers[page] = number
        pool.cache(keys, table)
        return _RunningRequest(number, arrival, table, done)

    def _transfer(self, prefill: SimulatedPool, decode: SimulatedPool, running: _RunningRequest) -> None:
        number = running.number
        length = running.done
        source = running.table
        running.table = []
        separate_captures = decode.sink is not prefill.sink
        if separate_captures:
            self._arrive(decode, number, running.arrival)
            decode.emit(Kind.TOKENS, number, numbers=_tokens(running.arrival))
        decode.allocate(number, running.table, length)
        sent = runs_of(source, 0, length)
        reserved = runs_of(running.table, 0, length)
        transfer = f"t{number}"
        if separate_captures:
            decode.emit(Kind.TRANSFER_START, number, runs=reserved, info={"transfer": transfer})
            prefill.emit(Kind.SEND, number, stop=length, ref=LAST_PIECE, runs=sent, info={"transfer": transfer})
            decode.emit(Kind.RECEIVE, number, stop=length, runs=reserved, info={"transfer": transfer})
        else:
            decode.emit(Kind.COPY, number, ref=prefill.number, runs=reserved, numbers=sent.ravel())
        decode.emit(Kind.TABLE, number, runs=reserved)
        for origin, page in zip(source, running.table, strict=True):
            decode.writers[page] = prefill.writers[origin]
        prefill.release(number, source)
        if separate_captures:
            prefill.emit(Kind.END, number, info={"status": "finished"})

    def _plant(self, pool: SimulatedPool, running: _RunningRequest) -> None:
        page = next((page for page in reversed(pool.free) if pool.writers[page] not in (0, running.number)), None)
        if page is not None:
            pool.emit(Kind.TABLE, running.number, runs=np.array([[page, page + 1]]) * PAGE)
            self.planted.add((f"r{running.number}", f"r{pool.writers[page]}"))

    def _decode(self, pool: SimulatedPool, batch: list[_RunningRequest]) -> None:
        rows = []
        for request in batch:
            if request.done % PAGE == 0:
                pool.allocate(request.number, request.table, request.done + 1)
            if request.number in self._faulty and request.done == request.arrival.prompt:
                self._plant(pool, request)
            rows.append(
                (request.number, request.done, 0, request.table[-1] * PAGE + request.done % PAGE, -request.number)
            )
            request.done += 1
        pool.emit(Kind.DECODE, stop=len(rows), numbers=np.array(rows).T.ravel())
        for request in batch:
            if request.done >= request.arrival.prompt + request.arrival.answer:
                self._running[pool] = [other for other in self._running[pool] if other is not request]
                pool.release(request.number, request.table)
                pool.emit(Kind.END, request.number, info={"status": "finished"})
