"""Copying the segments that cover a stretch of time, while a recorder may be adding and removing them."""

import contextlib
import math
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvforensics.errors import BadInput
from kvforensics.events.model import Kind
from kvforensics.store import folder as capture_folder
from kvforensics.store import sealing
from kvforensics.store.damage import Vanished
from kvforensics.store.layout import ROW
from kvforensics.store.reader import Segment

_ROWS_AT_ONCE = 1 << 14


class Span(NamedTuple):
    start: float
    stop: float

    def __str__(self) -> str:
        times = (datetime.fromtimestamp(each, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ") for each in self)
        return " to ".join(times)


def _span(segment: Segment) -> Span | None:
    """A segment that does not say when it began did so with its first event that has a time."""
    if not segment.length:
        return None
    ends = np.arange(min(segment.length, _ROWS_AT_ONCE))
    first, last = (segment.rows(seqs)["time"] for seqs in (ends + 1, segment.length - ends))
    began = segment.info.get("began") or first[first > 0].min(initial=math.inf)
    return Span(float(began), max(float(began), float(last.max()))) if began < math.inf else None


def began(file: Path) -> float:
    """By the clock of the host that wrote it."""
    span = _span(Segment(file))
    return span.start if span else -math.inf


def narrowed(segments: list[Segment], since: float, until: float) -> list[Segment]:
    """Those with some of that time, the last cut where it ends. Only their first and last rows are read."""
    if (since, until) == (-math.inf, math.inf):
        return segments
    spans = {each: span for each in segments if (span := _span(each))}
    chosen = [each for each, span in spans.items() if span.start <= until and since <= span.stop]
    for segment in chosen:
        if until < spans[segment].stop:
            segment.length, segment.until, segment.unfinished = _events_until(segment, until), until, None
    return chosen


def copy(source: Path, target: Path, since: float, until: float) -> Span:
    """Returns what the copy covers. It starts where a segment does, as only there is a checkpoint."""
    spans: dict[Segment, Span] = {}
    for file in capture_folder.segments(source):
        with contextlib.suppress(Vanished):  # a recorder may have removed the oldest since they were listed
            spans |= {each: span for each in [Segment(file)] if (span := _span(each))}
    if not spans:
        raise BadInput(f"the events of {source} have no times; copy its folder, or leave out --since and --until")
    whole, newest = Span(min(spans.values()).start, max(each.stop for each in spans.values())), list(spans)[-1]
    running = not newest.closed and capture_folder.is_recording(source)
    chosen = [
        each
        for each, span in spans.items()
        if span.start <= until and (since <= span.stop or (running and each is newest))
    ]
    if not chosen:
        raise BadInput(f"{source} has nothing from that time; it covers {whole}, or parts of that")
    for segment in chosen:
        cut = until < spans[segment].stop or (running and segment is newest)
        try:
            _copy(segment, target / segment.path.name, min(until, spans[segment].stop) if cut else None)
        except FileNotFoundError:
            raise Vanished(segment.path) from None
    return Span(spans[chosen[0]].start, min(until, spans[chosen[-1]].stop))


def _copy(segment: Segment, target: Path, until: float | None) -> None:
    if until is not None:
        boundary = np.zeros(1, ROW)
        boundary["kind"], boundary["time"] = Kind.BOUNDARY, until
        sealing.copy(segment.path, target, _events_until(segment, until), boundary, segment.held)
    elif not segment.closed:
        sealing.copy(segment.path, target, held=segment.held)
    else:
        # Byte for byte, so that its digest is the original's.
        with contextlib.ExitStack() as files:
            name = segment.held.path if segment.held and not segment.path.exists() else segment.path
            original = files.enter_context(open(name, "rb"))
            created = files.enter_context(open(target, "xb", opener=capture_folder.private))
            shutil.copyfileobj(original, created)


def _events_until(segment: Segment, until: float) -> int:
    second = segment.event(min(2, segment.length))
    for start in range(second.stop if second.kind == Kind.CHECKPOINT else 1, segment.length, _ROWS_AT_ONCE):
        rows = segment.rows(np.arange(start, min(start + _ROWS_AT_ONCE, segment.length)) + 1)
        if len(later := np.flatnonzero((rows["time"] > until) | (rows["kind"] == Kind.BOUNDARY))):
            return start + int(later[0])
    return segment.length
