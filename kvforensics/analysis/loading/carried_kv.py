"""What a pool held when a capture began, as its checkpoint has it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from kvforensics.events import carried
from kvforensics.events.model import FIRST_DIGEST, Event, Kind
from kvforensics.events.runs import Array


class CarriedKv(NamedTuple):
    """The slots that held some request's KV, ascending."""

    slots: Array
    writer: Array
    position: Array
    context: Array
    fingerprint: Array


class CarriedKvReader:
    def __init__(self) -> None:
        self._columns: dict[int, dict[str, Event]] = defaultdict(dict)  # by pool

    def feed(self, event: Event) -> CarriedKv | None:
        """Those of the event's pool, once its columns are complete."""
        if event.kind == Kind.COLUMN and event.pool:
            self._columns[event.pool][carried.COLUMNS[event.ref]] = event
        if (
            event.kind != Kind.CARRIED
            or not {"context", "writer"} <= (found := self._columns.pop(event.pool, {})).keys()
        ):
            return None
        columns = {name: carried.column_values(found[name]) for name in CarriedKv._fields if name in found}
        slots = np.flatnonzero((columns["context"] >= FIRST_DIGEST) & (columns["writer"] > 0))
        zeros = np.zeros_like(columns["writer"])
        return CarriedKv(slots, *(columns.get(name, zeros)[slots] for name in CarriedKv._fields[1:]))


def claim(event: Event) -> Kind | None:
    """ALLOC or SHARE, if the event says that a request still held its slots by that right."""
    role = carried.ROLES[event.ref] if event.kind == Kind.HOLDING else None
    return None if role not in carried.CLAIM_ROLES else Kind.SHARE if role == "shares" else Kind.ALLOC
