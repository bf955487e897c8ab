"""A segment that is given twice, as in a recorder's folder and in a window exported from it, counts once."""

import contextlib
import json
from collections import Counter, defaultdict

import numpy as np

from kvforensics.events.model import Kind
from kvforensics.store.errors import SegmentError
from kvforensics.store.reader import Segment

_ROWS_COMPARED = 64


def without_duplicates(segments: list[Segment]) -> list[Segment]:
    """Of each segment's copies, the one with the most events stays."""
    if len(segments) < 2:
        return segments
    by_info = defaultdict(list)
    for segment in segments:
        with contextlib.suppress(SegmentError):  # checking reports it
            by_info[json.dumps(segment.info, sort_keys=True)].append(segment)
    folder_sizes = Counter(segment.path.parent for segment in segments)
    copies = set()
    for candidates in by_info.values():
        if len(candidates) < 2:
            continue
        with contextlib.suppress(SegmentError):
            longest = max(
                candidates, key=lambda segment: (_recorded_length(segment), folder_sizes[segment.path.parent])
            )
            copies |= {segment for segment in candidates if segment is not longest and _is_prefix(segment, longest)}
    return [segment for segment in segments if segment not in copies]


def _recorded_length(segment: Segment) -> int:
    """Without the BOUNDARY that an export adds where it cuts a segment."""
    if not segment.length:
        return 0
    last = segment.last_event()
    return segment.length - 1 if last.kind == Kind.BOUNDARY and not last.ref else segment.length


def _is_prefix(copy: Segment, original: Segment) -> bool:
    length = _recorded_length(copy)
    if length < 2 or copy.event(2).info != original.event(2).info:
        return False
    # A row has its time and the running size of each heap, so the last rows stand for all before them.
    seqs = np.arange(max(length - _ROWS_COMPARED, 0), length) + 1
    columns = ["kind", "request", "time", "numbers_end", "digests_end", "info_end"]
    return bool((copy.rows(seqs)[columns] == original.rows(seqs)[columns]).all())
