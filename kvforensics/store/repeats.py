"""Most looks at a slot find its bytes unchanged, so a segment leaves out fingerprints that it already has."""

import numpy as np

from kvforensics.events.model import MAX_SLOTS, NO_DIGESTS, Event, Kind
from kvforensics.events.runs import Array, count, expand, grown

REPEATED = 1  # a FINGERPRINT's `ref` in a file: its digests are the last ones that the segment has for these slots
KINDS = frozenset((Kind.FINGERPRINT, Kind.RECEIVE))


class Repeats:
    """Give it each of a segment's events of those KINDS, in order."""

    def __init__(self) -> None:
        self._last: dict[int, Array] = {}  # by pool

    def _column(self, event: Event) -> tuple[Array, Array]:
        low, high = (event.runs.min(), int(event.runs.max())) if len(event.runs) else (0, 0)
        if low < 0 or high > MAX_SLOTS or count(event.runs) > MAX_SLOTS:
            raise ValueError("slots outside any pool")
        column = self._last[event.pool] = grown(self._last.get(event.pool, NO_DIGESTS), high)
        return column, expand(event.runs)

    def is_known(self, event: Event) -> bool:
        column, slots = self._column(event)
        slots, digests = slots[: len(event.digests)], event.digests[: len(slots)]
        known = event.kind == Kind.FINGERPRINT and len(slots) > 0 and np.array_equal(column[slots], digests)
        column[slots] = digests
        return known

    def fill_in(self, event: Event) -> None:
        if event.kind != Kind.FINGERPRINT or event.ref != REPEATED:
            self.is_known(event)
            return
        column, slots = self._column(event)
        event.digests, event.ref = column[slots], 0
        if not event.digests.all():
            raise ValueError("a fingerprint repeats none")
