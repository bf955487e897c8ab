"""The first page: the verdict, and a short answer to each question that the rest answers at length."""

from collections.abc import Iterator

from kvforensics.analysis import custody
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.tenants.notification import CONTAINED, EXPOSED, POSSIBLY_EXPOSED, UNATTRIBUTED
from kvforensics.analysis.views import wording
from kvforensics.check.causes import MECHANISMS
from kvforensics.report import notes, prose
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Callout, DefinitionList, Line, Paragraph, Strong, link
from kvforensics.report.phrases import engine_name, listed, sentence, short, with_short_names
from kvforensics.report.sections import (
    cause,
    coverage,
    evidence,
    fix,
    follow_up,
    impact,
    overview,
    reach,
    remedies,
    revealed,
)
from kvforensics.text import counted

TITLE = "Summary"
_TONES = {"leak": "bad", "corrupt": "bad", "inconclusive": "doubt", "clean": "good"}
_TITLES = {
    "leak": "KV-cache leak",
    "corrupt": "KV-cache corruption",
    "inconclusive": "KV-cache leak neither found nor ruled out",
    "clean": "No KV-cache leak in this capture",
}


def _title_from_notes(data: ReportData) -> tuple[str, str]:
    """The title that the notes give, and whatever else stands under that heading."""
    text = data.notes.texts.get(notes.TITLE, "")
    first, _, rest = text.partition("\n")
    return (first.strip(), rest) if data.notes.answers(notes.TITLE) else ("", text)


def title(data: ReportData) -> str:
    default = _TITLES[data.summary.verdict]
    if data.is_contained:
        default = f"Contained {default}"
    versions = [version for _, version in data.releases]
    if data.findings and len(versions) == 1 and versions[0]:
        default += f" in {_engines(data)}"
    return _title_from_notes(data)[0] or default


def front(data: ReportData) -> Iterator[Block]:
    """The verdict, warnings and key facts, above the table of contents."""
    verdict = data.summary.verdict
    yield Callout(verdict, sentence(wording.headline(data.summary)), _TONES[verdict])
    if custody.state(data.evidence) == custody.ALTERED:
        warning = "The evidence does not match its manifest, so nothing here can be relied on until that is explained."
        yield Callout("Altered", warning, "bad")
    if data.reveals.texts:
        yield Callout("Restricted", ("This copy quotes customers' text, under ", link(revealed.TITLE), "."), "bad")
    if not data.has_dates:
        text = "Requests and tenants have pseudonyms, and the clock starts at 2000-01-01 00:00:00. No text is quoted."
        yield Callout("Redacted", text, "plain")
    facts = overview.answers(data) if _has_overview(data) else _recording(data)
    if unanswered := follow_up.open_topics(data):
        topics = listed((topic.heading.lower() for topic in unanswered), len(unanswered))
        facts.append(("Status", (Strong("Draft", "doubt"), f". Still open: {topics}")))
    yield DefinitionList(facts)


def _has_overview(data: ReportData) -> bool:
    """A redacted report is for an engine's maintainers."""
    return bool(data.findings) and not data.redacted


def _recording(data: ReportData) -> list[tuple[Line, Line]]:
    facts: list[tuple[Line, Line]] = [
        ("Recorded", _period(data)),
        ("Engine", _engines(data) or "none was recorded"),
        ("Evidence", evidence.state(data)),
    ]
    if data.summary.guard and data.summary.guard.policies:
        facts.insert(2, ("Guard", listed(data.summary.guard.policies)))
    return facts


def _engines(data: ReportData) -> str:
    return ", ".join(engine_name(*release) for release in data.releases)


def _period(data: ReportData) -> str:
    if not data.period:
        return "at a time that the capture does not give"
    start, stop = data.period
    seconds = stop - start
    length = f"{seconds / 60:,.0f} minutes" if seconds >= 120 else f"{seconds:.1f} seconds"
    return f"{data.format_second(start)} to {data.format_second(stop)} UTC, {length}" if data.has_dates else length


