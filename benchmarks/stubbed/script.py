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
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from benchmarks.stubbed import device, parts
from benchmarks.stubbed.meter import ENGINE, PROBE, UNCOUNTED, meter
from benchmarks.stubbed.operations import Operations
from kvforensics.events.wire import Ring

VOCABULARY = 1024
_PAGE = 256  # a multiple of every engine's
_WARM_UP_STEPS = 8
_COUNTED_STEPS = 16
_BACKLOG_BYTES = 1 << 22


class Plan(NamedTuple):
    model: str
    results: str
    start: list[str]  # the command that ends the standby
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
        return (self.max_model_len + self.batch * self.max_new_tokens) // _PAGE * _PAGE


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
        shortest = min(self._plan.contexts)
        results = [{"context": shortest, "standby": True, **(yield from self._measure(shortest))}]
        if _rings:
            raise RuntimeError("the probe was not on standby")
        subprocess.run(self._plan.start, check=True, env={}, stdout=sys.stderr)
        yield from [None] * 4
        for context in self._plan.contexts:
            results.append({"context": context, "standby": False, **(yield from self._measure(context))})
        Path(self._plan.results).write_text(json.dumps(results))
        sys.stdout.flush()
        os._exit(0)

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
        self._prefix = self._rng.integers(VOCABULARY, size=-(-context // _PAGE) * _PAGE).tolist()
        self._add()
        yield
        yield from self._drain()
        while len(self._live) < self._plan.batch:
            for _ in range(min(self._engine.admits, self._plan.batch - len(self._live))):
                self._add()
            yield

    def _steps(self, count: int) -> Iterator[None]:
        for step in range(count):
            if step % self._plan.turnover == 0:
                self._engine.finish(self._live.popleft())
            elif len(self._live) < self._plan.batch and self._engine.unfinished() < self._plan.batch:
                self._add()
            yield
            if self._engine.unfinished() < self._plan.batch - 1:
                raise RuntimeError("the batch is not full")

    def _measure(self, context: int) -> Iterator[None]:
        yield from self._admit(context)
        yield from self._steps(_WARM_UP_STEPS)
        times = []
        counts = []
        meter.take()
        for _ in self._steps(self._plan.steps):
            yield
            times.append(meter.take())
        device.counts.clear()
        with (operations := Operations()).watched():
            for _ in self._steps(_COUNTED_STEPS):
                yield
                counts.append(device.counts + operations.take([*device.pinned(), *self._engine.host_tensors()]))
                device.counts.clear()
        split = []
        if self._plan.profile and _rings:
            with parts.metered_apart():
                meter.take()
                for _ in self._steps(self._plan.steps):
                    yield
                    split.append(parts.time_reference_calls() | meter.take())
            yield from self._profile(context)
        yield from self._drain()
        return {"times": times, "counts": counts, "parts": split}

    def _profile(self, context: int) -> Iterator[None]:
        profile = cProfile.Profile()
        meter.on_switch = functools.partial(_follow, profile)
        yield from self._steps(self._plan.steps)
        meter.on_switch = None
        print(f"The probe's host time in {self._plan.steps} steps at {context:,} tokens of context:")
        pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(30)


def _follow(profile: cProfile.Profile, account: str) -> None:
    if account == PROBE:
        profile.enable()
    else:
        profile.disable()
