"""Writing down a run's findings as they come, so that they outlive their segments and a disk that is full."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from kvforensics.check import saved_findings
from kvforensics.check.exposed_text import ExposedText, find_senders
from kvforensics.check.results import FOREIGN, RawFinding, RequestResult
from kvforensics.check.state import CheckerState
from kvforensics.collector.storage.findings_files import FindingsFiles
from kvforensics.collector.storage.open_segment import OpenSegment
from kvforensics.events import carried
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.runs import Array, grown
from kvforensics.store.buffer import raw_bytes
from kvforensics.store.kept_findings import KeptContents, KeptEntry, named_requests

Key = tuple[str, str, int, int, int]

# A file is written anew for each change, so it is kept small.
_FILE_ENTRIES = 500
_FILE_BYTES = 1 << 19
_FILE_SHARE = 8  # of what all such files may take
_TEXT_SHARE = 4  # likewise, for who sent one finding's text
_LEAST_PAUSE, _LONGEST_PAUSE = 1.0, 5.0  # seconds between two saves
_PAUSE_FACTOR = 20  # times as long as the last save took
_NOT_OF_A_SUMMARY = ("warm", "context_length")  # the checker would take these for observations of the pool


@dataclass
class _Notes:
    """What is known of one finding of the open segment, beside what the checker has."""

    exposed: ExposedText | None
    actors: list[int] = field(default_factory=list)  # for each entry of its witness
    saved_until: float = 0  # its last read by then, as an event's number


class FindingsWriter:
    def __init__(self, files: FindingsFiles, info: Record, warn: Callable[[str, str], None]) -> None:
        self._files, self._info, self._warn = files, info, warn
        self._saved_at = -math.inf
        self._cost = 0.0
        self._new_file()

    def _new_file(self) -> None:
        self._name: str | None = None
        self._earlier: list[KeptEntry] = []  # of segments that have ended
        self._entries: dict[Key, KeptEntry] = {}
        self._declarations: dict[tuple[int, int], Event] = {}
        # The file's requests keep their numbers when the checker's change.
        self._requests: list[RequestResult] = []
        self._numbers: Array = np.zeros(1, np.int64)

    def begin(self, state: CheckerState, segment: OpenSegment, place: int, former: Array) -> None:
        """A segment has begun: the run's `place`th, whose requests had the `former` numbers in the one before."""
        self._state, self._segment, self._place = state, segment, place
        self._notes: dict[Key, _Notes] = {}
        self._worst_saved = math.inf
        self._news = self._worse = False
        self._earlier += self._entries.values()
        self._entries = {}
        self._numbers = grown(self._numbers, int(former.max(initial=0)) + 1)[np.append(0, former)]
        for request in np.flatnonzero(self._numbers).tolist():
            self._requests[self._numbers[request] - 1] = state.results.requests[request]

    def note(self, key: Key) -> None:
        """Of a finding whose events are committed, take what later events could wipe out."""
        state, finding = self._state, self._state.results.findings[key]
        if key not in self._notes:
            has_text = finding.kind == FOREIGN and finding.writer
            self._notes[key] = _Notes(ExposedText(finding.reader, finding.writer) if has_text else None)
            self._news = True
            self._worse |= saved_findings.severity(state.results, finding) < self._worst_saved
        notes = self._notes[key]
        if notes.exposed:
            notes.exposed.note_contexts(state, finding)
        if entries := finding.witness[len(notes.actors) :]:
            kinds = self._segment.moments_of(np.array([each.seq for each in entries]))["kind"]
            for entry, kind in zip(entries, kinds.tolist(), strict=True):
                # One such event allocates for many requests, so its row does not say for which.
                for_many = kind == Kind.GROW and not entry.request
                notes.actors.append(saved_findings.allocated_for(state, finding, entry) if for_many else entry.request)

    @property
    def due(self) -> bool:
        """A storm of findings must not keep the collector from checking. The worst so far never waits."""
        pause = min(_PAUSE_FACTOR * self._cost, _LONGEST_PAUSE)
        if self._news and not self._segment.writing:
            return self._worse or time.monotonic() - self._saved_at > pause
        return self._worse or time.monotonic() - self._saved_at > max(pause, _LEAST_PAUSE)

    def save(self, again: bool = False) -> None:
        """The segment's events must be committed. `again` also looks for new senders of what is saved already."""
        started = time.monotonic()
        findings = self._state.results.findings
        changed = [
            key
            for key, finding in findings.items()
            if key not in self._notes
            or self._notes[key].saved_until < finding.last_seq
            or (again and key in self._entries)
        ]
        if self._name and (changed or again):
            self._files.forget_deleted()
            if self._name not in self._files:
                self._new_file()
        for key in changed:
            self.note(key)
        find_senders(self._state, [text for key in changed if (text := self._notes[key].exposed)])
        waiting = iter(changed)
        while batch := list(itertools.islice(waiting, max(_FILE_ENTRIES - len(self._earlier), 1))):
            self._save(batch)
        self._files.write()
        self._news = self._worse = False
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def _save(self, keys: list[Key]) -> None:
        for key in keys:
            finding = self._state.results.findings[key]
            self._entries[key] = self._entry(finding, self._notes[key])
            self._notes[key].saved_until = finding.last_seq
            self._worst_saved = min(self._worst_saved, self._entries[key].severity)
        self._declare()
        self._name = self._name or self._files.new_name()
        loss = self._files.loss
        left_out = set(self._files.put(self._name, self._contents()))
        if self._files.loss != loss:
            self._warn("findings-dropped", "the summaries of findings fill their share of --keep, so the mildest go")
        self._earlier = [each for each in self._earlier if each not in left_out]
        for key in [key for key, entry in self._entries.items() if entry in left_out]:
            del self._entries[key]
            self._notes[key].saved_until = math.inf  # so that it is counted as lost only once
        is_large = self._files.size(self._name) > min(self._files.share // _FILE_SHARE, _FILE_BYTES)
        if is_large or len(self._earlier) + len(self._entries) >= _FILE_ENTRIES:
            self._new_file()

    def _entry(self, finding: RawFinding, notes: _Notes) -> KeptEntry:
        results = self._state.results
        *past, event = saved_findings.finding_events(results, finding, notes.actors, self._segment.moments_of)
        event.info |= {
            "severity": int(saved_findings.severity(results, finding)),
            "segment": self._place,
            "number": self._segment.number,
            "event": finding.last_seq,
            "until": max(event.time, past[event.info["moments"][1] - 1].time),
        }
        text = notes.exposed.events() if notes.exposed else []
        while sum(map(raw_bytes, text)) > self._files.share // _TEXT_SHARE:
            text.pop()
        entry = KeptEntry(past, event, text)
        self._numbers = grown(self._numbers, self._state.highest_request + 1)
        for request in sorted(named_requests(entry.events)):
            if not self._numbers[request]:
                self._requests.append(results.requests[request])
                self._numbers[request] = len(self._requests)
        for each in entry.events:
            carried.renumber(each, self._numbers)
        return entry

    def _declare(self) -> None:
        """Sources and pools keep their numbers for the whole run."""
        results = self._state.results
        for number, info in results.sources.items():
            self._declarations[Kind.SOURCE, number] = Event(Kind.SOURCE, source=number, info=info)
        for number, pool in results.pools.items():
            info = {key: value for key, value in pool.info.items() if key not in _NOT_OF_A_SUMMARY}
            self._declarations[Kind.POOL, number] = Event(Kind.POOL, pool=number, source=pool.source, info=info)

    def _contents(self) -> KeptContents:
        entries = [*self._earlier, *self._entries.values()]
        readers = {each.finding.request for each in entries}
        requests = {}
        for number, result in enumerate(self._requests, 1):
            source = result.source if (Kind.SOURCE, result.source) in self._declarations else 0
            arrival = Event(Kind.REQUEST, number, stop=result.prompt_length, time=result.arrived, source=source)
            facts = Event(Kind.CARRIED, number, stop=result.length, time=result.ended, numbers=np.zeros(2, np.int64))
            status = "unknown" if result.status == "open" else result.status
            requests[number] = (
                replace(arrival, info=result.info),
                replace(facts, info={"status": status, "in_gap": number in readers, "kept": False}),
            )
        declarations = [self._declarations[key] for key in sorted(self._declarations)]
        return KeptContents(self._info, declarations, requests, entries)
