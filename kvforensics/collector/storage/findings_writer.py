"""Saves a summary of each finding to a findings file, so that it survives its segment's eviction and a full disk."""

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from kvforensics.check import saved_findings
from kvforensics.check.exposed_text import ExposedText, find_senders
from kvforensics.check.results import FOREIGN, FindingKey, RawFinding, RequestResult
from kvforensics.check.state import CheckerState
from kvforensics.collector.storage.findings_files import FindingsFiles
from kvforensics.collector.storage.guarded_readers import GuardedReaders
from kvforensics.collector.storage.open_segment import OpenSegment
from kvforensics.events import carried
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.runs import Array, grown
from kvforensics.store.buffer import raw_bytes
from kvforensics.store.kept_findings import KeptContents, KeptEntry, named_requests

# A file is rewritten for every change, so it is kept small.
_MAX_FILE_ENTRIES = 500
_MAX_FILE_BYTES = 1 << 19
# Of the files' budget, one file may take 1/8, and the record of who sent one finding's exposed text 1/4.
_FILE_DIVISOR = 8
_TEXT_DIVISOR = 4
# The pause between two saves is this many times as long as the last save took, within these limits.
_PAUSE_FACTOR = 20
_MIN_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 5.0
_OMITTED_POOL_FIELDS = ("warm", "context_length")  # the checker would take these for observations of the pool


@dataclass
class _TrackedFinding:
    """What a summary needs of a finding in the open segment, beyond what the checker keeps."""

    exposed: ExposedText | None
    actors: list[int] = field(default_factory=list)  # the request behind each entry of the witness
    saved_last_seq: float = 0  # the finding's `last_seq` when it was last saved


