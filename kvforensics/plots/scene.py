"""What the pictures of one capture share: its pools, clock and colours, and where its findings lie."""

from collections import defaultdict
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.capture import Capture, analysis_of
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.slot_change_log import SlotChangeLog
from kvforensics.analysis.results import Finding, Moment
from kvforensics.analysis.slots import occupancy
from kvforensics.analysis.slots.clock import Clock
from kvforensics.check.results import PoolResult
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array
from kvforensics.plots.palette import Palette

Limits = tuple[float, float]  # on an axis

_BOX = np.dtype([("finding", np.int64), ("left", "f8"), ("right", "f8"), ("low", "f8"), ("high", "f8")])
_SPAN = np.dtype([("seq", np.int64), *_BOX.descr[1:]])


class ScenePool(NamedTuple):
    stream: CheckedStream
    number: int

    @property
    def name(self) -> str:
        return self.stream.pool_names[self.number]

    @property
    def result(self) -> PoolResult:
        return self.stream.results.pools[self.number]

    @property
    def size(self) -> int:
        return int(self.result.info["slots"])

    @property
    def log(self) -> SlotChangeLog:
        return self.stream.change_log(self.number)

    @property
    def used_slots(self) -> tuple[int, int]:
        return (self.result.low, self.result.high) if self.result.high > self.result.low else (0, self.size)


class Scene:
    def __init__(self, capture: Capture) -> None:
        self.analysis = analysis_of(capture)
        self.clock = Clock.spanning(self.analysis.recorded_streams)
        self.palette = Palette(self.analysis)
        self.findings = [finding for finding in self.analysis.summary.findings if not finding.segment_gone]
        pools = [ScenePool(stream, number) for stream in self.analysis.recorded_streams for number in stream.pool_names]
        self.pools = {pool.name: pool for pool in pools}
        self.used_pools = [pool for pool in self.pools.values() if pool.result.high]
        self._spans: dict[ScenePool, Array] = {}

    def pool(self, name: str | None) -> ScenePool:
        return ScenePool(*self.analysis.pool(name))

    def finding(self, name: str) -> Finding:
        finding = self.analysis.finding(name)
        if finding.segment_gone:
            raise BadInput(f"{name} cannot be drawn, as its segment is not here; `.witness({name!r})` has its events")
        return finding

    def involved(self, finding: Finding) -> list[int]:
        """The numbers of its reader and its writer, on all ranks."""
        return self.analysis.index.records_of_all(filter(None, (finding.reader_number, finding.writer_number)))

    def sample(self, pool: ScenePool, slots: range, moments: Array) -> occupancy.SlotGrid:
        grid = occupancy.sample(pool.log, pool.result.has_claims, slots, moments, self.clock)
        for start, stop in self.unobserved(pool):
            grid.hide((start < moments) & (moments < stop))
        return grid

    def unobserved(self, pool: ScenePool) -> list[Limits]:
        """The stretches of the time axis in which the pool was not observed."""
        if not self.clock.timed:
            return []
        on_axis = [
            (max(start - self.clock.start, -1.0), min(stop - self.clock.start, self.clock.length))
            for start, stop in self.analysis.coverage.unobserved(pool.stream, pool.number)
        ]
        return [(start, stop) for start, stop in on_axis if max(start, 0) < stop]

    def moment(self, pool: ScenePool, when: Moment) -> float:
        """Its place on the time axis. An event without a time is put at the pool's last change before it."""
        if not self.clock.timed:
            return float(when.event)
        if when.time:
            return max(0.0, when.time - self.clock.start)
        changes = pool.log.changes
        before = changes[: np.searchsorted(changes["seq"], when.event, side="right")]
        return float(self.clock.moments(before[-1:]).max(initial=0))

    def spans(self, pool: ScenePool) -> Array:
        """A box for each run of slots that changed at an unknown time between two fingerprints."""
        if pool not in self._spans:
            noticed = pool.stream.noticed_changes(pool.number)
            seqs, inverse = np.unique(noticed["since"], return_inverse=True)
            earlier = noticed.copy()
            earlier["seq"] = noticed["since"]
            earlier["time"] = pool.stream.stored.rows(seqs)["time"][inverse] if len(seqs) else 0.0
            columns = noticed["seq"], self.clock.moments(earlier), self.clock.moments(noticed)
            self._spans[pool] = np.rec.fromarrays([*columns, noticed["low"], noticed["high"]], _SPAN)
        return self._spans[pool]

    def read_span(self, finding: Finding) -> Limits:
        pool = self.pools[finding.pool]
        first = self.moment(pool, finding.first_read)
        return first, max(first, self.moment(pool, finding.last_read))

    @cached_property
    def boxes(self) -> dict[str, Array]:
        """By pool, a box for each run of slots in a finding. Its `finding` is an index into `findings`."""
        boxes: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        for index, finding in enumerate(self.findings):
            when = self.read_span(finding)
            for name in finding.pools:
                boxes[name] += [(index, *when, *run) for run in finding.slots]
        return {name: np.array(boxes[name], _BOX) for name in self.pools}


def parse_limits(name: str, value: Any, whole_numbers: bool = False) -> Limits:
    """A user's `(start, stop)` argument."""
    kind = Integral if whole_numbers else Real
    value = value.tolist() if hasattr(value, "tolist") else value  # an array, or a column of a table
    if not (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(bound, kind) for bound in value)
        and 0 <= value[0] < value[1] < np.inf
    ):
        unit = ", in whole numbers" if whole_numbers else ""
        raise BadInput(f"{name} must be (start, stop){unit}, with 0 <= start < stop")
    return value[0], value[1]
