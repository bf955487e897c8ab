"""Reducing the traffic before a failure to the few requests that cause it. Each try has new ids and new text."""

import contextlib
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.results import Finding
from kvforensics.audit.cache_keys import judging, trials
from kvforensics.audit.driver import ServerStopped
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations, match_requests
from kvforensics.audit.requests import (
    TENANTS,
    AuditReply,
    AuditRequest,
    IdGenerator,
    PromptPiece,
    Traffic,
    all_requests,
    audit_id_in,
    served_ids,
    tenant_of,
)
from kvforensics.audit.session import AuditSession
from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.errors import warn
from kvforensics.text import counted

_RECENT_ROUNDS = (1, 3, 8)
_RECORDING_WAIT_SECONDS = 4.0
_MAX_FILLERS = 16
_DEFAULTS: dict[str, Any] = {"follows": None, "joins_after_chunks": None, "salt": None, "samples": 1, "adapter": None}
_DEFAULTS |= {"late": None, "prompts": 1}
_SHORT_ANSWER = 4


class Fault(NamedTuple):
    """Two failures with the same fault need only one reproducer."""

    mechanism: str
    field: str  # that a cache-key trial tested, if one found it


class Failure(NamedTuple):
    fault: Fault
    finding: Finding
    reader: AuditRequest
    writer: str | None  # the id that we sent
    rounds: list[list[AuditReply]]  # the traffic in which it occurred

    @property
    def leaks(self) -> bool:
        return self.finding.kind == FOREIGN


def most_severe(findings: list[Finding]) -> Finding:
    """A read of another tenant's KV says more than a read of the engine's warm-up, or of the same tenant's KV."""

    def crosses_tenants(finding: Finding) -> bool:
        reader = audit_id_in(finding.reader.request)
        writer = finding.writer and audit_id_in(finding.writer.request)
        return bool(finding.kind == FOREIGN and reader and writer and tenant_of(reader) != tenant_of(writer))

    return mechanisms.primary_finding(list(filter(crosses_tenants, findings)) or findings)


def find_failures(analysis: Analysis, rounds: list[list[AuditReply]], only: Fault | None = None) -> list[Failure]:
    """The worst wrong read by one of these requests, for each fault. A tainted read only follows from another."""
    replies = list(itertools.chain(*rounds))
    requests = {reply.request.id: reply.request for reply in replies}
    ids = match_requests(analysis, replies)
    sent = {number: requests[sent_id] for number, sent_id in ids.items()}
    if any(reply.request.purpose == trials.COLD for reply in replies):
        analysis = judging.with_findings_by_bytes(Observations(analysis, replies))
    by_fault: dict[Fault, list[Finding]] = defaultdict(list)
    for group in mechanisms.group_by_mechanism(analysis.summary.findings):
        for finding in group.findings:
            if finding.reader_number in ids and finding.kind != TAINTED:
                reader = sent[finding.reader_number]
                if reader.trial and judging.is_by_cache_key(finding, sent):
                    by_fault[Fault(judging.CAUSE, reader.tested_field.partition(":")[0])].append(finding)
                else:
                    by_fault[Fault(group.mechanism, "")].append(finding)
    failures = []
    for fault, findings in by_fault.items():
        # Other traffic may meet the same fault as a trial, which shows it more plainly.
        is_repeat = not fault.field and findings[0].cause == judging.CAUSE and any(other.field for other in by_fault)
        if fault == only or not (only or is_repeat):
            worst = most_severe(findings)
            reader = sent[worst.reader_number]
            failures.append(Failure(fault, worst, reader, ids.get(worst.writer_number or 0), rounds))
    return failures


def _its_trial(traffic: Traffic, reader: AuditRequest) -> list[AuditRequest]:
    """The requests of the reader's trial, with the evictions and resets between them."""
    requests = all_requests(traffic)
    places = [index for index, request in enumerate(requests) if request.trial == reader.trial]
    return [
        request
        for request in requests[places[0] : places[-1] + 1]
        if request.trial == reader.trial
        or (not request.trial and (request.action or request.purpose == trials.EVICTION))
    ]


def _keep_only(traffic: Traffic, kept: list[AuditRequest]) -> Traffic:
    identities = set(map(id, kept))
    rounds = [[request for request in requests if id(request) in identities] for requests in traffic]
    return list(filter(None, rounds))


