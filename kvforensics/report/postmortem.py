"""Writing the postmortem: which sections it has, in what order, and in which files."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import kvforensics
from kvforensics.analysis import api, custody
from kvforensics.analysis.capture import Capture, PathLike, analysis_of
from kvforensics.report import to_html, to_markdown
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Document, DocumentSection
from kvforensics.report.options import HTML_SUFFIXES, ReportOptions
from kvforensics.report.output import write_private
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


class WrittenReport(NamedTuple):
    files: list[Path]
    remarks: list[str]  # for the user who asked for it; not yet escaped for a terminal


def postmortem(
    capture: Capture,
    path: PathLike,
    notes: PathLike | None = None,
    redact: bool = False,
    model: PathLike | None = None,
    case: PathLike | None = None,
    after: Capture | PathLike | None = None,
) -> list[Path]:
    """Write one `.html` file, or `.md` with its figures beside it, and return the files.

    `notes` is a file of what only a person knows. With `model` the exposed text is quoted, which is logged in `case`.
    `after` is a later capture, by which the report says whether the fault is fixed.
    """
    analysis_of(capture)  # refuses a path
    notes_file = None if notes is None else Path(notes).expanduser()
    options = ReportOptions(Path(path).expanduser(), notes_file, redact, model, Path(case or ReportOptions.case), after)
    return write_report(capture, options).files


def write_report(capture: Capture, options: ReportOptions) -> WrittenReport:
    folders = custody.folders(capture.analysis)
    if options.redact:
        # It is written from a copy that has only allowed fields, so no section and no picture can name anyone.
        with tempfile.TemporaryDirectory(prefix="kvforensics-") as scratch:
            copy = kvforensics.open(api.export_redacted(capture, Path(scratch) / "copy", minimal=False))
            data = ReportData(copy, options, folders)
            document = _document(data)
    else:
        data = ReportData(capture, options, folders)
        document = _document(data)
    files = _render(document, options.output)
    protected = [capture, data.comparison.after] if data.comparison else [capture]
    write_private(dict(reversed(files.items())), *protected)  # the report last, once its figures are there
    return WrittenReport(list(files), list(_remarks(data)))


def _document(data: ReportData) -> Document:
    kind = "Capture report"
    if data.findings:
        kind = "Bug report" if data.redacted else "Postmortem"
    footer = f"Written by kvforensics {kvforensics.__version__}."
    if data.has_dates:
        footer += " It names tenants and requests; for readers outside, write it with --redact."
    sections = [DocumentSection(title, list(blocks)) for title, blocks in _sections(data)]
    filled = [section for section in sections if section.blocks]
    return Document(kind, summary.title(data), list(summary.front(data)), filled, footer)


def _sections(data: ReportData) -> Iterator[tuple[str, Iterable[Block]]]:
    yield summary.TITLE, summary.blocks(data)
    if data.findings and data.redacted:
        yield impact.TITLE, impact.responses(data)
    elif data.findings:
        yield impact.TITLE, chain(impact.responses(data), impact.whose_data(data), revealed.blocks(data))
        yield reach.TITLE, reach.blocks(data)
    elif not data.redacted and any(status.tenant is not None for status in data.tenants):
        yield "Tenants", impact.tenants(data)
    yield timeline.TITLE, timeline.blocks(data)
    if data.findings:
        yield cause.TITLE, cause.blocks(data)
        yield cause.TRIGGER, cause.trigger(data)
    yield coverage.DETECTION, coverage.detection(data)
    yield coverage.TITLE, coverage.blocks(data)
    yield remedies.title(data), remedies.blocks(data)
    if data.comparison:
        yield fix.TITLE, fix.blocks(data.comparison)
    if not data.redacted:
        yield follow_up.TITLE, follow_up.blocks(data)
        yield follow_up.FURTHER_NOTES, follow_up.further_notes(data)
    yield evidence.TITLE, evidence.blocks(data)


def _render(document: Document, path: Path) -> dict[Path, bytes]:
    """The report, and then any figures that are files of their own."""
    if path.suffix.lower() in HTML_SUFFIXES:
        return {path: to_html.render(document).encode()}
    names = {figure.name: f"{path.stem}-{figure.name}.png" for figure in document.figures()}
    figures = {path.with_name(names[figure.name]): figure.png for figure in document.figures()}
    return {path: to_markdown.render(document, names).encode(), **figures}


def _remarks(data: ReportData) -> Iterator[str]:
    notes_file = data.options.notes_file
    if data.redacted:
        if notes_file:
            yield "The notes are left out of a redacted report."
        return
    for why in dict.fromkeys(data.reveals.refused.values()):
        yield f"Not revealed: {why}."
    if data.estimate_error:
        yield f"The gateway's log gives no estimate: {data.estimate_error}."
    if custody.state(data.evidence) == custody.ALTERED:
        yield "The evidence does not match its manifest, and the report says so."
    if data.notes.others:
        headings = ", ".join(repr(heading) if heading else "the text at the top" for heading, _ in data.notes.others)
        yield f"Under {follow_up.FURTHER_NOTES!r}, as they answer none of the blank's questions: {headings}."
    if unanswered := ", ".join(topic.heading for topic in follow_up.open_topics(data)):
        how = f"in {notes_file}" if notes_file else "with --notes FILE; --blank-notes prints one"
        yield f"Still open: {unanswered}. Answer them {how}."
