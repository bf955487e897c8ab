"""The one place where a request or a tenant is cleared, and for which spans of time."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kvforensics.analysis.coverage.doubts import Doubts
from kvforensics.analysis.coverage.nodes import Instant, Interval, Node, clip, merge_overlapping
from kvforensics.analysis.coverage.observation import Coverage, Doubt
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Request
from kvforensics.check.results import FOREIGN
from kvforensics.store.spans import Span
from kvforensics.text import format_time

UNCOMPARED = "what was read in another run, or on a server with another key, could not be compared with its text"
STORED = "its KV may be in a store outside the engine, and this covers only the loads by the recorded servers"


@dataclass(frozen=True)
class Clearance:
    """If `doubts` is empty, every read in `spans` that could have returned these requests' KV was checked."""

    doubts: list[str]
    spans: list[Span]  # none, if events have no times
    earlier: int = 0  # how many of the requests began before the spans
    uncompared: bool = False  # text was read under another key, so whether these requests had it too is not known
    elsewhere: bool = False  # a server that had none of these requests was not observed all that time
    stored: bool = False  # their KV may be in a store, which servers outside this capture could have read


def _digest_key(stream: CheckedStream) -> object:
    """Stands for the secret that the context ids were hashed with. A redacted copy has its own."""
    return stream.results.capture.get("key") or stream.stored.path.parent


