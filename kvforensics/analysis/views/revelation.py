"""Revealed text, as the terminal and a notebook show it."""

from kvforensics.analysis.reveal.revelation import CONFIDENT, UNSURE, RevealedText
from kvforensics.analysis.views import display, sensitive_output
from kvforensics.text import counted, printable

_SOURCES = {"tokens": "stored tokens", "kv": "stored KV", "log": "the gateway's log"}


class Revelation(RevealedText):
    """What `Capture.reveal` returns. Only its `repr` is safe to print."""

    @classmethod
    def of(cls, revealed: RevealedText) -> "Revelation":
        return cls(**vars(revealed))

    def __repr__(self) -> str:
        lines = [
            f"{self.finding}  {self._headline()}",
            *_quoted(self.text),
            *(f"    {line}" for line in self._remarks()),
        ]
        if self.surfaced_text:
            lines += _quoted(self.surfaced_text)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return display.cell(
            display.banner(self.finding, display.BAD, self._headline()),
            display.quoted(self.text),
            display.paragraphs(self._remarks()),
            display.quoted(self.surfaced_text) if self.surfaced_text else "",
        )

    def _ipython_display_(self) -> None:
        sensitive_output.show(self._repr_html_(), repr(self), f"{self.finding}  {self._headline()}")

    @property
    def sources(self) -> str:
        """In words, where the tokens came from."""
        used = {row.source for row in self.rows}
        return " and ".join(words for source, words in _SOURCES.items() if source in used)

    @property
    def unsure_count(self) -> int:
        return sum(row.confidence < CONFIDENT for row in self.rows)

    def _headline(self) -> str:
        doubts = f"; {self.unsure_count:,} not known for sure, shown as {UNSURE}" if self.unsure_count else ""
        return f"{counted(len(self.rows), 'exposed token')}, from {self.sources}{doubts}"

    def _remarks(self) -> list[str]:
        surfaced = f"{sensitive_output.MARKER} {self.surfaced} ({self.reason})"
        return [self.checked, surfaced] if self.checked else [surfaced]


def _quoted(text: str) -> list[str]:
    """Each line gets a bar in front, so that a customer's text cannot pass for our output."""
    return [f"    | {printable(line)}" for line in text.split("\n")]
