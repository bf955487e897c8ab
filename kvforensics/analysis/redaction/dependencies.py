"""The requests and events that some findings rest on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.check.results import TAINTED, RawFinding
from kvforensics.events.model import Kind, Record
from kvforensics.events.runs import covers


class RequiredEvents(NamedTuple):
    """In one part's own numbers."""

    requests: set[int]
    events: set[int]


class FindingDependencies:
    """A request is kept on all its ranks and on both sides of its transfer, so it goes by its lead number here."""

    def __init__(self, capture: Capture, chosen: list[Record]) -> None:
        self._ranks = capture._ranks
        self._requests: set[int] = set()
        self._events: dict[CheckedStream, set[int]] = defaultdict(set)
        self._unexplained: dict[int, list[tuple[CheckedStream, RawFinding]]] = defaultdict(list)  # by reader
        self._other_sides: dict[int, set[int]] = defaultdict(set)
        for part in capture._parts:
            for finding in part.results.findings.values():
                self._unexplained[self._lead(part, finding.reader)].append((part, finding))
            for number, request in part.results.requests.items():
                if request.sender:
                    receiver, sender = self._lead(part, number), self._lead(part, request.sender)
                    self._other_sides[receiver].add(sender)
                    self._other_sides[sender].add(receiver)
        self._explain(
            (part, finding)
            for record in chosen
            for part, finding in self._unexplained[record["reader_number"]]
            if (finding.kind, finding.cause, self._lead(part, finding.writer))
            == (record["kind"], record["cause"], record["writer_number"] or 0)
        )

    def of(self, part: CheckedStream) -> RequiredEvents:
        requests = {number for number in part.results.requests if self._lead(part, number) in self._requests}
        return RequiredEvents(requests, set(self._events[part]))

    def widen(self, neighbours: Iterable[int]) -> bool:
        """Add these requests, and what the other findings of those kept rest on. Returns whether that is more."""
        before = self._size()
        for number in neighbours:
            self._keep(self._ranks.canonical(number))
        self._explain(each for reader in list(self._requests) for each in self._unexplained.pop(reader, ()))
        return self._size() > before

    def _size(self) -> int:
        return len(self._requests) + sum(map(len, self._events.values()))

    def _lead(self, part: CheckedStream, request: int) -> int:
        return self._ranks.canonical(request + part.offset) if request else 0

    def _keep(self, lead: int) -> None:
        waiting = [lead]
        while waiting:
            if (each := waiting.pop()) and each not in self._requests:
                self._requests.add(each)
                waiting += self._other_sides[each]

    def _explain(self, findings: Iterable[tuple[CheckedStream, RawFinding]]) -> None:
        waiting = list(findings)
        while waiting:
            part, finding = waiting.pop()
            self._events[part] |= {finding.last_seq, *(entry.seq for entry in finding.witness)}
            for request in _parties(part, finding):
                self._keep(self._lead(part, request))
            if finding.kind == TAINTED:
                # The taint came by a bad read of the writer's, on either side of its transfer.
                writer = self._lead(part, finding.writer)
                for side in (writer, *self._other_sides[writer]):
                    waiting += self._unexplained.pop(side, ())


def _parties(part: CheckedStream, finding: RawFinding) -> Iterator[int]:
    yield from (finding.reader, finding.writer, finding.left_by)
    if finding.origin:
        yield from (finding.origin.reader, finding.origin.writer)
    rows = part.stored.rows(np.array([entry.seq for entry in finding.witness], np.int64))
    for entry, row in zip(finding.witness, rows, strict=True):
        yield entry.request or int(row["request"])
        if row["kind"] == Kind.GROW:
            event = part.stored.event(entry.seq)
            starts, stops = event.runs.T
            inside = (starts[:, None] <= entry.slots[:, 0]) & (entry.slots[:, 0] < stops[:, None])
            yield from event.numbers[inside.any(axis=1) | covers(entry.slots, starts)].tolist()
