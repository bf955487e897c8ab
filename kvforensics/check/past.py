"""The earlier events that a checkpoint still points to. Each keeps its order, its kind, its time and whose it was."""

import numpy as np

from kvforensics.events import carried
from kvforensics.events.model import WITH_SOURCE_POOL, Event, Kind
from kvforensics.events.runs import Array

EVENT_ROW = np.dtype([("kind", "u1"), ("request", "u4"), ("at", "u4"), ("ref", "u4"), ("step", "i8"), ("time", "f8")])

_POINTING = (Kind.CARRIED, Kind.HOLDING, Kind.PARCEL)  # by their `at`
# Every decode step has these, in this order. Within a second, and with nothing else between, each sort counts as one.
_ROUTINE = {"allocated": (Kind.GROW, Kind.ALLOC), "computed": (Kind.DECODE,), "fingerprinted": (Kind.FINGERPRINT,)}


def _column(event: Event) -> str | None:
    name = carried.COLUMNS[event.ref] if event.kind == Kind.COLUMN else None
    return name if name in carried.PAST_COLUMNS else None


def _fields(event: Event) -> tuple[str, ...]:
    if event.kind == Kind.CARRIED and event.request:
        return "at", "ref"
    return ("at",) if event.kind in _POINTING else ()


def recall(events: list[Event], moments: Array, pools: set[int]) -> list[Event]:
    """PAST events for what `events` point to, which then point to those. `moments` has a row for each event so far."""
    named, singular = np.zeros((2, len(moments) + 1), np.bool_)
    for event in events:
        if name := _column(event):
            (named if name in _ROUTINE else singular)[carried.run_length_values(event.numbers)] = True
        for field in _fields(event):
            singular[getattr(event, field)] = True
    seqs = np.flatnonzero((named | singular)[1:]) + 1
    rows = moments[seqs - 1]
    rows["kind"] = np.where(rows["kind"] == Kind.PAST, rows["at"], rows["kind"])
    rows["ref"][~(np.isin(rows["kind"], WITH_SOURCE_POOL) & np.isin(rows["ref"], list(pools)))] = 0
    rows, places = _thinned(rows, singular[seqs])

    numbers = np.zeros(len(moments) + 1, np.int32)
    numbers[seqs] = places + 1
    for event in events:
        if _column(event):
            values = carried.run_length_values(event.numbers)
            values[:] = numbers[values]
        for field in _fields(event):
            setattr(event, field, numbers.item(getattr(event, field)))
    return [
        Event(Kind.PAST, request, 0, kind, index, step, ref, time)
        for index, (kind, request, _, ref, step, time) in enumerate(rows.tolist(), 1)
    ]


def _thinned(rows: Array, singular: Array) -> tuple[Array, Array]:
    """Fewer rows, and each old one's place among them."""
    sorts = np.zeros(len(rows), np.int64)
    for sort, kinds in enumerate(_ROUTINE.values(), 1):
        sorts[np.isin(rows["kind"], kinds) & ~singular] = sort
    seconds, starts = rows["time"] // 1, np.ones(len(rows), np.bool_)
    starts[1:] = (sorts[1:] == 0) | (sorts[:-1] == 0) | (seconds[1:] != seconds[:-1])
    keys = starts.cumsum() * (len(_ROUTINE) + 1) + sorts
    _, firsts, places, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    rows = rows[firsts]
    rows["request"][counts > 1] = rows["step"][counts > 1] = 0
    return rows, places
