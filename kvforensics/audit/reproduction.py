"""From an audit's failure to a reproducer, confirmed on a newly started engine where that is possible."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis.views.wording import finding_title
from kvforensics.audit import reproducer, shrinking
from kvforensics.audit.api import endpoints
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.reproducer import EngineSetup, ReproducerSummary
from kvforensics.audit.requests import AuditReply, Traffic, all_requests
from kvforensics.audit.session import AuditSession, open_session
from kvforensics.audit.shrinking import Failure, Fault
from kvforensics.errors import BadInput, warn
from kvforensics.text import counted, printable

_MAX_REPRODUCERS = 4


class Candidates(NamedTuple):
    """The traffic that may serve as a reproducer."""

    original: Failure
    smallest: Failure  # with the least traffic that failed on the audited engine
    whole: Traffic  # all that was sent up to the original failure
    shrunk: Traffic | None
    with_fillers: Traffic | None


def find_candidates(session: AuditSession, limits: EngineLimits) -> list[Candidates]:
    """Call it while the audited engine still runs. There is one for each fault, from the worst."""
    failures = shrinking.find_failures(session.captures.snapshot(), session.driver.rounds)
    # One fault in an allocator soon brings others about, but faults of the cache key are independent.
    failures = [*failures[:1], *(failure for failure in failures[1:] if failure.fault.field)][:_MAX_REPRODUCERS]
    seconds = session.options.shrink_seconds / max(1, len(failures))
    return [_shrink(session, limits, failure, seconds) for failure in failures]


def _shrink(session: AuditSession, limits: EngineLimits, failure: Failure, seconds: float) -> Candidates:
    through = f" through {failure.fault.field}" if failure.fault.field else ""
    warn(printable(f"found a {finding_title(failure.finding)}{through}; looking for the few requests that it needs"))
    reader = failure.reader
    last = max(
        number
        for number, replies in enumerate(failure.rounds)
        for reply in replies
        if reply.request.id == reader.id or (reader.trial and reply.request.trial == reader.trial)
    )
    failure = failure._replace(rounds=failure.rounds[: last + 1])
    whole = [[reply.request for reply in replies] for replies in failure.rounds]
    shrinker = shrinking.Shrinker(session, failure, seconds)
    shrunk = shrinker.shrink(whole)
    needs_old_kv = shrunk and not failure.fault.field
    with_fillers = shrinking.with_fillers(shrunk, failure, limits, session.ids) if shrunk and needs_old_kv else None
    return Candidates(failure, shrinker.latest_failure, whole, shrunk, with_fillers)


def _try_on_new_engine(
    audited: AuditSession, traffic: Traffic, fault: Fault, setup: EngineSetup, folder: Path
) -> Failure | None:
    warn(f"trying {counted(len(all_requests(traffic)), 'request')} on a new engine")
    folder.mkdir(mode=0o700)
    with open_session(replace(audited.options, model=audited.driver.deployment.model), folder) as session:
        session.driver.prompts = audited.driver.prompts
        session.driver.deployment.default_endpoint = audited.driver.deployment.default_endpoint
        session.choose_dialect(setup.engines[0].engine)
        session.replay(traffic)
    analysis = session.captures.finalize(folder / "capture")
    return next(iter(shrinking.find_failures(analysis, session.driver.rounds, fault)), None)


def _save(
    audited: AuditSession, folder: Path, failure: Failure, confirmed: str, setup: EngineSetup
) -> ReproducerSummary:
    def with_endpoint(reply: AuditReply) -> AuditReply:
        endpoint = audited.driver.deployment.endpoint_of(reply.request)
        is_default = endpoint is endpoints.COMPLETIONS or reply.request.action
        return reply._replace(request=replace(reply.request, endpoint=None if is_default else endpoint.name))

    rounds = [list(map(with_endpoint, replies)) for replies in failure.rounds]
    field = failure.reader.tested_field if failure.fault.field else None
    return reproducer.save(folder, rounds, failure.finding, confirmed, setup, field)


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
        if audited.interrupted or (saved and traffic is candidates.whole):
            break
        again = None
        try:
            with audited.until_interrupted():
                again = _try_on_new_engine(audited, traffic, original.fault, setup, attempt)
            if again and (again.leaks or not saved):
                shutil.rmtree(folder, ignore_errors=True)
                attempt.rename(folder)
                saved = _save(audited, folder, again, reproducer.RESTARTED, setup)
        except BadInput as error:
            warn(f"the engine did not start again: {error}")
            break
        finally:
            shutil.rmtree(attempt, ignore_errors=True)
        if again and (again.leaks or not original.leaks):
            break
    return saved


def save_reproducer(
    audited: AuditSession, candidates: Candidates, setup: EngineSetup, number: int
) -> ReproducerSummary:
    options = audited.options
    folder = options.output / ("reproducer" if number == 1 else f"reproducer-{number}")
    if options.command and options.shrink_seconds and (saved := _save_if_confirmed(audited, candidates, setup, folder)):
        return saved
    folder.mkdir(mode=0o700)
    confirmed = reproducer.WARM if candidates.shrunk else reproducer.ONCE
    return _save(audited, folder, candidates.smallest, confirmed, setup)
