"""From an audit's failure to a reproducer, confirmed on a newly started engine where that is possible."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis.views.wording import finding_title
from kvforensics.audit import reproducer, shrinking
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.reproducer import EngineSetup, ReproducerSummary
from kvforensics.audit.requests import Traffic, all_requests
from kvforensics.audit.session import AuditSession, open_session
from kvforensics.audit.shrinking import Failure
from kvforensics.errors import BadInput, warn
from kvforensics.text import counted


class Candidates(NamedTuple):
    """The traffic that may serve as a reproducer."""

    original: Failure
    smallest: Failure  # with the least traffic that failed on the audited engine
    whole: Traffic  # all that was sent up to the original failure
    shrunk: Traffic | None
    with_fillers: Traffic | None


def find_candidates(session: AuditSession, limits: EngineLimits) -> Candidates | None:
    """Call it while the audited engine still runs. None if no request of the audit had a wrong read."""
    failure = shrinking.find_failure(session.captures.snapshot(), session.driver.rounds)
    if not failure:
        return None
    warn(f"found a {finding_title(failure.finding)}; looking for the few requests that it needs")
    last = max(n for n, replies in enumerate(failure.rounds) for reply in replies if reply.request.id == failure.reader)
    failure = failure._replace(rounds=failure.rounds[: last + 1])
    whole = [[reply.request for reply in replies] for replies in failure.rounds]
    shrinker = shrinking.Shrinker(session, failure)
    shrunk = shrinker.shrink(whole)
    with_fillers = shrinking.with_fillers(shrunk, failure, limits, session.ids) if shrunk else None
    return Candidates(failure, shrinker.latest_failure, whole, shrunk, with_fillers)


def _try_on_new_engine(
    audited: AuditSession, traffic: Traffic, mechanism: str, setup: EngineSetup, folder: Path
) -> Failure | None:
    warn(f"trying {counted(len(all_requests(traffic)), 'request')} on a new engine")
    folder.mkdir(mode=0o700)
    with open_session(replace(audited.options, model=audited.driver.deployment.model), folder) as session:
        session.driver.prompts = audited.driver.prompts
        session.choose_dialect(setup.engines[0].engine)
        session.replay(traffic)
    analysis = session.captures.finalize(folder / "capture")
    return shrinking.find_failure(analysis, session.driver.rounds, mechanism)


def _save_if_confirmed(
    audited: AuditSession, candidates: Candidates, setup: EngineSetup, folder: Path
) -> ReproducerSummary | None:
    """If the audit saw a leak, traffic that only reads blank slots is second best. The whole traffic comes last."""
    original = candidates.original
    small = [candidates.shrunk, candidates.with_fillers]
    if original.finding.cause == "unfilled-page":
        small.reverse()
    attempt = folder.with_name("attempt")
    saved = None
    for traffic in filter(None, [*small, candidates.whole]):
        if saved and traffic is candidates.whole:
            break
        try:
            again = _try_on_new_engine(audited, traffic, original.mechanism, setup, attempt)
            if again and (again.leaks or not saved):
                shutil.rmtree(folder, ignore_errors=True)
                attempt.rename(folder)
                saved = reproducer.save(folder, again.rounds, again.finding, reproducer.RESTARTED, setup)
        except BadInput as error:
            warn(f"the engine did not start again: {error}")
            break
        finally:
            shutil.rmtree(attempt, ignore_errors=True)
        if again and (again.leaks or not original.leaks):
            break
    return saved


def save_reproducer(audited: AuditSession, candidates: Candidates, setup: EngineSetup) -> ReproducerSummary:
    options = audited.options
    folder = options.output / "reproducer"
    if options.command and options.shrink_seconds and (saved := _save_if_confirmed(audited, candidates, setup, folder)):
        return saved
    folder.mkdir(mode=0o700)
    confirmed = reproducer.WARM if candidates.shrunk else reproducer.ONCE
    return reproducer.save(folder, candidates.smallest.rounds, candidates.smallest.finding, confirmed, setup)
