"""Which sections a report has, and in what order."""

from collections.abc import Iterable, Iterator
from itertools import chain

import kvforensics
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Document, DocumentSection
from kvforensics.report.sections import (
    cause,
    coverage,
    evidence,
    fix,
    follow_up,
    impact,
    reach,
    remedies,
    revealed,
    summary,
    timeline,
)


def compose(inquiry: ReportData) -> Document:
    kind = "Capture report" if not inquiry.findings else "Bug report" if inquiry.redacted else "Postmortem"
    sections = [DocumentSection(title, list(blocks)) for title, blocks in _sections(inquiry)]
    return Document(
        kind,
        summary.title(inquiry),
        list(summary.front(inquiry)),
        [each for each in sections if each.blocks],
        f"Written by kvforensics {kvforensics.__version__}."
        + " It names tenants and requests; for readers outside, write it with --redact." * inquiry.dated,
    )


def _sections(inquiry: ReportData) -> Iterator[tuple[str, Iterable[Block]]]:
    internal = not inquiry.redacted
    yield summary.TITLE, summary.blocks(inquiry)
    if inquiry.findings:
        yield impact.TITLE, chain(impact.blocks(inquiry), revealed.blocks(inquiry) if internal else ())
        yield reach.TITLE, reach.blocks(inquiry) if internal else ()
    elif internal and any(row["tenant"] is not None for row in inquiry.whose.tenants):
        yield "Tenants", impact.tenants(inquiry)
    yield timeline.TITLE, timeline.blocks(inquiry)
    if inquiry.findings:
        yield cause.TITLE, cause.blocks(inquiry)
        yield cause.TRIGGER, cause.trigger(inquiry)
    yield coverage.DETECTION, coverage.detection(inquiry)
    yield coverage.TITLE, coverage.blocks(inquiry)
    yield remedies.title(inquiry), remedies.blocks(inquiry)
    if inquiry.comparison:
        yield fix.TITLE, fix.blocks(inquiry.comparison)
    if internal:
        yield follow_up.FOLLOW_UP, follow_up.follow_up(inquiry)
        yield follow_up.FURTHER, follow_up.further(inquiry)
    yield evidence.TITLE, evidence.blocks(inquiry)
