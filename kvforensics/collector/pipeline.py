"""Checks each event as it arrives, writes it to the open segment, and rotates segments."""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvforensics.check import checkpoint, saved_findings
from kvforensics.check.checker import Checker
from kvforensics.check.results import RawFinding
from kvforensics.check.senders import SenderLog
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest
from kvforensics.collector.sources.labels import LateLabeler
from kvforensics.collector.storage.findings_writer import FindingKey, FindingsWriter
from kvforensics.collector.storage.open_segment import OpenSegment
from kvforensics.collector.storage.retention import SegmentRetention
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import GOES_ON, NO_NUMBERS, SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import count
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.buffer import raw_bytes
from kvforensics.store.heartbeat import Heartbeat

Warn = Callable[[str, str], None]  # takes a warning's kind and its message

_COMMIT_SECONDS = 0.1
_BUSY_FACTOR = 10  # commits are this much rarer while requests are in flight: one takes as long as several steps
_DISK_RETRY_SECONDS = 10.0
# What a segment may hold on top of its checkpoint. The two counts keep the collector's memory flat.
_MAX_BYTES = 1 << 30
_MAX_EVENTS = 2_000_000
_MAX_REQUESTS = 50_000
# A segment may take 1/16 of --keep, and a checkpoint 1/8.
_SEGMENT_DIVISOR = 16
_CHECKPOINT_DIVISOR = 8
# Looking up an enum's member is slow, and every event is tested against these.
_CLOSE = int(Kind.CLOSE)
_LABEL_KINDS = frozenset((Kind.REQUEST, Kind.LABEL))


class PipelineObserver:
    """Sees every event but those of a checkpoint, and may store events of its own."""

    def before_check(self, event: Event) -> bool:
        """May change the event. Returns whether to keep it."""
        return True

    def after_check(self, event: Event) -> None:
        pass

    def on_finding(self, finding: RawFinding) -> None:
        """Called once for each finding, by the first `upkeep` after it."""

    def before_rotation(self) -> None:
        """The checker and its results are about to be replaced."""

    def after_rotation(self) -> None:
        """Requests and events have been renumbered. Pools and sources keep their numbers."""

    def poll(self) -> None:
        """Called by the observer's owner on each pass of the main loop. It must not block."""

    def close(self) -> None:
        """Called by the observer's owner when the collector ends."""


@dataclass(frozen=True)
class StorageStatus:
    writing: bool
    bytes: int
    segments: int
    pinned: int
    rotations: int


