"""Every buffer that a request held, wrote or read, with who had it before and after."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kvforensics.analysis.loading import carried_kv
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.requests.block_tables import Table
from kvforensics.analysis.views.frames import frame
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, covers, expand, grown

CLAIMS = ("none", "allocated", "shared")
_TENURE = np.dtype(
    [
        *((name, np.int64) for name in ("slot", "position", "claim", "before", "after", "opened")),
        *((name, np.float64) for name in ("since", "until")),
        *((name, np.bool_) for name in ("wrote", "read", "released")),
    ]
)
_COLUMNS = "pool start stop position claim wrote read since until before before_tenant after after_tenant findings"
_KINDS = (
    *(Kind.ALLOC, Kind.GROW, Kind.SHARE, Kind.RELEASE, Kind.TABLE, Kind.READ),
    *(Kind.WRITE, Kind.DECODE, Kind.COPY, Kind.RECEIVE),
)
_OF_A_CHECKPOINT = (Kind.COLUMN, Kind.CARRIED, Kind.HOLDING)
_LEAST_MARGIN, _WIDENING = 1 << 13, 8  # events, and a factor


class _Tenures:
    """One request's spells with the slots of one pool."""

    def __init__(self, request: int, size: int, received: dict[int, int]) -> None:
        self._request, self._table, self._received = request, Table(), received
        self._holder = np.zeros(size, np.int32)  # the last other request to claim each slot
        self._latest = np.zeros(size, np.int32)  # the request's latest tenure of each slot; row 0 is none
        self._rows: Array = np.zeros(1, _TENURE)
        self._used = 1

    @property
    def rows(self) -> Array:
        return self._rows[1 : self._used]

    def feed(self, event: Event) -> None:
        held_before = carried_kv.claim(event)
        claiming = held_before or event.kind in (Kind.ALLOC, Kind.SHARE)
        if event.request != self._request:
            if claiming and event.request:
                slots = expand(event.runs)
                rows = self._latest[slots]
                self._rows["after"][rows[self._rows["after"][rows] == 0]] = event.request
                self._holder[slots] = event.request
        elif held_before:
            slots = expand(event.runs)
            self._open(slots[self._latest[slots] == 0], replace(event, time=0.0), 1 if held_before == Kind.ALLOC else 2)
            self._rows["released"][self._latest[slots]] = False
        elif claiming:
            self._open(expand(event.runs), event, 1 if event.kind == Kind.ALLOC else 2)
        elif event.kind == Kind.RELEASE:
            rows = self._latest[expand(event.runs)]
            self._rows["until"][rows], self._rows["released"][rows] = event.time, True
        elif event.kind == Kind.TABLE:
            self._table.point(event)
        elif event.kind == Kind.READ:
            self._use(event, "read", *self._table.entries(event.at, event.stop))
        elif event.kind in (Kind.WRITE, Kind.COPY, Kind.RECEIVE):
            slots = expand(event.runs)[: self._received.get(event.seq)]
            self._use(event, "wrote", event.at + np.arange(len(slots)) if event.kind == Kind.WRITE else None, slots)

    def inherit(self, event: Event, left: carried_kv.CarriedKv) -> None:
        """Of the time before the capture, only each slot's writer is known."""
        own = left.writer == self._request
        self._holder[left.slots[~own]] = left.writer[~own]
        slots = left.slots[own][order := np.argsort(left.position[own], kind="stable")]
        self._open(slots, replace(event, time=0.0), 1)
        self._use(event, "wrote", left.position[own][order], slots)
        self._rows["released"][self._latest[slots]] = True

    def _open(self, slots: Array, event: Event, claim: int) -> None:
        self._rows = grown(self._rows, self._used + len(slots))
        new = self._rows[self._used : self._used + len(slots)]
        new["slot"], new["position"], new["claim"], new["before"] = slots, -1, claim, self._holder[slots]
        new["opened"], new["since"] = event.seq, event.time
        self._latest[slots] = self._used + np.arange(len(slots))
        self._used += len(slots)

    def _use(self, event: Event, how: str, positions: Array | None, slots: Array) -> None:
        rows = self._latest[slots]
        unclaimed = slots[(rows == 0) | self._rows["released"][rows]]
        self._open(unclaimed[np.sort(np.unique(unclaimed, return_index=True)[1])], event, 0)
        rows = self._latest[slots]
        self._rows[how][rows] = True
        if positions is not None:
            self._rows["position"][rows] = positions
        self._rows["until"][rows[self._rows["claim"][rows] == 0]] = event.time


