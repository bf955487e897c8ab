"""One run of a collector: each event is checked as it comes, and written to the capture's segments."""

import itertools
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kvforensics.check import checkpoint, saved_findings
from kvforensics.check.checker import Checker
from kvforensics.check.results import RawFinding
from kvforensics.check.senders import SenderLog
from kvforensics.collector import late_labels
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest
from kvforensics.collector.storage.findings_writer import FindingsWriter, Key
from kvforensics.collector.storage.open_segment import OpenSegment
from kvforensics.collector.storage.retention import SegmentRetention
from kvforensics.events.model import GOES_ON, NO_NUMBERS, SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import count
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.buffer import raw_bytes
from kvforensics.store.heartbeat import Heartbeat

Warn = Callable[[str, str], None]  # a kind of trouble, and a sentence about it

_COMMIT_SECONDS = 0.1
_BUSY_FACTOR = 10  # while requests are in flight, as a commit takes as long as several steps
_RETRY_SECONDS = 10.0
# What a segment may take on top of its checkpoint. The counts keep the collector's memory flat.
_MAX_BYTES, _MAX_EVENTS, _MAX_REQUESTS = 1 << 30, 2_000_000, 50_000
_SEGMENT_SHARE, _CHECKPOINT_SHARE = 16, 8  # of the cap
_CLOSE = int(Kind.CLOSE)  # an enum's member is slow to look up


class PipelineObserver:
    """Told of the run's events, but not of a checkpoint's. It may store events of its own."""

    def before_check(self, event: Event) -> bool:
        """Before the event is checked; it may still be changed. Returns whether to keep it."""
        return True

    def after_check(self, event: Event) -> None:
        pass

    def found(self, finding: RawFinding) -> None:
        """Once for each finding of the run, at the first `upkeep` after it."""

    def before_rotation(self) -> None:
        """The checker is about to be replaced, and its results with it."""

    def after_rotation(self) -> None:
        """Requests and events are numbered anew. Pools and sources keep their numbers."""


class StorageStatus(NamedTuple):
    writing: bool
    bytes: int
    segments: int
    pinned: int
    rotations: int


