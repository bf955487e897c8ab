"""All that the sections of one report are written from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.comparison import Comparison
from kvforensics.analysis.custody import EvidenceFolder
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.redaction.pseudonyms import REDACTED_START_TIME
from kvforensics.analysis.reveal import Revelation
from kvforensics.analysis.scope.trigger import trigger
from kvforensics.analysis.views import wording
from kvforensics.events.model import Record
from kvforensics.report.estimate import Estimate, estimate
from kvforensics.report.notes import Notes
from kvforensics.report.phrases import abridged, engine_name
from kvforensics.report.whose import Whose, whose

_EXAMPLES = 3


@dataclass(frozen=True)
class Reveals:
    model: str
    case: str
    texts: dict[str, Revelation]
    refused: dict[str, str]  # by finding, why


@dataclass(frozen=True)
class ReportData:
    capture: Capture
    evidence: list[EvidenceFolder]
    notes: Notes = field(default_factory=Notes)
    options: tuple[str, ...] = ()  # of the command that writes this report
    reveals: Reveals | None = None
    redacted: bool = False  # then `capture` is the redacted copy, and `evidence` the original's
    comparison: Comparison | None = None  # with a later capture

    @property
    def summary(self) -> Record:
        return self.capture._summary

    @property
    def findings(self) -> list[Record]:
        return self.capture._summary["findings"]  # type: ignore[no-any-return]

    @cached_property
    def groups(self) -> list[mechanisms.FindingGroup]:
        return mechanisms.grouped(self.findings)

    @cached_property
    def examples(self) -> dict[str, list[Record]]:
        """By mechanism, the findings that are shown with their witness."""
        return {group.mechanism: abridged(group.examples(_EXAMPLES)) for group in self.groups}

    @cached_property
    def requests(self) -> dict[int, Record]:
        return {each["number"]: each for each in self.capture._requests}

    @cached_property
    def trigger(self) -> Record:
        return trigger(self.capture)

    @cached_property
    def whose(self) -> Whose:
        return whose(self.capture)

    @cached_property
    def estimate(self) -> Estimate | None:
        return estimate(self.capture) if self.findings else None

    @cached_property
    def sources(self) -> list[Record]:
        return [each for part in self.capture._parts for each in part.results.sources.values()]

    @cached_property
    def releases(self) -> list[tuple[str, str]]:
        pairs = ((str(each.get("engine")), str(each.get("version", ""))) for each in self.sources)
        return list(dict.fromkeys(pairs))

    @property
    def engines(self) -> str:
        return ", ".join(engine_name(*each) for each in self.releases)

    @cached_property
    def period(self) -> tuple[float, float] | None:
        """From the first arrival, or the start of the window, to the last event."""
        spans = self.capture._coverage.recorded
        return (spans[0].start, spans[-1].stop) if spans else None

    @cached_property
    def dated(self) -> bool:
        """A redacted copy's clock was reset, so its dates would mislead."""
        return not any(part.results.capture.get("redacted") for part in self.capture._parts)

    def when(self, time: float, date: bool = True) -> str:
        return wording.format_moment({"time": time}, date) if self.dated else f"{time - REDACTED_START_TIME:+,.3f} s"

    def moment(self, of: dict[str, Any]) -> str:
        return self.when(of["time"], date=False) if of["time"] else wording.format_moment(of)
