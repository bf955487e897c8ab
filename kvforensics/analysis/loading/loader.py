"""From paths to checked parts."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from kvforensics.analysis.loading import checking, files
from kvforensics.analysis.loading import results_cache as memo
from kvforensics.errors import BadInput
from kvforensics.gateway.values import moment_or_ago
from kvforensics.store import listing
from kvforensics.store.folder import PINNED
from kvforensics.store.holes import LAST_SEGMENTS_MISSING, Hole
from kvforensics.store.spans import Span, span_of
from kvforensics.store.window import await_recorders, select

Time = str | float | datetime


class LoadOptions(NamedTuple):
    trace: bool = True
    since: Time | None = None
    until: Time | None = None
    jobs: int | None = None
    scheduler: str | None = None
    memo: Literal["keep", "recall"] | None = None  # what is recalled is kept too


def window(since: Time | None, until: Time | None) -> Span:
    first = -math.inf if since is None else moment_or_ago(since)
    last = math.inf if until is None else moment_or_ago(until)
    if first > last:
        raise BadInput("--since is later than --until; swap them")
    return Span(first, last)


def read(paths: Sequence[Path], how: LoadOptions) -> checking.LoadedCapture:
    if how.jobs is not None and (how.jobs < 1 or how.scheduler):
        raise BadInput("--jobs is a number of processes on this machine, from 1; give it or --scheduler, not both")
    wanted = window(how.since, how.until)
    recorders = await_recorders(paths, wanted.stop)
    taken = files.take(paths)
    missing_ends = _missing_ends(paths, taken)
    selection = select(taken.segments, wanted, recorders)
    taken.segments = selection.segments
    if not taken.segments and taken.refusals:
        raise taken.refusals[0]
    if not taken.segments:
        raise BadInput("no capture has events from that time; leave out --since and --until to see what they cover")
    checked = _checked(taken, how, wanted)
    checked.holes = [*selection.holes, *(each for each in missing_ends if each.since < wanted.stop)]
    return checked


def _missing_ends(paths: Sequence[Path], taken: files.CaptureFiles) -> list[Hole]:
    """A flight recorder's oldest segments may go, but not its newest."""
    holes = []
    for home in (path for path in paths if (path / PINNED).exists()):
        present = listing.segment_files(home)
        listed = [file for file in taken.sealed if file.parent == home and file.suffix == listing.SEGMENT_SUFFIX]
        if present and listed and max(listed) > present[-1]:
            last = [each for each in taken.segments if each.path == present[-1]]
            span = span_of(last[0]) if last else None
            holes.append(Hole(LAST_SEGMENTS_MISSING, span.stop if span else 0.0, math.inf, home))
    return holes


def _checked(taken: files.CaptureFiles, how: LoadOptions, wanted: Span) -> checking.LoadedCapture:
    place = memo.place(taken) if how.memo else None
    if place and how.memo == "recall" and (recalled := memo.recall(place)):
        return recalled
    checked = checking.check(taken, how.trace, how.jobs, how.scheduler)
    if files.make_up_for_damage(taken, wanted):
        return checking.check(taken, how.trace, how.jobs, how.scheduler)
    damage = next((each.damage for each in taken.segments if each.damage), None)
    has_reads = any(request.reads for part in checked.parts for request in part.results.requests.values())
    if damage and not has_reads and not any(part.results.findings for part in checked.parts):
        raise damage  # nothing could be analysed
    if place:
        memo.keep(place, checked)
    return checked
