"""What happened when: the capture's moments, with those of the notes and the log between them."""

import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import NamedTuple

from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.analysis.results import Request
from kvforensics.analysis.views import guard, wording
from kvforensics.report import figures, notes, prose
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Heading, Line, Paragraph, Strong, Table
from kvforensics.report.phrases import short, with_short_names
from kvforensics.report.sections import follow_up
from kvforensics.text import counted

TITLE = "Timeline"
_MAX_GAPS = 5
_MAX_HAZARDS = 10
_MAX_OTHER_OUTPUTS = 10
_DATED = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d)[T, ]+(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)"
    r"(?P<zone> ?(?:Z|UTC|GMT)?)(?P<offset>[+-]\d\d:\d\d|\+\d{4})?(?::|,| [-\u2013\u2014|])? +(?P<what>\S.*)"
)
# What follows the time may change its meaning: another zone, the half of the day, or the end of a range.
_UNCLEAR = re.compile(
    r"\W*(?:[A-Z]{1,4}T\b|MSK\b|UTC\b|Z\b|\d|\w+/\w|(?i:[ap]\.?m\b|local\b|[ecmp][sd]?t\b|ces?t\b))"
    r"|\([A-Z]|(?:[A-Z]\w+ ){1,2}time\b"  # (Berlin), and New York time
)
_MAX_RANGE_HOURS = 8


class _TimelineRow(NamedTuple):
    time: float
    time_text: str
    what: Line
    source: str


def blocks(data: ReportData) -> Iterator[Block]:
    from_notes, unplaced = _from_notes(data)
    recorded = [
        _TimelineRow(time, data.format_time(time), what, "capture") for time, what in _from_capture(data) if time
    ]
    rows = sorted([*recorded, *_from_log(data), *from_notes], key=lambda row: row.time)
    if not recorded:
        order = " A witness gives its events in order." if data.findings else ""
        yield Paragraph(f"The capture has no times.{order}")
    heads = ["Time (UTC)" if data.has_dates else "Time", "What happened"]
    if len(rows) > len(recorded):
        yield Table([*heads, "Source"], [[row.time_text, row.what, row.source] for row in rows], "mtw")
    elif rows:
        yield Table(heads, [[row.time_text, row.what] for row in rows], "mt")
    if unplaced.strip():
        yield Heading("From the notes, without a time in UTC", 4)
        yield from prose.blocks(unplaced)
    yield from follow_up.open_question(data, notes.TIMELINE)
    yield from figures.slot_reuse(data)


def _from_capture(data: ReportData) -> Iterator[tuple[float | None, Line]]:
    coverage = data.summary.coverage
    if data.period:
        yield data.period.start, "This capture begins." if coverage.since else "The first recorded request arrived."
    involved = (number for finding in data.all_examples for number in (finding.writer_number, finding.reader_number))
    for number in dict.fromkeys(involved):
        if number:
            yield from _arrival_and_end(with_short_names(data.analysis.index.requests[number]))
    for finding in data.all_examples:
        yield finding.first_read.time, (Strong(finding.id, "bad"), f": {wording.what_happened(finding)}.")
    if data.findings:
        last = max(data.findings, key=lambda finding: finding.last_read.time or 0)
        yield last.last_read.time, f"The last wrong read in the capture, by {short(last.reader.request)}."
    yield from _from_guard(data)
    first_of_kind = {hazard.kind: hazard for hazard in reversed(data.summary.hazards) if hazard.request}
    for hazard in with_short_names(list(first_of_kind.values())[:_MAX_HAZARDS]):
        meaning = HAZARDS.get(hazard.kind, hazard.kind)
        yield hazard.when.time, f"Hazard, first with {wording.request_name(hazard.request)}: {meaning}."
    for gap in coverage.gaps[:_MAX_GAPS]:
        yield gap.since or gap.when.time, (Strong("Gap", "doubt"), f": {short(gap.why, 300)}.")
    if data.period:
        yield data.period.stop, "This capture ends." if coverage.until else "The recording ended."


def _from_guard(data: ReportData) -> Iterator[tuple[float | None, Line]]:
    """The stops of the readers that are shown, and the first of each other thing that it did."""
    if not data.summary.guard:
        return
    readers = {finding.reader_number for finding in data.all_examples}
    stops = [stop for stop in data.summary.guard.stopped if stop.number in readers]
    others = [*guard.stopped_without_finding(data.summary), *data.summary.guard.unchecked]
    firsts = {(output.outcome, output.reason): output for output in reversed(others)}
    for output in with_short_names([*stops, *list(firsts.values())[:_MAX_OTHER_OUTPUTS]]):
        yield output.time, (Strong("Guard", "plain"), f", for {guard.sentence(output)}.")


def _arrival_and_end(request: Request) -> Iterator[tuple[float | None, Line]]:
    prompt = counted(request.prompt_length, "token")
    ending = "finished" if request.status == "finished" else f"ended: {request.status}"
    yield request.arrived, f"{wording.name_and_tenant(request)} arrived, with a prompt of {prompt}."
    yield request.ended, f"{wording.request_name(request)} {ending}."


def _from_log(data: ReportData) -> Iterator[_TimelineRow]:
    if data.estimate and (span := data.estimate.likely_span):
        ends = {span.stop: "last", span.start: "first"}  # only "first", if they are equal
        for time, which in ends.items():
            yield _TimelineRow(time, data.format_second(time), f"The {which} likely response in the log.", "estimate")


def _from_notes(data: ReportData) -> tuple[list[_TimelineRow], str]:
    """The lines that start with an unambiguous time, and all others as they were written."""
    rows = []
    others = []
    # An indented line continues the one before.
    text = re.sub(r"(?<=\S) *\n +(?=[^\W\d])", " ", data.notes.texts.get(notes.TIMELINE, ""))
    for line in text.split("\n"):
        if row := _parse_row(" ".join(prose.without_bullet(line).split())):
            rows.append(row)
        else:
            others.append(line)
    return rows, "\n".join(others)


def _may_be_range(match: re.Match[str]) -> bool:
    """09:00-10:00 is no time in the zone ten hours behind UTC."""
    if not (match["offset"] or "").startswith("-"):
        return False
    if match["offset"] > "-12:00":  # no zone is that far behind
        return True
    hours = (int(match["offset"][1:3]) - int(match["time"].partition(":")[0])) % 24
    return not match["zone"].strip() and match[0][len(match["date"])] != "T" and hours <= _MAX_RANGE_HOURS


def _parse_row(line: str) -> _TimelineRow | None:
    match = _DATED.fullmatch(line)
    if not match or _UNCLEAR.match(match["what"]) or _may_be_range(match):
        return None
    clock = re.sub(r"^\d:", r"0\g<0>", match["time"])
    try:
        utc = datetime.fromisoformat(f"{match['date']}T{clock}{match['offset'] or '+00:00'}").astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None
    clock_text = f"{utc:%H:%M:%S.%f}"[: min(len(clock), 12)]  # as precise as it was written, up to milliseconds
    return _TimelineRow(utc.timestamp(), f"{utc:%Y-%m-%d} {clock_text}", prose.inline(match["what"]), "notes")
