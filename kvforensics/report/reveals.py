"""Revealing the text of several findings, where some may not be recoverable."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.analysis.results import Finding
from kvforensics.analysis.views.revelation import Revelation
from kvforensics.errors import BadInput


@dataclass(frozen=True)
class Reveals:
    texts: dict[str, Revelation]  # by finding id
    refused: dict[str, str]  # by finding id, the reason


def reveal_all(capture: Capture, findings: Iterable[Finding], model: PathLike, case: Path) -> Reveals:
    reveals = Reveals({}, {})
    for finding in findings:
        try:
            reveals.texts[finding.id] = capture.reveal(finding.id, model, case)
        except BadInput as error:
            reveals.refused[finding.id] = str(error)
    return reveals
