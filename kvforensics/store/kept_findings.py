"""Findings files, in which a collector keeps findings for longer than their segments. See docs/format.md.

Such a file is no evidence that any time was observed. It is small and is read whole, as its collector may replace it
at any moment.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kvforensics.errors import BadInput
from kvforensics.events import carried
from kvforensics.events.model import Event, Kind, Record
from kvforensics.store import listing, sealing
from kvforensics.store.buffer import EventBuffer
from kvforensics.store.errors import DamagedFile, FileGone, LimitExceeded
from kvforensics.store.folder import private_opener
from kvforensics.store.opening import InMemoryFile
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, covering

NAME = "kept-{:06}" + listing.FINDINGS_SUFFIX
DROPPED = "dropped" + listing.FINDINGS_SUFFIX
_MAX_EVENTS = 1 << 20  # all are held in memory; a collector starts a new file long before

SegmentLengths = dict[tuple[object, object], int]  # by run, and index in the run


@dataclass(eq=False)
class KeptEntry:
    """What one segment showed of one finding."""

    past: list[Event]  # the PAST events of its witness
    finding: Event
    text: list[Event] = field(default_factory=list)  # EXPOSED and SENDERS: whose text was read

    @property
    def events(self) -> list[Event]:
        return [*self.past, self.finding, *self.text]

    @property
    def severity(self) -> int:
        return int(self.finding.info["severity"])

    @property
    def since(self) -> float:
        return self.finding.time

    @property
    def until(self) -> float:
        return float(self.finding.info["until"])


@dataclass
class KeptContents:
    """Requests may have any numbers here. In a file they count from 1."""

    info: Record
    declarations: list[Event] = field(default_factory=list)  # of sources and pools
    requests: dict[int, tuple[Event, Event]] = field(default_factory=dict)  # each one's REQUEST and CARRIED
    entries: list[KeptEntry] = field(default_factory=list)
    gaps: list[Event] = field(default_factory=list)
    outputs: list[Event] = field(default_factory=list)  # what the guard did with the readers' output

    def events(self) -> Iterator[Event]:
        """Copies, in the order and with the numbers that they have in a file."""
        body = [event for entry in self.entries for event in entry.events]
        readers = {entry.finding.request for entry in self.entries}
        body += [event for event in self.outputs if event.request in readers]
        used = sorted(named_requests(body))
        numbers = np.zeros(max(used, default=0) + 1, np.int64)
        numbers[used] = np.arange(len(used)) + 1
        yield Event(Kind.CAPTURE, info=self.info | {"findings_only": True, "worst": self.worst()})
        yield from map(replace, self.declarations)
        for event in map(replace, itertools.chain(*(self.requests[number] for number in used), body)):
            carried.renumber(event, numbers)
            yield event
        yield from map(replace, self.gaps)

    def worst(self) -> list[int]:
        """Pairs of a segment's number and a severity found in it, flattened. It saves a collector reading the rest."""
        pairs = {(entry.finding.info["number"], entry.severity) for entry in self.entries}
        return [value for pair in sorted(pairs) for value in pair]

    def packed(self) -> bytes:
        buffer = EventBuffer()
        for event in self.events():
            buffer.append(event)
        return sealing.in_memory(buffer.take())


def named_requests(events: Iterable[Event]) -> set[int]:
    requests = set()
    for event in events:
        requests.add(event.request)
        if (named := carried.requests_in(event)) is not None:
            requests.update(named.tolist())
    return requests - {0}


