"""Whether it is fixed, by a later capture."""

from collections.abc import Iterator

from kvforensics.analysis import custody
from kvforensics.analysis.comparison import Comparison, proof
from kvforensics.analysis.views import comparison as telling
from kvforensics.report.document import Block, Bullets, Callout, Code, Line, Paragraph, Strong, Table, joined
from kvforensics.report.phrases import abridged, sentence, short

TITLE = "Is it fixed?"
_TONES = {proof.FIXED: "good", proof.UNPROVEN: "doubt", proof.PERSISTS: "bad", proof.NEW: "bad"}


def _tone(outcome: str) -> str:
    return "bad" if outcome in telling.FAILING else "doubt" if outcome == telling.INCONCLUSIVE else "good"


def in_brief(comparison: Comparison) -> Line:
    outcome = Strong(comparison.outcome.capitalize(), _tone(comparison.outcome))
    if custody.state(custody.folders(comparison.after)) == custody.ALTERED:
        return outcome, ", by a later capture ", Strong("whose files do not match their manifest", "bad"), "."
    thin = comparison.outcome == telling.FIXED and "thin" in set(comparison.faults["evidence"])
    return outcome, ", by a later capture." + " The evidence is thin." * thin


def blocks(comparison: Comparison) -> Iterator[Block]:
    result, evidence = comparison.to_dict(), custody.folders(comparison.after)
    yield Callout(result["outcome"], sentence(telling.headline(result)), _tone(result["outcome"]))
    paths, state = joined(Code(short(path)) for path in comparison.after.paths), custody.state(evidence)
    yield Paragraph(
        (
            "BEFORE is the capture that this report is about. AFTER is ",
            *paths,
            ", whose files are ",
            Strong(state, "bad" if state == custody.ALTERED else "plain"),
            ".",
        )
    )
    for fault in result["faults"]:
        status = Strong(f"{fault['status'].capitalize()}:", _TONES[fault["status"]])
        yield Paragraph((status, f" {telling.fault_title(fault)}."))
        yield Bullets([short(line, 600) for line in telling.fault_lines(fault)])
    for title, items in telling.notes(result):
        yield Paragraph(Strong(title))
        yield Bullets([short(each, 600) for each in items])
    rows, remarks = telling.table_rows(result)
    yield Table(["", "Measure", "BEFORE", "AFTER"], [abridged(list(row)) for row in rows], "ttnn")
    yield from (Paragraph(each, "aside") for each in remarks)
