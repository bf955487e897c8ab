"""What happened when: the capture's moments, with those of the notes and the log between them."""

import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import NamedTuple

from kvforensics.analysis.views import wording
from kvforensics.events.model import Record
from kvforensics.report import figures, notes, prose
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Heading, Line, Paragraph, Strong, Table
from kvforensics.report.phrases import abridged, short
from kvforensics.report.sections import follow_up

TITLE = "Timeline"
_MAX_GAPS, _MAX_HAZARDS = 5, 10
_DATED = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d)[T, ]+(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)"
    r" ?(?:Z|UTC|GMT)?(?P<offset>[+-]\d\d:\d\d|\+\d{4})?(?::|,| [-\u2013\u2014|])? +(?P<what>\S.*)"
)
# What follows the time may change its meaning: another zone, the half of the day, or the end of a range.
_UNCLEAR = re.compile(r"\W*(?:[A-Z]{1,4}T\b|MSK\b|UTC\b|Z\b|\d|\w+/\w|(?i:[ap]\.?m\b|local\b|[ecmp][sd]?t\b|ces?t\b))")


class _Entry(NamedTuple):
    time: float
    shown: str
    what: Line
    source: str


def blocks(inquiry: ReportData) -> Iterator[Block]:
    written, unplaced = _written(inquiry)
    recorded = [_Entry(time, inquiry.when(time), what, "capture") for time, what in _recorded(inquiry) if time]
    entries = sorted([*recorded, *_estimated(inquiry), *written], key=lambda each: each.time)
    if not recorded:
        yield Paragraph("The capture has no times." + " A witness gives its events in order." * bool(inquiry.findings))
    if entries:
        columns = 3 if len(entries) > len(recorded) else 2
        heads = ["Time (UTC)" if inquiry.dated else "Time", "What happened", "Source"]
        yield Table(
            heads[:columns], [[each.shown, each.what, each.source][:columns] for each in entries], "mtw"[:columns]
        )
    if unplaced.strip():
        yield Heading("From the notes, without a time in UTC", 4)
        yield from prose.blocks(unplaced)
    yield from follow_up.question(inquiry, notes.TIMELINE)
    yield from figures.reuse(inquiry)


def _recorded(inquiry: ReportData) -> Iterator[tuple[float | None, Line]]:
    if inquiry.period:
        windowed = inquiry.summary["coverage"]["since"]
        yield inquiry.period[0], "This capture begins." if windowed else "The first recorded request arrived."
    shown = [each for its in inquiry.examples.values() for each in its]
    for number in dict.fromkeys(each[role] for each in shown for role in ("writer_number", "reader_number")):
        yield from _life(abridged(inquiry.requests[number])) if number else ()
    for each in shown:
        yield each["first_read"]["time"], (Strong(each["id"], "bad"), f": {wording.what_happened(each)}.")
    if inquiry.findings:
        last = max(inquiry.findings, key=lambda each: each["last_read"]["time"] or 0)
        yield last["last_read"]["time"], f"The last wrong read in the capture, by {short(last['reader']['request'])}."
    hazards = {each["kind"]: each for each in reversed(inquiry.summary["hazards"]) if each["request"]}
    for each in abridged(list(hazards.values())[:_MAX_HAZARDS]):
        meaning = wording.HAZARDS.get(each["kind"], each["kind"])
        yield each["time"], f"Hazard, first with {wording.request_name(each['request'])}: {meaning}."
    for gap in inquiry.summary["coverage"]["gaps"][:_MAX_GAPS]:
        yield gap["since"] or gap["time"], (Strong("Gap", "doubt"), f": {short(gap['why'], 300)}.")
    if inquiry.period:
        yield (
            inquiry.period[1],
            "This capture ends." if inquiry.summary["coverage"]["until"] else "The recording ended.",
        )


def _life(request: Record) -> Iterator[tuple[float | None, Line]]:
    prompt = wording.counted(request["prompt_length"], "token")
    yield request["arrived"], f"{wording.name_and_tenant(request)} arrived, with a prompt of {prompt}."
    status = request["status"]
    yield request["ended"], f"{wording.request_name(request)} {'' if status == 'finished' else 'ended: '}{status}."


def _estimated(inquiry: ReportData) -> Iterator[_Entry]:
    if inquiry.estimate and (span := inquiry.estimate.span()):
        ends = {span[1]: "last", span[0]: "first"}
        for time, which in ends.items():
            yield _Entry(time, inquiry.when(time)[:-4], f"The {which} likely response in the log.", "estimate")


def _written(inquiry: ReportData) -> tuple[list[_Entry], str]:
    """The lines that start with a sure time, and all others as they were written."""
    entries, others = [], []
    # An indented line continues the one before.
    for line in re.sub(r"(?<=\S) *\n +(?=[^\W\d])", " ", inquiry.notes.texts.get(notes.TIMELINE, "")).split("\n"):
        if entry := _entry(" ".join(prose.without_bullet(line).split())):
            entries.append(entry)
        else:
            others.append(line)
    return entries, "\n".join(others)


def _entry(line: str) -> _Entry | None:
    if not (match := _DATED.fullmatch(line)) or _UNCLEAR.match(match["what"]):
        return None
    clock = re.sub(r"^\d:", r"0\g<0>", match["time"])
    try:
        utc = datetime.fromisoformat(f"{match['date']}T{clock}{match['offset'] or '+00:00'}").astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None
    return _Entry(utc.timestamp(), f"{utc:%Y-%m-%d %H:%M:%S.%f}"[: 11 + min(len(clock), 12)], match["what"], "notes")