class Shrinker:
    def __init__(self, session: AuditSession, failure: Failure, seconds: float) -> None:
        self._session = session
        self._original = failure
        self._deadline = time.monotonic() + seconds
        self._smallest: Traffic = []
        self.latest_failure = failure

    def shrink(self, traffic: Traffic) -> Traffic | None:
        """None if no part of the traffic caused the failure again."""
        # A warm engine holds somebody's KV anyway, but one that has just started needs the writer.
        reader = self._original.reader
        party_ids = reader.id, self._original.writer
        parties = [request for request in all_requests(traffic) if request.id in party_ids]
        if not self._original.finding.witness:  # found by comparison, which needs its controls
            parties = _its_trial(traffic, reader)
        starts = [_keep_only(traffic, parties)]
        if self._original.fault.field and self._original.finding.witness:
            starts.append(_keep_only(traffic, _its_trial(traffic, reader)))
        for count in _RECENT_ROUNDS:
            start = _keep_only(traffic, parties + all_requests(traffic[-count:]))
            if start not in starts:
                starts.append(start)
        with contextlib.suppress(ServerStopped, TimeoutError):
            if any(map(self._fails, starts * 2)):  # twice, as a race may not occur
                self._drop_requests(parties)
                self._simplify_requests()
        return self._smallest or None

    def _fails(self, traffic: Traffic) -> bool:
        """Send it, and keep it as the smallest if it fails in the same way."""
        rounds = []
        for requests in self._session.ids.fresh_copy(traffic):
            seconds_left = self._deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError
            rounds.append(self._session.driver.send(requests, seconds_left))
        served = served_ids(list(itertools.chain(*rounds)))
        analysis = self._session.captures.wait_until_recorded(served, _RECORDING_WAIT_SECONDS)
        failures = find_failures(analysis, rounds, self._original.fault)
        if not failures:
            return False
        size = len(all_requests(traffic))
        if size != len(all_requests(self._smallest)):
            warn(f"it fails again with {counted(size, 'request')}")
        self._smallest = traffic
        [self.latest_failure] = failures
        return True

    def _drop_requests(self, parties: list[AuditRequest]) -> None:
        """Try without each half of the other requests, then without each quarter, and so on."""
        others = [request for request in all_requests(self._smallest) if request not in parties]
        size = len(others)
        while size > 1:
            size = (size + 1) // 2
            start = 0
            while start < len(others):
                rest = others[:start] + others[start + size :]
                if rest and self._fails(_keep_only(self._smallest, parties + rest)):
                    others = rest
                else:
                    start += size

    def _simplify_requests(self) -> None:
        for row, requests in enumerate(self._smallest):
            for column, request in enumerate(requests):
                for changes in _simplifications(request):
                    traffic = list(map(list, self._smallest))
                    traffic[row][column] = replace(traffic[row][column], **changes)
                    self._fails(traffic)


def _simplifications(request: AuditRequest) -> Iterator[dict[str, Any]]:
    if request.trial or request.action:  # they have nothing to spare
        return
    for name, default in _DEFAULTS.items():
        if getattr(request, name) != default:
            yield {name: default}
    if request.aborts or request.max_tokens > _SHORT_ANSWER:
        yield {
            "abort_after_seconds": None,
            "abort_after_chunks": None,
            "abort_when_late": False,
            "max_tokens": _SHORT_ANSWER,
        }


def with_fillers(traffic: Traffic, failure: Failure, limits: EngineLimits, ids: IdGenerator) -> Traffic | None:
    """A new engine first hands out unused slots. Long prompts use those up, and can take the writer's place."""
    requests = all_requests(traffic)
    seed_uses = Counter(piece.seed for request in requests for piece in request.pieces)

    def is_replaceable(request: AuditRequest) -> bool:
        shares_prefix = any(seed_uses[piece.seed] > 1 for piece in request.pieces)
        return (
            request.id == failure.writer and request.id != failure.reader.id and not (request.aborts or shares_prefix)
        )

    needed = [request for request in requests if not is_replaceable(request)]
    length = limits.max_length - 2
    to_fill = limits.pool_sizes[-1] + 2 * limits.page_sizes[-1] + 8 - sum(request.length for request in needed)
    count = max(1, math.ceil(to_fill / length))
    if count > _MAX_FILLERS:
        return None
    tenant = next(tenant for tenant in TENANTS if tenant != tenant_of(failure.reader.id))
    pieces = [PromptPiece(ids.prompt_seed(), length, tenant) for _ in range(count)]
    return [[AuditRequest(ids.request_id(tenant), 2, (piece,))] for piece in pieces] + _keep_only(traffic, needed)
