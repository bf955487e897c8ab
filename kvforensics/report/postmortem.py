"""From a capture to the files of its postmortem."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis import custody
from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.analysis.comparison import Comparison, compare
from kvforensics.analysis.redaction import export_redacted
from kvforensics.errors import BadInput
from kvforensics.report import notes as notes_file
from kvforensics.report import outline, to_html, to_markdown
from kvforensics.report.data import ReportData
from kvforensics.report.document import Document
from kvforensics.report.output import write_all_private
from kvforensics.report.sections import follow_up, revealed
from kvforensics.store import folder

_FORMATS = {".html": "html", ".htm": "html", ".md": "md", ".markdown": "md"}


class Written(NamedTuple):
    files: list[Path]
    remarks: list[str]  # for whoever asked; not safe for a terminal


@dataclass(frozen=True)
class ReportOptions:
    """What is asked for. It is checked when it is made, so before any wait."""

    path: Path
    notes: Path | None = None
    redact: bool = False
    model: PathLike | None = None
    case: Path = Path("case")
    after: Capture | PathLike | None = None

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in _FORMATS:
            raise BadInput(f"cannot tell the format of {self.path}; end its name in .html or .md")
        if self.redact and self.model is not None:
            raise BadInput("a redacted report never quotes text; write one with --redact and another with --reveal")
        if self.redact and self.after is not None:
            raise BadInput("a comparison is not redacted; write one report with --redact and another with --after")
        if not isinstance(self.after, Capture | None):
            folder.find_captures(Path(self.after).expanduser())
        if self.notes:
            notes_file.read(self.notes)
        if notes_file.is_notes_file(self.path, self.notes):
            raise BadInput(f"{self.path} holds notes, which the report would overwrite; choose another name for it")

    def options(self) -> tuple[str, ...]:
        noted = [f"--notes={self.notes}"] * bool(self.notes)
        shown = ["--reveal", f"--model={self.model}", f"--case={self.case}"] * (self.model is not None)
        later = [f"--after={self.after}"] * (not isinstance(self.after, Capture | None))
        return *noted, *shown, *later, f"--output={self.path.name}"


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
    noted = None if notes is None else Path(notes).expanduser()
    return write(
        capture, ReportOptions(Path(path).expanduser(), noted, redact, model, Path(case or ReportOptions.case), after)
    ).files


def write(capture: Capture, order: ReportOptions) -> Written:
    comparison = None if order.after is None else compare(capture, order.after)
    document, remarks = _redacted(capture, order) if order.redact else _whole(capture, order, comparison)
    return Written(_save(document, order.path, capture, *[comparison.after] if comparison else ()), remarks)


def _whole(capture: Capture, order: ReportOptions, comparison: Comparison | None) -> tuple[Document, list[str]]:
    notes = notes_file.read(order.notes) if order.notes else notes_file.Notes()
    reveals = None if order.model is None else revealed.reveal(capture, order.model, order.case)
    inquiry = ReportData(capture, custody.folders(capture), notes, order.options(), reveals, comparison=comparison)
    remarks = [f"Not revealed: {why}." for why in dict.fromkeys(reveals.refused.values())] if reveals else []
    if custody.state(inquiry.evidence) == custody.ALTERED:
        remarks.append("The evidence does not match its manifest, and the report says so.")
    if notes.others:
        kept = ", ".join(repr(heading) if heading else "the text at the top" for heading, _ in notes.others)
        remarks.append(f"Under {follow_up.FURTHER!r}, as they answer none of the blank's questions: {kept}.")
    if unanswered := ", ".join(topic.heading for topic in follow_up.still_open(inquiry)):
        how = f"in {order.notes}" if order.notes else "with --notes FILE; --blank-notes prints one"
        remarks.append(f"Still open: {unanswered}. Answer them {how}.")
    return outline.compose(inquiry), remarks


def _redacted(capture: Capture, order: ReportOptions) -> tuple[Document, list[str]]:
    """It is written from a copy that has only allowed fields, so no section and no picture can name anyone."""
    with tempfile.TemporaryDirectory(prefix="kvforensics-") as private:
        copy = Capture(export_redacted(capture, Path(private) / "copy", minimal=False))
        inquiry = ReportData(copy, custody.folders(capture), redacted=True)
        return outline.compose(inquiry), ["The notes are left out of a redacted report."] * bool(order.notes)


def _save(document: Document, path: Path, *captures: Capture) -> list[Path]:
    if _FORMATS[path.suffix.lower()] == "html":
        files = {path: to_html.render(document).encode()}
    else:
        names = {each.name: f"{path.stem}-{each.name}.png" for each in document.figures()}
        files = {path: to_markdown.render(document, names).encode()}
        files |= {path.with_name(names[each.name]): each.png for each in document.figures()}
    write_all_private(dict(reversed(files.items())), *captures)  # the report last, once its figures are there
    return list(files)
