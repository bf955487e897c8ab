"""Why it happened: each fault with its witness, and the condition that sets it off."""

from collections.abc import Iterator

from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.scope.trigger import sentences
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.events.model import Record
from kvforensics.report import figures
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Code, Heading, Line, Paragraph, Strong, Table, with_code
from kvforensics.report.faults import FAULTS
from kvforensics.report.phrases import left_out, listed, sentence, short

TITLE, TRIGGER = "Root cause", "Trigger"
MAX_WITNESS_LINES = 16


def heading(finding: Record) -> str:
    return f"{finding['id']}: {wording.finding_title(finding)}"


def blocks(inquiry: ReportData) -> Iterator[Block]:
    for group in inquiry.groups:
        fault, examples = FAULTS[group.mechanism], inquiry.examples[group.mechanism]
        pools = list(dict.fromkeys(each["pool"] for each in group.findings))
        responses = counted(mechanisms.responses(group.findings), "response")
        yield Heading(fault.title)
        yield Paragraph(with_code(fault.how))
        yield Paragraph(
            f"This accounts for {counted(len(group.findings), 'finding')} in {responses}, in "
            f"pool{'s' * (len(pools) > 1)} {listed(pools)}. "
            + f"{len(examples)} of them follow. " * (len(examples) < len(group.findings))
            + "Under each finding stands its witness: the recorded events that prove it."
        )
        for finding in examples:
            yield from _finding(inquiry, finding)
            yield from figures.context(inquiry, finding) if finding["id"] == inquiry.groups[0].lead["id"] else ()


def _finding(inquiry: ReportData, finding: Record) -> Iterator[Block]:
    yield Heading(heading(finding), 4)
    yield Paragraph(" ".join([f"{wording.what_happened(finding)}.", *wording.remarks(finding)]))
    rows: list[list[Line]] = []
    for line in finding["witness"][:MAX_WITNESS_LINES]:
        text = wording.witness_line(finding, line)
        rows.append([inquiry.moment(line), Strong(text, "bad") if line["role"] == "read" else text])
    utc = inquiry.dated and finding["first_read"]["time"]
    yield Table(["Time (UTC)" if utc else "When", f"Witness, in pool {wording.pool_label(finding)}"], rows, "mt")
    yield from left_out(finding["witness"], MAX_WITNESS_LINES, "events", "kvforensics analyze --json")


def trigger_in_brief(inquiry: ReportData) -> str:
    found = inquiry.trigger
    if found["condition"] is None:
        return "Not established: no condition on lengths or tenants sets the affected requests apart."
    return sentence(short(found["condition"], 600)) + " The evidence is thin." * bool(found["evidence"] == "thin")


def trigger(inquiry: ReportData) -> Iterator[Block]:
    found = inquiry.trigger
    lines = [short(each, 1000) for each in sentences(found)]
    if found["condition"] is None:
        yield Paragraph(" ".join(lines))
        return
    yield Paragraph((Strong(sentence(short(found["condition"], 600))), f" {' '.join(lines[1:])}"))
    yield Paragraph(("As a condition on a request log: ", Code(short(found["where"], 600)), "."))
