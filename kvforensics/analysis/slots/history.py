"""The whole history of one slot."""

from collections import defaultdict
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.loading.carried_kv import CarriedKv, CarriedKvReader
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.check.ownership import change_kind
from kvforensics.errors import BadInput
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


@dataclass
class _HistoryRow:
    event: int
    time: float
    step: int | None
    what: str
    request: str | None
    tenant: str | None
    position: int | None
    times: int = 1
    last_time: float | None = None
    last_step: int | None = None
    detail: str | None = None


def _offsets(runs: Array, slot: int) -> list[int]:
    """The slot's indices among the slots that the runs list."""
    if not np.count_nonzero((runs[:, 0] <= slot) & (slot < runs[:, 1])):
        return []
    offsets: list[int] = np.flatnonzero(expand(runs) == slot).tolist()
    return offsets


class _SlotHistory:
    def __init__(self, stream: CheckedStream, pool: int, slot: int) -> None:
        self.rows: list[_HistoryRow] = []
        self.pointers: dict[int, set[int]] = defaultdict(set)  # by request, the positions that its table maps here
        self._stream = stream
        self._pool = pool
        self._slot = slot
        self._open_reads: dict[tuple[int, int], _HistoryRow] = {}  # by request and position
        self._fingerprint = 0
        self._checkpoint = CarriedKvReader()

    def feed(self, event: Event) -> None:
        if event.kind == Kind.COPY and event.ref == self._pool:
            for offset in _offsets(event.numbers.reshape(-1, 2), self._slot):
                target = f"to {self._stream.pool_names[event.pool]} slot {expand(event.runs)[offset]}"
                self._add(event, "copied out", detail=target)
        offsets = _offsets(event.runs, self._slot) if event.pool == self._pool and len(event.runs) else []
        if event.kind == Kind.GAP:
            source = self._stream.results.pools[self._pool].source
            if offsets or (not len(event.runs) and event.pool in (0, self._pool) and event.source == source):
                self._add(event, "gap", detail=event.info["why"])
        elif event.pool != self._pool:
            return
        elif carried_kv := self._checkpoint.feed(event):
            self._add_carried_write(event, carried_kv)
        elif offsets and event.kind == Kind.HOLDING and (kind := change_kind(event)):
            self._add(replace(event, time=0.0), _WHAT[kind], detail=_BEFORE)
        elif event.kind == Kind.TABLE:
            if offsets or event.request in self.pointers:
                replaced = range(event.at, event.at + count(event.runs))
                kept = {position for position in self.pointers[event.request] if position not in replaced}
                self.pointers[event.request] = kept | {event.at + offset for offset in offsets}
        elif event.kind == Kind.READ:
            self._read(event)
        elif offsets:
            filled = self._stream.results.short_receipts.get(event.seq)
            if filled is None or offsets[0] < filled:
                self._touch(event, offsets[-1])

    def _add(self, event: Event, what: str, position: int | None = None, detail: str | None = None) -> _HistoryRow:
        name = self._stream.name(event.request)
        tenant = self._stream.tenant(event.request)
        row = _HistoryRow(event.seq, event.time, event.step or None, what, name, tenant, position, detail=detail)
        self.rows.append(row)
        return row

    def _add_carried_write(self, event: Event, carried_kv: CarriedKv) -> None:
        for index in np.flatnonzero(carried_kv.slots == self._slot).tolist():
            self._fingerprint = int(carried_kv.fingerprint[index])
            write = replace(event, request=int(carried_kv.writer[index]), step=0, time=0.0)
            self._add(write, "write", int(carried_kv.position[index]), _BEFORE)

    def _read(self, event: Event) -> None:
        """Reads by one request, with nothing else happening to the slot in between, are one row."""
        for position in sorted(self.pointers.get(event.request, ())):
            if event.at <= position < event.stop:
                if row := self._open_reads.get((event.request, position)):
                    row.times += 1
                else:
                    row = self._add(event, "read", position)
                    self._open_reads[event.request, position] = row
                row.last_time = event.time
                row.last_step = event.step or None

    def _touch(self, event: Event, offset: int) -> None:
        if event.kind == Kind.FINGERPRINT:
            fingerprint = int(event.digests[offset])
            if self._fingerprint not in (0, fingerprint):
                self._add(event, "changed unseen")
                self._open_reads.clear()
            self._fingerprint = fingerprint
        elif event.kind in _WHAT:
            detail = None
            if event.kind == Kind.COPY:
                origin = expand(event.numbers.reshape(-1, 2))[offset]
                detail = f"from {self._stream.pool_names[event.ref]} slot {origin}"
            position = event.at + offset if event.kind == Kind.WRITE and event.request else None
            self._add(event, _WHAT[event.kind], position, detail)
            self._open_reads.clear()
        if event.kind in (Kind.WRITE, Kind.COPY, Kind.RECEIVE, Kind.SCRUB, Kind.OVERLAY):
            self._fingerprint = 0


def slot_history(stream: CheckedStream, pool: int, slot: int) -> pd.DataFrame:
    size = stream.results.pools[pool].info["slots"]
    if not isinstance(slot, int | float | np.number) or not 0 <= slot < size:
        raise BadInput(f"pool {stream.pool_names[pool]!r} has slots 0 to {size - 1}, not {slot}")
    history = _SlotHistory(stream, pool, slot)
    for event in stream.events(pool):
        if event.kind != Kind.DECODE:
            for plain in split_grow(event) if event.kind == Kind.GROW else (event,):
                history.feed(plain)
        elif event.pool == pool:
            requests, _, _, slots = decode_columns(event)[:4]
            concerned = (slots == slot) | np.array([request in history.pointers for request in requests.tolist()])
            if concerned.any():
                for plain in split_decode(event, stream.is_ring(pool), concerned):
                    history.feed(plain)
    return frame(map(vars, history.rows), " ".join(field.name for field in fields(_HistoryRow)))
