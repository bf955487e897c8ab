"""Copying a window of time out of a capture, while a recorder may be adding and removing segments."""

import contextlib
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvforensics.errors import BadInput
from kvforensics.events.model import Kind
from kvforensics.store import folder, heartbeat, holes, kept_findings, manifest, sealing, window
from kvforensics.store.errors import FileGone
from kvforensics.store.kept_findings import KeptFindings
from kvforensics.store.layout import ROW, SEGMENT_NAME
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, covering, span_of

_GAPS_FILE = SEGMENT_NAME.format(0)


@dataclass(frozen=True)
class ExportedWindow:
    span: Span
    missing: list[Span]  # the gaps in the copy: times that were not recorded, or whose segments are gone
    starts_late: bool = False  # the window's beginning was recorded, but is no longer there
    findings_only: bool = False  # no segment of that time is left, only findings that were kept from them


def copy_window(source: Path, target: Path, wanted: Span) -> ExportedWindow:
    """What the source lacks of that time is a gap in the copy."""
    recorders = heartbeat.await_recorders([source], wanted.stop)
    segments = _open_segments(source)
    spans = {segment: span for segment in segments if _is_recording(segment) and (span := span_of(segment))}
    if not spans and not any(isinstance(segment, KeptFindings) for segment in segments):
        raise BadInput(f"the events of {source} have no times; copy its folder, or leave out --since and --until")
    selection = window.select(segments, wanted, recorders)
    if not selection.segments:
        covered = covering(list(spans.values()) or list(filter(None, map(span_of, segments))))
        raise BadInput(f"{source} has nothing from that time; it covers {covered}, or parts of that")
    _refuse_altered(source, selection.segments)
    for segment in selection.segments:
        try:
            _copy_segment(segment, target / segment.path.name)
        except FileNotFoundError:
            raise FileGone(segment.path) from None
    if selection.holes:
        holes.write(target / _GAPS_FILE, selection.holes)
    return _describe(selection, spans, wanted)


def _is_recording(segment: Segment) -> bool:
    return not (holes.has_only_gaps(segment) or segment.info.get("findings_only"))


def _open_segments(source: Path) -> list[Segment]:
    segments = []
    for file in folder.find_segments(source):
        with contextlib.suppress(FileGone):  # a recorder may have removed the oldest since they were listed
            segments.append(Segment(file))
    return [*segments, *kept_findings.missing_from(segments, source)]


def _refuse_altered(source: Path, chosen: list[Segment]) -> None:
    """The copy gets a new manifest, which must not vouch for files that the source's manifest does not."""
    home = source if source.is_dir() else source.parent
    listed = manifest.read(home)
    if not listed:
        return
    altered = [segment.path for segment in chosen if listed.get(segment.path.name) != manifest.digest(segment.path)]
    if source.is_dir():
        missing = manifest.missing_files(home, listed, folder.rotates(home))
        missing += manifest.missing_last_segments(home, listed)
        altered += [home / name for name in missing]
    if altered:
        raise BadInput(
            f"{altered[0]} is not as its manifest has it, and a copy would hide that; restore it, or analyse "
            f"{source} where it is, with the same --since and --until"
        )


def _copy_segment(segment: Segment, target: Path) -> None:
    if isinstance(segment, KeptFindings):
        segment.write(target)
    elif segment.until:
        boundary = np.zeros(1, ROW)
        boundary["kind"] = Kind.BOUNDARY
        boundary["time"] = segment.until
        sealing.copy(segment.file, target, segment.length, boundary)
    elif not segment.closed:
        sealing.copy(segment.file, target)
    else:
        # Byte for byte, so that it keeps its digest.
        with (
            segment.file.current_path().open("rb") as original,
            open(target, "xb", opener=folder.private_opener) as copy,
        ):
            shutil.copyfileobj(original, copy)


def _describe(selection: window.WindowSelection, spans: dict[Segment, Span], wanted: Span) -> ExportedWindow:
    missing = [hole.span for hole in selection.holes]
    recorded = [segment for segment in selection.segments if segment in spans]
    if not recorded:
        known = missing + [segment.span for segment in selection.segments if isinstance(segment, KeptFindings)]
        findings_only = any(segment.info.get("findings_only") for segment in selection.segments)
        return ExportedWindow(covering(known) if known else window.ALL_TIME, missing, findings_only=findings_only)
    missing += [hole.span for hole in holes.between(recorded) if hole.reported_by]
    first = recorded[0]
    last = recorded[-1]
    span = Span(spans[first].start, last.until or spans[last].stop)
    if not last.closed or last.is_continued():
        missing.append(Span(span.stop, math.inf))
    has_predecessor = first.info.get("segment", 1) > 1 or "previous_run" in first.info
    return ExportedWindow(span, sorted(missing), starts_late=has_predecessor and wanted.start < span.start)
