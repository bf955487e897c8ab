"""The earlier events that a checkpoint still refers to. Each keeps its order, kind, time and request."""

import numpy as np

from kvforensics.events import carried
from kvforensics.events.model import WITH_SOURCE_POOL, Event, Kind
from kvforensics.events.runs import Array

EVENT_ROW = np.dtype([("kind", "u1"), ("request", "u4"), ("at", "u4"), ("ref", "u4"), ("step", "i8"), ("time", "f8")])

_REFERRING = (Kind.CARRIED, Kind.HOLDING, Kind.PARCEL)  # their `at` is an event number
# Every decode step has these, in this order. Those of one group are merged within a second, if nothing else intervenes.
_ROUTINE = {"allocated": (Kind.GROW, Kind.ALLOC), "computed": (Kind.DECODE,), "fingerprinted": (Kind.FINGERPRINT,)}


def _column_of_events(event: Event) -> str | None:
    """The name of the column that this event restores, if its values are event numbers."""
    name = carried.COLUMNS[event.ref] if event.kind == Kind.COLUMN else None
    return name if name in carried.PAST_COLUMNS else None


def _event_number_fields(event: Event) -> tuple[str, ...]:
    if event.kind == Kind.CARRIED and event.request:
        return "at", "ref"
    return ("at",) if event.kind in _REFERRING else ()


def replace_references(events: list[Event], event_rows: Array, pools: set[int]) -> list[Event]:
    """Make a PAST event for each earlier event that `events` refer to, and have them refer to those instead."""
    mergeable, distinct = np.zeros((2, len(event_rows) + 1), np.bool_)
    for event in events:
        if name := _column_of_events(event):
            referenced = mergeable if name in _ROUTINE else distinct
            referenced[carried.run_length_values(event.numbers)] = True
        for field in _event_number_fields(event):
            distinct[getattr(event, field)] = True
    seqs = np.flatnonzero((mergeable | distinct)[1:]) + 1
    rows = event_rows[seqs - 1]
    rows["kind"] = np.where(rows["kind"] == Kind.PAST, rows["at"], rows["kind"])
    rows["ref"][~(np.isin(rows["kind"], WITH_SOURCE_POOL) & np.isin(rows["ref"], list(pools)))] = 0
    rows, indices = _merge_routine_events(rows, distinct[seqs])

    numbers = np.zeros(len(event_rows) + 1, np.int32)
    numbers[seqs] = indices + 1
    for event in events:
        if _column_of_events(event):
            values = carried.run_length_values(event.numbers)
            values[:] = numbers[values]
        for field in _event_number_fields(event):
            setattr(event, field, numbers.item(getattr(event, field)))
    return [
        Event(Kind.PAST, request, 0, kind, index, step, ref, time)
        for index, (kind, request, _, ref, step, time) in enumerate(rows.tolist(), 1)
    ]


def _merge_routine_events(rows: Array, distinct: Array) -> tuple[Array, Array]:
    """Fewer rows, and the index of each old one among them."""
    groups = np.zeros(len(rows), np.int64)
    for group, kinds in enumerate(_ROUTINE.values(), 1):
        groups[np.isin(rows["kind"], kinds) & ~distinct] = group
    seconds = rows["time"] // 1
    starts = np.ones(len(rows), np.bool_)
    starts[1:] = (groups[1:] == 0) | (groups[:-1] == 0) | (seconds[1:] != seconds[:-1])
    keys = starts.cumsum() * (len(_ROUTINE) + 1) + groups
    _, firsts, indices, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    rows = rows[firsts]
    rows["request"][counts > 1] = 0
    rows["step"][counts > 1] = 0
    return rows, indices
