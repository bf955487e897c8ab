"""The traffic that each stubbed engine serves, and what is measured of it. The engine calls `turn` between steps."""

import cProfile
import functools
import itertools
import json
import os
import pstats
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from benchmarks.stubbed import device, parts
from benchmarks.stubbed.meter import ENGINE, PROBE, UNCOUNTED, meter
from benchmarks.stubbed.operations import Operations
from kvforensics.events.ring import Ring

VOCABULARY = 1024
CHUNK = 8192  # the most prompt tokens that an engine computes in a step
_PAGE = 256  # a multiple of every engine's
_WARM_UP_STEPS = 8
_COUNTED_STEPS = 16
_BACKLOG_BYTES = 1 << 22


class Plan(NamedTuple):
    model: str
    results: str
    start: list[str]  # the command that ends the standby
    rows: list[str]  # the workloads, as `benchmarks.probe` names them
    batch: int
    contexts: list[int]
    steps: int
    turnover: int
    profile: bool

    @property
    def max_new_tokens(self) -> int:
        return 2 * (self.batch + _WARM_UP_STEPS + _COUNTED_STEPS + self.steps * (3 if self.profile else 1))

    @property
    def max_model_len(self) -> int:
        return max(self.contexts) + _PAGE + self.max_new_tokens

    @property
    def slots(self) -> int:
        spare = max(self.batch * self.max_new_tokens, self.max_model_len)
        return (self.max_model_len + spare) // _PAGE * _PAGE


class Engine(Protocol):
    admits: int  # requests a step, so that they do not all need a new page in the same one

    def add(self, name: str, prompt: list[int]) -> None: ...

    def finish(self, name: str) -> None:
        """Make its next token its last."""

    def unfinished(self) -> int: ...

    def host_tensors(self) -> list[torch.Tensor]:
        """Those of the last step that stay on the host of a GPU server, as far as the probe reads them."""


def prepare() -> Plan:
    """Call before the engine is imported."""
    torch.set_num_threads(1)
    meter.meter_hooks()
    device.install()
    start = Ring.__init__

    def noted(ring: Ring, *args: Any) -> None:
        start(ring, *args)
        _rings.add(ring)

    Ring.__init__ = noted
    return Plan(**json.loads(sys.argv[1]))


def fill(cache: torch.Tensor) -> None:
    """The stub computes no KV, and the probe does not look again at slots that are all zero."""
    cache.view(torch.uint8).random_(1, 64)


_rings: "weakref.WeakSet[Ring]" = weakref.WeakSet()


