"""An audit from start to end: explore, shrink what fails, confirm it on a new engine, and evaluate."""

import contextlib
import time

from kvforensics.analysis.core import Analysis
from kvforensics.audit import reproduction, scenarios, shrinking
from kvforensics.audit.exploration import ScenarioChooser, explore
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.reproducer import Reproducer
from kvforensics.audit.requests import all_requests
from kvforensics.audit.results import AuditResult, evaluate
from kvforensics.audit.session import AuditSession, NotRecorded, open_session
from kvforensics.errors import BadInput, warn
from kvforensics.text import counted


def audit(options: AuditOptions) -> tuple[AuditResult, Analysis]:
    limits = None
    candidates = None
    with open_session(options, options.output) as session, contextlib.suppress(NotRecorded):
        limits = session.calibrate()
        _send_scenarios(session, limits)
        session.wait_until_recorded()  # or the last requests' findings would be missed
        candidates = reproduction.find_candidates(session, limits)
    result, analysis = _conclude(session, limits)
    # Only a failure that the closed capture shows too gets a reproducer.
    if candidates and shrinking.find_failure(analysis, session.driver.rounds, candidates.original.mechanism):
        result.reproducer = reproduction.save_reproducer(session, candidates, result.setup)
    return result, analysis


def replay(reproducer: Reproducer, options: AuditOptions) -> tuple[AuditResult, Analysis]:
    with open_session(options, options.output) as session:
        session.choose_dialect(reproducer.engine)
        warn(f"replaying {counted(len(all_requests(reproducer.traffic)), 'request')}")
        session.replay(reproducer.traffic)
    return _conclude(session, None)


def _send_scenarios(session: AuditSession, limits: EngineLimits) -> None:
    options = session.options
    wanted = [scenario for scenario in scenarios.ALL if scenario.name not in options.skipped]
    possible = [scenario for scenario in wanted if not scenario.obstacle(limits)]
    if not possible:
        raise BadInput("no scenario is left that this engine can run; --skip fewer")
    pools = " and ".join(f"{size:,}" for size in limits.pool_sizes)
    pages = " and ".join(f"{size:,}" for size in limits.page_sizes)
    context = f"a context of {limits.context_length:,}" if limits.context_length else "no stated context"
    warn(f"pools of {pools} slots in pages of {pages}, and {context}; sending traffic with seed {options.seed}")
    began = time.monotonic()
    explore(session, ScenarioChooser(possible, limits, session.ids, options.seed))
    session.traffic_seconds = time.monotonic() - began


def _conclude(session: AuditSession, limits: EngineLimits | None) -> tuple[AuditResult, Analysis]:
    warn("checking the capture")
    analysis = session.captures.finalize(session.options.output / "capture")
    return evaluate(session, analysis, limits), analysis
