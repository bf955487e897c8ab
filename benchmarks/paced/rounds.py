"""Serves the batch of `benchmarks.probe` for one round at each line of standard input, and answers with its figures."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from benchmarks.paced.results import Round
from benchmarks.paced.stream import stream
from benchmarks.stubbed import device, script
from benchmarks.stubbed.meter import ENGINE, PROBE, UNCOUNTED, meter

_DRAIN_SECONDS = 60.0


class Delivery(NamedTuple):
    request: str
    tokens: int  # new ones
    is_last: bool


class Engine(script.Engine, Protocol):
    sent: list[tuple[float, Any]]  # each message that has left for the clients, and when

    def deliveries(self, message: Any) -> list[Delivery]: ...


class Rounds(script.Script):
    _engine: Engine

    def __init__(self, plan: script.Plan, engine: Engine) -> None:
        super().__init__(plan, engine)
        stream.install()
        self._arrivals: dict[str, float] = {}
        self._first_tokens: dict[str, float] = {}
        self._num_tokens = 0
        self._ended: set[str] = set()

    def turn(self) -> None:
        meter.switch(UNCOUNTED)
        next(self._turns)
        meter.switch(ENGINE)

    def _run(self) -> Iterator[None]:
        _meter_only_this_thread()
        yield from self._admit(self._plan.contexts[0])
        with open(self._plan.results, "w", buffering=1) as replies:
            for line in sys.stdin:
                stream.step_seconds, steps = json.loads(line)
                print(json.dumps((yield from self._round(steps))), file=replies)
            stream.step_seconds = 0.0
            yield from self._drain()
            deadline = time.monotonic() + _DRAIN_SECONDS
            while len(self._ended) < len(self._arrivals) and time.monotonic() < deadline:
                self._read_deliveries()
                yield
            print(json.dumps(self._num_tokens), file=replies)
        os._exit(0)

    def _add(self) -> None:
        arrived = time.monotonic()
        super()._add()
        self._arrivals[self._live[-1]] = arrived

    def _round(self, steps: int) -> Iterator[None]:
        yield from self._decode_steps(self._plan.turnover)
        earlier = len(self._arrivals)
        meter.take()
        before = _totals()
        yield from self._decode_steps(steps)
        seconds, other_threads, slots = ((now - then) / steps for now, then in zip(_totals(), before, strict=True))
        engine, hooks = (spent / 1e6 / steps for spent in map(meter.take().get, (ENGINE, PROBE)))
        arrivals = list(self._arrivals.items())[earlier:]
        yield from self._decode_steps(self._plan.turnover)
        self._read_deliveries()
        # One that is still held counts with the time that it has waited.
        first_tokens = [self._first_tokens.get(name, time.monotonic()) - arrived for name, arrived in arrivals]
        return Round(seconds, engine, hooks, other_threads, slots, first_tokens)

    def _read_deliveries(self) -> None:
        sent = self._engine.sent
        count = len(sent)
        for sent_at, message in sent[:count]:
            for delivery in self._engine.deliveries(message):
                self._num_tokens += delivery.tokens
                if delivery.tokens:
                    self._first_tokens.setdefault(delivery.request, sent_at)
                if delivery.is_last:
                    self._ended.add(delivery.request)
        del sent[:count]


def _totals() -> tuple[float, float, int]:
    return time.monotonic(), time.process_time() - time.thread_time(), device.counts["slots"]


def _meter_only_this_thread() -> None:
    switch = meter.switch
    thread = threading.get_ident()
    meter.switch = lambda account: switch(account) if threading.get_ident() == thread else account
