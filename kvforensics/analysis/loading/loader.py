"""From paths to checked parts."""

import math
from collections.abc import Sequence
from pathlib import Path

from kvforensics.analysis.loading import checking, files, late_labels
from kvforensics.analysis.loading import results_cache as memo
from kvforensics.analysis.loading.options import LoadOptions, window
from kvforensics.analysis.loading.pool_names import name_pools
from kvforensics.errors import BadInput
from kvforensics.store import listing
from kvforensics.store.folder import PINNED
from kvforensics.store.holes import LAST_SEGMENTS_MISSING, Hole
from kvforensics.store.spans import Span, span_of
from kvforensics.store.window import await_recorders, select


def load(paths: Sequence[Path], how: LoadOptions) -> checking.LoadedCapture:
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
    name_pools(checked.streams)
    late_labels.apply(checked.streams)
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
    place = memo.place(taken) if how.cache else None
    if place and how.cache == "recall" and (recalled := memo.recall(place)):
        return recalled
    checked = checking.check(taken, how.trace, how.jobs, how.scheduler)
    if files.make_up_for_damage(taken, wanted):
        return checking.check(taken, how.trace, how.jobs, how.scheduler)
    damage = next((each.damage for each in taken.segments if each.damage), None)
    has_reads = any(request.reads for part in checked.streams for request in part.results.requests.values())
    if damage and not has_reads and not any(part.results.findings for part in checked.streams):
        raise damage  # nothing could be analysed
    if place:
        memo.keep(place, checked)
    return checked
