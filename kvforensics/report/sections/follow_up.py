"""The answers from the notes file, and the questions that are still open."""

from collections.abc import Iterator

from kvforensics.analysis.tenants.notification import EXPOSED, POSSIBLY_EXPOSED
from kvforensics.report import notes, prose
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Callout, Heading, Paragraph
from kvforensics.text import counted

TITLE = "Response and notification"
FURTHER_NOTES = "Further notes"
_ALWAYS_ASKED = (notes.DETECTION, notes.OWNERS, notes.CONTACT)
_ASKED_UNLESS_CLEAN = (notes.TIMELINE, notes.AFFECTED, notes.CONSEQUENCES, notes.MEASURES, notes.NOTIFICATIONS)
_OWN_TOPICS = (notes.AFFECTED, notes.CONSEQUENCES, notes.MEASURES, notes.OWNERS, notes.NOTIFICATIONS, notes.CONTACT)


def open_topics(data: ReportData) -> list[notes.Topic]:
    if data.redacted:
        return []
    asked = _ALWAYS_ASKED if data.summary.verdict == "clean" else _ALWAYS_ASKED + _ASKED_UNLESS_CLEAN
    return [topic for topic in notes.TOPICS if topic in asked and not data.notes.answers(topic)]


def answer(data: ReportData, topic: notes.Topic) -> Iterator[Block]:
    yield from prose.blocks(data.notes.texts.get(topic, ""))
    yield from open_question(data, topic)


def open_question(data: ReportData, topic: notes.Topic) -> Iterator[Block]:
    if topic in open_topics(data):
        # The timeline's question goes on with instructions, which only the notes file needs.
        question = f"{topic.question.partition('?')[0]}?" if topic is notes.TIMELINE else topic.question
        yield Callout("Open", question, "doubt")


def blocks(data: ReportData) -> Iterator[Block]:
    if data.findings:
        yield Paragraph(
            "If personal data is concerned, GDPR Article 33 asks for the nature of the breach, the people and records "
            "concerned, a contact, the likely consequences and the measures taken. A controller notifies its authority "
            "within 72 hours of becoming aware, where feasible, unless a risk is unlikely; a processor tells the "
            "controller without undue delay. A capture cannot say whether that applies.",
            "aside",
        )
    for topic in _OWN_TOPICS:
        if answer_blocks := list(answer(data, topic)):
            yield Heading(topic.heading)
            if topic is notes.AFFECTED:
                yield from _exposure_counts(data)
            yield from answer_blocks


def _exposure_counts(data: ReportData) -> Iterator[Block]:
    if requests := sum(status.requests_exposed for status in data.tenants):
        text = f"The capture shows that text of {counted(requests, 'request')} was read"
        if exposed := data.tenants_with(EXPOSED):
            text += f", and names {counted(len(exposed), 'tenant')} as exposed"
            if possibly := data.tenants_with(POSSIBLY_EXPOSED):
                text += f", with {len(possibly):,} more possibly exposed"
        yield Paragraph(f"{text}. It counts requests and tenants, not people.")
    if requests := sum(status.requests_contained for status in data.tenants):
        yield Paragraph(
            f"Text of {counted(requests, 'request')} was read only by responses that the guard contained, so those "
            "reads disclosed it to no client."
        )


def further_notes(data: ReportData) -> Iterator[Block]:
    for heading, text in data.notes.others:
        if heading:
            yield Heading(heading)
        yield from prose.blocks(text)
