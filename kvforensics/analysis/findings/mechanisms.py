"""Findings grouped by what went wrong. One fault can show under two causes, and one cause can have two faults."""

from collections import defaultdict
from dataclasses import dataclass

from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.events.model import Record

REJECTED, SHORT_COPY, KEPT_STATE, LATE_COPY = "rejected-transfer", "short-copy", "kept-state", "late-copy"
_OF_A_COPY = {"sent", "landed", "received", "copied"}


@dataclass(frozen=True)
class FindingGroup:
    mechanism: str  # one of those above, or else the cause
    findings: list[Record]

    @property
    def lead(self) -> Record:
        return lead_of(self.findings)

    def examples(self, wanted: int) -> list[Record]:
        """The lead, the first of each other kind, and then the earliest."""
        firsts = {each["kind"]: each for each in reversed(self.findings)}
        chosen = {each["id"]: each for each in (self.lead, *reversed(firsts.values()), *self.findings[:wanted])}
        return list(chosen.values())[: max(wanted, len(firsts))]


def lead_of(findings: list[Record]) -> Record:
    """The earliest of the gravest."""
    return next((each for each in findings if each["kind"] == FOREIGN), findings[0])


def responses(findings: list[Record]) -> int:
    return len({each["response"] for each in findings})


def _mechanism(finding: Record) -> str:
    cause, roles = str(finding["cause"]), {line["role"] for line in finding["witness"]}
    if "rejected" in roles:
        return REJECTED
    if cause == "unfilled-page" and roles & {"short", "filled"}:
        return SHORT_COPY
    if cause == "bad-transfer" and "underfilled" in roles:
        return SHORT_COPY
    if cause == "unfilled-page" and finding["recurrent"]:
        return KEPT_STATE
    return LATE_COPY if cause == "late-write" and roles & _OF_A_COPY else cause


def grouped(findings: list[Record]) -> list[FindingGroup]:
    """Leaks come first, then what touched most responses. A tainted read goes with the read that began the taint."""
    groups: dict[str, list[Record]] = defaultdict(list)
    origins: dict[tuple[str, str], str] = {}
    for each in findings:
        if each["kind"] == TAINTED:
            mechanism = origins.get((each["cause"], each["origin"]["reader"]["request"]), str(each["cause"]))
        else:
            mechanism = origins[each["cause"], each["reader"]["request"]] = _mechanism(each)
        groups[mechanism].append(each)
    ranked = sorted(groups.items(), key=lambda pair: (lead_of(pair[1])["kind"] != FOREIGN, -responses(pair[1])))
    return [FindingGroup(*pair) for pair in ranked]
