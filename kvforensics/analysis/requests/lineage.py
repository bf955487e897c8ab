"""Every run of slots that a request held, wrote or read, with who had it before and after."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.loading.carried_kv import CarriedKv, CarriedKvReader
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.requests.block_tables import RebuiltTable
from kvforensics.analysis.results import Finding
from kvforensics.check.ownership import SlotOwnership, change_kind
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.runs import Array, covers, expand, grown

_NO_CLAIM = 0
_CLAIM_NAMES = {_NO_CLAIM: "none", Kind.ALLOC: "allocated", Kind.SHARE: "shared"}
# A use is one slot, from the request's claim on it to the release. `before` and `after` are the other requests that
# claimed it last before and first after, and `opened` is the event at which the use began.
_USE = np.dtype(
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
_CHECKPOINT_KINDS = (Kind.COLUMN, Kind.CARRIED, Kind.HOLDING)
_FIRST_MARGIN = 1 << 13  # events
_MARGIN_GROWTH = 8


class _SlotUses:
    """One request's uses of the slots of one pool."""

    def __init__(self, request: int, size: int, short_receipts: dict[int, int]) -> None:
        self._request = request
        self._short_receipts = short_receipts
        self._table = RebuiltTable()
        self._others = SlotOwnership(size)  # gets only the claims of other requests
        self._latest_row = np.zeros(size, np.int32)  # by slot; row 0 stands for none
        self._rows: Array = np.zeros(1, _USE)
        self._row_count = 1

    @property
    def rows(self) -> Array:
        return self._rows[1 : self._row_count]

    def feed(self, event: Event) -> None:
        if event.request != self._request:
            if event.request and change_kind(event) in (Kind.ALLOC, Kind.SHARE):
                rows = self._latest_row[self._others.set_last_holder(event)]
                self._rows["after"][rows[self._rows["after"][rows] == 0]] = event.request
        elif event.kind == Kind.TABLE:
            self._table.update(event)
        elif event.kind == Kind.READ:
            self._access(event, "read", *self._table.entries(event.at, event.stop))
        else:
            self._claim_or_write(event, expand(event.runs))

    def _claim_or_write(self, event: Event, slots: Array) -> None:
        if event.kind in (Kind.ALLOC, Kind.SHARE):
            self._open(slots, event, event.kind)
        elif event.kind == Kind.HOLDING and (claim := change_kind(event)):
            self._open(slots[self._latest_row[slots] == 0], replace(event, time=0.0), claim)
            self._rows["released"][self._latest_row[slots]] = False
        elif event.kind == Kind.RELEASE:
            self._rows["until"][self._latest_row[slots]] = event.time
            self._rows["released"][self._latest_row[slots]] = True
        elif event.kind == Kind.WRITE:
            self._access(event, "wrote", event.at + np.arange(len(slots)), slots)
        elif event.kind in (Kind.COPY, Kind.RECEIVE):
            self._access(event, "wrote", None, slots[: self._short_receipts.get(event.seq)])

    def restore(self, event: Event, carried_kv: CarriedKv) -> None:
        """Of the time before the capture, only each slot's writer is known."""
        own = carried_kv.writer == self._request
        self._others.last_holder[carried_kv.slots[~own]] = carried_kv.writer[~own]
        order = np.argsort(carried_kv.position[own], kind="stable")
        slots = carried_kv.slots[own][order]
        self._open(slots, replace(event, time=0.0), Kind.ALLOC)
        self._access(event, "wrote", carried_kv.position[own][order], slots)
        self._rows["released"][self._latest_row[slots]] = True

    def _open(self, slots: Array, event: Event, claim: int) -> None:
        self._rows = grown(self._rows, self._row_count + len(slots))
        new = self._rows[self._row_count : self._row_count + len(slots)]
        new["slot"] = slots
        new["position"] = -1
        new["claim"] = claim
        new["before"] = self._others.last_holder[slots]
        new["opened"] = event.seq
        new["since"] = event.time
        self._latest_row[slots] = self._row_count + np.arange(len(slots))
        self._row_count += len(slots)

    def _access(self, event: Event, flag: str, positions: Array | None, slots: Array) -> None:
        rows = self._latest_row[slots]
        unclaimed = slots[(rows == 0) | self._rows["released"][rows]]
        first_occurrences = np.sort(np.unique(unclaimed, return_index=True)[1])
        self._open(unclaimed[first_occurrences], event, _NO_CLAIM)
        rows = self._latest_row[slots]
        self._rows[flag][rows] = True
        if positions is not None:
            self._rows["position"][rows] = positions
        self._rows["until"][rows[self._rows["claim"][rows] == _NO_CLAIM]] = event.time


