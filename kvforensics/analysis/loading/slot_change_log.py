"""Every change to one pool's slots, as flat arrays, so that any moment can be looked up without a replay."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvforensics.events.model import Event
from kvforensics.events.runs import NO_RUNS, Array, expand

# What an entry does. The first three set a slot's content, and the rest its claim.
WRITTEN, COPIED, RESTAMPED, ALLOCATED, CLAIMED = range(5)
# An entry's value is the writer or the claimant, or one of these.
NOBODY, UNOBSERVED, GARBLED = 0, -1, -2

_PER_RUN = -3
_CHANGE = np.dtype([("seq", np.int64), ("time", np.float64), ("request", np.int32), ("end", np.int64)])
_PENDING = np.dtype([*_CHANGE.descr, ("op", np.uint8), ("value", np.int32)])
_CHUNK = 1 << 16


class SlotChangeLog(NamedTuple):
    """An entry is one run of slots. A change is the entries from the previous change's `end` to its own."""

    changes: Array
    starts: Array
    stops: Array
    ops: Array
    values: Array

    def change_of(self, entries: Array | int) -> Array:
        change: Array = self.changes[np.searchsorted(self.changes["end"], entries, side="right")]
        return change

    def entries_until(self, field: str, moments: Array) -> Array:
        """How many entries there were by each `time` or `seq`."""
        done = np.searchsorted(self.changes[field], moments, side="right")
        return np.where(done > 0, self.changes["end"][done - 1], 0) if len(self.changes) else done

    def touches(self, slots: range | Array, until: int) -> Iterator[tuple[Array, Array]]:
        """In order and in batches: entries before `until`, and the indices of the sorted `slots` that they touch."""
        for begin in range(0, until, _CHUNK):
            chunk = slice(begin, min(begin + _CHUNK, until))
            first, last = _place(slots, self.starts[chunk]), _place(slots, self.stops[chunk])
            if len(kept := np.flatnonzero(first < last)):
                runs = np.column_stack([first[kept], last[kept]]).astype(np.int64)
                yield (begin + kept).repeat(runs[:, 1] - runs[:, 0]), expand(runs)


def _place(slots: range | Array, bounds: Array) -> Array:
    if isinstance(slots, range):  # a division is many times faster than a search
        return np.asarray((bounds + (slots.step - 1 - slots.start)) // slots.step).clip(0, len(slots))
    return np.searchsorted(slots, bounds)


class SlotChangeLogWriter:
    """`add` runs for most events of a capture, so it only takes notes; `pack` turns many at once into arrays."""

    def __init__(self) -> None:
        self._notes: list[tuple[int, float, int, int, int, int]] = []
        self._runs: list[Array] = []
        self._values: list[Array] = []
        self._packed: list[SlotChangeLog] = []

    def add(self, event: Event, op: int, runs: Array, value: int) -> None:
        if len(runs):
            self._notes.append((event.seq, event.time, event.request, len(runs), op, value))
            self._runs.append(runs)

    def add_each(self, event: Event, op: int, runs: Array, values: Array) -> None:
        self.add(event, op, runs, _PER_RUN)
        self._values.append(values)

    def pack(self) -> None:
        if self._packed and not self._notes:
            return
        notes, runs = np.array(self._notes, _PENDING), np.concatenate([NO_RUNS, *self._runs])
        values = notes["value"].repeat(notes["end"])
        if self._values:
            values[values == _PER_RUN] = np.concatenate(self._values)
        changes = notes[list(_CHANGE.names or ())].astype(_CHANGE)
        starts, stops = runs[:, 0].astype(np.int32), runs[:, 1].astype(np.int32)
        self._packed.append(SlotChangeLog(changes, starts, stops, notes["op"].repeat(notes["end"]), values))
        self._notes, self._runs, self._values = [], [], []

    def finish(self) -> SlotChangeLog:
        self.pack()
        trail, self._packed = SlotChangeLog(*map(np.concatenate, zip(*self._packed, strict=True))), []
        trail.changes["end"] = trail.changes["end"].cumsum()
        # A clock may step back, and an event may have no time. The order stands all the same.
        trail.changes["time"] = np.maximum.accumulate(trail.changes["time"])
        return trail
