"""What only a person knows: taken from the notes, or visibly open."""

from collections.abc import Iterator

from kvforensics.analysis.tenants.notification import EXPOSED, POSSIBLY_EXPOSED
from kvforensics.analysis.views.wording import counted
from kvforensics.report import notes, prose
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Callout, Heading, Paragraph

FOLLOW_UP, FURTHER = "Response and notification", "Further notes"
_ALWAYS = (notes.DETECTION, notes.OWNERS, notes.CONTACT)
_OF_A_BREACH = (notes.TIMELINE, notes.AFFECTED, notes.CONSEQUENCES, notes.MEASURES, notes.NOTIFICATIONS)
_FOLLOWING = (notes.AFFECTED, notes.CONSEQUENCES, notes.MEASURES, notes.OWNERS, notes.NOTIFICATIONS, notes.CONTACT)


def still_open(inquiry: ReportData) -> list[notes.Topic]:
    owed = () if inquiry.redacted else _ALWAYS + _OF_A_BREACH * (inquiry.summary["verdict"] != "clean")
    return [topic for topic in notes.TOPICS if topic in owed and not inquiry.notes.answers(topic)]


def answer(inquiry: ReportData, topic: notes.Topic) -> Iterator[Block]:
    yield from prose.blocks(inquiry.notes.texts.get(topic, ""))
    yield from question(inquiry, topic)


def question(inquiry: ReportData, topic: notes.Topic) -> Iterator[Block]:
    if topic in still_open(inquiry):
        asked = topic.question if topic is not notes.TIMELINE else f"{topic.question.partition('?')[0]}?"
        yield Callout("Open", asked, "doubt")


def follow_up(inquiry: ReportData) -> Iterator[Block]:
    if inquiry.findings:
        yield Paragraph(
            "If personal data is concerned, GDPR Article 33 asks for the nature of the breach, the people and records "
            "concerned, a contact, the likely consequences and the measures taken. A controller notifies its authority "
            "within 72 hours of becoming aware, where feasible, unless a risk is unlikely; a processor tells the "
            "controller without undue delay. A capture cannot say whether that applies.",
            "aside",
        )
    for topic in _FOLLOWING:
        if blocks := list(answer(inquiry, topic)):
            yield Heading(topic.heading)
            yield from _counted_by_the_capture(inquiry) if topic is notes.AFFECTED else ()
            yield from blocks


def _counted_by_the_capture(inquiry: ReportData) -> Iterator[Block]:
    if requests := sum(row["requests_exposed"] for row in inquiry.whose.tenants):
        exposed, possibly = (len(inquiry.whose.having(status)) for status in (EXPOSED, POSSIBLY_EXPOSED))
        yield Paragraph(
            f"The capture shows that text of {counted(requests, 'request')} was read"
            + f", and names {counted(exposed, 'tenant')} as exposed" * bool(exposed)
            + f", with {possibly:,} more possibly exposed" * bool(exposed and possibly)
            + ". It counts requests and tenants, not people."
        )


def further(inquiry: ReportData) -> Iterator[Block]:
    for heading, text in inquiry.notes.others:
        yield from [Heading(heading)] * bool(heading)
        yield from prose.blocks(text)
