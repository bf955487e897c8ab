"""Which sections a report has, and in what order."""

from collections.abc import Iterable, Iterator
from itertools import chain

import kvforensics
from kvforensics.report.document import Block, Document, Section
from kvforensics.report.inquiry import Inquiry
from kvforensics.report.sections import (
    cause,
    coverage,
    evidence,
    fix,
    impact,
    people,
    reach,
    remedies,
    revealed,
    summary,
    timeline,
)


def compose(inquiry: Inquiry) -> Document:
    kind = "Capture report" if not inquiry.findings else "Bug report" if inquiry.redacted else "Postmortem"
    sections = [Section(title, list(blocks)) for title, blocks in _sections(inquiry)]
    return Document(
        kind,
        summary.title(inquiry),
        list(summary.front(inquiry)),
        [each for each in sections if each.blocks],
        f"Written by kvforensics {kvforensics.__version__}."
        + " It names tenants and requests; for readers outside, write it with --redact." * inquiry.dated,
    )


def _sections(inquiry: Inquiry) -> Iterator[tuple[str, Iterable[Block]]]:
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
        yield people.FOLLOW_UP, people.follow_up(inquiry)
        yield people.FURTHER, people.further(inquiry)
    yield evidence.TITLE, evidence.blocks(inquiry)
