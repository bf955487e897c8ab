"""The KV that was already in a pool when a capture began, read from its checkpoint."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from kvforensics.events import carried
from kvforensics.events.model import FIRST_DIGEST, Event, Kind
from kvforensics.events.runs import Array


class CarriedKv(NamedTuple):
    """The slots that held some request's KV, ascending, and what is known of each."""

    slots: Array
    writer: Array
    position: Array
    context: Array
    fingerprint: Array


class CarriedKvReader:
    def __init__(self) -> None:
        self._column_events: dict[int, dict[str, Event]] = defaultdict(dict)  # by pool, then by name

    def feed(self, event: Event) -> CarriedKv | None:
        """Returns the KV of the event's pool, once the checkpoint has given all its columns."""
        if event.kind == Kind.COLUMN and event.pool:
            self._column_events[event.pool][carried.COLUMNS[event.ref]] = event
        if event.kind != Kind.CARRIED:
            return None
        events = self._column_events.pop(event.pool, {})
        if "context" not in events or "writer" not in events:
            return None
        columns = {name: carried.column_values(events[name]) for name in CarriedKv._fields if name in events}
        slots = np.flatnonzero((columns["context"] >= FIRST_DIGEST) & (columns["writer"] > 0))
        zeros = np.zeros_like(columns["writer"])
        return CarriedKv(slots, *(columns.get(name, zeros)[slots] for name in CarriedKv._fields[1:]))