class FindingsWriter:
    def __init__(self, files: FindingsFiles, info: Record, warn: Callable[[str, str], None]) -> None:
        self._files = files
        self._info = info
        self._warn = warn
        self._saved_at = -math.inf
        self._save_seconds = 0.0
        self._begin_file()

    def _begin_file(self) -> None:
        self._file_name: str | None = None
        self._earlier_entries: list[KeptEntry] = []  # of segments that have ended
        self._entries: dict[FindingKey, KeptEntry] = {}
        self._declarations: dict[tuple[int, int], Event] = {}
        # The file has its own request numbers, which stay the same when the checker's change.
        self._requests: list[RequestResult] = []
        self._file_numbers: Array = np.zeros(1, np.int64)  # by the checker's number; 0 if not in the file
        self._guarded = GuardedReaders()

    def begin_segment(self, state: CheckerState, segment: OpenSegment, ordinal: int, old_numbers: Array) -> None:
        """`ordinal` counts the run's segments from 1. `old_numbers` are its requests' numbers in the last segment."""
        self._state = state
        self._segment = segment
        self._ordinal = ordinal
        self._tracked: dict[FindingKey, _TrackedFinding] = {}
        self._worst_saved = math.inf
        self._has_unsaved = False
        self._has_new_worst = False
        self._earlier_entries += self._entries.values()
        self._entries = {}
        self._file_numbers = grown(self._file_numbers, int(old_numbers.max(initial=0)) + 1)[np.append(0, old_numbers)]
        for request in np.flatnonzero(self._file_numbers).tolist():
            self._requests[self._file_numbers[request] - 1] = state.results.requests[request]
        self._guarded.begin_segment(old_numbers)

    @property
    def has_findings(self) -> bool:
        """In the open segment, or with a guarded reader of which that segment may tell more."""
        return bool(self._state.results.findings or self._guarded.is_following)

    def track(self, keys: Iterable[FindingKey]) -> None:
        """Copy the details of these findings that later events could overwrite. Their events must be committed."""
        for key in keys:
            finding = self._state.results.findings[key]
            if key not in self._tracked:
                exposes_text = finding.kind == FOREIGN and finding.writer
                exposed = ExposedText(finding.reader, finding.writer) if exposes_text else None
                self._tracked[key] = _TrackedFinding(exposed)
                self._has_unsaved = True
                self._has_new_worst |= saved_findings.severity(self._state.results, finding) < self._worst_saved
            tracked = self._tracked[key]
            if tracked.exposed:
                tracked.exposed.note_contexts(self._state, finding)
            if new_witnesses := finding.witness[len(tracked.actors) :]:
                kinds = self._segment.event_rows_at(np.array([witness.seq for witness in new_witnesses]))["kind"]
                for witness, kind in zip(new_witnesses, kinds.tolist(), strict=True):
                    if kind == Kind.GROW and not witness.request:  # one such event allocates for many requests
                        tracked.actors.append(saved_findings.allocated_for(self._state, finding, witness))
                    else:
                        tracked.actors.append(witness.request)

    def mark_saved(self, keys: Collection[FindingKey]) -> None:
        """These findings were saved with the last segment, and need no entry for this one unless they go on."""
        self.track(keys)
        for key in keys:
            self._tracked[key].saved_last_seq = self._state.results.findings[key].last_seq
        self._has_unsaved = False
        self._has_new_worst = False

    @property
    def is_due(self) -> bool:
        """Saves are spaced out, so that a storm of findings cannot stall checking. The worst so far never waits."""
        pause = min(_PAUSE_FACTOR * self._save_seconds, _MAX_PAUSE_SECONDS)
        if self._segment.writing or not self._has_unsaved:
            pause = max(pause, _MIN_PAUSE_SECONDS)
        return self._has_new_worst or time.monotonic() - self._saved_at > pause

    def save(self, refresh: bool = False) -> None:
        """The segment's events must be committed. `refresh` also looks for new senders of text that is saved."""
        started = time.monotonic()
        changed = [
            key
            for key, finding in self._state.results.findings.items()
            if key not in self._tracked
            or self._tracked[key].saved_last_seq < finding.last_seq
            or (refresh and key in self._entries)
        ]
        has_news = self._guarded.update(self._state.results)
        if self._file_name and (changed or refresh or has_news):
            self._files.forget_deleted()
            if self._file_name not in self._files:
                self._begin_file()
        self.track(changed)
        find_senders(self._state, [exposed for key in changed if (exposed := self._tracked[key].exposed)])
        remaining = iter(changed)
        while batch := list(itertools.islice(remaining, max(_MAX_FILE_ENTRIES - len(self._earlier_entries), 1))):
            self._save_batch(batch)
        if has_news and self._file_name and not changed:
            self._save_batch([])
        self._files.flush()
        self._has_unsaved = False
        self._has_new_worst = False
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started

    def _save_batch(self, keys: list[FindingKey]) -> None:
        for key in keys:
            finding = self._state.results.findings[key]
            self._entries[key] = self._entry(finding, self._tracked[key])
            self._tracked[key].saved_last_seq = finding.last_seq
            self._worst_saved = min(self._worst_saved, self._entries[key].severity)
            self._guarded.add(self._state.results, finding.reader, self._entries[key].finding.request)
        self._guarded.update(self._state.results)
        self._declare_sources_and_pools()
        self._file_name = self._file_name or self._files.new_name()
        dropped_before = self._files.dropped.count
        left_out = set(self._files.put(self._file_name, self._contents()))
        if self._files.dropped.count != dropped_before:
            self._warn("findings-dropped", "the summaries of findings fill their share of --keep, so the mildest go")
        self._earlier_entries = [entry for entry in self._earlier_entries if entry not in left_out]
        for key in [key for key, entry in self._entries.items() if entry in left_out]:
            del self._entries[key]
            self._tracked[key].saved_last_seq = math.inf  # so that it is counted as dropped only once
        is_large = self._files.size(self._file_name) > min(self._files.budget // _FILE_DIVISOR, _MAX_FILE_BYTES)
        if is_large or len(self._earlier_entries) + len(self._entries) >= _MAX_FILE_ENTRIES:
            self._begin_file()

    def _entry(self, finding: RawFinding, tracked: _TrackedFinding) -> KeptEntry:
        results = self._state.results
        *past, event = saved_findings.finding_events(results, finding, tracked.actors, self._segment.event_rows_at)
        event.info |= {
            "severity": int(saved_findings.severity(results, finding)),
            "segment": self._ordinal,
            "number": self._segment.number,
            "event": finding.last_seq,
            "until": max(event.time, past[event.info["moments"][1] - 1].time),
        }
        text_events = tracked.exposed.events() if tracked.exposed else []
        while sum(map(raw_bytes, text_events)) > self._files.budget // _TEXT_DIVISOR:
            text_events.pop()
        entry = KeptEntry(past, event, text_events)
        self._file_numbers = grown(self._file_numbers, self._state.highest_request + 1)
        for request in sorted(named_requests(entry.events)):
            if not self._file_numbers[request]:
                self._requests.append(results.requests[request])
                self._file_numbers[request] = len(self._requests)
        for entry_event in entry.events:
            carried.renumber(entry_event, self._file_numbers)
        return entry

    def _declare_sources_and_pools(self) -> None:
        """These keep their numbers for the whole run."""
        results = self._state.results
        for number, info in results.sources.items():
            self._declarations[Kind.SOURCE, number] = Event(Kind.SOURCE, source=number, info=info)
        for number, pool in results.pools.items():
            info = {key: value for key, value in pool.info.items() if key not in _OMITTED_POOL_FIELDS}
            self._declarations[Kind.POOL, number] = Event(Kind.POOL, pool=number, source=pool.source, info=info)

    def _contents(self) -> KeptContents:
        entries = [*self._earlier_entries, *self._entries.values()]
        readers = {entry.finding.request for entry in entries}
        requests = {}
        for number, request in enumerate(self._requests, 1):
            arrival = Event(Kind.REQUEST, number, stop=request.prompt_length, time=request.arrived, info=request.info)
            if (Kind.SOURCE, request.source) in self._declarations:
                arrival.source = request.source
            outcome = Event(Kind.CARRIED, number, stop=request.length, time=request.ended)
            outcome.numbers = np.zeros(2, np.int64)
            status = "unknown" if request.status == "open" else request.status
            outcome.info = {"status": status, "in_gap": number in readers, "kept": False}
            outcome.info |= self._guarded.flags(number)
            requests[number] = arrival, outcome
        declarations = [self._declarations[key] for key in sorted(self._declarations)]
        return KeptContents(self._info, declarations, requests, entries, outputs=self._guarded.events())
