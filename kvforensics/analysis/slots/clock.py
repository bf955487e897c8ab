"""One axis of time for all pools of a capture."""

from collections.abc import Sequence
from typing import NamedTuple

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.runs import Array

_MARGIN = 1.04  # so that what the last request left behind shows too


class Clock(NamedTuple):
    """A moment is in seconds since `start` or, where events carry no times, an event's number."""

    timed: bool
    start: float
    length: float

    @classmethod
    def spanning(cls, streams: Sequence[CheckedStream]) -> "Clock":
        arrivals = [
            max(request.arrived, stream.results.since)
            for stream in streams
            for request in stream.results.requests.values()
            if not request.info.get("remote") and "run" not in request.info
        ]
        first = min(arrivals, default=0.0)
        last = max((stream.results.last_time for stream in streams), default=0.0)
        if arrivals and all(arrivals) and last > first:
            return cls(True, first, (last - first) * _MARGIN)
        return cls(False, 0, max((stream.stored.length for stream in streams), default=0) * _MARGIN + 1)

    @property
    def field(self) -> str:
        return "time" if self.timed else "seq"

    def moments(self, rows: Array) -> Array:
        """The moments of rows that have a `time` and a `seq`."""
        moments: Array = (rows[self.field] - self.start).clip(0)
        return moments