class Clearing:
    def __init__(self, coverage: Coverage, doubts: Doubts) -> None:
        self._coverage = coverage
        self._index = coverage.index
        self._doubts = doubts

    def of_requests(self, requests: list[Request]) -> Clearance:
        """Whether these requests are cleared, from their arrival to the end of the spans."""
        doubts = [doubt for request in requests for doubt in self._doubts.about(request)]
        spans = []
        for request in requests:
            for node, interval in self._places(request):
                if limits := node.uninterrupted_around(interval):
                    spans += self._spans({node: limits})
                else:
                    doubts += self._coverage.doubts or ["a read met KV of no known origin"]
            if start := self._resumed_at(request):
                doubts.append(f"what became of it before {format_time(start)} UTC is not in this capture")
            if request.number in self._doubts.open_at_the_end:
                doubts.append("it was still in flight where this capture ends")
            if not self._records[request.number] and not self._index.is_sender(request.number):
                doubts.append("only a summary of it is in this capture")
        return Clearance(
            list(dict.fromkeys([*doubts, *self._coverage.no_reads_doubt])),
            merge_overlapping(spans),
            uncompared=self._uncompared(requests),
            stored=self._may_be_stored(requests),
        )

    def of_tenant(self, requests: list[Request]) -> Clearance:
        """Whether a tenant is cleared for all that it sent, in the spans, to the nodes that recorded its requests."""
        doubts = [doubt for request in requests for doubt in self._doubts.about(request)]
        intervals: dict[Node, list[Interval]] = defaultdict(list)
        for request in requests:
            for node, interval in self._places(request):
                intervals[node].append(interval)
        limits = {}
        for node, arrivals in intervals.items():
            around = node.uninterrupted_around(Interval(min(arrivals).first, max(arrival.last for arrival in arrivals)))
            if around is None:
                doubts = doubts or [
                    *self._coverage.doubts,
                    "it was sending requests around a time that is not fully on record",
                ]
            elif unattributed := self._unattributed_in_doubt(node, around):
                doubts = doubts or [*unattributed[:1], "a request of no known tenant is in doubt"]
            else:
                limits[node] = around
        spans = self._spans(limits)
        if not doubts and not intervals:
            doubts.append("only a summary of its requests is in this capture")
        if not doubts and not spans and self._coverage.recorded:
            doubts.append("in no stretch of time were all the servers that it used observed")
        doubts = list(dict.fromkeys([*doubts, *self._coverage.no_reads_doubt]))
        elsewhere = not doubts and any(
            self._was_not_always_observed(node, spans) for node in self._coverage.nodes.all if node not in intervals
        )
        earlier = {request.response for request in requests if spans and 0 < (request.arrived or 0) < spans[0].start}
        stored = self._may_be_stored(requests)
        return Clearance(doubts, [] if doubts else spans, len(earlier), self._uncompared(requests), elsewhere, stored)

    def verified(self, response: list[Request]) -> bool:
        """Whether all of a response is here, and each of its own reads was right."""
        verdicts = {request.verdict for request in response}
        is_whole = not any(self._index.lacks_a_side(request) or self._resumed_at(request) for request in response)
        return is_whole and "clean" in verdicts and verdicts <= {"clean", "no reads"}

    def _may_be_stored(self, requests: list[Request]) -> bool:
        nodes = self._coverage.store_nodes
        return bool(nodes) and any(node in nodes for request in requests for node, _ in self._places(request))

    def _uncompared(self, requests: list[Request]) -> bool:
        """Whether some leaked text was hashed with another key than theirs, and so cannot be compared with it."""
        numbers = (number for request in requests for number in self._records[request.number])
        return any(
            self._keys_of_leaks - {_digest_key(self._coverage.nodes.places[number][0].stream)} for number in numbers
        )

    @cached_property
    def _keys_of_leaks(self) -> set[object]:
        leaky = (
            stream
            for stream in self._coverage.streams
            if any(finding.kind == FOREIGN for finding in stream.results.findings.values())
        )
        return set(map(_digest_key, leaky))

    def _places(self, request: Request) -> Iterable[tuple[Node, Interval]]:
        """Where and when the request arrived, for each of its records."""
        for number in self._records[request.number]:
            recording, interval = self._coverage.nodes.places[number]
            yield recording.node, interval

    @cached_property
    def _records(self) -> dict[int, list[int]]:
        """By request, its records that are in segments, and not only in a findings file."""
        numbers = defaultdict(list)
        for number in self._coverage.nodes.places:
            numbers[self._index.canonical(number)].append(number)
        return numbers

    def _resumed_at(self, request: Request) -> float:
        """If the request began before a checkpoint at which the capture starts, the time of that. Otherwise 0."""
        places = (self._coverage.nodes.places[number] for number in self._records[request.number])
        return max((recording.start for recording, interval in places if interval.last > interval.first), default=0.0)

    def _spans(self, limits: dict[Node, Interval]) -> list[Span]:
        """The time in which all of these nodes were observed or not running."""
        if not limits:
            return []
        start = max(max(limit.first.time, node.window.start) for node, limit in limits.items())
        stop = min(min(limit.last.time, node.window.stop) for node, limit in limits.items())
        return clip(merge_overlapping([span for node in limits for span in node.recorded]), Span(start, stop))

    def _was_not_always_observed(self, node: Node, spans: list[Span]) -> bool:
        if not spans:
            return bool(node.interruptions)
        whole = Interval(Instant(spans[0].start, math.inf), Instant(spans[-1].stop, 0))
        inside = node.window.start <= spans[0].start and spans[-1].stop <= node.window.stop
        return not inside or node.uninterrupted_around(whole) is None

    def _unattributed_in_doubt(self, node: Node, limits: Interval) -> Doubt:
        """The doubt about the first request of unknown tenant within `limits`, since it could be any tenant's."""
        found = self._unattributed.get(node, [])
        index = bisect.bisect_left(found, limits.first, key=lambda entry: entry[0])
        return found[index][1] if index < len(found) and found[index][0] <= limits.last else ()

    @cached_property
    def _unattributed(self) -> dict[Node, list[tuple[Instant, Doubt]]]:
        found = defaultdict(list)
        for request in self._index.requests.values():
            if request.tenant is None and (doubt := self._doubts.about(request)):
                for node, interval in self._places(request):
                    found[node].append((interval.last, doubt))
        return {node: sorted(entries) for node, entries in found.items()}
