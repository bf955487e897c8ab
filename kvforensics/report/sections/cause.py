"""Why it happened: each fault with its witness, and the condition that sets it off."""

from collections.abc import Iterator

from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.results import Finding
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.scope import trigger_sentences
from kvforensics.check.causes import MECHANISMS
from kvforensics.report import figures
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Code, Heading, Line, Paragraph, Strong, Table, with_code
from kvforensics.report.phrases import MAX_SENTENCE, listed, sentence, short, truncation_note
from kvforensics.text import counted, plural

TITLE = "Root cause"
TRIGGER = "Trigger"
_MAX_WITNESS_ROWS = 16


def heading(finding: Finding) -> str:
    return f"{finding.id}: {wording.finding_title(finding)}"


def blocks(data: ReportData) -> Iterator[Block]:
    primary = data.groups[0].primary
    for group in data.groups:
        mechanism = MECHANISMS[group.mechanism]
        examples = data.examples[group.mechanism]
        pools = list(dict.fromkeys(finding.pool for finding in group.findings))
        responses = counted(mechanisms.count_responses(group.findings), "response")
        only_some = f"{len(examples)} of them follow. " if len(examples) < len(group.findings) else ""
        yield Heading(mechanism.title)
        yield Paragraph(with_code(mechanism.how))
        yield Paragraph(
            f"This accounts for {counted(len(group.findings), 'finding')} in {responses}, in "
            f"{plural(len(pools), 'pool')} {listed(pools)}. {only_some}"
            "Under each finding stands its witness: the recorded events that prove it."
        )
        for finding in examples:
            yield from _finding(data, finding)
            if finding.id == primary.id:
                yield from figures.context(data, finding)


def _finding(data: ReportData, finding: Finding) -> Iterator[Block]:
    text = wording.finding_text(finding, _MAX_WITNESS_ROWS, data.format_moment)
    when = "Time (UTC)" if data.has_dates and finding.first_read.time else "When"
    rows: list[list[Line]] = [
        [row.when, Strong(row.what, "bad") if row.role == "read" else row.what] for row in text.witness
    ]
    yield Heading(heading(finding), 4)
    yield Paragraph(" ".join([f"{text.what_happened}.", *text.remarks]))
    yield Table([when, f"Witness, in pool {text.pools}"], rows, "mt")
    yield from truncation_note(len(finding.witness), _MAX_WITNESS_ROWS, "events")


def trigger_in_brief(data: ReportData) -> str:
    if data.trigger.condition is None:
        return "Not established: no condition on lengths or tenants sets the affected requests apart."
    caveat = " The evidence is thin." if data.trigger.evidence == "thin" else ""
    return sentence(short(data.trigger.condition, MAX_SENTENCE)) + caveat


def trigger(data: ReportData) -> Iterator[Block]:
    lines = [short(line, 1000) for line in trigger_sentences(data.trigger)]
    if data.trigger.condition is None:
        yield Paragraph(" ".join(lines))
        return
    yield Paragraph((Strong(sentence(short(data.trigger.condition, MAX_SENTENCE))), f" {' '.join(lines[1:])}"))
    yield Paragraph(("As a condition on a request log: ", Code(short(data.trigger.where, MAX_SENTENCE)), "."))