class EventPipeline:
    def __init__(
        self, folder: Path, settings: Settings, digests: Digests, info: dict[str, Any], keep: int | None, warn: Warn
    ) -> None:
        """It adds a run to whatever the folder holds, and stays within `keep` bytes."""
        self.observers: list[PipelineObserver] = []
        self._folder, self._keep, self._warn, self._shelf = folder, keep, warn, SegmentRetention(folder, keep)
        self._limit = min(_MAX_BYTES, keep // _SEGMENT_SHARE) if keep else _MAX_BYTES
        self.ingest = Ingest(settings, self.store, digests)
        self._info = self.ingest.description(info) | {"run": secrets.token_hex(8)}
        earlier = self._shelf.latest_info()
        self._previous_run = earlier.get("run")
        if self._previous_run and earlier.get("key") == self._info["key"]:
            self._info["same_key_as"] = self._previous_run
        self._keeper = FindingsWriter(self._shelf.findings, self._info, warn)
        self._rotations, self._committed, self._retry_at = 0, 0.0, 0.0
        self._told: set[Key] = set()  # findings, also those from before the checkpoint
        self._heartbeat = Heartbeat(folder)
        self._caught_up = 0.0
        self._begin([], time.time())

    def _begin(self, carried: list[Event], now: float) -> None:
        self.checker, self._segment = Checker(compiled=False), OpenSegment(self._shelf, self._limit, self._failed)
        self.checker.state.senders = SenderLog(self._keep)
        self._late_labels = late_labels.LateLabels()
        info = self._info | {"segment": self._rotations + 1, "number": self._segment.number, "began": now}
        if not self._rotations and self._previous_run:
            info["previous_run"] = self._previous_run
        for event in (Event(Kind.CAPTURE, info=info), *carried):
            self._record(event)
        former = carried[0].numbers if carried else NO_NUMBERS
        self._keeper.begin(self.checker.state, self._segment, self._rotations + 1, former)
        self._seen, self._start = 0, self._extent()
        self._segment.commit()

    def _extent(self) -> tuple[int, int, int]:
        return self._segment.bytes, self._segment.events, len(self.checker.state.results.requests)

    def _record(self, event: Event) -> None:
        """Checked first: an event that the checker cannot take would keep all others from being analysed."""
        event.seq = self._segment.events + 1
        try:
            self.checker.feed(event)
        except Exception:
            self._segment.commit()
            raise
        self._segment.append(event)
        if event.kind in late_labels.KINDS:
            self._late_labels.feed(event)

    def store(self, event: Event) -> None:
        if self._keep and event.kind == Kind.TENSOR and len(event.blob) > self._limit:
            event = Event(Kind.SKIPPED, 0, event.pool, stop=count(event.runs), ref=SKIPPED_TENSORS, source=event.source)
        for observer in self.observers:
            if not observer.before_check(event):
                return
        if event.kind == _CLOSE:  # the checker then forgets the source's pools and tokens
            self._tell_findings()
            self._keep_findings(final=True)
        self._record(event)
        for observer in self.observers:
            observer.after_check(event)

    def upkeep(self) -> None:
        """Call after each frame, and while idle. It tells of findings, commits and rotates."""
        self._tell_findings()
        self._keep_findings()
        now, (size, events, requests), start = time.monotonic(), self._extent(), self._start
        full = size - start[0] > self._limit or events - start[1] > _MAX_EVENTS or requests - start[2] > _MAX_REQUESTS
        if full or (not self._segment.writing and now > self._retry_at):
            self._rotate()
        elif self._segment.is_full or self._commit_is_due(now - self._committed):
            self.commit()

    def _commit_is_due(self, age: float) -> bool:
        if age > _COMMIT_SECONDS * _BUSY_FACTOR:
            return True
        return age > _COMMIT_SECONDS and not any(source.live for source in self.ingest.running)

    def commit(self) -> None:
        self._segment.commit()
        self._shelf.seal()
        self._committed = time.monotonic()
        self._beat()

    def caught_up(self, until: float) -> None:
        """Every event that the engines handed over before this wall-clock time has been given to `store`."""
        self._caught_up = until
        self._beat()

    def _beat(self) -> None:
        if self._caught_up and self._segment.writing and not self._segment.pending_bytes:
            self._heartbeat.beat(self._caught_up)

    def _tell_findings(self) -> None:
        findings = self.checker.state.results.findings
        if len(findings) == self._seen:
            return
        recent, self._seen = list(itertools.islice(reversed(findings), len(findings) - self._seen)), len(findings)
        fresh = [key for key in reversed(recent) if key not in self._told]
        self._told.update(fresh)
        # Whoever is told may look at the capture at once.
        self._segment.commit()
        if fresh and self._segment.writing:
            worst = min(saved_findings.severity(self.checker.state.results, findings[key]) for key in fresh)
            self._shelf.pin(self._segment.number, worst)
        if self._findings_may_be_lost:
            self._safely(lambda: list(map(self._keeper.note, reversed(recent))))
        if not self._segment.writing:
            self._keep_findings()
        for key, observer in itertools.product(fresh, self.observers):
            observer.found(findings[key])

    @property
    def _findings_may_be_lost(self) -> bool:
        return self._keep is not None or not self._segment.writing

    def _keep_findings(self, final: bool = False) -> None:
        if self.checker.state.results.findings and self._findings_may_be_lost and (final or self._keeper.due):
            self._segment.commit()
            self._safely(lambda: self._keeper.save(again=final))

    def _safely(self, action: Callable[[], object]) -> None:
        """A fault in keeping findings must not end the recording, which has them too."""
        try:
            action()
        except Exception as error:
            self._warn("fault", f"findings may not outlive their segments ({type(error).__name__}); please report this")

    def _rotate(self) -> None:
        for observer in self.observers:
            observer.before_rotation()
        ended, state, now = self._segment, self.checker.state, time.time()
        ended.append(Event(Kind.BOUNDARY, stop=len(state.results.requests), ref=GOES_ON, time=now))
        ended.commit(closed=True)
        self._keep_findings(final=True)
        if not ended.writing:
            self._shelf.give_up_one()
        self._shelf.tidy()
        events, former = checkpoint.take(state, ended.moments(), now)
        if self._keep and (needed := sum(map(raw_bytes, events)) * _CHECKPOINT_SHARE) > self._keep:
            advice = f"so reads of older KV go unverified; raise it to {needed * 1.5 / 1e6:.0f}MB or more"
            self._warn("keep-too-small", f"{checkpoint.WITHOUT_STAMPS}, {advice}")
            events, former = checkpoint.take(state, ended.moments(), now, with_stamps=False)
        numbers = {old: new for new, old in enumerate([0, *former.tolist()])}
        self._told = {
            (kind, cause, pool, numbers[reader], numbers[writer])
            for kind, cause, pool, reader, writer in self._told
            if reader in numbers and writer in numbers
        }
        self.ingest.renumber(former.tolist())
        self._rotations += 1
        header = Event(Kind.CHECKPOINT, stop=len(events) + 2, time=now, numbers=former)
        header.info = {} if ended.writing else {"lost": True}
        self._begin([header, *events], now)
        for observer in self.observers:
            observer.after_rotation()

    def _failed(self, why: str) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._warn("disk", f"cannot write to {self._folder} ({why}); checking goes on, and the capture has a gap")

    def storage(self) -> StorageStatus:
        shelf, segment = self._shelf, self._segment
        size, segments = shelf.bytes + segment.on_disk, shelf.segments + bool(segment.on_disk)
        return StorageStatus(segment.writing, size, segments, len(shelf.pinned()) if self._keep else 0, self._rotations)

    def close(self) -> None:
        self._tell_findings()
        self._segment.commit(closed=True)
        self._heartbeat.remove()
        self._keep_findings(final=True)
        if not self._shelf.findings.write():
            self._warn("disk", f"cannot write to {self._folder}, so some findings that were alerted on are not in it")
        self._shelf.findings.reserve.release()
        self._shelf.make_room(0)
        while self._shelf.seal(wait=True):
            self._shelf.make_room(0)
        if self._segment.writing:
            manifest.write(self._folder, self._shelf.digests)