class EventPipeline:
    def __init__(
        self, folder: Path, settings: Settings, digests: Digests, info: dict[str, Any], keep: int | None, warn: Warn
    ) -> None:
        """Adds a run to whatever the folder holds, and keeps the folder within `keep` bytes."""
        self.observers: list[PipelineObserver] = []
        self.ingest = Ingest(settings, self.store, digests)
        self._folder = folder
        self._keep = keep
        self._warn = warn
        self._retention = SegmentRetention(folder, keep)
        self._max_segment_bytes = min(_MAX_BYTES, keep // _SEGMENT_DIVISOR) if keep else _MAX_BYTES
        self._info = self.ingest.capture_info(info) | {"run": secrets.token_hex(8)}
        previous_info = self._retention.latest_info()
        self._previous_run = previous_info.get("run")
        if self._previous_run and previous_info.get("key") == self._info["key"]:
            self._info["same_key_as"] = self._previous_run
        self._findings_writer = FindingsWriter(self._retention.findings, self._info, warn)
        self._reported: set[FindingKey] = set()  # includes findings of earlier segments
        self._heartbeat = Heartbeat(folder)
        self._rotations = 0
        self._committed_at = 0.0
        self._retry_at = 0.0
        self._caught_up_to = 0.0
        self._begin_segment([], time.time())

    def _begin_segment(self, checkpoint_events: list[Event], now: float) -> None:
        self.checker = Checker(compiled=False)
        self.state = self.checker.state
        self.state.senders = SenderLog(self._keep)
        self._segment = OpenSegment(self._retention, self._max_segment_bytes, self._on_write_error)
        self._late_labeler = LateLabeler()
        info = self._info | {"segment": self._rotations + 1, "number": self._segment.number, "began": now}
        if not self._rotations and self._previous_run:
            info["previous_run"] = self._previous_run
        for event in (Event(Kind.CAPTURE, info=info), *checkpoint_events):
            self._check_and_append(event)
        old_numbers = checkpoint_events[0].numbers if checkpoint_events else NO_NUMBERS
        self._findings_writer.begin_segment(self.state, self._segment, self._rotations + 1, old_numbers)
        self._findings_seen = 0
        self._rotate_at_bytes = self._segment.bytes + self._max_segment_bytes
        self._rotate_at_events = self._segment.events + _MAX_EVENTS
        self._rotate_at_requests = len(self.state.results.requests) + _MAX_REQUESTS
        self._segment.commit()

    def _check_and_append(self, event: Event) -> None:
        """In this order, because a stored event that the checker rejects would make the whole capture unreadable."""
        event.seq = self._segment.events + 1
        try:
            self.checker.feed(event)
        except Exception:
            self._segment.commit()
            raise
        self._segment.append(event)
        if event.kind in _LABEL_KINDS:
            self._late_labeler.feed(event)

    def store(self, event: Event) -> None:
        if self._keep and event.kind == Kind.TENSOR and len(event.blob) > self._max_segment_bytes:
            event = Event(Kind.SKIPPED, 0, event.pool, stop=count(event.runs), ref=SKIPPED_TENSORS, source=event.source)
        for observer in self.observers:
            if not observer.before_check(event):
                return
        if event.kind == _CLOSE:  # the checker is about to forget the source's pools and tokens
            self._report_findings()
            self._save_findings(final=True)
        self._check_and_append(event)
        for observer in self.observers:
            observer.after_check(event)

    def upkeep(self) -> None:
        """Report new findings, and commit or rotate if that is due. Call after each frame, and while idle."""
        self._report_findings()
        self._save_findings()
        segment = self._segment
        has_reached_limit = (
            segment.bytes > self._rotate_at_bytes
            or segment.events > self._rotate_at_events
            or len(self.state.results.requests) > self._rotate_at_requests
        )
        if has_reached_limit or (not segment.writing and time.monotonic() > self._retry_at):
            self.rotate()
        elif segment.is_full or self._is_commit_due():
            self.commit()

    def _is_commit_due(self) -> bool:
        age = time.monotonic() - self._committed_at
        if age > _COMMIT_SECONDS * _BUSY_FACTOR:
            return True
        return age > _COMMIT_SECONDS and not any(source.in_flight for source in self.ingest.open_sources)

    def commit(self) -> None:
        """Write the buffered events, so that readers see them and they survive a kill."""
        self._segment.commit()
        self._retention.seal_next()
        self._committed_at = time.monotonic()
        self._update_heartbeat()

    def mark_caught_up(self, unix_time: float) -> None:
        """Every event that the engines handed over before this time has been passed to `store`."""
        self._caught_up_to = unix_time
        self._update_heartbeat()

    def _update_heartbeat(self) -> None:
        if self._caught_up_to and self._segment.writing and not self._segment.pending_bytes:
            self._heartbeat.beat(self._caught_up_to)

    def _report_findings(self) -> None:
        findings = self.state.results.findings
        if len(findings) == self._findings_seen:
            return
        added = list(itertools.islice(reversed(findings), len(findings) - self._findings_seen))[::-1]
        self._findings_seen = len(findings)
        unreported = [key for key in added if key not in self._reported]
        self._reported.update(unreported)
        # Whoever gets the alert may open the capture at once.
        self._segment.commit()
        if unreported and self._segment.writing:
            worst = min(saved_findings.severity(self.state.results, findings[key]) for key in unreported)
            self._retention.pin(self._segment.number, worst)
        if self._segment_may_be_lost:
            self._call_findings_writer(lambda: self._findings_writer.track(added))
        if not self._segment.writing:
            self._save_findings()
        for key, observer in itertools.product(unreported, self.observers):
            observer.on_finding(findings[key])

    @property
    def _segment_may_be_lost(self) -> bool:
        return self._keep is not None or not self._segment.writing

    def _save_findings(self, final: bool = False) -> None:
        if self.state.results.findings and self._segment_may_be_lost and (final or self._findings_writer.is_due):
            self._segment.commit()
            self._call_findings_writer(lambda: self._findings_writer.save(refresh=final))

    def _call_findings_writer(self, call: Callable[[], None]) -> None:
        """A bug there must not end the recording, whose segments hold the findings too."""
        try:
            call()
        except Exception as error:
            self._warn("fault", f"findings may not outlive their segments ({type(error).__name__}); please report this")

    def rotate(self) -> None:
        """Close the segment, and start a new segment and a new checker from a checkpoint."""
        for observer in self.observers:
            observer.before_rotation()
        ended = self._segment
        now = time.time()
        ended.append(Event(Kind.BOUNDARY, stop=len(self.state.results.requests), ref=GOES_ON, time=now))
        ended.commit(closed=True)
        self._save_findings(final=True)
        if not ended.writing:
            self._retention.evict_for_full_disk()
        self._retention.sync_with_folder()
        events, old_numbers = checkpoint.take(self.state, ended.event_rows(), now)
        if self._keep and (needed := sum(map(raw_bytes, events)) * _CHECKPOINT_DIVISOR) > self._keep:
            advice = f"so reads of older KV go unverified; raise it to {needed * 1.5 / 1e6:.0f}MB or more"
            self._warn("keep-too-small", f"{GapReason.CHECKPOINT_TOO_SMALL.value}, {advice}")
            events, old_numbers = checkpoint.take(self.state, ended.event_rows(), now, with_slot_state=False)
        new_numbers = {old: new for new, old in enumerate([0, *old_numbers.tolist()])}
        self._reported = {
            (kind, cause, pool, new_numbers[reader], new_numbers[writer])
            for kind, cause, pool, reader, writer in self._reported
            if reader in new_numbers and writer in new_numbers
        }
        self.ingest.renumber(old_numbers.tolist())
        self._rotations += 1
        header = Event(Kind.CHECKPOINT, stop=len(events) + 2, time=now, numbers=old_numbers)
        header.info = {} if ended.writing else {"lost": True}
        self._begin_segment([header, *events], now)
        for observer in self.observers:
            observer.after_rotation()

    def _on_write_error(self, why: str) -> None:
        self._retry_at = time.monotonic() + _DISK_RETRY_SECONDS
        self._warn("disk", f"cannot write to {self._folder} ({why}); checking goes on, and the capture has a gap")

    def storage(self) -> StorageStatus:
        return StorageStatus(
            writing=self._segment.writing,
            bytes=self._retention.total_bytes + self._segment.file_bytes,
            segments=self._retention.segment_count + (1 if self._segment.file_bytes else 0),
            pinned=len(self._retention.pinned()) if self._keep else 0,
            rotations=self._rotations,
        )

    def close(self) -> None:
        self._report_findings()
        self._segment.commit(closed=True)
        self._heartbeat.remove()
        self._save_findings(final=True)
        if not self._retention.findings.flush():
            self._warn("disk", f"cannot write to {self._folder}, so some findings that were alerted on are not in it")
        self._retention.close()
        if self._segment.writing:
            manifest.write(self._folder, self._retention.checksums)
