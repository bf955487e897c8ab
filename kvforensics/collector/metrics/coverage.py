"""Counts verdicts and verified positions as requests end. Each rank of a server counts for itself."""

import time
from collections import Counter, defaultdict, deque

from kvforensics.check.results import RawFinding, judge_request
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import count

# Steps may still be in flight when a request ends. Waiting also lets the checker settle many steps at once.
_SETTLE_SECONDS = 1.0
_END = int(Kind.END)
_CLOSE = int(Kind.CLOSE)


class CoverageCounters(PipelineObserver):
    def __init__(self, pipeline: EventPipeline) -> None:
        self.requests = dict.fromkeys(("clean", "leak", "corrupt", "inconclusive", "no reads"), 0)
        self.positions = dict.fromkeys(("verified", "unverified", "wrong"), 0)
        self._pipeline = pipeline
        self._ended: deque[tuple[float, int]] = deque()  # the times and numbers of requests yet to be counted
        self._fingerprint_offsets: Counter[str] = Counter()  # earlier checkers' totals, less this one's at its start

    def before_check(self, event: Event) -> bool:
        if event.kind == _END:
            if self._pipeline.state.results.requests[event.request].status == "open":
                self._ended.append((time.monotonic(), event.request))
        elif event.kind == _CLOSE:
            for number, sequence in self._pipeline.state.sequences.items():
                if sequence.result.source == event.source and sequence.result.status == "open":
                    self._ended.append((time.monotonic(), number))
        return True

    def poll(self) -> None:
        if self._ended and time.monotonic() - self._ended[0][0] > 2 * _SETTLE_SECONDS:
            self._count_ended(time.monotonic() - _SETTLE_SECONDS)

    def _count_ended(self, until: float) -> None:
        results = self._pipeline.checker.results()
        findings_by_reader: dict[int, list[RawFinding]] = defaultdict(list)
        for finding in results.findings.values():
            findings_by_reader[finding.reader].append(finding)
        while self._ended and self._ended[0][0] <= until:
            _, number = self._ended.popleft()
            request = results.requests[number]
            has_read = request.reads > 0 or (request.carried and self._read_in_earlier_segment(number))
            judged = judge_request(request, findings_by_reader[number], has_read)
            self.requests[judged.verdict] += 1
            for name in self.positions:
                self.positions[name] += count(getattr(judged, name))

    def _read_in_earlier_segment(self, request: int) -> bool:
        sequence = self._pipeline.state.sequences.get(request)
        return bool(sequence and any(holding.last_read.stop for holding in sequence.holdings.values()))

    def _checker_fingerprints(self) -> dict[str, int]:
        pools = self._pipeline.state.results.pools.values()
        return {
            "taken": sum(pool.fingerprints for pool in pools),
            "skipped": sum(pool.fingerprints_skipped for pool in pools),
        }

    def fingerprints(self) -> dict[str, int]:
        return {name: self._fingerprint_offsets[name] + total for name, total in self._checker_fingerprints().items()}

    def before_rotation(self) -> None:
        self._count_ended(time.monotonic())
        self._fingerprint_offsets.update(self._checker_fingerprints())

    def after_rotation(self) -> None:
        self._fingerprint_offsets.subtract(self._checker_fingerprints())

    def close(self) -> None:
        self._count_ended(time.monotonic())
