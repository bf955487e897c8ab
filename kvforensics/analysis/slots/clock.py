"""One axis of time for all pools of a capture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.runs import Array


class Clock(NamedTuple):
    """A moment is in seconds since `start` or, where events carry no times, an event's number."""

    timed: bool
    start: float
    length: float

    @property
    def field(self) -> str:
        return "time" if self.timed else "seq"

    def moments(self, rows: Array) -> Array:
        """Of rows that have a `time` and a `seq`."""
        moments: Array = (rows[self.field] - self.start).clip(0)
        return moments

    def moment(self, when: dict[str, Any]) -> float:
        """Of a summary's record."""
        return max(0.0, float(when["time" if self.timed else "event"] or 0) - self.start)


def clock(parts: Sequence[CheckedStream]) -> Clock:
    arrivals = [
        max(request.arrived, part.results.since)
        for part in parts
        for request in part.results.requests.values()
        if not request.info.get("remote")
    ]
    last = max((part.results.last_time for part in parts), default=0.0)
    if arrivals and all(arrivals) and last > (first := min(arrivals)):
        # A margin, so that what the last request left behind shows too.
        return Clock(True, first, (last - first) * 1.04)
    return Clock(False, 0, max((part.stored.length for part in parts), default=0) * 1.04 + 1)
