"""From an audit's failure to a reproducer that is known to work, where one can be had."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis.views.wording import counted, finding_title
from kvforensics.audit import reproducer, shrinking
from kvforensics.audit.driver import TrafficDriver
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import AuditReply, IdGenerator, Play, all_requests
from kvforensics.audit.session import AuditSession, sit
from kvforensics.audit.shrinking import Failure
from kvforensics.errors import BadInput, warn
from kvforensics.events.model import Record


class Lead(NamedTuple):
    found: Failure
    driver: TrafficDriver
    whole: Play  # all that was sent up to the failure
    shrunk: Play | None
    filled: Play | None
    seen: shrinking.Sighting  # the smallest traffic that failed on the audited engine


def follow(sitting: AuditSession, limits: EngineLimits, names: IdGenerator, options: AuditOptions) -> Lead | None:
    """While the audited engine still runs."""
    driver = sitting.driver
    if not (found := shrinking.failure(sitting.evidence.look(), driver.replies)):
        return None
    warn(f"found a {finding_title(found.finding)}; looking for the few requests that it needs")
    whole = shrinking.history(driver.rounds, found.reader)
    first = shrinking.Sighting(driver.rounds[: len(whole)], found)
    shrinker = shrinking.Shrinker(driver, sitting.evidence, names, found, options.shrink_seconds)
    shrunk = shrinker.shrink()
    filled = shrinking.with_fillers(shrunk, found, limits, names) if shrunk else None
    return Lead(found, driver, whole, shrunk, filled, shrinker.seen or first)


def _on_a_new_engine(
    lead: Lead, play: Play, setting: EngineSetup, folder: Path, options: AuditOptions
) -> tuple[list[list[AuditReply]], Failure | None]:
    warn(f"trying {counted(len(all_requests(play)), 'request')} on a new engine")
    folder.mkdir(mode=0o700)
    with sit(replace(options, model=lead.driver.deployment.model), folder) as sitting:
        sitting.driver.speller = lead.driver.speller
        sitting.choose_dialect(setting.engines[0]["engine"])
        sitting.replay(play)
    capture = sitting.evidence.keep(folder / "capture")
    return sitting.driver.rounds, shrinking.failure(capture, sitting.driver.replies, lead.found.mechanism)


def _confirm(lead: Lead, setting: EngineSetup, folder: Path, options: AuditOptions) -> Record | None:
    """Where the audit saw a leak, a play that reads only blank slots comes second, and all the traffic last."""
    small, attempt, record = [lead.shrunk, lead.filled], folder.with_name("attempt"), None
    for play in filter(None, [*(small[::-1] if lead.found.finding["cause"] == "unfilled-page" else small), lead.whole]):
        if record and play is lead.whole:
            break
        try:
            rounds, again = _on_a_new_engine(lead, play, setting, attempt, options)
            if again and (again.leaks or not record):
                shutil.rmtree(folder, ignore_errors=True)
                attempt.rename(folder)
                record = reproducer.save(folder, rounds, again.finding, reproducer.RESTARTED, setting)
        except BadInput as error:
            warn(f"the engine did not start again: {error}")
            break
        finally:
            shutil.rmtree(attempt, ignore_errors=True)
        if again and (again.leaks or not lead.found.leaks):
            break
    return record


def save(lead: Lead, setting: EngineSetup, options: AuditOptions) -> Record:
    folder = options.output / "reproducer"
    if options.command and options.shrink_seconds and (record := _confirm(lead, setting, folder, options)):
        return record
    folder.mkdir(mode=0o700)
    confirmed = reproducer.WARM if lead.shrunk else reproducer.ONCE
    return reproducer.save(folder, lead.seen.rounds, lead.seen.failure.finding, confirmed, setting)
