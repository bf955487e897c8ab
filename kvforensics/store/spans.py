"""The stretch of time that a segment covers."""

import math
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvforensics.events.runs import Array
from kvforensics.store.reader import Segment

_ROWS_AT_ONCE = 1 << 14
_FEWEST_ROWS = 1 << 11


class Span(NamedTuple):
    start: float
    stop: float

    def __str__(self) -> str:
        return " to ".join(map(_iso, self))


def _iso(time: float) -> str:
    if math.isinf(time):
        return "a time that is not known"
    return datetime.fromtimestamp(time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def utc(time: float) -> str:
    return datetime.fromtimestamp(time, timezone.utc).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]


def in_words(spans: list[Span]) -> str:
    return ", and ".join(f"from {utc(each.start)} to {utc(each.stop)}" for each in spans) + " UTC"


def span_of(segment: Segment) -> Span | None:
    """A segment that does not say when it began did so with its first event that has a time."""
    if not segment.length:
        return None
    ends = np.arange(min(segment.length, _ROWS_AT_ONCE))
    first, last = (segment.rows(seqs)["time"] for seqs in (ends + 1, segment.length - ends))
    began = segment.info.get("began") or first[first > 0].min(initial=math.inf)
    return Span(float(began), max(float(began), float(last.max()))) if began < math.inf else None


def row_blocks(segment: Segment, skipped: int, last: int) -> Iterator[tuple[int, Array]]:
    """Each with the number of events before it. They start small, as a search often ends early."""
    start = skipped
    while start < last:
        stop = min(start + max((start - skipped) // 4, _FEWEST_ROWS), last)
        yield start, segment.rows(np.arange(start, stop) + 1)
        start = stop


def began(file: Path) -> float:
    """By the clock of the host that wrote it."""
    span = span_of(Segment(file))
    return span.start if span else -math.inf
