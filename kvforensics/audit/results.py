"""An audit's results. `AuditResult.to_dict()` is `audit --json`; the terminal, Markdown and JUnit render the same."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import JsonFields, Summary
from kvforensics.audit import prompt_kv, scenarios, sheet, slot_reuse
from kvforensics.audit.cache_keys import judging, screening, trials
from kvforensics.audit.cache_keys.judging import CacheKeyRow
from kvforensics.audit.cache_keys.screening import FieldEffect
from kvforensics.audit.discovery import NOT_RECORDED, EndpointResult
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.reproducer import EngineSetup, ReproducerSummary
from kvforensics.audit.requests import DONE, REFUSED, TENANTS, TIMED_OUT, served_ids, tenant_of
from kvforensics.audit.session import AuditSession
from kvforensics.audit.sheet import SheetLine
from kvforensics.check.results import verdict
from kvforensics.text import counted

SCHEMA = 1
REACHED = "reached"
NOT_REACHED = "not reached"
SKIPPED = "skipped"
NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class ScenarioResult(JsonFields):
    name: str
    meaning: str
    status: str
    required: bool
    tries: int
    obstacle: str | None


@dataclass(frozen=True)
class LifeCycleCount(JsonFields):
    content: str
    sharing: str
    ending: str
    slots: int


@dataclass(frozen=True)
class SurfacedMarker(JsonFields):
    """An answer with another tenant's marker, which its prompt lacks. It is no part of the verdict."""

    request: str
    marker_of: str


@dataclass(kw_only=True)
class AuditResult(JsonFields):
    schema: int = SCHEMA
    verdict: str
    doubts: list[str]  # in addition to those of the capture itself
    interrupted: bool
    seed: int
    start_seconds: float
    seconds: float
    first_finding_seconds: float | None
    requests: dict[str, int]  # by outcome
    timed_out: list[str]
    forbidden: list[str]  # the calls that the server refused for want of a key
    surfaced: list[SurfacedMarker]
    setup: EngineSetup
    scenarios: list[ScenarioResult]
    life_cycles: list[LifeCycleCount]
    sheet: list[SheetLine]
    endpoints: list[EndpointResult]
    tiers: list[str]
    cache_keys: list[CacheKeyRow]
    fields: list[FieldEffect]
    reproducers: list[ReproducerSummary] = field(default_factory=list)
    analysis: Summary

    @property
    def traffic_doubts(self) -> list[str]:
        """The doubts other than required scenarios that did not occur."""
        return [doubt for doubt in self.doubts if doubt not in _unreached_doubts(self.scenarios)]

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in super().to_dict().items():
            fields |= value if name == "setup" else {name: value}
        fields["reproducer"] = next(iter(fields["reproducers"]), None)
        return fields


def _scenario_result(
    scenario: scenarios.Scenario, session: AuditSession, observed: Observations, limits: EngineLimits
) -> ScenarioResult:
    name = scenario.name
    obstacle = scenario.why_not(limits, session.options.required)
    required = name in session.options.required
    if name in session.options.skipped:
        status = SKIPPED
    elif obstacle:
        status = NOT_APPLICABLE
    else:
        status = REACHED if scenario.is_reached(observed, limits) else NOT_REACHED
        required |= scenario.required
        if status == NOT_REACHED and (scenario.needs_a_full_pool or name == "recycling"):
            obstacle = limits.small_pool_advice or None
    return ScenarioResult(name, scenario.meaning, status, required, session.tries[name], obstacle)


def _surfaced_markers(session: AuditSession) -> list[SurfacedMarker]:
    markers = {tenant: session.driver.prompts.marker(tenant) for tenant in TENANTS}
    return [
        SurfacedMarker(reply.request.id, tenant)
        for reply in session.driver.replies
        if isinstance(reply.prompt, str)
        for tenant, marker in markers.items()
        if tenant != tenant_of(reply.request.id) and marker in reply.text and marker not in reply.prompt
    ]


def _traffic_doubts(session: AuditSession, observed: Observations) -> list[str]:
    doubts = list(session.stops)
    if session.interrupted:
        doubts.append("the audit was interrupted")
    served = served_ids([reply for reply in observed.replies if not reply.request.is_exploratory])
    if unrecorded := [request_id for request_id in served if request_id not in observed.requests]:
        doubts.append(
            f"{counted(len(unrecorded), 'served request')} did not show in the capture "
            f"(first: {unrecorded[0]}); every server must be recorded, and a gateway must pass ids on"
        )
    if not served:
        doubts.append("no request was served")
    return doubts


