"""What the pictures of one capture share: its pools, clock and colours, and where its findings lie."""

from collections import defaultdict
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.slot_change_log import SlotChangeLog
from kvforensics.analysis.slots import occupancy
from kvforensics.analysis.slots.clock import clock
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.events.runs import Array
from kvforensics.plots.palette import Palette

Span = tuple[float, float]

_BOX = np.dtype([("finding", np.int64), ("left", "f8"), ("right", "f8"), ("low", "f8"), ("high", "f8")])


class Pool(NamedTuple):
    part: CheckedStream
    number: int

    @property
    def name(self) -> str:
        return self.part.pool_names[self.number]

    @property
    def size(self) -> int:
        return int(self.part.results.pools[self.number].info["slots"])

    @property
    def trail(self) -> SlotChangeLog:
        return self.part.trail(self.number)

    @property
    def used(self) -> tuple[int, int]:
        result = self.part.results.pools[self.number]
        return (result.low, result.high) if result.high > result.low else (0, self.size)


class Scene:
    def __init__(self, capture: Capture) -> None:
        if not isinstance(capture, Capture):
            raise BadInput(f"give a capture from kvforensics.open(...), not a {type(capture).__name__}")
        self.capture, self.clock, self.palette = capture, clock(capture._recorded), Palette(capture)
        self.findings: list[Record] = [each for each in capture._summary["findings"] if not each.get("segment_gone")]
        pools = (Pool(part, number) for part in capture._recorded for number in part.pool_names)
        self.pools = {pool.name: pool for pool in pools}

    def pool(self, name: str | None) -> Pool:
        return Pool(*self.capture._pool(name))

    def finding(self, name: str) -> Record:
        if (found := next((each for each in self.findings if each["id"] == name), None)) is None:
            if any(each["id"] == name for each in self.capture._summary["findings"]):
                raise BadInput(
                    f"{name} cannot be drawn, as its segment is not here; `.witness({name!r})` has its events"
                )
            raise BadInput(f"there is no finding {name!r}; `.findings` lists them")
        return found

    def involved(self, finding: Record) -> list[int]:
        """The numbers of its reader and its writer, on all ranks."""
        leads = filter(None, (finding["reader_number"], finding["writer_number"]))
        return [number for lead in leads for number in self.capture._ranks.records(lead)]

    def sample(self, pool: Pool, slots: range, moments: Array) -> occupancy.Grid:
        has_claims = pool.part.results.pools[pool.number].has_claims
        grid = occupancy.sample(pool.trail, has_claims, slots, moments, self.clock)
        for start, stop in self.unobserved(pool):
            grid.hide((start < moments) & (moments < stop))
        return grid

    def unobserved(self, pool: Pool) -> list[Span]:
        """On the time axis."""
        if not self.clock.timed:
            return []
        spans = self.capture._coverage.unobserved(pool.part, pool.number)
        on_axis = [
            (max(start - self.clock.start, -1.0), min(stop - self.clock.start, self.clock.length))
            for start, stop in spans
        ]
        return [(start, stop) for start, stop in on_axis if max(start, 0) < stop]

    def moment(self, pool: Pool, when: Record) -> float:
        """An event without a time is put at the pool's last change before it."""
        if self.clock.timed and not when["time"]:
            changes = pool.trail.changes
            before = changes[: np.searchsorted(changes["seq"], when["event"], side="right")]
            return float(self.clock.moments(before[-1:]).max(initial=0))
        return self.clock.moment(when)

    def reading(self, finding: Record) -> Span:
        pool = self.pools[finding["pool"]]
        first, last = self.moment(pool, finding["first_read"]), self.moment(pool, finding["last_read"])
        return first, max(first, last)

    @cached_property
    def boxes(self) -> dict[str, Array]:
        """By pool, a box for each run of slots in a finding. Its `finding` is an index into `findings`."""
        boxes: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        for index, finding in enumerate(self.findings):
            when = self.reading(finding)
            for name in finding["pools"]:
                boxes[name] += [(index, *when, *run) for run in finding["slots"]]
        return {name: np.array(boxes[name], _BOX) for name in self.pools}


def span(name: str, value: Any, whole_numbers: bool = False) -> Span:
    kind = Integral if whole_numbers else Real
    value = value.tolist() if hasattr(value, "tolist") else value  # an array, or a column of a table
    if not (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(each, kind) for each in value)
        and 0 <= value[0] < value[1] < np.inf
    ):
        raise BadInput(f"{name} must be (start, stop){', in whole numbers' * whole_numbers}, with 0 <= start < stop")
    return value[0], value[1]