def _followed(part: CheckedStream, request: int, first: int, last: int) -> dict[int, _Tenures]:
    pools: dict[int, _Tenures] = {}
    before, kinds = carried_kv.CarriedKvReader(), _KINDS + _OF_A_CHECKPOINT * (first <= 1)
    for event in part.near(request, kinds, (first, last), with_digests=first <= 1 and bool(part.results.since)):
        if event.pool and event.pool not in pools:
            slots = part.results.pools[event.pool].info["slots"]
            pools[event.pool] = _Tenures(request, slots, part.results.short_receipts)
        if left := before.feed(event):
            pools[event.pool].inherit(event, left)
        elif event.pool:
            pools[event.pool].feed(event)
    return dict(sorted(pools.items()))


def _tenures(part: CheckedStream, request: int) -> dict[int, _Tenures]:
    """From the events of its life, and ever more around them until each slot's neighbours in time are known."""
    (first, last), margin = part.span(request), _LEAST_MARGIN
    earliest, latest = 1 if part.results.requests[request].carried else first - margin, last + margin
    while True:
        pools, margin = _followed(part, request, earliest, latest), margin * _WIDENING
        rows = np.concatenate([np.zeros(0, _TENURE), *(each.rows for each in pools.values())])
        unknown = earliest > 1 and not rows["before"].all(), latest < part.stored.length and not rows["after"].all()
        if not any(unknown):
            return pools
        earliest, latest = first - margin if unknown[0] else earliest, last + margin if unknown[1] else latest


def lineage(part: CheckedStream, request: int, findings: list[dict[str, Any]]) -> pd.DataFrame:
    """`findings` are those in which the request is the reader or the writer."""
    pools = _tenures(part, request)
    records = []
    for pool, tenures in pools.items():
        here = [each for each in findings if part.pool_names[pool] in each["pools"]]
        touched = np.array([covers(np.array(each["slots"]), tenures.rows["slot"]) for each in here], np.bool_)
        touched = touched.reshape(len(here), len(tenures.rows))
        for start, stop in _buffers(tenures.rows, touched):
            row = dict(zip(_TENURE.names or (), tenures.rows[start].tolist(), strict=True))
            row |= {f"{role}_tenant": part.tenant(row[role]) for role in ("before", "after")}
            row |= {role: part.name(row[role]) for role in ("before", "after")}
            row |= {"pool": part.pool_names[pool], "start": row["slot"], "stop": row["slot"] + stop - start}
            row |= {"claim": CLAIMS[row["claim"]], "position": None if row["position"] < 0 else row["position"]}
            records.append(
                row | {"findings": [each["id"] for each, hit in zip(here, touched[:, start], strict=True) if hit]}
            )
    return frame(sorted(records, key=lambda record: record["opened"]), _COLUMNS)


def _buffers(rows: Array, touched: Array) -> list[tuple[int, int]]:
    """Stretches of rows that differ only in their slots and positions, which count up."""
    if not len(rows):
        return []
    this, last = rows[1:], rows[:-1]
    unplaced = (this["position"] < 0) & (last["position"] < 0)
    joined = (this["slot"] == last["slot"] + 1) & (
        unplaced | (this["position"] == last["position"] + 1) & (last["position"] >= 0)
    )
    joined &= (touched[:, 1:] == touched[:, :-1]).all(axis=0)
    for name in ("claim", "before", "after", "opened", "until", "wrote", "read"):
        joined &= this[name] == last[name]
    starts = [0, *(np.flatnonzero(~joined) + 1).tolist()]
    return list(zip(starts, [*starts[1:], len(rows)], strict=True))
