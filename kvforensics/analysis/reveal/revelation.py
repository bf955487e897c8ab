"""What a reveal finds."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from kvforensics.events.model import Record

CONFIDENT = 0.9
UNSURE = "\N{REPLACEMENT CHARACTER}"


class RevealedToken(NamedTuple):
    position: int
    token: int | None = None
    text: str | None = None
    confidence: float = 0.0
    source: str | None = None  # "tokens", "kv" or "log"


@dataclass(frozen=True, repr=False)
class RevealedText:
    """Its texts are a customer's, and are not escaped."""

    finding: str
    text: str
    surfaced: str  # whether the reader's answer repeats it: yes, no or unknown
    surfaced_text: str | None
    reason: str
    rows: tuple[RevealedToken, ...]
    checked: str | None  # of a text from the gateway's log: what the capture confirms of it, and what it cannot

    @property
    def tokens(self) -> pd.DataFrame:
        """One row for each of the writer's exposed positions, with the best guess even where `text` has none."""
        return pd.DataFrame(self.rows, columns=RevealedToken._fields).astype({"token": "Int64"})

    def to_dict(self) -> Record:
        return {
            "finding": self.finding,
            "text": self.text,
            "surfaced": self.surfaced,
            "surfaced_text": self.surfaced_text,
            "reason": self.reason,
            "checked": self.checked,
            "tokens": [row._asdict() for row in self.rows],
        }
