"""An audit from start to end: explore, shrink what fails, confirm it on a new engine, and judge."""

import contextlib
import time
from collections import Counter

from kvforensics.analysis.views.wording import counted
from kvforensics.audit import reproduction, results, scenarios, shrinking
from kvforensics.audit.exploration import Course, ScenarioChooser, explore
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.reproducer import Saved
from kvforensics.audit.requests import IdGenerator, all_requests
from kvforensics.audit.results import Audit
from kvforensics.audit.session import AuditSession, Unrecorded, sit
from kvforensics.audit.traffic import TrafficGenerator
from kvforensics.errors import BadInput, warn


def _judge(sitting: AuditSession, limits: EngineLimits | None, course: Course, options: AuditOptions) -> Audit:
    warn("checking the capture")
    capture = sitting.evidence.keep(options.output / "capture")
    survey = Observations(capture, sitting.driver.replies)
    return results.judge(survey, sitting.driver.speller, limits, sitting.setting(capture), course, options)


def replay(saved: Saved, options: AuditOptions) -> Audit:
    with sit(options, options.output) as sitting:
        sitting.choose_dialect(saved.engine)
        warn(f"replaying {counted(len(all_requests(saved.play)), 'request')}")
        began = time.monotonic()
        sitting.replay(saved.play)
        course = Course(time.monotonic() - began, Counter(), sitting.stopped)
    return _judge(sitting, None, course, options)


def _explore(sitting: AuditSession, limits: EngineLimits, names: IdGenerator, options: AuditOptions) -> Course:
    possible = [each for each in scenarios.ALL if each.name not in options.skipped and not each.obstacle(limits)]
    if not possible:
        raise BadInput("no scenario is left that this engine can run; --skip fewer")
    pools, pages = (" and ".join(f"{each:,}" for each in sizes) for sizes in (limits.pools, limits.pages))
    context = f"a context of {limits.context:,}" if limits.context else "no stated context"
    warn(f"pools of {pools} slots in pages of {pages}, and {context}; sending traffic with seed {options.seed}")
    chooser = ScenarioChooser(TrafficGenerator(limits, names, options.seed), possible, limits, options.seed)
    course = explore(sitting.driver, sitting.evidence, chooser, options.bounds)
    sitting.stopped = course.stopped or ""
    return course


def audit(options: AuditOptions) -> Audit:
    names, limits, lead = IdGenerator(options.seed), None, None
    course = Course(0.0, Counter(), None)
    with sit(options, options.output) as sitting, contextlib.suppress(Unrecorded):
        limits = sitting.greet(names)
        course = _explore(sitting, limits, names, options)
        sitting.settle()  # or the last requests' findings would be missed
        lead = reproduction.follow(sitting, limits, names, options)
    judged = _judge(sitting, limits, course, options)
    # The closed capture decides.
    if lead and shrinking.failure(judged.capture, sitting.driver.replies, lead.found.mechanism):
        judged.record["reproducer"] = reproduction.save(lead, sitting.setting(judged.capture), options)
    return judged
