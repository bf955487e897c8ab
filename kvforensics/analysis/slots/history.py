"""The whole history of one slot."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kvforensics.analysis.loading import carried_kv
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.views.frames import frame
from kvforensics.events.model import Event, Kind, decode_columns, split_decode, split_grow
from kvforensics.events.runs import Array, count, expand

_WHAT: dict[int, str] = {
    Kind.ALLOC: "alloc",
    Kind.SHARE: "share",
    Kind.RELEASE: "release",
    Kind.FREE: "free",
    Kind.WRITE: "write",
    Kind.COPY: "copy",
    Kind.SCRUB: "scrub",
    Kind.OVERLAY: "overlay",
    Kind.NAN: "nan",
    Kind.TRANSFER_START: "transfer",
    Kind.SEND: "sent",
    Kind.RECEIVE: "received",
}
_BEFORE = "before the capture begins"


def _offsets(runs: Array, slot: int) -> list[int]:
    """Where in the runs the slot stands."""
    if not np.count_nonzero((runs[:, 0] <= slot) & (slot < runs[:, 1])):
        return []
    offsets: list[int] = np.flatnonzero(expand(runs) == slot).tolist()
    return offsets


class _History:
    def __init__(self, part: CheckedStream, pool: int, slot: int) -> None:
        self._part, self._pool, self._slot = part, pool, slot
        self.rows: list[dict[str, Any]] = []
        self.pointers: dict[int, set[int]] = defaultdict(set)  # by request, the positions that point here
        self._reading: dict[tuple[int, int], dict[str, Any]] = {}
        self._fingerprint, self._earlier = 0, carried_kv.CarriedKvReader()

    def _add(self, event: Event, what: str, position: int | None = None, detail: str | None = None) -> dict[str, Any]:
        who = {"request": self._part.name(event.request), "tenant": self._part.tenant(event.request)}
        when = {"event": event.seq, "time": event.time, "step": event.step or None}
        self.rows.append({**when, "what": what, **who, "position": position, "times": 1, "detail": detail})
        return self.rows[-1]

    def _inherit(self, event: Event, left: carried_kv.CarriedKv) -> None:
        for index in np.flatnonzero(left.slots == self._slot).tolist():
            self._fingerprint, position = int(left.fingerprint[index]), int(left.position[index])
            self._add(replace(event, request=int(left.writer[index]), step=0, time=0.0), "write", position, _BEFORE)

    def feed(self, event: Event) -> None:
        if event.pool == self._pool and (left := self._earlier.feed(event)):
            self._inherit(event, left)
        if event.kind == Kind.COPY and event.ref == self._pool:
            for offset in _offsets(event.numbers.reshape(-1, 2), self._slot):
                target = f"to {self._part.pool_names[event.pool]} slot {expand(event.runs)[offset]}"
                self._add(event, "copied out", detail=target)
        offsets = _offsets(event.runs, self._slot) if event.pool == self._pool and len(event.runs) else []
        if event.kind == Kind.GAP:
            source = self._part.results.pools[self._pool].source
            if offsets or (not len(event.runs) and event.pool in (0, self._pool) and event.source == source):
                self._add(event, "gap", detail=event.info["why"])
        elif offsets and (claim := carried_kv.claim(event)):
            self._add(replace(event, time=0.0), _WHAT[claim], detail=_BEFORE)
        elif event.pool == self._pool and event.kind == Kind.TABLE:
            if offsets or event.request in self.pointers:
                replaced = range(event.at, event.at + count(event.runs))
                kept = {position for position in self.pointers[event.request] if position not in replaced}
                self.pointers[event.request] = kept | {event.at + offset for offset in offsets}
        elif event.pool == self._pool and event.kind == Kind.READ:
            self._read(event)
        elif offsets and offsets[0] < self._part.results.short_receipts.get(event.seq, offsets[0] + 1):
            self._touch(event, offsets[-1])

    def _read(self, event: Event) -> None:
        """Reads by one request, with nothing else happening to the slot in between, are one row."""
        for position in sorted(self.pointers.get(event.request, ())):
            if event.at <= position < event.stop:
                if row := self._reading.get((event.request, position)):
                    row["times"] += 1
                else:
                    row = self._reading[event.request, position] = self._add(event, "read", position)
                row["last_time"], row["last_step"] = event.time, event.step or None

    def _touch(self, event: Event, offset: int) -> None:
        if event.kind == Kind.FINGERPRINT:
            previous, self._fingerprint = self._fingerprint, int(event.digests[offset])
            if previous not in (0, self._fingerprint):
                self._add(event, "changed unseen")
                self._reading.clear()
        elif event.kind in _WHAT:
            detail = None
            if event.kind == Kind.COPY:
                detail = f"from {self._part.pool_names[event.ref]} slot {expand(event.numbers.reshape(-1, 2))[offset]}"
            position = event.at + offset if event.kind == Kind.WRITE and event.request else None
            self._add(event, _WHAT[event.kind], position, detail)
            self._reading.clear()
        if event.kind in (Kind.WRITE, Kind.COPY, Kind.RECEIVE, Kind.SCRUB, Kind.OVERLAY):
            self._fingerprint = 0


def slot_history(part: CheckedStream, pool: int, slot: int) -> pd.DataFrame:
    history = _History(part, pool, slot)
    for event in part.events(pool):
        if event.kind != Kind.DECODE:
            for plain in split_grow(event) if event.kind == Kind.GROW else (event,):
                history.feed(plain)
        elif event.pool == pool:
            requests, _, _, slots = decode_columns(event)[:4]
            concerned = (slots == slot) | np.array([request in history.pointers for request in requests.tolist()])
            for plain in split_decode(event, part.is_ring(pool), concerned) if concerned.any() else ():
                history.feed(plain)
    return frame(history.rows, "event time step what request tenant position times last_time last_step detail")
