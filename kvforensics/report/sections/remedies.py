"""What to do, for this cause on this engine."""

from collections.abc import Iterator
from dataclasses import asdict

from kvforensics.analysis.findings.mechanisms import FindingGroup
from kvforensics.doctor.diagnosis import Diagnosis
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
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
from kvforensics.report.faults import FAULTS, HAZARD_REMEDIES
from kvforensics.report.phrases import engine_name, sentence

_EMPTY = (
    "Save the evidence, then restart the affected servers and empty any host or disk cache. That removes the exposed "
    "KV and what was computed from it, but not the fault."
)
_CONFIRM = (
    "Replay the same traffic under `kvforensics capture`, and run `kvforensics compare` on both captures. A clean "
    "capture confirms a fix only if the fault had its chance in it."
)
_AGAIN = (
    "Record again: every server and rank, from its start to a normal stop, under traffic that reads the cache. "
    "`kvforensics doctor` says beforehand what would go unobserved."
)


def title(inquiry: ReportData) -> str:
    return "Suggested fix" if inquiry.redacted else "Remedies"


def in_brief(inquiry: ReportData) -> Line:
    if not inquiry.findings:
        return with_code(_AGAIN) if inquiry.summary["verdict"] == "inconclusive" else ""
    group = inquiry.groups[0]
    fault = FAULTS[group.mechanism]
    step = (not inquiry.redacted and fault.contain) or f"{fault.fix.partition('. ')[0].rstrip('.')}."
    fixed = dict.fromkeys(engine_name(leak["engine"], leak["fixed_in"]) for leak in _fitting(inquiry, group))
    return (*with_code(step), *(f" A published leak that fits is fixed in {each}." for each in fixed))


def blocks(inquiry: ReportData) -> Iterator[Block]:
    for group in inquiry.groups:
        yield from [Heading(f"For {group.lead['id']}: {_lowered(FAULTS[group.mechanism].title)}")] * (
            len(inquiry.groups) > 1
        )
        yield DefinitionList(list(_steps(inquiry, group)))
        yield from _published(
            _fitting(inquiry, group),
            "Published for this release, with this cause. The capture does not hold the server's settings, so check "
            "that the condition applies:",
        )
    if inquiry.findings and not inquiry.redacted:
        yield from [Heading("In any case")] * (len(inquiry.groups) > 1)
        yield DefinitionList([("Empty the pools", _EMPTY), ("Confirm", with_code(_CONFIRM))])
    if inquiry.summary["verdict"] == "inconclusive":
        yield Paragraph(with_code(_AGAIN))
    if not inquiry.redacted:
        yield from _other_risks(inquiry)


def _lowered(ours: str) -> str:
    return ours[0].lower() + ours[1:]


def _engine(inquiry: ReportData, group: FindingGroup) -> str | None:
    pools = inquiry.summary["coverage"]["pools"]
    return next((each["engine"] for each in pools if each["pool"] == group.lead["pool"]), None)


def _steps(inquiry: ReportData, group: FindingGroup) -> Iterator[tuple[Line, Line]]:
    fault, engine = FAULTS[group.mechanism], _engine(inquiry, group) or ""
    if not inquiry.redacted:
        switch = dict(fault.switches).get(engine)
        contain = (
            fault.contain or "No setting is known to stop this. Until it is fixed, give each tenant its own servers."
        )
        yield "Contain", with_code(contain + f" In {engine_name(engine)}: `{switch}`." * bool(switch))
    yield "Fix", with_code(fault.fix)
    if fault.no_help:
        yield "Will not fix it", fault.no_help


def _of_release(engine: str, version: str) -> list[Record]:
    try:
        return [asdict(leak) for leak in Diagnosis().check_release(engine, version, oldest="0")]
    except BadInput:  # a build whose version is no release's
        return []


def _leaks(inquiry: ReportData) -> list[Record]:
    """Those of the recorded releases, but for any that need a set-up which the pools rule out."""
    pools = inquiry.summary["coverage"]["pools"]
    recurrent = any(
        each.info.get("recurrent") for part in inquiry.capture._parts for each in part.results.pools.values()
    )
    possible = {
        "disaggregation_mode": any(role in each["pool"] for each in pools for role in ("prefill", "decode")),
        "gated_delta_net": recurrent,
    }
    leaks = [leak for each in inquiry.releases for leak in _of_release(*each)]
    return list({leak["title"]: leak for leak in leaks if not pools or possible.get(leak["setting"], True)}.values())


def _fitting(inquiry: ReportData, group: FindingGroup) -> list[Record]:
    return [
        leak
        for leak in _leaks(inquiry)
        if (leak["engine"], leak["shows_as"]) == (_engine(inquiry, group), group.lead["cause"])
        and (leak["setting"] != "gated_delta_net" or group.lead["recurrent"])
    ]


def _published(leaks: list[Record], introduction: str) -> Iterator[Block]:
    if leaks:
        yield Paragraph(introduction)
        yield Bullets([_leak(each) for each in leaks])


def _leak(leak: Record) -> Line:
    fixed = engine_name(leak["engine"], leak["fixed_in"])
    return (
        Strong(sentence(leak["title"])),
        f" It needs {leak['needs']}. Fixed in {fixed}: {leak['remedy']}. ",
        Hyperlink(leak["source"].removeprefix("https://"), leak["source"]),
    )


def _other_risks(inquiry: ReportData) -> Iterator[Block]:
    fitting = [leak for group in inquiry.groups for leak in _fitting(inquiry, group)]
    others = [leak for leak in _leaks(inquiry) if leak not in fitting]
    hazards = [kind for kind in HAZARD_REMEDIES if any(each["kind"] == kind for each in inquiry.summary["hazards"])]
    yield from [Heading("Other risks")] * bool(inquiry.findings and (others or hazards))
    if hazards:
        yield Bullets([("For the hazard ", Code(kind), f": {_lowered(HAZARD_REMEDIES[kind])}") for kind in hazards])
    yield from _published(others, "Published for this release, and not seen in this capture's traffic:")
