"""What to do, for this cause on this engine."""

import contextlib
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from kvforensics.analysis.delivery.containment import NO_GUARD
from kvforensics.analysis.findings.hazards import HAZARD_REMEDIES
from kvforensics.analysis.findings.mechanisms import FindingGroup
from kvforensics.check.causes import MECHANISMS
from kvforensics.doctor.leaks import Leak, published_leaks
from kvforensics.report.data import ReportData
from kvforensics.report.document import (
    Block,
    Bullets,
    Code,
    DefinitionList,
    Heading,
    Hyperlink,
    Line,
    Paragraph,
    Strong,
    with_code,
)
from kvforensics.report.phrases import engine_name, sentence

_EMPTY_THE_POOLS = (
    "Save the evidence, then restart the affected servers and empty any host or disk cache. That removes the exposed "
    "KV and what was computed from it, but not the fault."
)
_NO_CONTAINMENT = "No setting is known to stop this. Until it is fixed, give each tenant its own servers."
_CONFIRM = (
    "Replay the same traffic under `kvforensics capture`, and run `kvforensics compare` on both captures. A clean "
    "capture confirms a fix only if the fault had its chance in it."
)
_ADD_THE_GUARD = (
    "Record with `kvforensics capture --guard`. A response that reads wrong KV then ends in an error, before any token "
    "computed from that read is sent. It does not fix the fault."
)
_KEEP_THE_GUARD = "Leave `--guard` on. It stopped these responses, but the fault remains, and costs each one an error."
_RECORD_AGAIN = (
    "Record again: every server and rank, from its start to a normal stop, under traffic that reads the cache. "
    "`kvforensics doctor` says beforehand what would go unobserved."
)


def title(data: ReportData) -> str:
    return "Suggested fix" if data.redacted else "Remedies"


def in_brief(data: ReportData) -> Line:
    if not data.findings:
        return with_code(_RECORD_AGAIN) if data.summary.verdict == "inconclusive" else ""
    group = data.groups[0]
    mechanism = MECHANISMS[group.mechanism]
    contain = None if data.redacted else mechanism.contain
    step = contain or sentence(mechanism.fix.partition(". ")[0])
    fixed_in = dict.fromkeys(engine_name(leak.engine, leak.fixed_in) for leak in _matching_leaks(data, group))
    return (*with_code(step), *(f" A published leak that fits is fixed in {release}." for release in fixed_in))


def blocks(data: ReportData) -> Iterator[Block]:
    several_faults = len(data.groups) > 1
    for group in data.groups:
        if several_faults:
            yield Heading(f"For {group.primary.id}: {_uncapitalized(MECHANISMS[group.mechanism].title)}")
        yield DefinitionList(list(_steps(data, group)))
        yield from _leak_list(
            _matching_leaks(data, group),
            "Published for this release, with this cause. The capture does not hold the server's settings, so check "
            "that the condition applies:",
        )
    if data.findings and not data.redacted:
        if several_faults:
            yield Heading("In any case")
        steps = [("Empty the pools", _EMPTY_THE_POOLS), *_guard_step(data), ("Confirm", _CONFIRM)]
        yield DefinitionList([(label, with_code(text)) for label, text in steps])
    if data.summary.verdict == "inconclusive":
        yield Paragraph(with_code(_RECORD_AGAIN))
    if not data.redacted:
        yield from _other_risks(data)


def _guard_step(data: ReportData) -> Iterator[tuple[str, str]]:
    if any(finding.why_delivered == NO_GUARD for finding in data.findings):
        yield "Turn on the guard", _ADD_THE_GUARD
    elif data.is_contained:
        yield "Keep the guard on", _KEEP_THE_GUARD


def _uncapitalized(text: str) -> str:
    return text[0].lower() + text[1:]


def _engine(data: ReportData, group: FindingGroup) -> str:
    return next((pool.engine or "" for pool in data.summary.coverage.pools if pool.pool == group.primary.pool), "")


def _steps(data: ReportData, group: FindingGroup) -> Iterator[tuple[Line, Line]]:
    mechanism = MECHANISMS[group.mechanism]
    if not data.redacted:
        engine = _engine(data, group)
        contain = mechanism.contain or _NO_CONTAINMENT
        if switch := dict(mechanism.switches).get(engine):
            contain += f" In {engine_name(engine)}: `{switch}`."
        yield "Contain", with_code(contain)
    yield "Fix", with_code(mechanism.fix)
    if mechanism.no_help:
        yield "Will not fix it", mechanism.no_help


def _published_leaks(data: ReportData) -> list[Leak]:
    """The published leaks of the recorded releases, except those that need a setting which the pools rule out."""
    pools = data.summary.coverage.pools
    may_be_set = {
        "disaggregation_mode": any(role in pool.pool for pool in pools for role in ("prefill", "decode")),
        "gated_delta_net": any(pool.info.get("recurrent") for pool in data.pools()),
    }
    leaks = []
    for engine, version in data.releases:
        with contextlib.suppress(InvalidVersion):  # a build whose version is no release's
            leaks += published_leaks(engine, Version(version))
    by_title = {leak.title: leak for leak in leaks if not pools or may_be_set.get(leak.setting, True)}
    return list(by_title.values())


def _matching_leaks(data: ReportData, group: FindingGroup) -> list[Leak]:
    """The published leaks that would show as this group's findings."""
    return [
        leak
        for leak in _published_leaks(data)
        if leak.engine == _engine(data, group)
        and leak.shows_as == group.primary.cause
        and (leak.setting != "gated_delta_net" or group.primary.recurrent)
    ]


def _leak_list(leaks: list[Leak], introduction: str) -> Iterator[Block]:
    if leaks:
        yield Paragraph(introduction)
        yield Bullets([_leak_line(leak) for leak in leaks])


def _leak_line(leak: Leak) -> Line:
    return (
        Strong(sentence(leak.title)),
        f" It needs {leak.needs}. Fixed in {engine_name(leak.engine, leak.fixed_in)}: {leak.remedy}. ",
        Hyperlink(leak.source.removeprefix("https://"), leak.source),
    )


def _other_risks(data: ReportData) -> Iterator[Block]:
    matching = [leak for group in data.groups for leak in _matching_leaks(data, group)]
    others = [leak for leak in _published_leaks(data) if leak not in matching]
    seen = {hazard.kind for hazard in data.summary.hazards}
    remedies = [
        ("For the hazard ", Code(kind), f": {_uncapitalized(remedy)}")
        for kind, remedy in HAZARD_REMEDIES.items()
        if kind in seen
    ]
    if data.findings and (others or remedies):
        yield Heading("Other risks")
    if remedies:
        yield Bullets(remedies)
    yield from _leak_list(others, "Published for this release, and not seen in this capture's traffic:")
