"""What a segment leaves out, as it has it already: unchanged fingerprints, and a decode step's new slots."""

import numpy as np

from kvforensics.events.model import MAX_SLOTS, NO_DIGESTS, NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, expand

KINDS = frozenset((Kind.FINGERPRINT, Kind.RECEIVE, Kind.GROW, Kind.DECODE))
_FINGERPRINT, _GROW, _DECODE = Kind.FINGERPRINT, Kind.GROW, Kind.DECODE  # an enum's members are slow to look up
_SHORTENED = 1  # in `at`, which neither kind uses otherwise
_SLOT_COLUMN = 3


def _short(event: Event, numbers: Array, digests: Array) -> Event:
    scalars = event.kind, event.request, event.pool, _SHORTENED, event.stop, event.step, event.ref, event.time
    return Event(*scalars, event.runs, numbers, digests, event.blob, event.info, event.source)


class Repeats:
    """Give it each of a segment's events of those KINDS, in order."""

    def __init__(self) -> None:
        self._fingerprints: dict[int, Array] = {}  # by pool
        self._grown: dict[int, Array] = {}

    def _last_seen(self, event: Event) -> tuple[Array, Array]:
        slots = expand(event.runs)
        high = slots.item(slots.argmax()) + 1 if len(slots) else 0
        column = self._fingerprints.get(event.pool, NO_DIGESTS)
        if high > len(column):
            # Zeros take no memory until they are touched.
            column, known = np.zeros(max(high, 2 * len(column)), np.uint64), column
            filled = np.flatnonzero(known)
            column[filled] = known[filled]
            self._fingerprints[event.pool] = column
        return column, slots

    def _note(self, event: Event) -> bool:
        """Returns whether its fingerprints were known."""
        if event.kind == _GROW:
            self._grown[event.pool] = event.runs[:, 0]
        if event.kind in (_GROW, _DECODE) or not len(event.digests):
            return False
        column, slots = self._last_seen(event)
        slots, digests = slots[: len(event.digests)], event.digests[: len(slots)]
        if not (known := column[slots].tobytes() == digests.tobytes()):
            column[slots] = digests
        return known

    def shortened(self, event: Event) -> Event:
        if self._note(event) and event.kind == _FINGERPRINT:
            return _short(event, event.numbers, NO_DIGESTS)
        if event.kind == _DECODE:
            start, stop, numbers = _SLOT_COLUMN * event.stop, (_SLOT_COLUMN + 1) * event.stop, event.numbers
            if numbers[start:stop].tobytes() == self._grown.get(event.pool, NO_NUMBERS).tobytes():
                return _short(event, np.concatenate([numbers[:start], numbers[stop:]]), event.digests)
        return event

    def fills_in(self, event: Event) -> bool:
        try:
            self.fill_in(event)
        except ValueError:
            return False
        return True

    def fill_in(self, event: Event) -> None:
        if len(event.runs) and (event.runs.min() < 0 or event.runs.max() > MAX_SLOTS):
            raise ValueError("slots outside any pool")
        if event.at != _SHORTENED or event.kind not in (_FINGERPRINT, _DECODE):
            self._note(event)
        elif event.kind == _DECODE:
            start, slots = _SLOT_COLUMN * event.stop, self._grown.get(event.pool, NO_NUMBERS)
            if len(slots) != event.stop:
                raise ValueError("a decode step repeats no allocation")
            event.at, event.numbers = 0, np.concatenate([event.numbers[:start], slots, event.numbers[start:]])
        else:
            column, slots = self._last_seen(event)
            event.at, event.digests = 0, column[slots]
            if not event.digests.all():
                raise ValueError("a fingerprint repeats none")
