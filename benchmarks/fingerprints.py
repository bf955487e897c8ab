"""Adds to a simulated engine's events the fingerprints that the probe takes by default."""

from collections.abc import Callable

import numpy as np

from kvforensics.events.model import Event, Kind, decode_columns
from kvforensics.events.runs import Array, expand, to_runs

_SWEEP_EVERY_STEPS = 8
_SWEEP_SLOTS = 256
_SWEEP_SEARCH_SLOTS = 1 << 14


class FingerprintingSink:
    """Fingerprints each write, copy and receipt, a request's first read and its release, and a rolling sweep."""

    def __init__(self, sink: Callable[[Event], None], in_transit: dict[str, Array]) -> None:
        """`in_transit` has the fingerprints of KV that was sent, by transfer. All nodes share it."""
        self._sink = sink
        self._in_transit = in_transit
        self._rng = np.random.default_rng(0)
        self._digests: dict[int, Array] = {}  # by pool, for each slot; 0 if it was never written
        self._sweep_cursors: dict[int, int] = {}
        self._loaded: set[int] = set()  # requests whose KV has arrived and was not yet read

    def __call__(self, event: Event) -> None:
        # The sink renumbers the event in place.
        kind = event.kind
        request = event.request
        fingerprint = Event(Kind.FINGERPRINT, pool=event.pool, step=event.step, time=event.time)
        sweep = Event(Kind.FINGERPRINT, pool=event.pool, step=event.step, time=event.time)
        self._follow_bytes(event)
        if kind == Kind.RELEASE:
            self._emit(fingerprint, expand(event.runs))
        self._sink(event)
        if kind in (Kind.COPY, Kind.RECEIVE):
            self._loaded.add(request)
        if kind in (Kind.WRITE, Kind.COPY, Kind.SHARE):
            self._emit(fingerprint, expand(event.runs))
        elif kind == Kind.TABLE and request in self._loaded:
            self._loaded.remove(request)
            self._emit(fingerprint, expand(event.runs))
        elif kind == Kind.DECODE:
            self._emit(fingerprint, decode_columns(event)[3])
            if event.step % _SWEEP_EVERY_STEPS == 0:
                self._emit(sweep, self._next_to_sweep(sweep.pool))

    def _follow_bytes(self, event: Event) -> None:
        if event.kind == Kind.POOL:
            self._digests[event.pool] = np.zeros(event.info["slots"], np.int64)
            self._sweep_cursors[event.pool] = 0
        elif event.kind in (Kind.WRITE, Kind.DECODE):
            slots = expand(event.runs) if event.kind == Kind.WRITE else decode_columns(event)[3]
            self._digests[event.pool][slots] = self._rng.integers(1, 2**63, len(slots))
        elif event.kind == Kind.COPY:
            sources = expand(event.numbers.reshape(-1, 2))
            self._digests[event.pool][expand(event.runs)] = self._digests[event.ref][sources]
        elif event.kind == Kind.SEND:
            self._in_transit[event.info["transfer"]] = self._digests[event.pool][expand(event.runs)]
        elif event.kind == Kind.RECEIVE:
            event.digests = self._in_transit.pop(event.info["transfer"])
            self._digests[event.pool][expand(event.runs)] = event.digests

    def _next_to_sweep(self, pool: int) -> Array:
        start = self._sweep_cursors[pool]
        stop = start + _SWEEP_SEARCH_SLOTS
        slots = start + np.flatnonzero(self._digests[pool][start:stop])[: _SWEEP_SLOTS + 1]
        cursor = int(slots[_SWEEP_SLOTS]) if len(slots) > _SWEEP_SLOTS else stop
        self._sweep_cursors[pool] = cursor if cursor < len(self._digests[pool]) else 0
        return slots[:_SWEEP_SLOTS]

    def _emit(self, fingerprint: Event, slots: Array) -> None:
        digests = self._digests[fingerprint.pool][slots]
        written = digests != 0
        if written.any():
            fingerprint.runs = to_runs(slots[written])
            fingerprint.digests = digests[written]
            self._sink(fingerprint)
