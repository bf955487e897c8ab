"""The first page: the verdict, and a short answer to each question that the rest answers at length."""

from collections.abc import Iterator

from kvforensics.analysis import custody
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.tenants.notification import EXPOSED, POSSIBLY_EXPOSED, UNATTRIBUTED
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.events.model import Record
from kvforensics.report import notes, prose
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Callout, DefinitionList, Line, Paragraph, Strong, link
from kvforensics.report.faults import FAULTS
from kvforensics.report.phrases import abridged, listed, sentence, short
from kvforensics.report.sections import cause, coverage, evidence, fix, follow_up, impact, reach, remedies, revealed

TITLE = "Summary"
_TONES = {"leak": "bad", "corrupt": "bad", "inconclusive": "doubt", "clean": "good"}
_TITLES = {
    "leak": "KV-cache leak",
    "corrupt": "KV-cache corruption",
    "inconclusive": "KV-cache leak neither found nor ruled out",
    "clean": "No KV-cache leak in this capture",
}


def _own_title(inquiry: ReportData) -> tuple[str, str]:
    """The title that the notes give, and whatever else stands under that heading."""
    text = inquiry.notes.texts.get(notes.TITLE, "")
    first, _, rest = text.partition("\n")
    return (first.strip(), rest) if inquiry.notes.answers(notes.TITLE) else ("", text)


def title(inquiry: ReportData) -> str:
    versioned = inquiry.findings and len(inquiry.releases) == 1 and inquiry.releases[0][1]
    return _own_title(inquiry)[0] or _TITLES[inquiry.summary["verdict"]] + f" in {inquiry.engines}" * bool(versioned)


def front(inquiry: ReportData) -> Iterator[Block]:
    verdict = inquiry.summary["verdict"]
    yield Callout(verdict, sentence(wording.headline(inquiry.summary)), _TONES[verdict])
    if custody.state(inquiry.evidence) == custody.ALTERED:
        warning = "The evidence does not match its manifest, so nothing here can be relied on until that is explained."
        yield Callout("Altered", warning, "bad")
    if inquiry.reveals and inquiry.reveals.texts:
        yield Callout("Restricted", ("This copy quotes customers' text, under ", link(revealed.TITLE), "."), "bad")
    if not inquiry.dated:
        text = "Requests and tenants have pseudonyms, and the clock starts at 2000-01-01 00:00:00. No text is quoted."
        yield Callout("Redacted", text, "plain")
    facts: list[tuple[Line, Line]] = [
        ("Recorded", _period(inquiry)),
        ("Engine", inquiry.engines or "none was recorded"),
        ("Evidence", evidence.state(inquiry)),
    ]
    if unanswered := follow_up.still_open(inquiry):
        topics = listed((topic.heading.lower() for topic in unanswered), len(unanswered))
        facts.append(("Status", (Strong("Draft", "doubt"), f". Still open: {topics}")))
    yield DefinitionList(facts)


def _period(inquiry: ReportData) -> str:
    if not inquiry.period:
        return "at a time that the capture does not give"
    start, stop = inquiry.period
    seconds = stop - start
    length = f"{seconds / 60:,.0f} minutes" if seconds >= 120 else f"{seconds:.1f} seconds"
    return f"{inquiry.when(start)[:-4]} to {inquiry.when(stop)[:-4]} UTC, {length}" if inquiry.dated else length


def blocks(inquiry: ReportData) -> Iterator[Block]:
    yield from prose.blocks(_own_title(inquiry)[1])
    yield from follow_up.answer(inquiry, notes.SUMMARY)
    yield Paragraph(_story(inquiry) if inquiry.findings else _no_story(inquiry), "lead")
    yield DefinitionList([(link(target, label), text) for label, target, text in _answers(inquiry)])


def _story(inquiry: ReportData) -> str:
    first, *others = inquiry.groups
    lead = abridged(first.lead)
    time = lead["first_read"]["time"]
    opening = f"On {inquiry.when(time)[:-4].replace(' ', ' at ')} UTC, " if time and inquiry.dated else ""
    more = mechanisms.responses(inquiry.findings) - 1
    return (
        f"{opening}{wording.what_happened(lead)}. {FAULTS[first.mechanism].title}."
        + f" {counted(more, 'more response')} read wrong KV too" * bool(more)
        + f", and the capture shows {counted(len(others), 'more fault')}" * bool(more and others)
        + "." * bool(more)
    )


def _no_story(inquiry: ReportData) -> str:
    if inquiry.summary["verdict"] == "clean":
        return (
            "Each read in this capture was checked, and found KV computed for the reader's own context. That holds for "
            "the recorded servers and period, and says nothing of other times or other traffic."
        )
    return f"No wrong read was seen, but a leak cannot be ruled out: {listed(inquiry.capture._coverage.doubts)}."


def _answers(inquiry: ReportData) -> Iterator[tuple[str, str, Line]]:
    if inquiry.findings:
        yield "Which responses", impact.TITLE, _which(inquiry)
        if not inquiry.redacted:
            yield "Whose data", impact.WHOSE, _whose(inquiry)
            yield "What data", revealed.TITLE, revealed.in_brief(inquiry)
        causes = (each["cause"] for group in inquiry.groups for each in inquiry.examples[group.mechanism])
        yield "Cause", cause.TITLE, f"{sentence(wording.finding_title(inquiry.groups[0].lead))}{_also(list(causes))}"
        yield "Trigger", cause.TRIGGER, cause.trigger_in_brief(inquiry)
        if not inquiry.redacted:
            yield "Since when", reach.TITLE, reach.in_brief(inquiry)
    yield "Coverage", coverage.TITLE, coverage.in_brief(inquiry)
    if inquiry.comparison:
        yield "Is it fixed", fix.TITLE, fix.in_brief(inquiry.comparison)
    if step := remedies.in_brief(inquiry):
        yield "Next step", remedies.title(inquiry), step


def _also(causes: list[str]) -> str:
    others = [each.replace("-", " ") for each in dict.fromkeys(causes) if each != causes[0]]
    return f" Also found: {listed(others)}." * bool(others)


def _which(inquiry: ReportData) -> str:
    readers = listed(wording.name_and_tenant(each["reader"]) for each in _first_of_each_reader(inquiry))
    served = sum(inquiry.trigger[key] for key in ("affected", "unaffected", "left_out"))
    return f"{readers}, among {counted(served, 'recorded request')}."


def _first_of_each_reader(inquiry: ReportData) -> list[Record]:
    return list({each["reader_number"]: each for each in inquiry.findings}.values())


def _whose(inquiry: ReportData) -> str:
    exposed, possibly = inquiry.whose.having(EXPOSED), inquiry.whose.having(POSSIBLY_EXPOSED)
    nameless = sum(row["requests_exposed"] for row in inquiry.whose.tenants if row["status"] == UNATTRIBUTED)
    lines = [f"Exposed: {listed(map(short, exposed))}."] * bool(exposed)
    lines += [f"Text of {counted(nameless, 'request')} with no known tenant was read."] * bool(nameless)
    lines = lines or ["No tenant's own text was seen to be read."]
    return " ".join(lines + [f"Possibly exposed: {listed(possibly)}."] * bool(possibly))
