"""The requests and events that a copy needs in order to show some findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Finding
from kvforensics.check.results import TAINTED, RawFinding
from kvforensics.events.model import Kind
from kvforensics.events.runs import covers


class RequiredEvents(NamedTuple):
    """What must be kept of one stream, by that stream's own numbers."""

    requests: set[int]
    events: set[int]


class FindingDependencies:
    """Collects what the chosen findings need. A request is kept on all ranks, and on both sides of its transfer."""

    def __init__(self, analysis: Analysis, chosen: list[Finding]) -> None:
        self._index = analysis.index
        self._requests: set[int] = set()
        self._events: dict[CheckedStream, set[int]] = defaultdict(set)
        self._findings_left: dict[int, list[tuple[CheckedStream, RawFinding]]] = defaultdict(list)  # by reader
        for stream in analysis.streams:
            for raw in stream.results.findings.values():
                self._findings_left[self._index.canonical_of(stream, raw.reader)].append((stream, raw))
        self._add_findings(
            (stream, raw)
            for finding in chosen
            for stream, raw in self._findings_left[finding.reader_number]
            if (raw.kind, raw.cause) == (finding.kind, finding.cause)
            and self._index.canonical_of(stream, raw.writer) == (finding.writer_number or 0)
        )

    def of(self, stream: CheckedStream) -> RequiredEvents:
        requests = {
            local for local in stream.results.requests if self._index.canonical_of(stream, local) in self._requests
        }
        return RequiredEvents(requests, set(self._events[stream]))

    def widen(self, neighbours: Iterable[int]) -> bool:
        """Add these requests, and all findings of the kept requests. Returns whether anything was added."""
        size = self._size()
        for number in neighbours:
            self._add_request(self._index.canonical(number))
        self._add_findings(pair for reader in list(self._requests) for pair in self._findings_left.pop(reader, ()))
        return self._size() > size

    def _size(self) -> int:
        return len(self._requests) + sum(map(len, self._events.values()))

    def _add_request(self, number: int) -> None:
        waiting = [number]
        while waiting:
            side = waiting.pop()
            if side and side not in self._requests:
                self._requests.add(side)
                waiting += self._index.other_sides(side)

    def _add_findings(self, findings: Iterable[tuple[CheckedStream, RawFinding]]) -> None:
        waiting = list(findings)
        while waiting:
            stream, finding = waiting.pop()
            self._events[stream] |= {finding.last_seq, *(entry.seq for entry in finding.witness)}
            for request in _requests_involved(stream, finding):
                self._add_request(self._index.canonical_of(stream, request))
            if finding.kind == TAINTED:
                # The taint came from a wrong read by the writer, on either side of its transfer.
                writer = self._index.canonical_of(stream, finding.writer)
                for side in (writer, *self._index.other_sides(writer)):
                    waiting += self._findings_left.pop(side, ())


def _requests_involved(stream: CheckedStream, finding: RawFinding) -> Iterator[int]:
    yield from (finding.reader, finding.writer, finding.left_by)
    if finding.origin:
        yield from (finding.origin.reader, finding.origin.writer)
    rows = stream.stored.rows(np.array([entry.seq for entry in finding.witness], np.int64))
    for entry, row in zip(finding.witness, rows, strict=True):
        yield entry.request or int(row["request"])
        if row["kind"] == Kind.GROW:  # allocates for many requests at once
            event = stream.stored.event(entry.seq)
            starts, stops = event.runs.T
            inside = (starts[:, None] <= entry.slots[:, 0]) & (entry.slots[:, 0] < stops[:, None])
            yield from event.numbers[inside.any(axis=1) | covers(entry.slots, starts)].tolist()
