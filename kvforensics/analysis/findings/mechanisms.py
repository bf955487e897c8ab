"""Findings grouped by the fault behind them. One fault can show under two causes, and one cause can have two faults."""

from collections import defaultdict
from dataclasses import dataclass

from kvforensics.analysis.results import Finding
from kvforensics.check.causes import CAUSES
from kvforensics.check.results import FOREIGN, TAINTED


@dataclass(frozen=True)
class FindingGroup:
    mechanism: str  # its name in check/causes.py
    findings: list[Finding]

    @property
    def primary(self) -> Finding:
        return primary_finding(self.findings)

    def examples(self, wanted: int) -> list[Finding]:
        """The findings to show: the primary one, the first of each other kind, and then the earliest."""
        first_of_kind = {finding.kind: finding for finding in reversed(self.findings)}
        candidates = [self.primary, *reversed(first_of_kind.values()), *self.findings[:wanted]]
        distinct = {finding.id: finding for finding in candidates}
        return list(distinct.values())[: max(wanted, len(first_of_kind))]


def primary_finding(findings: list[Finding]) -> Finding:
    """The earliest leak, or else the earliest finding."""
    return next((finding for finding in findings if finding.kind == FOREIGN), findings[0])


def count_responses(findings: list[Finding]) -> int:
    return len({finding.response for finding in findings})


def _mechanism(finding: Finding) -> str:
    roles = {event.role for event in finding.witness}
    return CAUSES[finding.cause].mechanism_for(roles, finding.recurrent).name


def group_by_mechanism(findings: list[Finding]) -> list[FindingGroup]:
    """Leaks come first, then the groups with most responses. A tainted read joins the read that began the taint."""
    by_mechanism: dict[str, list[Finding]] = defaultdict(list)
    mechanism_of_read: dict[tuple[str, str], str] = {}  # by cause and reader
    for finding in findings:
        if finding.kind == TAINTED and finding.origin:
            mechanism = mechanism_of_read.get((finding.cause, finding.origin.reader.request), finding.cause)
        else:
            mechanism = _mechanism(finding)
            mechanism_of_read[finding.cause, finding.reader.request] = mechanism
        by_mechanism[mechanism].append(finding)
    groups = [FindingGroup(mechanism, members) for mechanism, members in by_mechanism.items()]
    return sorted(groups, key=lambda group: (group.primary.kind != FOREIGN, -count_responses(group.findings)))
