"""The answer for one request, in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvforensics.analysis.coverage.clearing import STORED, UNCOMPARED
from kvforensics.analysis.requests import explanation
from kvforensics.analysis.requests.explanation import CLEAN, NOT_RECORDED, UNVERIFIED, RequestOutcome
from kvforensics.analysis.results import Request
from kvforensics.analysis.views import display, guard, terminal, wording
from kvforensics.events.guard import STOPPED
from kvforensics.store.spans import Span, in_words
from kvforensics.text import counted, format_time, printable

_MAX_REQUESTS = 20
_HEADLINES = {
    explanation.READ_ANOTHER: "it read another request's KV",
    explanation.READ_WRONG: "it read KV that was wrong",
    explanation.WAS_READ: "its own text was read by another request",
    UNVERIFIED: "not all that concerns it was observed",
    NOT_RECORDED: "it is not in this capture",
    CLEAN: "it read only the KV of its own context, and nobody read its text",
}
_COLOURS = {CLEAN: display.GOOD, UNVERIFIED: display.DOUBT, NOT_RECORDED: display.DOUBT}


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `Capture.explain` returns."""

    result: RequestOutcome

    @property
    def outcomes(self) -> list[str]:
        """All that hold, the most serious first."""
        return list(self.result.outcomes)

    @property
    def number(self) -> int | None:
        """Its number in `requests`. Of several with the id: the one in a finding, or else the one that got furthest."""
        readers = {finding.reader_number for finding in self.result.findings}
        writers = {finding.writer_number for finding in self.result.findings}

        def relevance(request: Request) -> tuple[bool, bool, int, int]:
            return request.number in readers, request.number in writers, request.length, request.number

        return max(self.result.requests, key=relevance).number if self.result.requests else None

    def to_dict(self) -> dict[str, Any]:
        """What `explain --json` prints."""
        return self.result.to_dict()

    def __repr__(self) -> str:
        lines = [f"{self.outcomes[0].upper()}  {_headline(self.result)}", ""]
        lines += [f"    {line}" for line in _details(self.result, separator="\n        ")]
        return "\n".join([*lines, "", *terminal.finding_lines(self.result.findings)]).rstrip()

    def _repr_html_(self) -> str:
        return display.cell(brief_html(self.result), display.findings_html(self.result.findings))


def brief_html(result: RequestOutcome) -> str:
    """Without the proof of its findings."""
    worst = result.outcomes[0]
    banner = display.banner(worst.upper(), _COLOURS.get(worst, display.BAD), _headline(result))
    return banner + display.paragraphs(_details(result, separator="; "))


def _headline(result: RequestOutcome) -> str:
    headlines = dict(_HEADLINES)
    if result.requests:
        headlines[NOT_RECORDED] = "not every attempt is in this capture"
    for outcome in result.contained:
        headlines[outcome] += ", and the guard contained that"
    parts = [headlines[outcome] for outcome in result.outcomes]
    has_read = {explanation.READ_ANOTHER, explanation.READ_WRONG}.intersection(result.outcomes)
    if not has_read and any(output.outcome == STOPPED for output in result.outputs):
        parts.append("the guard stopped it")
    return f"{printable(result.id)}: {'; '.join(parts)}"


def _details(result: RequestOutcome, separator: str) -> Iterator[str]:
    """`separator` goes between a request's description and its positions."""
    for request in result.requests[:_MAX_REQUESTS]:
        yield _description(request) + separator + _positions(request)
    if more := len(result.requests[_MAX_REQUESTS:]):
        yield f"and {more:,} more"
    yield from (f"Guard: {guard.sentence(output)}." for output in result.outputs[:_MAX_REQUESTS])
    if more := len(result.outputs[_MAX_REQUESTS:]):
        yield f"and {more:,} more from the guard"
    for attempt_id in result.not_recorded:
        yield f"{printable(attempt_id)} is not recorded"
    if result.only_in_log:
        yield "Only the gateway's log has this id. It is not ruled out: `scope` gives an estimate."
    if result.similar_ids:
        yield f"The nearest ids: {', '.join(map(printable, result.similar_ids))}"
    if result.doubts:
        yield f"Whether others read its KV is open: {result.doubts[0]}."
        yield from (f"{doubt[0].upper()}{doubt[1:]}." for doubt in result.doubts[1:])
    if result.outcomes == [CLEAN] and result.observed:
        yield f"This holds {in_words([Span(*span) for span in result.observed])}."
    if result.outcomes == [CLEAN] and result.uncompared:
        yield f"Its own KV was not read, but {UNCOMPARED}."
    if result.outcomes == [CLEAN] and result.stored:
        yield f"No recorded request read its KV; {STORED}."


def _description(request: Request) -> str:
    pool = f" in {printable(request.pools[0])}" if request.pools else ""
    prompt = counted(request.prompt_length, "prompt token")
    arrival = f", arrived {format_time(request.arrived)} UTC" if request.arrived else ""
    return f"{wording.name_and_tenant(request)}{pool}: {prompt}{arrival}, {request.status}"


def _positions(request: Request) -> str:
    by_status = {"verified": request.verified, "wrong": request.wrong, "unverified": request.unverified}
    parts = [f"{status} {wording.format_runs('position', runs)}" for status, runs in by_status.items() if runs]
    return "; ".join(parts) or "no reads"
