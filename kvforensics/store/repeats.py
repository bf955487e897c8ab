"""Leaves out of a segment what it has already: unchanged fingerprints, and the slots that a decode step just got."""

import numpy as np

from kvforensics.events.model import MAX_SLOTS, NO_DIGESTS, NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, expand

KINDS = frozenset((Kind.FINGERPRINT, Kind.RECEIVE, Kind.GROW, Kind.DECODE))
# An enum's members are slow to look up.
_FINGERPRINT = Kind.FINGERPRINT
_GROW = Kind.GROW
_DECODE = Kind.DECODE
SHORTENED = 1  # is stored in `at`, which neither kind uses otherwise
SLOT_COLUMN = 3


def _shortened_copy(event: Event, numbers: Array, digests: Array) -> Event:
    scalars = event.kind, event.request, event.pool, SHORTENED, event.stop, event.step, event.ref, event.time
    return Event(*scalars, event.runs, numbers, digests, event.blob, event.info, event.source)


class RepeatCodec:
    """Must be given all of a segment's events of those KINDS, in order."""

    def __init__(self) -> None:
        self._fingerprints: dict[int, Array] = {}  # by pool: each slot's latest
        self._grown: dict[int, Array] = {}  # by pool: the slots of its latest GROW

    def _fingerprints_of(self, pool: int, slots: Array) -> Array:
        """The pool's array, enlarged to include these slots."""
        size = slots.item(slots.argmax()) + 1 if len(slots) else 0
        known = self._fingerprints.get(pool, NO_DIGESTS)
        if size <= len(known):
            return known
        # Zeros take no memory until they are touched, so only the others are copied.
        enlarged = np.zeros(max(size, 2 * len(known)), np.uint64)
        filled = np.flatnonzero(known)
        enlarged[filled] = known[filled]
        self._fingerprints[pool] = enlarged
        return enlarged

    def _remember(self, event: Event) -> bool:
        """Returns whether all its fingerprints were known already."""
        if event.kind == _GROW:
            self._grown[event.pool] = event.runs[:, 0]
        if event.kind in (_GROW, _DECODE) or not len(event.digests):
            return False
        slots = expand(event.runs)
        known = self._fingerprints_of(event.pool, slots)
        digests = event.digests[: len(slots)]
        slots = slots[: len(digests)]
        if known[slots].tobytes() == digests.tobytes():
            return True
        known[slots] = digests
        return False

    def shorten(self, event: Event) -> Event:
        if self._remember(event) and event.kind == _FINGERPRINT:
            return _shortened_copy(event, event.numbers, NO_DIGESTS)
        if event.kind == _DECODE:
            numbers = event.numbers
            start = SLOT_COLUMN * event.stop
            stop = start + event.stop
            if numbers[start:stop].tobytes() == self._grown.get(event.pool, NO_NUMBERS).tobytes():
                return _shortened_copy(event, np.concatenate([numbers[:start], numbers[stop:]]), event.digests)
        return event

    def restore(self, event: Event) -> None:
        """Undo `shorten`, in place."""
        if len(event.runs) and (event.runs.min() < 0 or event.runs.max() > MAX_SLOTS):
            raise ValueError("slots outside any pool")
        if event.at != SHORTENED or event.kind not in (_FINGERPRINT, _DECODE):
            self._remember(event)
            return
        event.at = 0
        if event.kind == _DECODE:
            slots = self._grown.get(event.pool, NO_NUMBERS)
            if len(slots) != event.stop:
                raise ValueError("a decode step repeats no allocation")
            start = SLOT_COLUMN * event.stop
            event.numbers = np.concatenate([event.numbers[:start], slots, event.numbers[start:]])
        else:
            slots = expand(event.runs)
            event.digests = self._fingerprints_of(event.pool, slots)[slots]
            if not event.digests.all():
                raise ValueError("a fingerprint repeats none")