def _uses_in_window(stream: CheckedStream, request: int, first: int, last: int) -> dict[int, Array]:
    pools: dict[int, _SlotUses] = {}
    checkpoint = CarriedKvReader()
    from_start = first <= 1
    kinds = _KINDS + _CHECKPOINT_KINDS if from_start else _KINDS
    for event in stream.near(request, kinds, (first, last), with_digests=from_start and bool(stream.results.since)):
        if not event.pool:
            continue
        if event.pool not in pools:
            size = stream.results.pools[event.pool].info["slots"]
            pools[event.pool] = _SlotUses(request, size, stream.results.short_receipts)
        if carried_kv := checkpoint.feed(event):
            pools[event.pool].restore(event, carried_kv)
        else:
            pools[event.pool].feed(event)
    return {pool: pools[pool].rows for pool in sorted(pools)}


def _uses(stream: CheckedStream, request: int) -> dict[int, Array]:
    """The request's uses, by pool. More events are read until each slot's previous and next holders are known."""
    first, last = stream.span(request)
    margin = _FIRST_MARGIN
    window_first = 1 if stream.results.requests[request].carried else first - margin
    window_last = last + margin
    while True:
        pools = _uses_in_window(stream, request, window_first, window_last)
        rows = np.concatenate([np.zeros(0, _USE), *pools.values()])
        look_earlier = window_first > 1 and not rows["before"].all()
        look_later = window_last < stream.stored.length and not rows["after"].all()
        if not (look_earlier or look_later):
            return pools
        margin *= _MARGIN_GROWTH
        if look_earlier:
            window_first = first - margin
        if look_later:
            window_last = last + margin


def _runs(uses: Array, in_finding: Array) -> list[tuple[int, int]]:
    """Ranges of uses that differ only in their slots and positions, which count up."""
    if not len(uses):
        return []
    this = uses[1:]
    previous = uses[:-1]
    no_positions = (this["position"] < 0) & (previous["position"] < 0)
    next_position = (this["position"] == previous["position"] + 1) & (previous["position"] >= 0)
    joined = (this["slot"] == previous["slot"] + 1) & (no_positions | next_position)
    joined &= (in_finding[:, 1:] == in_finding[:, :-1]).all(axis=0)
    for name in ("claim", "before", "after", "opened", "until", "wrote", "read"):
        joined &= this[name] == previous[name]
    return list(pairwise([0, *(np.flatnonzero(~joined) + 1).tolist(), len(uses)]))


def _table_rows(stream: CheckedStream, request: int, findings: list[Finding]) -> Iterator[Record]:
    for pool, uses in _uses(stream, request).items():
        here = [finding for finding in findings if stream.pool_names[pool] in finding.pools]
        in_finding = np.array([covers(np.array(finding.slots), uses["slot"]) for finding in here], np.bool_)
        in_finding = in_finding.reshape(len(here), len(uses))
        for start, stop in _runs(uses, in_finding):
            use = dict(zip(_USE.names or (), uses[start].tolist(), strict=True))
            yield use | {
                "pool": stream.pool_names[pool],
                "start": use["slot"],
                "stop": use["slot"] + stop - start,
                "position": None if use["position"] < 0 else use["position"],
                "claim": _CLAIM_NAMES[use["claim"]],
                "before": stream.name(use["before"]),
                "before_tenant": stream.tenant(use["before"]),
                "after": stream.name(use["after"]),
                "after_tenant": stream.tenant(use["after"]),
                "findings": [here[index].id for index in np.flatnonzero(in_finding[:, start])],
            }


def lineage(analysis: Analysis, request: str | int) -> pd.DataFrame:
    """The request's slots on each rank, and on both sides of a transfer."""
    number = analysis.index.resolve(request)
    findings = [found for found in analysis.summary.findings if number in (found.reader_number, found.writer_number)]
    tables = [
        frame(sorted(_table_rows(stream, local, findings), key=lambda row: row["opened"]), _COLUMNS)
        for stream, local in analysis.index.sides(number)
    ]
    return pd.concat(tables, ignore_index=True)
