"""For one request: whether it read wrong KV, and whether another request read its own."""

from dataclasses import dataclass

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding, GuardedOutput, JsonFields, Request
from kvforensics.analysis.tenants.exposure import exposures_of
from kvforensics.check.results import FOREIGN
from kvforensics.text import similar

READ_ANOTHER = "read-another"
READ_WRONG = "read-wrong"
WAS_READ = "was-read"
UNVERIFIED = "unverified"
NOT_RECORDED = "not-recorded"
CLEAN = "clean"


@dataclass(frozen=True)
class RequestOutcome(JsonFields):
    """Its `to_dict()` is what `explain --json` prints."""

    id: str  # as it was asked for
    outcomes: list[str]  # all that hold, the most serious first
    requests: list[Request]  # of all attempts, samples and sides of a transfer
    not_recorded: list[str]  # ids of attempts that the capture does not have
    doubts: list[str]  # why it cannot be ruled out that its KV was read
    uncompared: bool  # text was read under another key, so it is not known whether this request had sent it too
    stored: bool  # its KV may be in a store, which servers outside this capture could have read
    observed: list[list[float]]  # the spans of time for which no doubt is left
    findings: list[Finding]  # in which it read, or its text was read
    contained: list[str]  # those of `outcomes` whose findings the guard all contained
    outputs: list[GuardedOutput]  # what the guard did with its output
    similar_ids: list[str]  # those that may have been meant, if the capture has no request with this one
    only_in_log: bool  # the gateway's log has it, and the capture does not


def explain(analysis: Analysis, request: str | int) -> RequestOutcome:
    """`request` is a number, the engine's id, or the gateway's id, which can stand for several attempts."""
    index = analysis.index
    request_id = request if isinstance(request, str) else index.requests[index.resolve(request)].request
    attempt_ids = _attempts(analysis, request_id)
    attempts = {attempt_id: index.named(attempt_id) for attempt_id in attempt_ids or [request_id]}
    own = {member.number: member for members in attempts.values() for member in members}
    not_recorded = [attempt_id for attempt_id, members in attempts.items() if not members]

    findings = analysis.summary.findings
    own_reads = [finding for finding in findings if finding.reader_number in own]
    exposing_ids = {exposure.finding for exposure in exposures_of(analysis, own) if exposure.discloses(own)}
    by_outcome = {
        READ_ANOTHER: [finding for finding in own_reads if finding.kind == FOREIGN],
        READ_WRONG: [finding for finding in own_reads if finding.kind != FOREIGN],
        WAS_READ: [finding for finding in findings if finding.id in exposing_ids],
    }
    contained = [outcome for outcome, found in by_outcome.items() if found and all(each.contained for each in found)]
    is_exposed = bool(exposing_ids) and WAS_READ not in contained
    guard = analysis.summary.guard
    outputs = [*guard.unchecked, *guard.stopped] if guard else []
    clearance = analysis.clearing.of_requests(list(own.values()))
    doubts = clearance.doubts if own and not is_exposed else []
    has_unverified_reads = any(member.unverified or member.verdict == "inconclusive" for member in own.values())
    holds = {
        **{outcome: bool(found) for outcome, found in by_outcome.items()},
        UNVERIFIED: bool(doubts) or has_unverified_reads,
        NOT_RECORDED: bool(not_recorded),
    }
    in_log = bool(attempt_ids) or bool(analysis.attribution and analysis.attribution.has_id(request_id))
    return RequestOutcome(
        id=request_id,
        outcomes=[outcome for outcome in holds if holds[outcome]] or [CLEAN],
        requests=list(own.values()),
        not_recorded=not_recorded,
        doubts=doubts,
        uncompared=clearance.uncompared,
        stored=clearance.stored,
        observed=[] if clearance.doubts else [list(span) for span in clearance.spans],
        findings=[finding for finding in findings if finding.reader_number in own or finding.id in exposing_ids],
        contained=contained,
        outputs=[each for each in outputs if (each.number in own if each.number else each.request in attempts)],
        similar_ids=[] if own or in_log else _similar_ids(analysis, request_id),
        only_in_log=in_log and not own,
    )


def _attempts(analysis: Analysis, request_id: str) -> list[str]:
    """The engine's ids, if this is one of the gateway's."""
    if analysis.attribution is None:
        return []
    attempts = analysis.attribution.attempts(request_id)
    return attempts or (
        [] if analysis.index.named(request_id) else analysis.attribution.attempts_by_other_id(request_id)
    )


def _similar_ids(analysis: Analysis, typed: str) -> list[str]:
    of_gateway = analysis.attribution.gateway_ids if analysis.attribution else ()
    return similar(typed, [*(request.request for request in analysis.requests), *of_gateway])