def _endpoint_doubts(endpoints: list[EndpointResult]) -> list[str]:
    return [
        f"{endpoint.path} served a request that did not show in the capture, so it was not audited; "
        f"a gateway must pass ids on, or --skip {scenarios.ENDPOINTS}"
        for endpoint in endpoints
        if endpoint.status == NOT_RECORDED
    ]


def _replay_doubts(observed: Observations, rows: list[CacheKeyRow]) -> list[str]:
    """A replay that skipped a step of the reproducer does not show that the fault is gone."""
    refused = [reply.request.action for reply in observed.replies if reply.request.action and reply.outcome != DONE]
    on_time = [reply.request.late for reply in observed.replies if reply.request.late and not reply.was_late]
    by_bytes = {reply.request.tested_field for reply in observed.replies if reply.request.purpose == trials.COLD}
    # That an engine refuses a prompt may be the fix. That it lacks the adapter or the endpoint is none.
    unserved = [
        reply
        for reply in observed.replies
        if reply.outcome == REFUSED and not reply.request.action
        if reply.request.trial or reply.request.adapter or reply.request.media or reply.status in (404, 429)
    ]
    return [
        *(f"{reply.request.id} was refused (HTTP {reply.status} {reply.text})" for reply in unserved),
        *(f"the KV for {row.field} could not be compared" for row in rows if row.field in by_bytes and not row.tiers),
        *(f"the server did not {action}" for action in dict.fromkeys(refused)),
        *(f"no {kind} could be held back" for kind in dict.fromkeys(on_time)),
    ]


def _unreached_doubts(results: list[ScenarioResult]) -> list[str]:
    return [
        f"the required scenario {result.name} did not occur: {result.obstacle or 'allow more traffic, or --skip it'}"
        for result in results
        if result.required and result.status != REACHED
    ]


def _tiers(limits: EngineLimits) -> list[str]:
    is_present = True, limits.has_host_tier, limits.has_store, limits.has_transfers
    return list(itertools.compress(prompt_kv.TIERS, is_present))


def _measured_tiers(rows: list[CacheKeyRow]) -> list[str]:
    return [tier for tier in prompt_kv.TIERS if tier == prompt_kv.DEVICE or any(tier in row.tiers for row in rows)]


def _first_finding_seconds(session: AuditSession, summary: Summary) -> float | None:
    return round(session.first_finding_seconds or session.traffic_seconds, 1) if summary.findings else None


def evaluate(
    session: AuditSession, analysis: Analysis, limits: EngineLimits | None, endpoints: list[EndpointResult]
) -> AuditResult:
    """Without limits, as after a replay, no scenario was aimed at and there is no isolation sheet."""
    replies = session.driver.replies
    observed = Observations(analysis, replies)
    analysis = judging.with_findings_by_bytes(observed)
    summary = analysis.summary
    setup = session.setup(analysis)
    cache_keys = judging.table(observed, analysis)
    scenario_results = []
    cycles = []
    if limits:
        scenario_results = [_scenario_result(scenario, session, observed, limits) for scenario in scenarios.ALL]
        cycles = [
            LifeCycleCount(*cycle, observed.cycles[cycle])
            for cycle in slot_reuse.possible_life_cycles(limits.has_transfers)
        ]
    doubts = _traffic_doubts(session, observed) + _unreached_doubts(scenario_results)
    if scenarios.ENDPOINTS not in session.options.skipped:
        doubts += _endpoint_doubts(endpoints)
    if _unreached_doubts(scenario_results) and (failed := [each for each in replies if each.may_succeed_later]):
        doubts.append(f"{counted(len(failed), 'request')} failed, the first with HTTP {failed[0].status}")
    if not limits:
        doubts += _replay_doubts(observed, cache_keys)
    all_observed = not doubts and summary.coverage.is_complete
    return AuditResult(
        verdict=verdict({finding.kind for finding in summary.findings}, all_observed),
        doubts=doubts,
        interrupted=session.interrupted,
        seed=session.options.seed,
        start_seconds=round(session.start_seconds, 1),
        seconds=round(session.traffic_seconds, 1),
        first_finding_seconds=_first_finding_seconds(session, summary),
        requests=dict(Counter(reply.outcome for reply in replies)),
        timed_out=[reply.request.id for reply in replies if reply.outcome == TIMED_OUT],
        forbidden=sorted(
            {each.request.action for each in replies if each.request.action and each.status in (401, 403)}
        ),
        surfaced=_surfaced_markers(session),
        setup=setup,
        scenarios=scenario_results,
        life_cycles=cycles,
        sheet=sheet.measure(observed, limits, setup) if limits else [],
        endpoints=endpoints,
        tiers=_tiers(limits) if limits else _measured_tiers(cache_keys),
        cache_keys=cache_keys,
        fields=screening.effects(observed, limits) if limits else [],
        analysis=summary,
    )
