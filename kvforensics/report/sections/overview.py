"""The first screen of a postmortem, for a manager. It has no slot, position or pool."""

from kvforensics.analysis.comparison import results
from kvforensics.analysis.findings.mechanisms import count_responses
from kvforensics.analysis.tenants.notification import CONTAINED, EXPOSED, POSSIBLY_EXPOSED
from kvforensics.report.data import ReportData
from kvforensics.report.document import Line, Strong, inlines
from kvforensics.report.phrases import listed
from kvforensics.report.sections import fix, follow_up
from kvforensics.text import counted

_STILL_OPEN = {
    results.NOT_FIXED: "The fault occurred again.",
    results.REGRESSED: "It shows a new fault.",
    results.COVERAGE_LOST: "It observed too little to tell.",
    results.INCONCLUSIVE: "It does not prove a fix.",
}


def answers(data: ReportData) -> list[tuple[Line, Line]]:
    """For a capture with findings."""
    return [
        ("What happened", _what_happened(data)),
        ("To whom", _to_whom(data)),
        ("Since when", _since_when(data)),
        ("Is it over", _is_it_over(data)),
        ("Asked of you", _what_is_asked(data)),
    ]


def _what_happened(data: ReportData) -> str:
    mixed = count_responses(data.foreign_reads)
    others = count_responses(data.findings) - mixed
    sentences = ["The server keeps a working memory of each request, its KV cache."]
    if mixed:
        sentences.append(
            f"It computed {counted(mixed, 'answer')} from memory that belonged to another request, so the other "
            "request's text may have shown in what was written."
        )
    if others:
        answers = counted(others, "more answer" if mixed else "answer")
        sentences.append(f"It computed {answers} from memory that was wrong, so what was written may be wrong.")
    if data.is_contained:
        sentences.append("The guard stopped all of that in time, and those clients got an error instead.")
    elif data.summary.guard:
        delivered = count_responses([finding for finding in data.findings if not finding.contained])
        sentences.append(f"The guard is not shown to have stopped {delivered:,} of them in time.")
    return " ".join(sentences)


def _to_whom(data: ReportData) -> str:
    sentences = []
    if exposed := data.tenants_with(EXPOSED):
        sentences.append(f"Text of {listed(exposed)} was exposed.")
    if any(status.tenant is None and status.requests_exposed for status in data.tenants):
        sentences.append("Text was exposed whose customer is not known yet.")
    if contained := data.tenants_with(CONTAINED):
        sentences.append(f"Text of {listed(contained)} was read, but reached nobody.")
    if not sentences:
        sentences.append("No customer's own text was seen to reach another.")
    if possibly := data.tenants_with(POSSIBLY_EXPOSED):
        sentences.append(f"Exposure cannot be ruled out for {listed(possibly)}.")
    if served := [
        status.tenant or "a customer who is not known" for status in data.tenants if status.requests_served_wrong
    ]:
        sentences.append(f"The affected answers went to {listed(served)}.")
    in_reach: list[str] = data.estimate.tenants_in_reach["tenant"].dropna().tolist() if data.estimate else []
    named = {*exposed, *possibly}
    if others := [tenant for tenant in in_reach if tenant not in named]:
        sentences.append(f"Outside the recording, the gateway's log does not rule out {listed(others)}.")
    return " ".join(sentences)


def _since_when(data: ReportData) -> str:
    times = [finding.first_read.time for finding in data.findings if finding.first_read.time]
    seen = f"First recorded on {data.format_second(min(times))} UTC. " if times and data.has_dates else ""
    estimate = data.estimate
    if estimate and estimate.likely_span:
        likely = counted(len(estimate.likely), "more answer")
        first = data.format_time(estimate.likely_span.start)[:10]
        return f"{seen}The gateway's log suggests {likely}, the first on {first}. That is an estimate."
    return f"{seen}When it began is not known, as the recording covers only its own period."


def _is_it_over(data: ReportData) -> Line:
    if data.comparison is None:
        return Strong("Not known", "doubt"), ". No recording from after a fix has been checked."
    still_open = _STILL_OPEN.get(data.comparison.outcome)
    return (*inlines(fix.in_brief(data.comparison)), *([f" {still_open}"] if still_open else []))


def _what_is_asked(data: ReportData) -> str:
    sentences = []
    if told := [str(status.tenant) for status in data.tenants if status.must_be_told]:
        sentences.append(f"Decide what to tell {listed(told)}.")
    if any(status.requests_exposed or status.status == POSSIBLY_EXPOSED for status in data.tenants):
        sentences.append("Ask today whether personal data is concerned, as a legal deadline may be running.")
    if data.comparison is None or data.comparison.outcome != results.FIXED:
        sentences.append("Have the fault fixed, and the fix confirmed by a new recording.")
    if follow_up.open_topics(data):
        sentences.append("Name someone to answer the open questions below.")
    return " ".join(sentences) or "Nothing further."
