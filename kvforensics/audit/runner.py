"""An audit from start to end: explore, shrink what fails, confirm it on a new engine, and evaluate."""

import contextlib
import time

from kvforensics.analysis.core import Analysis
from kvforensics.audit import actions, discovery, reproduction, scenarios, shrinking
from kvforensics.audit.cache_keys.screening import FieldScreen
from kvforensics.audit.discovery import EndpointResult
from kvforensics.audit.driver import ServerStopped
from kvforensics.audit.exploration import Explorer, ScenarioChooser
from kvforensics.audit.limits import SMALL_POOL, EngineLimits
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.reproducer import Reproducer
from kvforensics.audit.requests import SERVED, all_requests
from kvforensics.audit.results import AuditResult, evaluate
from kvforensics.audit.session import AuditSession, NotRecorded, open_session
from kvforensics.audit.traffic import TrafficGenerator
from kvforensics.errors import BadInput, warn
from kvforensics.text import counted

_SHARE_FOR_ONE_SCENARIO = 0.4  # of the traffic's time


def audit(options: AuditOptions) -> tuple[AuditResult, Analysis]:
    limits = None
    endpoints = []
    candidates = []
    with (
        open_session(options, options.output) as session,
        session.until_interrupted(),
        contextlib.suppress(NotRecorded, ServerStopped),
    ):
        limits = session.calibrate()
        found = discovery.discover(session)
        endpoints = found.endpoints
        limits = _with_token_budget(session, limits._replace(api=found.api))
        _send_scenarios(session, limits)
        session.wait_until_recorded()  # or the last requests' findings would be missed
        candidates = reproduction.find_candidates(session, limits)
    result, analysis = _conclude(session, limits, endpoints)
    for each in candidates:
        # Only a failure that the closed capture shows too gets a reproducer.
        if shrinking.find_failures(analysis, session.driver.rounds, each.original.fault):
            number = len(result.reproducers) + 1
            result.reproducers.append(reproduction.save_reproducer(session, each, result.setup, number))
    result.interrupted = session.interrupted
    return result, analysis


def replay(reproducer: Reproducer, options: AuditOptions) -> tuple[AuditResult, Analysis]:
    for request in all_requests(reproducer.traffic):
        if not options.command and (request.late or request.action not in (None, *actions.FOR_ANY_CLIENT)):
            what = request.action or f"make a {request.late} late"
            raise BadInput(f"this reproducer must {what}, so it needs an engine of its own; give its command after --")
    with open_session(options, options.output) as session:
        session.choose_dialect(reproducer.engine)
        warn(f"replaying {counted(len(all_requests(reproducer.traffic)), 'request')}")
        session.replay(reproducer.traffic)
    return _conclude(session, None, [])


def _with_token_budget(session: AuditSession, limits: EngineLimits) -> EngineLimits:
    """For a large pool, the engine's pace of prefill decides whether there is time to fill it."""
    largest = limits.pool_sizes[-1]
    if largest <= SMALL_POOL:
        return limits
    generator = TrafficGenerator(limits._replace(token_budget=SMALL_POOL), session.ids, session.options.seed)
    began = time.monotonic()
    replies = [reply for requests in generator.recycling() for reply in session.driver.send(requests, min_timeout=60)]
    pace = sum(reply.request.length for reply in replies if reply.outcome == SERVED) / (time.monotonic() - began)
    limits = limits._replace(token_budget=int(pace * session.options.seconds * _SHARE_FOR_ONE_SCENARIO))
    if pace and limits.token_budget < largest:
        seconds = largest / pace / _SHARE_FOR_ONE_SCENARIO
        warn(
            f"at {pace:,.0f} tokens a second, a pool of {largest:,} slots may not be recycled in time; "
            f"give --seconds {seconds * 1.2:.0f}, or {limits.small_pool_advice}"
        )
    return limits


def _send_scenarios(session: AuditSession, limits: EngineLimits) -> None:
    options = session.options
    possible = [scenario for scenario in scenarios.ALL if scenario.will_run(limits, options.required, options.skipped)]
    if not possible:
        raise BadInput("no scenario is left that this engine can run; --skip fewer")
    pools = " and ".join(f"{size:,}" for size in limits.pool_sizes)
    pages = " and ".join(f"{size:,}" for size in limits.page_sizes)
    context = f"a context of {limits.context_length:,}" if limits.context_length else "no stated context"
    warn(f"pools of {pools} slots in pages of {pages}, and {context}; sending traffic with seed {options.seed}")
    generator = TrafficGenerator(limits, session.ids, options.seed)
    screen = FieldScreen(generator, session.driver, lambda: session.observe(wait=True))
    explorer = Explorer(session, ScenarioChooser(possible, generator, screen))
    try:
        explorer.run()
    finally:
        session.traffic_seconds = explorer.seconds


def _conclude(
    session: AuditSession, limits: EngineLimits | None, endpoints: list[EndpointResult]
) -> tuple[AuditResult, Analysis]:
    warn("checking the capture")
    analysis = session.captures.finalize(session.options.output / "capture")
    return evaluate(session, analysis, limits, endpoints), analysis
