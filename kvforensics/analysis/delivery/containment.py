"""The one place where a finding is called contained. That takes positive evidence; all else counts as delivered."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kvforensics.analysis.coverage.doubts import Doubts
from kvforensics.analysis.coverage.observation import Coverage
from kvforensics.analysis.delivery.names import RequestsByName
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.check.results import TAINTED, Extent, RawFinding, RawOutput, RequestResult
from kvforensics.events import guard
from kvforensics.events.model import Record

# Why a finding counts as delivered. These are in the JSON.
NO_GUARD = "no-guard"
TOO_LATE = "too-late"
NO_ANSWER = "no-answer"
CUT_OFF = "cut-off"
UNOBSERVED = "unobserved"
SENT_ON = "sent-on"
SPREAD = "spread"

# The fingerprints of a request's release can overturn the guard's answer. The new answer follows within milliseconds.
_SETTLING_SECONDS = 1.0


class _Record(NamedTuple):
    """What one rank has of a request in one stream."""

    stream: CheckedStream
    local: int

    @property
    def number(self) -> int:
        return self.local + self.stream.offset

    @property
    def result(self) -> RequestResult:
        return self.stream.results.requests[self.local]

    @property
    def source(self) -> Record:
        return self.stream.results.sources.get(self.result.source, {})


def why_delivered(coverage: Coverage, doubts: Doubts) -> dict[int, str]:
    """For each reader in a finding, unless all that it computed from wrong KV stayed away from every client."""
    streams = coverage.streams
    readers = {
        coverage.index.canonical_of(stream, finding.reader)
        for stream in streams
        for finding in stream.results.findings.values()
    }
    if not readers or not any(source.get("guard") for stream in streams for source in stream.results.sources.values()):
        return dict.fromkeys(readers, NO_GUARD)
    return _Containment(coverage, doubts).delivered(readers)


class _Containment:
    def __init__(self, coverage: Coverage, doubts: Doubts) -> None:
        self._streams = coverage.streams
        self._index = coverage.index
        self._has_unread_files = bool(coverage.unread)  # or files that differ from their manifest
        self._writers_in_doubt = doubts.writers_in_doubt()
        self._first_wrong_reads: dict[int, int] = {}  # by record, an event
        self._answers: dict[int, list[RawOutput]] = defaultdict(list)  # by record
        self._overturned: set[int] = set()  # requests
        self._edges: dict[CheckedStream, list[tuple[frozenset[int], float]]] = defaultdict(list)
        self._in_flight_at_an_edge: set[int] = set()  # records
        # Tainted reads are among the first findings that a full folder drops.
        self._lacks_findings = any(stream.has_only_findings and stream.results.gaps for stream in self._streams)
        for stream in self._streams:
            self._note_stream(stream)

    def _note_stream(self, stream: CheckedStream) -> None:
        results = stream.results
        for finding in results.findings.values():
            record = finding.reader + stream.offset
            self._first_wrong_reads[record] = min(
                finding.first_seq, self._first_wrong_reads.get(record, finding.first_seq)
            )
        for spot in results.blind_spots:
            if spot.extent == Extent.REST or spot.seq in results.cuts:
                self._edges[stream].append((spot.sources, results.cuts.get(spot.seq, spot.since)))
            if spot.extent == Extent.EDGE:
                known = spot.requests & results.requests.keys()
                running = (local for local in known if results.requests[local].status == "open")
                self._in_flight_at_an_edge.update(local + stream.offset for local in running)
        names = RequestsByName([stream])
        for output in results.outputs:
            if output.outcome == guard.STOPPED and output.request:
                self._answers[output.request + stream.offset].append(output)
            elif output.contained is False and output.name is not None:  # a rotation had dropped the request
                self._overturned.update(map(self._index.canonical, names.arrived_before(output.name, output.time)))

    def delivered(self, readers: set[int]) -> dict[int, str]:
        """A request's output reached a client, or may have; and so did the KV of all who had tainted it."""
        reasons: dict[int, str] = {}
        tainted_by: dict[int, dict[int, str]] = defaultdict(dict)
        for reader, earlier in self._spread():
            tainted_by[reader][earlier] = SPREAD
        waiting = list(readers)
        seen = set(readers)
        while waiting:
            number = waiting.pop()
            if reason := self._own_reason(number):
                reasons[number] = reason
            elif receiver := self._index.requests[number].sent_to:
                tainted_by[receiver][number] = SENT_ON
                waiting += {receiver} - seen
                seen.add(receiver)
        waiting = list(reasons)
        while waiting:
            for earlier, reason in tainted_by[waiting.pop()].items():
                if earlier not in reasons:
                    reasons[earlier] = reason
                    waiting.append(earlier)
        return {number: reason for number, reason in reasons.items() if number in readers}

    def _spread(self) -> Iterator[tuple[int, int]]:
        """Each reader, with a request that computed what it read from wrong KV, or may have."""
        for stream in self._streams:
            for finding in stream.results.findings.values():
                reader = self._index.canonical_of(stream, finding.reader)
                if finding.origin:
                    yield reader, self._index.canonical_of(stream, finding.origin.reader)
                if finding.writer and not self._precedes_writers_wrong_reads(stream, finding):
                    yield reader, self._index.canonical_of(stream, finding.writer)

    def _precedes_writers_wrong_reads(self, stream: CheckedStream, finding: RawFinding) -> bool:
        if finding.kind == TAINTED or stream.has_only_findings or stream.results.requests[finding.writer].carried:
            return False
        first = self._first_wrong_reads.get(finding.writer + stream.offset)
        return first is not None and finding.last_seq < first

    def _records(self, number: int) -> list[_Record]:
        return [_Record(*place) for place in self._index.on_each_rank(number)]

    def _own_reason(self, number: int) -> str | None:
        """Of a reader or of the request that took over its KV, apart from whoever else read that KV."""
        records = self._records(number)
        request = self._index.requests[number]
        is_reader = any(record.number in self._first_wrong_reads for record in records)
        if is_reader or request.reads:
            if reason := self._why_not_stopped(number, records):
                return reason
            if not any(self._answers[record.number] for record in records):
                return NO_ANSWER
        if self._has_unread_files:
            return UNOBSERVED
        if all(record.stream.results.capture.get("redacted") for record in records):
            return None  # its answers are the original's conclusions
        if not self._has_all_ranks(records) or self._is_cut_off(records):
            return CUT_OFF
        if any(record.result.sent_taint for record in records) and not request.sent_to:
            return SENT_ON
        if number in self._writers_in_doubt or self._was_unwatched(records) or self._has_unverified_sibling(number):
            return UNOBSERVED
        return None

    def _why_not_stopped(self, number: int, records: list[_Record]) -> str | None:
        """Each rank with a wrong or unverified read needs the guard's word that nothing left from that read on."""
        if not any(record.source.get("guard") for record in records):
            return NO_GUARD
        answers = [answer for record in records for answer in self._answers[record.number]]
        if number in self._overturned or any(answer.contained is False for answer in answers):
            return TOO_LATE
        if not all(answer.contained for answer in answers):
            return NO_ANSWER
        for record in records:
            is_wrong = record.number in self._first_wrong_reads
            reasons = {
                answer.reason
                for other in records
                if other.source.get("rank") == record.source.get("rank")
                for answer in self._answers[other.number]
            }
            # Without these reasons, the live checker did not see the finding.
            if is_wrong and reasons.isdisjoint((guard.WRONG_READ, guard.CHANGED_KV)):
                return NO_ANSWER
            if len(record.result.unverified) and not reasons and not record.stream.results.capture.get("redacted"):
                return UNOBSERVED
        return None

    def _has_all_ranks(self, records: list[_Record]) -> bool:
        ranks = {record.source.get("rank") for record in records}
        for record in records:
            if record.stream.has_only_findings:  # it has every finding of all the ranks that it declares
                sources = record.stream.results.sources.values()
                ranks.update(each.get("rank") for each in sources if each.get("server") == record.source.get("server"))
        needed: int = max(record.source.get("ranks") or 1 for record in records)
        return needed <= 1 or len(ranks - {None}) >= needed

    def _is_cut_off(self, records: list[_Record]) -> bool:
        """Whether the capture ends before the guard can be taken to have said its last word on the request."""
        if all(record.stream.has_only_findings for record in records):
            return not all(record.result.ended for record in records)
        for record in records:
            last = max([record.result.ended, *(answer.time for answer in self._answers[record.number])])
            edges = (time for sources, time in self._edges[record.stream] if record.result.source in sources)
            if record.number in self._in_flight_at_an_edge or any(time < last + _SETTLING_SECONDS for time in edges):
                return True
        return False

    def _was_unwatched(self, records: list[_Record]) -> bool:
        """A checkpoint or a findings file marks every reader as `in_gap`. So its first record must tell."""
        kept = [record for record in records if record.stream.has_only_findings]
        if any(record.result.unwatched for record in kept) or (kept and self._lacks_findings):
            return True
        recorded = [record for record in records if not record.stream.has_only_findings]
        in_gap = [record for record in recorded if record.result.in_gap]
        told = {record.source.get("rank") for record in recorded if not record.result.in_gap}
        told.update(record.source.get("rank") for record in kept if record.number in self._first_wrong_reads)
        return any(not record.result.carried or record.source.get("rank") not in told for record in in_gap)

    def _has_unverified_sibling(self, number: int) -> bool:
        """Another sample or prompt of the response may have read the same KV, and gone to the same client."""
        unverified = {member.number for member in self._index.members(number) if member.unverified} - {number}
        siblings = (other for other in unverified if not self._index.is_sender(other))
        return any(self._why_not_stopped(other, self._records(other)) for other in siblings)
