"""What a report is asked to contain."""

from dataclasses import dataclass, field
from pathlib import Path

from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.errors import BadInput
from kvforensics.report import notes
from kvforensics.store import folder

HTML_SUFFIXES = (".html", ".htm")
_MARKDOWN_SUFFIXES = (".md", ".markdown")


@dataclass
class ReportOptions:
    """The options are validated and the notes are read here, so that a mistake shows before the slow analysis."""

    output: Path
    notes_file: Path | None = None
    redact: bool = False
    model: PathLike | None = None  # if given, exposed text is quoted
    case: Path = Path("case")  # where that is logged
    after: Capture | PathLike | None = None
    answers: notes.Notes = field(init=False)  # what `notes_file` holds

    def __post_init__(self) -> None:
        if self.output.suffix.lower() not in HTML_SUFFIXES + _MARKDOWN_SUFFIXES:
            raise BadInput(f"cannot tell the format of {self.output}; end its name in .html or .md")
        if self.redact and self.model is not None:
            raise BadInput("a redacted report never quotes text; write one with --redact and another with --reveal")
        if self.redact and self.after is not None:
            raise BadInput("a comparison is not redacted; write one report with --redact and another with --after")
        if not isinstance(self.after, Capture | None):
            folder.find_captures(Path(self.after).expanduser())  # raises if there is none
        self.answers = notes.read(self.notes_file) if self.notes_file else notes.Notes()
        if notes.is_notes_file(self.output, self.notes_file):
            raise BadInput(f"{self.output} holds notes, which the report would overwrite; choose another name for it")

    @property
    def flags(self) -> list[str]:
        """The flags of `kvforensics report` that write the same report."""
        flags = [f"--notes={self.notes_file}"] if self.notes_file else []
        if self.model is not None:
            flags += ["--reveal", f"--model={self.model}", f"--case={self.case}"]
        if not isinstance(self.after, Capture | None):
            flags.append(f"--after={self.after}")
        return [*flags, f"--output={self.output.name}"]
