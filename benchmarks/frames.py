"""From a simulated engine's steps to the frames that a probe would send, fingerprints included."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks import traffic
from benchmarks.decoding import DecodingEngine
from benchmarks.paging import SimulatedPool
from benchmarks.simulation import Simulation, evenly_spaced
from kvforensics.events import wire
from kvforensics.events.model import Event, Kind, decode_columns
from kvforensics.events.runs import Array, expand, to_runs
from kvforensics.events.settings import Settings

_SWEEP_EVERY = 8
_SWEEP_SLOTS = 256


class Frame(NamedTuple):
    data: bytes
    tokens: int  # computed in this step, so a prefix hit counts for nothing
    planted: set[tuple[str, str]]  # the reader and writer of each bad read


class FrameBuilder:
    """Adds a fingerprint at each write, first read of a hit, release and sweep, as the probe does by default."""

    def __init__(self, slot_bytes: int) -> None:
        self._sweep_slots = min(_SWEEP_SLOTS, int(Settings.fingerprint_mib * 2**20) // slot_bytes)
        self._rng = np.random.default_rng(0)
        self._events = list[Event]()
        self._tokens = 0
        self._cursor = 0

    def emit(self, event: Event) -> None:
        if event.kind == Kind.POOL:
            self._digests = np.zeros(event.info["slots"], np.int64)
            self._seen = np.zeros(event.info["slots"], np.bool_)
        elif event.kind == Kind.RELEASE:
            slots = expand(event.runs)
            self._fingerprint(slots[self._seen[slots]], event.step)
        self._events.append(event)
        if event.kind == Kind.SHARE:
            self._fingerprint(expand(event.runs), event.step)
        elif event.kind in (Kind.WRITE, Kind.DECODE):
            slots = expand(event.runs) if event.kind == Kind.WRITE else decode_columns(event)[3]
            self._digests[slots] = self._rng.integers(1, 2**63, len(slots))
            self._seen[slots] = False
            self._tokens += len(slots)
            self._fingerprint(slots, event.step)

    def _fingerprint(self, slots: Array, step: int) -> None:
        self._seen[slots] = True
        if len(slots):
            self._events.append(
                Event(Kind.FINGERPRINT, 0, 1, step=step, runs=to_runs(slots), digests=self._digests[slots])
            )

    def _sweep(self, step: int) -> None:
        wanted = self._sweep_slots
        reach = 1 << 14
        slots = self._cursor + np.flatnonzero(self._seen[self._cursor : self._cursor + reach])[: wanted + 1]
        after = int(slots[-1]) if len(slots) > wanted else self._cursor + reach
        self._cursor = after if after < len(self._seen) else 0
        self._fingerprint(slots[:wanted], step)

    def frames(self, engine: DecodingEngine | Simulation, steps: Iterator[None]) -> Iterator[Frame]:
        reported: set[tuple[str, str]] = set()
        for _ in steps:
            if engine.steps % _SWEEP_EVERY == 0:
                self._sweep(engine.steps)
            now = time.time()
            for event in self._events:
                event.time = now
            if self._events:
                yield Frame(wire.encode(self._events), self._tokens, engine.planted - reported)
            self._events = []
            self._tokens = 0
            reported = set(engine.planted)


def decoding(steps: int, batch: int, slot_bytes: int, faulty: set[int]) -> Iterator[Frame]:
    """`faulty` has the steps with a leak. More may be added while the frames are being taken."""
    builder = FrameBuilder(slot_bytes)
    engine = DecodingEngine(builder.emit, faulty, batch)
    return builder.frames(engine, engine.run(steps))


def chat(tokens: int, slot_bytes: int, leaks: int) -> Iterator[Frame]:
    builder = FrameBuilder(slot_bytes)
    arrivals = traffic.synthetic(tokens)
    engine = Simulation([SimulatedPool(builder.emit, "kv")], [], evenly_spaced(leaks, len(arrivals)))
    return builder.frames(engine, engine.run(arrivals))
