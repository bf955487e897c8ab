"""Copying a window of time out of a capture, while a recorder may be adding and removing segments."""

import contextlib
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvforensics.errors import BadInput
from kvforensics.events.model import GOES_ON, Kind
from kvforensics.store import folder, holes, kept_findings, listing, manifest, sealing, window
from kvforensics.store.errors import FileGone
from kvforensics.store.layout import ROW
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, span_of

GAPS_FILE = "segment-000000.h5"


@dataclass(frozen=True)
class ExportedWindow:
    span: Span
    missing: list[Span]  # the parts of the window that were not recorded, or are no longer there
    starts_late: bool = False  # the window's beginning was recorded, but is no longer there


def copy_window(source: Path, target: Path, wanted: Span) -> ExportedWindow:
    """What the source lacks of that time is a gap in the copy."""
    recorders = window.await_recorders([source], wanted.stop)
    segments = _open(source)
    recordings = [each for each in segments if _is_recording(each)]
    spans = {each: span for each in recordings if (span := span_of(each))}
    if not spans and not any(isinstance(each, kept_findings.KeptFindings) for each in segments):
        raise BadInput(f"the events of {source} have no times; copy its folder, or leave out --since and --until")
    selection = window.select(segments, wanted, recorders)
    if not selection.segments:
        spans = spans or {each: span for each in segments if (span := span_of(each))}
        whole = Span(min(spans.values()).start, max(each.stop for each in spans.values()))
        raise BadInput(f"{source} has nothing from that time; it covers {whole}, or parts of that")
    _refuse_altered(source, selection.segments)
    for segment in selection.segments:
        try:
            _copy(segment, target / segment.path.name)
        except FileNotFoundError:
            raise FileGone(segment.path) from None
    if selection.holes:
        holes.write(target / GAPS_FILE, selection.holes)
    return _described(selection, spans, wanted)


def _is_recording(segment: Segment) -> bool:
    return not (holes.has_only_gaps(segment) or segment.info.get("findings_only"))


def _open(source: Path) -> list[Segment]:
    segments = []
    for file in folder.find_segments(source):
        with contextlib.suppress(FileGone):  # a recorder may have removed the oldest since they were listed
            segments.append(Segment(file))
    return [*segments, *kept_findings.missing_from(segments, source)]


def _refuse_altered(source: Path, chosen: list[Segment]) -> None:
    """The copy gets a manifest of its own, which must not vouch for what the source's does not."""
    home = source if source.is_dir() else source.parent
    if not (home / manifest.NAME).is_file():
        return
    listed = manifest.listed_in(home / manifest.NAME)
    altered = [each.path for each in chosen if listed.get(each.path.name) != manifest.digest(each.path)]
    # A flight recorder's segments tell by their numbers which are missing between them.
    last = max((each.name for each in listing.segment_files(home)), default="")
    rotates = (home / folder.PINNED).exists()
    if source.is_dir():
        absent = [name for name in listed if not (home / name).exists()]
        altered += [
            home / name for name in absent if not rotates or name > last or name.endswith(listing.FINDINGS_SUFFIX)
        ]
    if altered:
        raise BadInput(
            f"{altered[0]} is not as its manifest has it, and a copy would hide that; restore it, or analyse "
            f"{source} where it is, with the same --since and --until"
        )


def _copy(segment: Segment, target: Path) -> None:
    if isinstance(segment, kept_findings.KeptFindings):
        segment.write(target)
    elif segment.until:
        boundary = np.zeros(1, ROW)
        boundary["kind"] = Kind.BOUNDARY
        boundary["time"] = segment.until
        sealing.copy(segment.path, target, segment.length, boundary, segment.held)
    elif not segment.closed:
        sealing.copy(segment.path, target, held=segment.held)
    else:
        # Byte for byte, so that its digest is the original's.
        with contextlib.ExitStack() as files:
            name = segment.held.path if segment.held and not segment.path.exists() else segment.path
            original = files.enter_context(open(name, "rb"))
            created = files.enter_context(open(target, "xb", opener=folder.private_opener))
            shutil.copyfileobj(original, created)


def _described(selection: window.WindowSelection, spans: dict[Segment, Span], wanted: Span) -> ExportedWindow:
    missing = [Span(each.since, each.until) for each in selection.holes]
    chosen = [each for each in selection.segments if each in spans]
    if not chosen:
        missing += [each.span for each in selection.segments if isinstance(each, kept_findings.KeptFindings)]
        return ExportedWindow(Span(min(missing).start, max(missing).stop) if missing else window.ALL_TIME, missing)
    missing += [Span(each.since, each.until) for each in holes.between(chosen) if each.reported_by]
    last = chosen[-1]
    stop = last.until or spans[last].stop
    event = last.event(last.length)
    if not last.closed or (event.kind, event.ref) == (Kind.BOUNDARY, GOES_ON):
        missing.append(Span(stop, math.inf))
    start = spans[chosen[0]].start
    has_predecessor = chosen[0].info.get("segment", 1) > 1 or "previous_run" in chosen[0].info
    return ExportedWindow(Span(start, stop), sorted(missing), starts_late=has_predecessor and wanted.start < start)
