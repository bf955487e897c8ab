"""How much was verified, counted as requests end. Each rank of a server counts for itself."""

import time
from collections import Counter, defaultdict, deque

from kvforensics.check.results import RawFinding, judge_request
from kvforensics.collector.live.part import Part
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import count

# Steps may still be in flight when a request ends. Waiting also lets the checker settle many steps at once.
_LATE_SECONDS = 1.0
_END, _CLOSE = int(Kind.END), int(Kind.CLOSE)


class CoverageCounters(Part):
    def __init__(self, pipeline: EventPipeline) -> None:
        self.requests = dict.fromkeys(("clean", "leak", "corrupt", "inconclusive", "no reads"), 0)
        self.positions = dict.fromkeys(("verified", "unverified", "wrong"), 0)
        self._pipeline = pipeline
        self._ended: deque[tuple[float, int]] = deque()
        self._fingerprints: Counter[str] = Counter()  # of earlier checkers, less what this one began with

    def before_check(self, event: Event) -> bool:
        if event.kind == _END:
            if self._pipeline.checker.state.results.requests[event.request].status == "open":
                self._ended.append((time.monotonic(), event.request))
        elif event.kind == _CLOSE:
            for number, sequence in self._pipeline.checker.state.sequences.items():
                if sequence.result.source == event.source and sequence.result.status == "open":
                    self._ended.append((time.monotonic(), number))
        return True

    def poll(self) -> None:
        if self._ended and time.monotonic() - self._ended[0][0] > 2 * _LATE_SECONDS:
            self._count(time.monotonic() - _LATE_SECONDS)

    def _count(self, until: float) -> None:
        results, by_reader = self._pipeline.checker.results(), defaultdict[int, list[RawFinding]](list)
        for finding in results.findings.values():
            by_reader[finding.reader].append(finding)
        while self._ended and self._ended[0][0] <= until:
            number = self._ended.popleft()[1]
            result = results.requests[number]
            has_read = result.reads > 0 or (result.carried and self._read_earlier(number))
            judged = judge_request(result, by_reader.get(number, []), has_read)
            self.requests[judged.verdict] += 1
            for name in self.positions:
                self.positions[name] += count(getattr(judged, name))

    def _read_earlier(self, request: int) -> bool:
        sequence = self._pipeline.checker.state.sequences.get(request)
        return bool(sequence and any(holding.last_read.stop for holding in sequence.holdings.values()))

    def _of_this_checker(self) -> dict[str, int]:
        pools = self._pipeline.checker.state.results.pools.values()
        return {
            "taken": sum(pool.fingerprints for pool in pools),
            "skipped": sum(pool.fingerprints_skipped for pool in pools),
        }

    def fingerprints(self) -> dict[str, int]:
        return {name: self._fingerprints[name] + number for name, number in self._of_this_checker().items()}

    def before_rotation(self) -> None:
        self._count(time.monotonic())
        self._fingerprints.update(self._of_this_checker())

    def after_rotation(self) -> None:
        self._fingerprints.subtract(self._of_this_checker())

    def close(self) -> None:
        self._count(time.monotonic())
