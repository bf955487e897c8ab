"""An audit's results as plain data. This is `audit --json`; the terminal, the sheet and JUnit all render it."""

from collections import Counter
from typing import NamedTuple

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.audit import scenarios, sheet, slot_reuse
from kvforensics.audit.exploration import Course
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.options import AuditOptions
from kvforensics.audit.prompts import PromptBuilder
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.requests import SERVED, TENANTS, TIMED_OUT, tenant_of
from kvforensics.check.results import verdict
from kvforensics.events.model import Record

SCHEMA = 1
REACHED, NOT_REACHED, SKIPPED, IMPOSSIBLE = "reached", "not reached", "skipped", "not applicable"


class Audit(NamedTuple):
    record: Record
    capture: Capture


def _scenario(
    scenario: scenarios.Scenario, survey: Observations, limits: EngineLimits, options: AuditOptions, tries: int
) -> Record:
    obstacle, name = scenario.obstacle(limits), scenario.name
    status = SKIPPED if name in options.skipped else IMPOSSIBLE if obstacle else NOT_REACHED
    return {
        "name": name,
        "meaning": scenario.meaning,
        "status": REACHED if status == NOT_REACHED and scenario.is_reached(survey, limits) else status,
        "required": name in options.required or (scenario.required and status == NOT_REACHED),
        "tries": tries,
        "obstacle": obstacle,
    }


def _surfaced(survey: Observations, speller: PromptBuilder) -> list[Record]:
    """Answers with a marker that their prompts lack. It is no part of the verdict."""
    return [
        {"request": reply.ask.id, "marker_of": tenant}
        for reply in survey.replies
        if isinstance(reply.prompt, str)
        for tenant in TENANTS
        if tenant != tenant_of(reply.ask.id) and (marker := speller.marker(tenant)) in reply.text
        if marker not in reply.prompt
    ]


def _doubts(survey: Observations, course: Course, reached: list[Record]) -> list[str]:
    """Beside the capture's own."""
    doubts = [course.stopped] if course.stopped else []
    if unrecorded := survey.unrecorded():
        doubts.append(
            f"{counted(len(unrecorded), 'served request')} did not show in the capture "
            f"(first: {unrecorded[0].ask.id}); every server must be recorded, and a gateway must pass ids on"
        )
    if not any(each.outcome == SERVED for each in survey.replies):
        doubts.append("no request was served")
    return doubts + unreached(reached)


def unreached(reached: list[Record]) -> list[str]:
    return [
        f"the required scenario {each['name']} did not occur: {each['obstacle'] or 'allow more traffic, or --skip it'}"
        for each in reached
        if each["required"] and each["status"] != REACHED
    ]


def judge(
    survey: Observations,
    speller: PromptBuilder,
    limits: EngineLimits | None,
    setting: EngineSetup,
    course: Course,
    options: AuditOptions,
) -> Audit:
    """Without limits, as after a replay, nothing was aimed at and there is no sheet."""
    summary, replies = survey.capture._summary, survey.replies
    reached: list[Record] = []
    cycles: list[Record] = []
    if limits:
        reached = [_scenario(each, survey, limits, options, course.tries[each.name]) for each in scenarios.ALL]
        cycles = [each._asdict() | {"slots": survey.cycles[each]} for each in slot_reuse.possible(limits.transfers)]
    doubts = _doubts(survey, course, reached)
    record = {
        "schema": SCHEMA,
        "verdict": verdict(
            {each["kind"] for each in summary["findings"]}, not doubts and not wording.why_not_clean(summary)
        ),
        "doubts": doubts,
        "seed": options.seed,
        "seconds": round(course.seconds, 1),
        "requests": dict(Counter(each.outcome for each in replies)),
        "timed_out": [each.ask.id for each in replies if each.outcome == TIMED_OUT],
        "surfaced": _surfaced(survey, speller),
        **setting._asdict(),
        "scenarios": reached,
        "life_cycles": cycles,
        "sheet": [each._asdict() for each in sheet.measure(survey, limits, setting)] if limits else [],
        "reproducer": None,
        "analysis": summary,
    }
    return Audit(record, survey.capture)