def _parse(events: Iterator[Event]) -> KeptContents:
    contents = KeptContents(next(events).info)
    past: list[Event] = []
    for event in events:
        if event.kind in (Kind.SOURCE, Kind.POOL):
            contents.declarations.append(event)
        elif event.kind == Kind.REQUEST and event.request == len(contents.requests) + 1:
            outcome = next(events)
            if outcome.kind != Kind.CARRIED or named_requests([outcome]) != {event.request}:
                raise ValueError("a request without its CARRIED event")
            contents.requests[event.request] = event, outcome
        elif event.kind == Kind.PAST:
            past.append(event)
        elif event.kind == Kind.FINDING and _has_info(event, "segment", "number", "event", "severity", "until"):
            contents.entries.append(KeptEntry(past, event))
            past = []
        elif event.kind in (Kind.EXPOSED, Kind.SENDERS):
            contents.entries[-1].text.append(event)
        elif event.kind == Kind.OUTPUT and event.request in contents.requests:
            contents.outputs.append(event)
        elif event.kind == Kind.GAP and _has_info(event, "since", "until"):
            contents.gaps.append(event)
        else:
            raise ValueError("an event that does not belong here")
    if not named_requests(event for entry in contents.entries for event in entry.events) <= contents.requests.keys():
        raise ValueError("an unknown request")
    return contents


def _has_info(event: Event, *keys: str) -> bool:
    return all(event.info.get(key) is not None for key in keys)


class KeptFindings(Segment):
    """A findings file, or some of its findings."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        file = InMemoryFile(path, data)
        self.data = file.data
        super().__init__(path, file)

    def contents(self) -> KeptContents:
        if self.damage:
            raise self.damage
        if self.limited and self.length > _MAX_EVENTS:
            raise LimitExceeded(self.path, f"has more than {_MAX_EVENTS:,} events", valid_events=0)
        try:
            with contextlib.closing(self.events()) as events:
                contents = _parse(events)
        except (LookupError, ValueError, StopIteration):
            raise DamagedFile(self.path, "its events are not those of a findings file") from None
        if not self.closed or not contents.info.get("findings_only"):
            raise DamagedFile(self.path, "it is not a whole findings file")
        return contents

    @property
    def span(self) -> Span:
        """From its first wrong read to its last."""
        contents = self.contents()
        spans = [Span(entry.since, entry.until) for entry in contents.entries]
        return covering(spans + [Span(gap.info["since"], gap.info["until"]) for gap in contents.gaps])

    def write(self, target: Path) -> None:
        with open(target, "xb", opener=private_opener) as file:
            file.write(self.data)

    def _subset(self, contents: KeptContents, entries: list[KeptEntry], gaps: list[Event]) -> "KeptFindings | None":
        if not entries and not gaps:
            return None
        if len(entries) == len(contents.entries) and len(gaps) == len(contents.gaps):
            return self
        return KeptFindings(self.path, replace(contents, entries=entries, gaps=gaps).packed())

    def within(self, since: float, until: float) -> "KeptFindings | None":
        """The findings with a wrong read in that time, if any."""
        contents = self.contents()
        entries = [entry for entry in contents.entries if entry.since <= until and since <= entry.until]
        gaps = [gap for gap in contents.gaps if gap.info["since"] <= until and since <= gap.info["until"]]
        return self._subset(contents, entries, gaps)

    def beyond(self, lengths: SegmentLengths) -> "KeptFindings | None":
        """The findings whose last wrong read is not in segments of these lengths, if any."""
        contents = self.contents()
        run = contents.info.get("run")
        entries = [
            entry
            for entry in contents.entries
            if entry.finding.info["event"] > lengths.get((run, entry.finding.info["segment"]), 0)
        ]
        return self._subset(contents, entries, contents.gaps)


def segment_lengths(segments: Iterable[Segment]) -> SegmentLengths:
    lengths: SegmentLengths = {}
    for segment in segments:
        with contextlib.suppress(BadInput):  # checking reports it
            position = segment.info.get("run"), segment.info.get("segment")
            lengths[position] = max(segment.length, lengths.get(position, 0))
    return lengths


def missing_from(segments: list[Segment], folder: Path) -> list[KeptFindings]:
    """The folder's kept findings that these segments do not show. Open those first: the recorder may remove any."""
    files = []
    for path in listing.findings_files(folder):
        with contextlib.suppress(FileGone):
            files.append(KeptFindings(path))
    lengths = segment_lengths(segments) if files else {}
    return list(filter(None, (file.beyond(lengths) for file in files)))
