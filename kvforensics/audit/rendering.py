"""An audit's results for the terminal, as a page of Markdown, and as a CI job's checks."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import kvforensics
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.views import terminal, wording
from kvforensics.audit import key_rendering
from kvforensics.audit.http_client import KEY_VARIABLE
from kvforensics.audit.reproducer import CONFIRMATIONS
from kvforensics.audit.results import NOT_APPLICABLE, NOT_REACHED, REACHED, AuditResult, LifeCycleCount, ScenarioResult
from kvforensics.audit.sheet import NO, YES
from kvforensics.audit.shrinking import most_severe
from kvforensics.report import checks, to_markdown
from kvforensics.report import document as doc
from kvforensics.report.checks import Check
from kvforensics.text import counted, printable

_WIDTH = 110
_CONTENTS = {"unwritten": "no KV", "prompt": "a prompt's KV", "answer": "an answer's KV", "copied": "transferred KV"}
_SHARINGS = {"private": "not shared", "shared": "shared while in use", "cached": "hit after its release"}


def _headline(result: AuditResult) -> str:
    if result.verdict == "inconclusive" and result.analysis.coverage.is_complete:
        return "no wrong read was found, but the audit is not complete"
    return wording.headline(result.analysis)


def _traffic_sentence(result: AuditResult) -> str:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(result.requests.items()))
    engine = printable(result.setup.releases) or "an engine that was not recorded"
    sentence = f"Sent {counted(sum(result.requests.values()), 'request')} to {engine}: {outcomes}."
    if result.scenarios:
        sentence += f" Exploring took {result.seconds:,.0f} s, with seed {result.seed}."
    return sentence


def _finding_lines(result: AuditResult) -> list[str]:
    """Shrinking triggers one fault many times, so each fault is shown once."""
    findings = result.analysis.findings
    examples = [most_severe(group.findings) for group in mechanisms.group_by_mechanism(findings)]
    lines = terminal.finding_lines(examples)
    if more := len(findings) - len(examples):
        lines += [f"And {counted(more, 'more finding')} of the same faults.", ""]
    return lines


def _remarks(result: AuditResult) -> list[str]:
    remarks = []
    if result.surfaced:
        first = f"{result.surfaced[0].request} has that of {result.surfaced[0].marker_of}"
        remarks.append(f"Another tenant's marker is in {counted(len(result.surfaced), 'answer')}: {first}.")
    if result.timed_out:
        requests = counted(len(result.timed_out), "request")
        remarks.append(f"The engine left {requests} unanswered (first: {result.timed_out[0]}), and we hung up.")
    if result.forbidden:
        remarks.append(
            f"The server did not let us {', or '.join(result.forbidden)}. "
            f"Start it with --admin-api-key, and put that key in {KEY_VARIABLE}."
        )
    if any(not finding.witness for finding in result.analysis.findings):
        remarks.append(
            "A finding whose id starts with K comes from comparing fingerprints with those of the same request on a "
            "cold cache. The recorder does not know that field, so `analyze` does not show it."
        )
    for each in result.reproducers:
        subject = printable(f"The reproducer for {each.field}") if each.field else "The reproducer"
        place = f", in {Path(each.path).name}," if len(result.reproducers) > 1 else ""
        remarks.append(f"{subject}{place} has {counted(each.requests, 'request')}. {CONFIRMATIONS[each.confirmed]}")
    return remarks


def _unobserved(result: AuditResult) -> list[str]:
    """A finding ends the traffic, so scenarios that it left unreached are not listed."""
    doubts = result.traffic_doubts if result.analysis.findings else result.doubts
    return [*map(printable, doubts), *wording.unobserved(result.analysis)]


def _by_content_and_sharing(cycles: list[LifeCycleCount]) -> list[tuple[str, str, list[LifeCycleCount]]]:
    groups = groupby(cycles, lambda cycle: (cycle.content, cycle.sharing))
    return [(_CONTENTS[content], _SHARINGS[sharing], list(group)) for (content, sharing), group in groups]


def _status(scenario: ScenarioResult) -> str:
    if scenario.status == NOT_APPLICABLE:
        return f"{NOT_APPLICABLE}: {scenario.obstacle}"
    if scenario.status != NOT_REACHED:
        return scenario.status
    if not scenario.tries:
        return "not tried"
    advice = f"; {scenario.obstacle}" if scenario.obstacle else ""
    return f"{NOT_REACHED} in {scenario.tries:,} {'try' if scenario.tries == 1 else 'tries'}{advice}"


def _indented(heading: str, lines: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, " " * 4, " " * 8, break_on_hyphens=False)
    return [heading, *map(wrapper.fill, lines), ""] if lines else []


def _unreached_lines(result: AuditResult) -> list[str]:
    names_by_status = defaultdict(list)
    for scenario in result.scenarios:
        if scenario.status != REACHED:
            names_by_status[_status(scenario)].append(scenario.name)
    lines = [f"{', '.join(names)}: {status}" for status, names in names_by_status.items()]
    unseen = [cycle for cycle in result.life_cycles if not cycle.slots]
    for content, sharing, cycles in _by_content_and_sharing(unseen):
        lines.append(f"never seen: {content}, {sharing}, owner {'/'.join(cycle.ending for cycle in cycles)}")
    statuses = [scenario.status for scenario in result.scenarios if scenario.status in (REACHED, NOT_REACHED)]
    scenarios = f"{statuses.count(REACHED)} of {len(statuses)} scenarios"
    life_cycles = f"{len(result.life_cycles) - len(unseen)} of {len(result.life_cycles)} slot life cycles"
    return _indented(f"Reached {scenarios}, and {life_cycles}", lines or ["none is left"])


def _endpoint_lines(result: AuditResult) -> list[str]:
    statuses = dict.fromkeys(endpoint.status for endpoint in result.endpoints)
    return [
        f"{status}: {', '.join(endpoint.path for endpoint in result.endpoints if endpoint.status == status)}"
        for status in statuses
    ]


def as_text(result: AuditResult, output: Path) -> str:
    lines = [f"{result.verdict.upper()}  {_headline(result)}", "", *_finding_lines(result)]
    for remark in _remarks(result):
        lines += [remark, ""]
    lines += _indented("Not observed", _unobserved(result))
    hazards = list(map(str, wording.hazard_lines(result.analysis)))
    lines += _indented(wording.HAZARDS_HEADING, hazards)
    answers = [printable(f"{line.question} {line.answer.capitalize()}. {line.detail}") for line in result.sheet]
    lines += _indented("Isolation sheet", answers)
    lines += _indented("Cache keys", list(map(printable, key_rendering.summary_lines(result))))
    lines += _indented("Endpoints", list(map(printable, _endpoint_lines(result))))
    if result.scenarios:
        lines += _unreached_lines(result)
    lines += [_traffic_sentence(result), f"All of this is in {output / 'audit.md'}."]
    if result.reproducers:
        lines.append(
            f"Next: read {Path(result.reproducers[0].path, 'README.md')}, and attach its folder to a bug report"
        )
    elif result.analysis.findings:
        lines.append("Next: " + shlex.join(["kvforensics", "report", str(output / "capture"), "-o", "postmortem.html"]))
    return "\n".join(lines)


def as_markdown(result: AuditResult) -> str:
    front: list[doc.Block] = [doc.Callout(result.verdict, _headline(result), "plain")]
    front += map(doc.Paragraph, [_traffic_sentence(result), *_remarks(result)])
    sections = []

    def add_table(title: str, heads: list[str], rows: Sequence[Sequence[doc.Line]], columns: str, *intro: str) -> None:
        if rows:
            sections.append(doc.DocumentSection(title, [*map(doc.Paragraph, intro), doc.Table(heads, rows, columns)]))

    if result.analysis.findings:
        sections.append(doc.DocumentSection("Findings", [doc.CodeBlock("\n".join(_finding_lines(result)).rstrip())]))
    if unobserved := _unobserved(result):
        sections.append(doc.DocumentSection("Not observed", [doc.Bullets(unobserved)]))
    answers = [(line.question, doc.Strong(line.answer), line.detail) for line in result.sheet]
    add_table("Isolation sheet", ["Question", "Answer", "Measured"], answers, "ttt")
    sections += key_rendering.sections(result)
    if result.endpoints:
        sections.append(doc.DocumentSection("Endpoints", [doc.Bullets(_endpoint_lines(result))]))
    hazards = [(doc.Code(kind), f"{n:,}", meaning) for kind, n, meaning in wording.hazard_lines(result.analysis)]
    add_table("Hazards", ["Hazard", "Times", "Meaning"], hazards, "wnt")
    scenarios = [
        (doc.Code(scenario.name), scenario.meaning, _status(scenario), "yes" if scenario.required else "")
        for scenario in result.scenarios
    ]
    add_table("Scenarios", ["Scenario", "Reached when", "Status", "Required"], scenarios, "wttt")
    life_cycles = [
        [content, sharing, *(f"{cycle.slots:,}" if cycle.slots else "never" for cycle in cycles)]
        for content, sharing, cycles in _by_content_and_sharing(result.life_cycles)
    ]
    intro = "Slots that went on to another request, by what they held and how their owner ended."
    add_table("Slot life cycles", ["Held", "Sharing", "Finished", "Aborted", "Preempted"], life_cycles, "ttnnn", intro)
    sections.append(doc.DocumentSection("Set-up", result.setup.blocks()))
    title = result.setup.releases or "no recorded engine"
    footer = f"Written by kvforensics {kvforensics.__version__}."
    return to_markdown.render(doc.Document("Audit", title, front, sections, footer), {})


def hazard_failures(result: AuditResult, forbidden: list[str]) -> list[Check]:
    """For hazards that the audit saw and the capture cannot: a gateway may drop salts, and a recorder lack tenants."""
    sheet = {(line.name, line.answer): [line.detail] for line in result.sheet}
    evidence = {
        "cross-tenant-hit": sheet.get(("shared", YES), []),
        "cross-salt-hit": key_rendering.ignored_salts(result) + sheet.get(("salts", NO), []),
    }
    recorded = {hazard.kind for hazard in result.analysis.hazards}
    return [
        Check(f"the audit saw no {kind}", checks.FAILED, f"{kind}: {lines[0]}", tuple(lines))
        for kind, lines in evidence.items()
        if lines and kind in forbidden and kind not in recorded
    ]


def as_checks(result: AuditResult) -> list[Check]:
    doubts = tuple(result.traffic_doubts)
    state = checks.INCONCLUSIVE if doubts else checks.PASSED
    results = checks.of_capture(result.analysis)
    results.append(Check("all traffic was served and recorded", state, next(iter(doubts), ""), doubts))
    for scenario in result.scenarios:
        if scenario.status == REACHED:
            state = checks.PASSED
        else:
            state = checks.INCONCLUSIVE if scenario.required else checks.SKIPPED
        results.append(Check(f"scenario {scenario.name}", state, _status(scenario)))
    return results
