"""Spans of time, and the one that a segment covers."""

import math
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np

from kvforensics.events.runs import Array
from kvforensics.store.reader import Segment
from kvforensics.text import format_time

_ROWS_AT_ONCE = 1 << 14
_MIN_BLOCK_ROWS = 1 << 11


class Span(NamedTuple):
    start: float
    stop: float

    def __str__(self) -> str:
        return " to ".join(map(_iso, self))


def covering(spans: list[Span]) -> Span:
    return Span(min(span.start for span in spans), max(span.stop for span in spans))


def _iso(time: float) -> str:
    if math.isinf(time):
        return "a time that is not known"
    return datetime.fromtimestamp(time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def in_words(spans: list[Span]) -> str:
    return ", and ".join(f"from {format_time(span.start)} to {format_time(span.stop)}" for span in spans) + " UTC"


def span_of(segment: Segment) -> Span | None:
    """If the segment does not say when it began, its first event with a time counts."""
    if not segment.length:
        return None
    offsets = np.arange(min(segment.length, _ROWS_AT_ONCE))
    first_times = segment.rows(offsets + 1)["time"]
    last_times = segment.rows(segment.length - offsets)["time"]
    began = float(segment.info.get("began") or first_times[first_times > 0].min(initial=math.inf))
    return Span(began, max(began, float(last_times.max()))) if began < math.inf else None


def row_blocks(segment: Segment, skipped: int, last: int) -> Iterator[tuple[int, Array]]:
    """Blocks of rows, each with the number of events before it. They start small, as a search often ends early."""
    start = skipped
    while start < last:
        stop = min(start + max((start - skipped) // 4, _MIN_BLOCK_ROWS), last)
        yield start, segment.rows(np.arange(start, stop) + 1)
        start = stop
