"""Whether it is fixed, by a later capture."""

from collections.abc import Iterator

from kvforensics.analysis import custody
from kvforensics.analysis.api import Comparison
from kvforensics.analysis.comparison import results
from kvforensics.analysis.views import comparison as comparison_view
from kvforensics.report.document import Block, Bullets, Callout, Code, Line, Paragraph, Strong, Table, joined
from kvforensics.report.phrases import MAX_SENTENCE, sentence, short

TITLE = "Is it fixed?"
_FAULT_TONES = {results.FIXED: "good", results.UNPROVEN: "doubt", results.PERSISTS: "bad", results.NEW: "bad"}


def _tone(outcome: str) -> str:
    if outcome in results.FAILING:
        return "bad"
    return "doubt" if outcome == results.INCONCLUSIVE else "good"


def in_brief(comparison: Comparison) -> Line:
    result = comparison.result
    outcome = Strong(result.outcome.capitalize(), _tone(result.outcome))
    if custody.state(custody.folders(comparison.after.analysis)) == custody.ALTERED:
        return outcome, ", by a later capture ", Strong("whose files do not match their manifest", "bad"), "."
    if result.outcome == results.FIXED and any(fault.evidence == "thin" for fault in result.faults):
        return outcome, ", by a later capture. The evidence is thin."
    return outcome, ", by a later capture."


def blocks(comparison: Comparison) -> Iterator[Block]:
    result = comparison.result
    paths = joined(Code(short(path)) for path in comparison.after.paths)
    state = custody.state(custody.folders(comparison.after.analysis))
    yield Callout(result.outcome, sentence(comparison_view.headline(result)), _tone(result.outcome))
    yield Paragraph(
        (
            "BEFORE is the capture that this report is about. AFTER is ",
            *paths,
            ", whose files are ",
            Strong(state, "bad" if state == custody.ALTERED else "plain"),
            ".",
        )
    )
    for fault in result.faults:
        status = Strong(f"{fault.status.capitalize()}:", _FAULT_TONES[fault.status])
        yield Paragraph((status, f" {comparison_view.fault_title(fault)}."))
        yield Bullets([short(line, MAX_SENTENCE) for line in comparison_view.fault_lines(fault)])
    for title, lines in comparison_view.notes(result):
        yield Paragraph(Strong(title))
        yield Bullets([short(line, MAX_SENTENCE) for line in lines])
    rows, remarks = comparison_view.table_rows(result)
    yield Table(["", "Measure", "BEFORE", "AFTER"], [list(map(short, row)) for row in rows], "ttnn")
    yield from (Paragraph(remark, "aside") for remark in remarks)
