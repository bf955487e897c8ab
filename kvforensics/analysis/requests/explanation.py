"""The answer for one request: what it read, and who read its own."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvforensics.analysis.coverage.clearing import UNCOMPARED, Clearing
from kvforensics.analysis.views import display, terminal, wording
from kvforensics.analysis.views.wording import counted, printable
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import Record
from kvforensics.store.spans import Span, in_words

READ_ANOTHERS, READ_WRONG, WAS_READ, UNVERIFIED, NOT_RECORDED, CLEAN = _WORST_FIRST = (
    *("read-another", "read-wrong", "was-read"),
    *("unverified", "not-recorded", "clean"),
)
_HEADLINES = {
    READ_ANOTHERS: "it read another request's KV",
    READ_WRONG: "it read KV that was wrong",
    WAS_READ: "its own text was read by another request",
    UNVERIFIED: "not all that concerns it was observed",
    NOT_RECORDED: "it is not in this capture",
    CLEAN: "it read only the KV of its own context, and nobody read its text",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    _facts: Record

    @property
    def outcomes(self) -> list[str]:
        """All that hold, the gravest first."""
        return list(self._facts["outcomes"])

    @property
    def number(self) -> int | None:
        """Its number in `requests`. Of several with the id: the one in a finding, or else the one that got furthest."""
        findings = self._facts["findings"]
        readers, writers = ({each[role] for each in findings} for role in ("reader_number", "writer_number"))
        ranked = (
            (each["number"] in readers, each["number"] in writers, each["length"], each["number"])
            for each in self._facts["requests"]
        )
        return max(ranked, default=(None,))[-1]

    def to_dict(self) -> Record:
        """What `explain --json` prints."""
        return copy.deepcopy(self._facts)

    def __repr__(self) -> str:
        lines = [f"{self.outcomes[0].upper()}  {self._headline()}", ""]
        lines += [f"    {line}" for line in self._details("\n        ")]
        return "\n".join([*lines, "", *terminal.finding_lines(self._facts["findings"])]).rstrip()

    def _repr_html_(self) -> str:
        colour = {CLEAN: display.GOOD, UNVERIFIED: display.DOUBT, NOT_RECORDED: display.DOUBT}
        return display.cell(
            display.banner(self.outcomes[0].upper(), colour.get(self.outcomes[0], display.BAD), self._headline()),
            display.paragraphs(self._details("; ")),
            display.findings_html(self._facts["findings"]),
        )

    def _headline(self) -> str:
        partly = {NOT_RECORDED: "not every attempt is in this capture"} if self._facts["requests"] else {}
        return f"{printable(self._facts['id'])}: {'; '.join((_HEADLINES | partly)[each] for each in self.outcomes)}"

    def _details(self, before_positions: str) -> list[str]:
        facts = self._facts
        lines = [before_positions.join(_request_lines(each)) for each in facts["requests"][: terminal.MAX_FINDINGS]]
        if more := len(facts["requests"][terminal.MAX_FINDINGS :]):
            lines.append(f"and {more:,} more")
        lines += [f"{printable(each)} is not recorded" for each in facts["not_recorded"]]
        if facts["doubts"]:
            first, *others = facts["doubts"]
            lines += [
                f"Whether others read its KV is open: {first}.",
                *(f"{each[0].upper()}{each[1:]}." for each in others),
            ]
        if self.outcomes == [CLEAN] and facts["observed"]:
            lines.append(f"This holds {in_words([Span(*each) for each in facts['observed']])}.")
        if self.outcomes == [CLEAN] and facts["uncompared"]:
            lines.append(f"Its own KV was not read, but {UNCOMPARED}.")
        return lines


def _request_lines(request: Record) -> tuple[str, str]:
    arrival = (
        f", arrived {wording.format_moment({'time': request['arrived']}, date=True)} UTC" if request["arrived"] else ""
    )
    positions = [
        f"{how} {wording.format_runs('position', request[how])}"
        for how in ("verified", "wrong", "unverified")
        if request[how]
    ]
    what = f"{counted(request['prompt_length'], 'prompt token')}{arrival}, {request['status']}"
    where = f" in {printable(request['pools'][0])}" if request["pools"] else ""
    return f"{wording.name_and_tenant(request)}{where}: {what}", "; ".join(positions) or "no reads"


def explain(
    name: str,
    found: dict[str, list[Record]],
    summary: Record,
    clearing: Clearing,
    exposures_of: Callable[[Collection[int]], list[Record]],
) -> Explanation:
    """`found` has the requests of each attempt: of each id that a gateway's log has for the name, or of the name."""
    own = {each["number"]: each for records in found.values() for each in records}
    missing = [each for each, records in found.items() if not records]
    read = [each for each in summary["findings"] if each["reader_number"] in own]
    disclosures = {each["finding"] for each in exposures_of(own) if own.keys() & each["request_numbers"]}
    clearance = clearing.of_requests(list(own.values()))
    doubts = clearance.doubts if own and not disclosures else []
    holds = {
        READ_ANOTHERS: any(each["kind"] == FOREIGN for each in read),
        READ_WRONG: any(each["kind"] != FOREIGN for each in read),
        WAS_READ: bool(disclosures),
        UNVERIFIED: bool(doubts)
        or any(each["unverified"] or each["verdict"] == "inconclusive" for each in own.values()),
        NOT_RECORDED: bool(missing),
    }
    return Explanation(
        {
            "id": name,
            "outcomes": [outcome for outcome in _WORST_FIRST if holds.get(outcome)] or [CLEAN],
            "requests": list(own.values()),
            "not_recorded": missing,
            "doubts": doubts,
            "uncompared": clearance.uncompared,
            "observed": [] if clearance.doubts else [list(span) for span in clearance.spans],
            "findings": [
                each for each in summary["findings"] if each["reader_number"] in own or each["id"] in disclosures
            ],
        }
    )
