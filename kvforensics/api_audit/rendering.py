"""The plan and the results for the terminal, as a page of Markdown, and as a CI job's checks."""

import textwrap
from pathlib import Path

import kvforensics
from kvforensics.api_audit import wording
from kvforensics.api_audit.options import ApiAuditOptions
from kvforensics.api_audit.results import ApiAuditResult
from kvforensics.report import checks, to_markdown
from kvforensics.report import document as doc
from kvforensics.report.checks import Check
from kvforensics.text import counted, printable

PAGE_NAME = "audit-api.md"
JSON_NAME = "audit-api.json"
_WIDTH = 110
_SHOWN_LEAKS = 3


def _section(heading: str, lines: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, " " * 4, " " * 8, break_on_hyphens=False, break_long_words=False)
    return [printable(heading), *(wrapper.fill(printable(line)) for line in lines), ""] if lines else []


def plan_as_text(options: ApiAuditOptions) -> str:
    return "\n".join(_section(f"Plan for {options.model} at {options.address}", wording.plan(options)))


def as_text(result: ApiAuditResult, output: Path) -> str:
    lines = [f"{result.verdict.upper()}  {wording.headline(result)}", ""]
    if result.leaks:
        leaks = list(map(wording.sighting, result.leaks[:_SHOWN_LEAKS]))
        if more := len(result.leaks) - len(leaks):
            leaks.append(f"And {counted(more, 'more sighting')}.")
        lines += _section("Leaks", [*leaks, wording.leak_caveat(result)])
    else:
        lines += [wording.NEVER_CLEAN, ""]
    lines += _section("Hazards", [f"{kind}: {wording.hazard(result, kind)}" for kind in result.hazards])
    sheet = [f"{line.question} {line.answer.capitalize()}. {line.detail}" for line in wording.sheet(result)]
    lines += _section("Measured", sheet)
    lines += _section("Not observed", wording.doubts(result))
    lines += _section("Traffic", [wording.traffic(result)])
    page = printable(output / PAGE_NAME)
    if result.leaks:
        lines.append(f"Next: send {page} to the provider's security contact; it has the requests' ids and prompts")
    else:
        lines.append(f"All of this is in {page}.")
    return "\n".join(lines)


def as_markdown(result: ApiAuditResult) -> str:
    front: list[doc.Block] = [doc.Callout(result.verdict, wording.headline(result), "plain")]
    front.append(doc.Paragraph(wording.leak_caveat(result) if result.leaks else wording.NEVER_CLEAN))
    front.append(doc.Paragraph(wording.traffic(result)))
    sections = []
    if result.leaks:
        first = result.leaks[0]
        blocks: list[doc.Block] = [doc.Bullets(list(map(wording.sighting, result.leaks)))]
        blocks.append(doc.Paragraph("Each id was sent as X-Request-Id. No response was kept."))
        for sent in (first.writer, first.reader):
            blocks += [doc.Heading(f"{sent.tenant}'s prompt in {sent.id}"), doc.CodeBlock(sent.prompt)]
        sections.append(doc.DocumentSection("Leaks", blocks))
    if result.hazards:
        hazards = [(doc.Code(kind), wording.hazard(result, kind)) for kind in result.hazards]
        sections.append(doc.DocumentSection("Hazards", [doc.Table(["Hazard", "Meaning"], hazards, "wt")]))
    sheet = [(line.question, doc.Strong(line.answer), line.detail) for line in wording.sheet(result)]
    sections.append(doc.DocumentSection("Measured", [doc.Table(["Question", "Answer", "Evidence"], sheet, "ttt")]))
    if doubts := wording.doubts(result):
        sections.append(doc.DocumentSection("Not observed", [doc.Bullets(doubts)]))
    footer = f"Written by kvforensics {kvforensics.__version__}."
    return to_markdown.render(doc.Document("API audit", result.model, front, sections, footer), {})


def as_checks(result: ApiAuditResult, forbidden_hazards: list[str]) -> list[Check]:
    """None ever passes, since what was not seen is not ruled out."""
    state = checks.FAILED if result.leaks else checks.INCONCLUSIVE
    lines = (*map(wording.sighting, result.leaks), *wording.doubts(result))
    outcomes = [Check("no response had another tenant's text", state, wording.headline(result), lines)]
    for kind in forbidden_hazards:
        if kind in result.hazards:
            outcomes.append(Check(f"no hazard {kind}", checks.FAILED, f"{kind}: {wording.hazard(result, kind)}"))
        else:
            outcomes.append(Check(f"no hazard {kind}", checks.SKIPPED, "none was seen, but not all was observed"))
    return outcomes
