"""What each request's table was at its last step: on the device to compare with, and on the host to look up.

The device reports only the entries that it changes in its copy. So wherever that copy is not `UNSEEN`, the host's is
the same once the step has landed.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.events.model import NO_NUMBERS
from kvforensics.events.runs import Array

_SLACK = 2048  # positions that a request has room to grow by, or an eighth of its length
_LOW = 512  # once one request is out of room, all with less than this move
_MARGIN = 64  # for a kernel that reads further than the scheduler meant


class Full(Exception):
    """The batch's tables do not fit."""


class Space:
    """One probe's shadow, shared out in regions. Place 0 belongs to none."""

    def __init__(self, device: Tensor) -> None:
        self.device, self.host = device, np.empty(len(device), np.int32)
        self._bounds = [1, len(device)]  # of the free runs

    def take(self, size: int) -> int:
        bounds = self._bounds
        for index in range(0, len(bounds), 2):
            if (start := bounds[index]) + size <= bounds[index + 1]:
                bounds[index : index + 2] = [start + size, stop] if (stop := bounds[index + 1]) > start + size else []
                return start
        raise Full

    def give(self, start: int, size: int) -> None:
        for bound in (start, start + size):
            index = bisect.bisect_left(self._bounds, bound)
            if self._bounds[index : index + 1] == [bound]:
                del self._bounds[index]
            else:
                self._bounds.insert(index, bound)


class Plan(NamedTuple):
    """Where each row of a step has its region."""

    columns: Array  # places, rooms, and whether it starts unseen
    total: int
    widest: int
    fresh: int  # how many entries start unseen
    moves: Sequence[tuple[int, int, int]] = ()  # from, to, size


class Shadow:
    """One pool's regions, for the batches of one lane."""

    def __init__(self, space: Space, unit: int) -> None:
        self.space, self._unit = space, unit
        self._plan = Plan(np.zeros((3, 0), np.int64), 0, 0, 0)
        self._headroom = 0  # positions that every row can yet grow by

    def clear(self) -> None:
        for place, room in self._plan.columns[:2].T.tolist():
            self.space.give(place, room)
        self._plan, self._headroom = Plan(np.zeros((3, 0), np.int64), 0, 0, 0), 0

    def plan(self, rows: Array | None, growth: int, longest: Callable[[], Array]) -> Plan:
        """`rows` has each row's place in the last batch, or -1. No request has grown by more than `growth`."""
        self._headroom -= growth
        if rows is None and self._headroom >= 0:
            return self._plan
        lengths, old = longest() + _MARGIN, self._plan.columns
        rows = np.arange(len(lengths)) if rows is None else rows
        known = rows >= 0
        before = old.take(rows, 1) * known if old.size else np.zeros((3, len(rows)), np.int64)
        spare = before[1] * self._unit - lengths
        moving = spare < _LOW if np.count_nonzero(known & (spare < 0)) else ~known
        leaving = np.ones(old.shape[1], np.bool_)
        leaving[rows[~moving]] = False
        for row in leaving.nonzero()[0].tolist():
            self.space.give(int(old[0, row]), int(old[1, row]))
        columns = before * ~moving
        try:
            self._place(columns, moving, lengths)
        except Full:  # the free room may only be scattered
            self._release(columns)
            try:
                self._place(columns, moving := np.ones_like(moving), lengths)
            except Full:
                self._release(columns)
                raise
        rooms, moved = columns[1], (moving & known).nonzero()[0].tolist()
        self._plan = Plan(columns, int(rooms.sum()), int(rooms.max()), 0)
        self._headroom = int((rooms * self._unit - lengths).min())
        moves = [(before[0, row], columns[0, row], min(before[1, row], rooms[row])) for row in moved]
        first = columns.copy()
        first[2] = moving
        return Plan(first, self._plan.total, self._plan.widest, int(rooms @ moving), moves)

    def _place(self, columns: Array, moving: Array, lengths: Array) -> None:
        for row in moving.nonzero()[0].tolist():
            length = int(lengths[row])
            room = (length + max(_SLACK, length // 8)) // self._unit + 1
            columns[:2, row] = self.space.take(room), room

    def _release(self, columns: Array) -> None:
        self._plan = self._plan._replace(columns=columns[:, columns[1] > 0])
        self.clear()
        columns[:] = 0

    def landed(self, plan: Plan, log: Array, newest_places: Array, newest: Array) -> dict[int, Array]:
        """Follow the device. Returns, by row, the entries that now differ from what the host had for them."""
        host, edits = self.space.host, {}
        if plan.moves:
            for target, entries in [
                (target, host[origin : origin + size].copy()) for origin, target, size in plan.moves
            ]:
                host[target : target + len(entries)] = entries
        if len(log):
            places, values = log >> 32, log.astype(np.int32)
            differing = np.sort(places[host[places] != values]) if plan.fresh < plan.total or plan.moves else NO_NUMBERS
            host[places] = values
            origins, rooms, _ = plan.columns
            starts, stops = differing.searchsorted(origins), differing.searchsorted(origins + rooms)
            for row in (stops > starts).nonzero()[0].tolist():
                edits[row] = differing[starts[row] : stops[row]] - origins[row]
        host[newest_places] = newest
        return edits
