"""Who may have sent disclosed text in requests that the capture no longer has."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvforensics.analysis.part import Part
from kvforensics.events.model import Record


@dataclass(frozen=True)
class PossibleSenders:
    tenants: frozenset[str] = frozenset()
    anyone: bool = False  # some of those requests have no known tenant, or nothing was kept of them


def possible_senders(parts: Sequence[Part], findings: list[Record], exposures: list[Record]) -> PossibleSenders:
    disclosed = any(each["request_numbers"] for each in exposures)
    return PossibleSenders(anyone=disclosed and any(part.results.since for part in parts))
