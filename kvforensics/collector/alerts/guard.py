"""Reports and counts what the guards did, and says of each finding under a guard whether it was contained."""

import time
from collections import Counter
from dataclasses import asdict, dataclass
from typing import NamedTuple

from cachetools import LRUCache

from kvforensics.check.described import party
from kvforensics.check.results import RawFinding
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.guard.rank import GuardedRank, Suspect
from kvforensics.collector.guard.server import GuardServer
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.events import guard
from kvforensics.events.guard import Hello, Report
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.settings import GUARD_POLICIES, STRICT

_MAX_REQUESTS = 1 << 14
_MAX_ANSWER_SECONDS = 5.0  # for which a finding's alert waits. A guard usually answers within the step
_OUTPUT = int(Kind.OUTPUT)  # looking up an enum's member is slow


@dataclass(frozen=True)
class GuardStatus:
    guards: dict[str, int]  # by policy
    is_missing: bool
    stopped_requests: dict[str, int]  # by reason
    unchecked_tokens: dict[str, int]  # by reason
    findings: dict[str, int]  # contained, and delivered
    delivered_requests: int


class _Request(NamedTuple):
    """The same for all ranks."""

    guard: int
    request_id: str
    arrived_after: int


class _WaitingFinding(NamedTuple):
    record: Record
    rank: GuardedRank
    suspect: Suspect
    deadline: float


class GuardReporter(PipelineObserver):
    def __init__(self, pipeline: EventPipeline, alerts: AlertWriter) -> None:
        self.server: GuardServer | None = None
        self._pipeline = pipeline
        self._alerts = alerts
        # They start at 0, so that a Prometheus rule on `increase` sees the first.
        self._stopped = Counter(dict.fromkeys(guard.REASONS, 0))
        self._unchecked = Counter(
            dict.fromkeys((guard.UNVERIFIED, guard.GAP, guard.COLLECTOR_LATE, guard.COLLECTOR_GONE), 0)
        )
        self._findings = {"contained": 0, "delivered": 0}
        self._delivered_count = 0
        self._is_missing = False
        self._waiting: list[_WaitingFinding] = []
        self._delivered: LRUCache[_Request, bool] = LRUCache(_MAX_REQUESTS)
        # Another rank, or a later fingerprint, may yet show that the request went wrong earlier.
        self._called_contained: LRUCache[_Request, list[Record]] = LRUCache(_MAX_REQUESTS)

    @property
    def connected(self) -> list[Hello]:
        return self.server.connected if self.server else []

    def status(self) -> GuardStatus:
        strict = [hello.strict for hello in self.connected]
        return GuardStatus(
            guards={policy: strict.count(policy == STRICT) for policy in GUARD_POLICIES},
            is_missing=self._is_missing,
            stopped_requests=dict(self._stopped),
            unchecked_tokens=dict(self._unchecked),
            findings=dict(self._findings),
            delivered_requests=self._delivered_count,
        )

    def report_finding(self, finding: RawFinding, record: Record) -> None:
        """Under a guard, the alert waits for the guard's answer."""
        results = self._pipeline.state.results
        source = results.pools[finding.pool].source
        if not results.sources.get(source, {}).get("guard"):
            self._alerts.finding(record)
        elif self.server and (rank := self.server.ranks.get(source)) and (suspect := rank.suspects.get(finding.reader)):
            self._waiting.append(_WaitingFinding(record, rank, suspect, time.monotonic() + _MAX_ANSWER_SECONDS))
        else:
            self._write_finding(record, contained=False)

    def _write_finding(self, record: Record, contained: bool) -> None:
        self._findings["contained" if contained else "delivered"] += 1
        self._alerts.finding({"contained": contained, **record})

    def _settle(self, waiting: _WaitingFinding) -> None:
        answer = waiting.suspect.answer
        request = answer and _Request(waiting.rank.guard, answer.request_id, answer.arrived_after)
        contained = request is not None and waiting.suspect.is_contained and request not in self._delivered
        if request and contained:
            self._called_contained.setdefault(request, []).append(waiting.record)
        self._write_finding(waiting.record, contained)

    def poll(self) -> None:
        earlier = self._waiting
        self._waiting = []
        for waiting in earlier:
            if waiting.suspect.answer or time.monotonic() > waiting.deadline or not self.connected:
                self._settle(waiting)
            else:
                self._waiting.append(waiting)

    def on_report(self, number: int, report: Report, suspect: Suspect | None, stored: Event) -> None:
        if report.outcome == guard.UNCHECKED:
            self._unchecked[report.reason] += report.stop - report.start
            self._alerts.warn("unchecked", f"the guard let output through unchecked ({report.reason})")
            return
        request = {"request": report.request_id, "tenant": None}
        if stored.request:
            request = asdict(party(self._pipeline.state.results, stored.request))
        is_proved = suspect is not None and suspect.is_proved
        contained = stored.info["contained"] if is_proved else None
        record = {"reason": report.reason, "request": request, "contained": contained, "tokens_sent": report.start}
        if not report.is_repeat:
            self._stopped[report.reason] += 1
            self._alerts.guard({"kind": "stopped", **record})
        if contained is False:
            self._report_delivery(_Request(number, report.request_id, report.arrived_after), record)

    def _report_delivery(self, request: _Request, record: Record) -> None:
        if request in self._delivered:
            return
        self._delivered[request] = True
        self._delivered_count += 1
        self._alerts.guard({"kind": "delivered", **record})
        for finding in self._called_contained.pop(request, ()):
            self._write_finding(finding, contained=False)

    def after_check(self, event: Event) -> None:
        if event.kind == _OUTPUT and event.info["reason"] == guard.UNGUARDED:
            self._is_missing = True
            self._alerts.warn("unguarded", f"an engine is not guarded: {event.info['why']}")

    def close(self) -> None:
        for waiting in self._waiting:
            self._settle(waiting)
        self._waiting = []
