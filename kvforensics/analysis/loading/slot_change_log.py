"""Every change to one pool's slots, as flat arrays, so that any moment can be looked up without a replay."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvforensics.events.model import Event
from kvforensics.events.runs import NO_RUNS, Array, expand, gather_items

# An entry's op. The first three set the slot's content: by a kernel's write, by a copy, or in any other way, such as
# a scrub or a gap. The last two set its holder: by an allocation, or by a cache hit, a release or a gap.
WRITTEN, COPIED, CONTENT_SET, ALLOCATED, HOLDER_SET = range(5)
# An entry's value is the number of the writer or the holder, or one of these.
NOBODY = 0
NOT_OBSERVED = -1
GARBLED = -2

_VALUE_PER_RUN = -3
_CHANGE = np.dtype([("seq", np.int64), ("time", np.float64), ("request", np.int32), ("end", np.int64)])
_PENDING_CHANGE = np.dtype([*_CHANGE.descr, ("op", np.uint8), ("value", np.int32)])
_BATCH_ENTRIES = 1 << 16


class SlotChangeLog(NamedTuple):
    """An entry is one run of slots. A change is the entries from the previous change's `end` to its own."""

    changes: Array
    starts: Array
    stops: Array
    ops: Array
    values: Array

    @staticmethod
    def changes_for(rows: Array, seqs: Array, ends: Array) -> Array:
        """From the stored rows of their events."""
        changes = np.empty(len(rows), _CHANGE)
        changes["seq"] = seqs
        changes["time"] = rows["time"]
        changes["request"] = rows["request"]
        changes["end"] = ends
        return changes

    def change_of(self, entries: Array | int) -> Array:
        change: Array = self.changes[np.searchsorted(self.changes["end"], entries, side="right")]
        return change

    def entries_until(self, field: str, moments: Array) -> Array:
        """How many entries there were by each `time` or `seq`."""
        done = np.searchsorted(self.changes[field], moments, side="right")
        return np.where(done > 0, self.changes["end"][done - 1], 0) if len(self.changes) else done

    def touches(self, slots: range | Array, until: int) -> Iterator[tuple[Array, Array]]:
        """In order and in batches: entries before `until`, and the indices of the sorted `slots` that they touch."""
        for begin in range(0, until, _BATCH_ENTRIES):
            batch = slice(begin, min(begin + _BATCH_ENTRIES, until))
            first = _search(slots, self.starts[batch])
            stop = _search(slots, self.stops[batch])
            touching = np.flatnonzero(first < stop)
            if len(touching):
                runs = np.column_stack([first[touching], stop[touching]]).astype(np.int64)
                yield (begin + touching).repeat(runs[:, 1] - runs[:, 0]), expand(runs)

    def values_of(self, entries: Array) -> Array:
        """NOBODY where an entry is -1."""
        return np.where(entries < 0, NOBODY, self.values[entries]) if len(self.values) else np.zeros_like(entries)

    def last_writes(self, slots: Array, seqs: Array) -> tuple[Array, Array]:
        """For each slot, as of the event given for it: the value that its content has, and whether a copy set it."""
        order = np.argsort(slots)
        until = self.entries_until("seq", seqs[order])
        latest = np.full(len(slots), -1)
        for entries, rows in self.touches(slots[order], int(until.max(initial=0))):
            chosen = (entries < until[rows]) & (self.ops[entries] <= CONTENT_SET)
            np.maximum.at(latest, order[rows[chosen]], entries[chosen])
        copied = np.zeros(len(slots), np.bool_)
        copied[latest >= 0] = self.ops[latest[latest >= 0]] == COPIED
        return self.values_of(latest), copied


def _search(slots: range | Array, bounds: Array) -> Array:
    if isinstance(slots, range):  # a division is many times faster than a search
        return np.asarray((bounds + (slots.step - 1 - slots.start)) // slots.step).clip(0, len(slots))
    return np.searchsorted(slots, bounds)


class SlotChangeLogWriter:
    """`add` runs for most events of a capture, so it only appends to lists; `pack` turns those into arrays."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, float, int, int, int, int]] = []  # until `finish`, `end` is a count of entries
        self._runs: list[Array] = []
        self._values: list[Array] = []
        self._packed: list[SlotChangeLog] = []

    def add(self, event: Event, op: int, runs: Array, value: int) -> None:
        if len(runs):
            self._pending.append((event.seq, event.time, event.request, len(runs), op, value))
            self._runs.append(runs)

    def add_per_run(self, event: Event, op: int, runs: Array, values: Array) -> None:
        self.add(event, op, runs, _VALUE_PER_RUN)
        self._values.append(values)

    def pack(self) -> None:
        if self._packed and not self._pending:
            return
        pending = np.array(self._pending, _PENDING_CHANGE)
        runs = np.concatenate([NO_RUNS, *self._runs])
        values = pending["value"].repeat(pending["end"])
        if self._values:
            values[values == _VALUE_PER_RUN] = np.concatenate(self._values)
        changes = pending[list(_CHANGE.names or ())].astype(_CHANGE)
        ops = pending["op"].repeat(pending["end"])
        starts, stops = runs.T.astype(np.int32)
        self._packed.append(SlotChangeLog(changes, starts, stops, ops, values))
        self._pending.clear()
        self._runs.clear()
        self._values.clear()

    def merge(self, log: SlotChangeLog) -> None:
        """Add changes that may lie between those added so far. Each one's `end` is its count of entries."""
        if not len(log.changes):
            return
        logs = [log]
        self.pack()
        while self._packed and self._packed[-1].changes["seq"].max(initial=0) >= log.changes["seq"][0]:
            logs.insert(0, self._packed.pop())
        if len(logs) == 1:
            self._packed += logs
            return
        changes, *entries = map(np.concatenate, zip(*logs, strict=True))
        order = np.argsort(changes["seq"], kind="stable")
        entry_order = gather_items(np.arange(len(entries[0])), changes["end"], order)
        self._packed.append(SlotChangeLog(changes.take(order), *(column[entry_order] for column in entries)))

    def finish(self) -> SlotChangeLog:
        self.pack()
        log = SlotChangeLog(*map(np.concatenate, zip(*self._packed, strict=True)))
        self._packed.clear()
        log.changes["end"] = log.changes["end"].cumsum()
        # Lookups need ascending times, but a clock may step back, and an event may have no time.
        log.changes["time"] = np.maximum.accumulate(log.changes["time"])
        return log
