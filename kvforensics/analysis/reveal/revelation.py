"""What a reveal returns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from kvforensics.analysis.views import display, sensitive_output
from kvforensics.analysis.views.wording import counted, printable

CONFIDENT = 0.9
UNSURE = "\N{REPLACEMENT CHARACTER}"

_COLUMNS = ("position", "token", "text", "confidence", "source")
_SOURCES = {"tokens": "stored tokens", "kv": "stored KV"}


@dataclass(frozen=True, repr=False)
class Revelation:
    """Its texts are a customer's, and are not escaped. Only `repr` is safe to print."""

    finding: str
    text: str
    surfaced: str  # yes, no or unknown
    surfaced_text: str | None
    reason: str
    _rows: tuple[tuple[int, int | None, str | None, float, str | None], ...]

    @property
    def tokens(self) -> pd.DataFrame:
        """One row for each of the writer's exposed positions, with the best guess even where `text` has none."""
        return pd.DataFrame(self._rows, columns=_COLUMNS).astype({"token": "Int64"})

    def to_dict(self) -> dict[str, Any]:
        return {
            "finding": self.finding,
            "text": self.text,
            "surfaced": self.surfaced,
            "surfaced_text": self.surfaced_text,
            "reason": self.reason,
            "tokens": [dict(zip(_COLUMNS, row, strict=True)) for row in self._rows],
        }

    def __repr__(self) -> str:
        answer = _quoted(self.surfaced_text) if self.surfaced_text else []
        return "\n".join([f"{self.finding}  {self._headline()}", *_quoted(self.text), f"    {self._fate()}", *answer])

    def _repr_html_(self) -> str:
        return display.cell(
            display.banner(self.finding, display.BAD, self._headline()),
            display.quoted(self.text),
            display.paragraphs([self._fate()]),
            display.quoted(self.surfaced_text) if self.surfaced_text else "",
        )

    def _ipython_display_(self) -> None:
        sensitive_output.show(self._repr_html_(), repr(self), f"{self.finding}  {self._headline()}")

    def _headline(self) -> str:
        used = {source for *_, source in self._rows}
        sources = " and ".join(words for source, words in _SOURCES.items() if source in used)
        unsure = sum(confidence < CONFIDENT for *_, confidence, _ in self._rows)
        doubts = f"; {unsure:,} not known for sure, shown as {UNSURE}" if unsure else ""
        return f"{counted(len(self._rows), 'exposed token')}, from {sources}{doubts}"

    def _fate(self) -> str:
        return f"{sensitive_output.FATE} {self.surfaced} ({self.reason})"


def _quoted(text: str) -> list[str]:
    """The margin keeps a line of the text from passing for one of ours."""
    return [f"    | {printable(line)}" for line in text.split("\n")]