def blocks(data: ReportData) -> Iterator[Block]:
    yield from prose.blocks(_title_from_notes(data)[1])
    yield from follow_up.answer(data, notes.SUMMARY)
    yield Paragraph(_what_happened(data) if data.findings else _nothing_found(data), "lead")
    answers = [(link(target, label), text) for label, target, text in _answers(data)]
    yield DefinitionList([*answers, *(_recording(data) if _has_overview(data) else [])])


def _what_happened(data: ReportData) -> str:
    first, *other_faults = data.groups
    primary = with_short_names(first.primary)
    text = f"{wording.what_happened(primary)}. {MECHANISMS[first.mechanism].title}."
    if primary.first_read.time and data.has_dates:
        text = f"On {data.format_second(primary.first_read.time).replace(' ', ' at ')} UTC, {text}"
    if more := mechanisms.count_responses(data.findings) - 1:
        faults = f", and the capture shows {counted(len(other_faults), 'more fault')}" if other_faults else ""
        text += f" {counted(more, 'more response')} read wrong KV too{faults}."
    return text


def _nothing_found(data: ReportData) -> str:
    if data.summary.verdict == "clean":
        return (
            "Each read in this capture was checked, and found KV computed for the reader's own context. That holds for "
            "the recorded servers and period, and says nothing of other times or other traffic."
        )
    return f"No wrong read was seen, but a leak cannot be ruled out: {listed(data.analysis.coverage.doubts)}."


def _answers(data: ReportData) -> Iterator[tuple[str, str, Line]]:
    """Each question, the heading that answers it at length, and its short answer."""
    if data.findings:
        yield "Which responses", impact.TITLE, _which_responses(data)
        if data.summary.guard:
            yield "Delivered", impact.TITLE, _what_was_delivered(data)
        if not data.redacted:
            yield "Whose data", impact.WHOSE_DATA, _whose_data(data)
            yield "What data", revealed.TITLE, revealed.in_brief(data)
        yield "Cause", cause.TITLE, _causes(data)
        yield "Trigger", cause.TRIGGER, cause.trigger_in_brief(data)
        if not data.redacted:
            yield "Since when", reach.TITLE, reach.in_brief(data)
    yield "Coverage", coverage.TITLE, coverage.in_brief(data)
    if data.comparison:
        yield "Is it fixed", fix.TITLE, fix.in_brief(data.comparison)
    if step := remedies.in_brief(data):
        yield "Next step", remedies.title(data), step


def _causes(data: ReportData) -> str:
    text = sentence(wording.finding_title(data.groups[0].primary))
    _, *others = dict.fromkeys(finding.cause.replace("-", " ") for finding in data.all_examples)
    return f"{text} Also found: {listed(others)}." if others else text


def _which_responses(data: ReportData) -> str:
    readers = listed(wording.name_and_tenant(finding.reader) for finding in data.findings)
    served = data.trigger.affected + data.trigger.unaffected + data.trigger.left_out
    return f"{readers}, among {counted(served, 'recorded request')}."


def _what_was_delivered(data: ReportData) -> str:
    if data.is_contained:
        return "Nothing. The guard gave each reader an error in place of every token computed from wrong KV."
    readers = listed(wording.name_and_tenant(finding.reader) for finding in data.findings if not finding.contained)
    others = " It contained the others." if any(finding.contained for finding in data.findings) else ""
    return f"The guard is not shown to have contained {readers}.{others}"


def _whose_data(data: ReportData) -> str:
    sentences = []
    if exposed := data.tenants_with(EXPOSED):
        sentences.append(f"Exposed: {listed(map(short, exposed))}.")
    if unattributed := sum(status.requests_exposed for status in data.tenants if status.status == UNATTRIBUTED):
        sentences.append(f"Text of {counted(unattributed, 'request')} with no known tenant was read.")
    if contained := data.tenants_with(CONTAINED):
        sentences.append(f"Read, but contained: {listed(contained)}.")
    if not sentences and any(status.requests_contained for status in data.tenants):
        sentences.append("Text was seen to be read only by responses that the guard contained.")
    if not sentences:
        sentences.append("No tenant's own text was seen to be read.")
    if possibly := data.tenants_with(POSSIBLY_EXPOSED):
        sentences.append(f"Possibly exposed: {listed(possibly)}.")
    return " ".join(sentences)