class Script:
    def __init__(self, plan: Plan, engine: Engine) -> None:
        self._plan = plan
        self._engine = engine
        self._numbers = itertools.count()
        self._live = deque[str]()
        self._prefix = list[int]()
        self._rng = np.random.default_rng(0)
        self._turns = self._run()

    def turn(self) -> None:
        meter.switch(UNCOUNTED)
        device.finish_step()
        next(self._turns)
        # Long prompts arrive here far faster than a GPU could take them.
        while any(ring.backlog > _BACKLOG_BYTES for ring in list(_rings)):
            time.sleep(0.005)
        meter.switch(ENGINE)

    def _run(self) -> Iterator[None]:
        results = []
        if "standby" in self._plan.rows:
            results.append((yield from self._decode("standby", min(self._plan.contexts))))
        else:
            yield from [None] * 4  # the engine connects to the collector in its first steps
        if _rings:
            raise RuntimeError("the probe was not on standby")
        subprocess.run(self._plan.start, check=True, env={}, stdout=sys.stderr)
        yield from [None] * 4
        for workload, serve in (("batch", self._decode), ("single", self._decode), ("prefill", self._prefill)):
            if workload in self._plan.rows:
                for context in self._plan.contexts:
                    results.append((yield from serve(workload, context)))
        Path(self._plan.results).write_text(json.dumps(results))
        sys.stdout.flush()
        os._exit(0)

    def _new_tokens(self, context: int) -> list[int]:
        return self._rng.integers(VOCABULARY, size=_whole_pages(context)).tolist()

    def _add(self) -> None:
        number = next(self._numbers)
        self._live.append(f"r{number}")
        self._engine.add(self._live[-1], [*self._prefix, number % VOCABULARY])

    def _drain(self) -> Iterator[None]:
        while self._live:
            self._engine.finish(self._live.popleft())
            if len(self._live) % 16 == 0:
                yield
        while self._engine.unfinished():
            yield
        yield from [None] * 4

    def _admit(self, context: int) -> Iterator[None]:
        """One request computes a prefix, and a batch then shares it."""
        self._prefix = self._new_tokens(context)
        self._add()
        yield
        yield from self._drain()
        while len(self._live) < self._plan.batch:
            for _ in range(min(self._engine.admits, self._plan.batch - len(self._live))):
                self._add()
            yield

    def _decode_steps(self, count: int) -> Iterator[None]:
        for step in range(count):
            if step % self._plan.turnover == 0 and self._live:
                self._engine.finish(self._live.popleft())
            elif len(self._live) < self._plan.batch and self._engine.unfinished() < self._plan.batch:
                self._add()
            yield
            if self._engine.unfinished() < self._plan.batch - 1:
                raise RuntimeError("the batch is not full")

    def _decode(self, workload: str, context: int) -> Iterator[None]:
        yield from self._admit(context)
        return (yield from self._measure(workload, context, self._decode_steps))

    def _prefill_steps(self, context: int, count: int) -> Iterator[None]:
        """Prompts share nothing, and end with their first token. Enough of them wait to fill every step."""
        length = _whole_pages(context)
        backlog = 3 * CHUNK // length + 2
        arrivals = 0
        for _ in range(count):
            for _ in range(backlog - self._engine.unfinished()):
                name = f"r{next(self._numbers)}"
                self._engine.add(name, self._new_tokens(context))
                self._engine.finish(name)
                arrivals += 1
            yield
        # The first of them may have been under way, and the last may still be.
        if (arrivals + 2) * length < (count - 2) * CHUNK:
            raise RuntimeError("the steps were not full chunks")

    def _prefill(self, workload: str, context: int) -> Iterator[None]:
        return (yield from self._measure(workload, context, functools.partial(self._prefill_steps, context)))

    def _measure(self, workload: str, context: int, steps: Callable[[int], Iterator[None]]) -> Iterator[None]:
        yield from steps(_WARM_UP_STEPS)
        times = []
        counts = []
        meter.take()
        for _ in steps(self._plan.steps):
            yield
            times.append(meter.take())
        device.counts.clear()
        with (operations := Operations()).watched():
            for _ in steps(_COUNTED_STEPS):
                yield
                counts.append(device.counts + operations.take([*device.pinned(), *self._engine.host_tensors()]))
                device.counts.clear()
        split = []
        if self._plan.profile and _rings:
            with parts.metered_apart():
                meter.take()
                for _ in steps(self._plan.steps):
                    yield
                    split.append(parts.time_reference_calls() | meter.take())
            yield from self._profile(workload, context, steps)
        yield from self._drain()
        return {"workload": workload, "context": context, "times": times, "counts": counts, "parts": split}

    def _profile(self, workload: str, context: int, steps: Callable[[int], Iterator[None]]) -> Iterator[None]:
        profile = cProfile.Profile()
        meter.on_switch = functools.partial(_follow, profile)
        yield from steps(self._plan.steps)
        meter.on_switch = None
        print(f"The probe's host time in {self._plan.steps} steps at {context:,} tokens of context ({workload}):")
        pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(30)


def _whole_pages(tokens: int) -> int:
    return -(-tokens // _PAGE) * _PAGE


def _follow(profile: cProfile.Profile, account: str) -> None:
    if account == PROBE:
        profile.enable()
    else:
        profile.disable()
