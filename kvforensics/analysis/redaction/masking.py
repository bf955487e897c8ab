"""A checkpoint's or a parcel's stamps, with only some requests' KV left in them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kvforensics.events import carried
from kvforensics.events.model import NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import Array

_HIDDEN = {"context": UNKNOWN, "shelved": UNKNOWN, "fingerprint": NO_FINGERPRINT, "taint": 0}


def writers(columns: list[Event]) -> Array:
    """By slot; 0 for none."""
    found = [each for each in columns if carried.COLUMNS[each.ref] == "writer"]
    return carried.column_values(found[0]) if found else np.zeros(max((each.stop for each in columns), default=0), int)


def masked(columns: list[Event], hidden: Array) -> Iterator[Event]:
    for event in columns:
        if (name := carried.COLUMNS[event.ref]) in _HIDDEN:
            values = carried.column_values(event)
            values[hidden] = _HIDDEN[name]
            anew = carried.column_event(name, values)
            event = replace(event, numbers=anew.numbers, digests=anew.digests)
        yield event
