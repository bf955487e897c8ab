"""Checks each event as it arrives, writes it to the open segment, and rotates segments."""

import contextlib
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvforensics.check import saved_findings
from kvforensics.check.results import FindingKey, RawFinding
from kvforensics.collector.checked_segment import CheckedSegment
from kvforensics.collector.rotation import Rotation, RotationFailed
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest
from kvforensics.collector.storage.findings_writer import FindingsWriter
from kvforensics.collector.storage.open_segment import OpenSegment
from kvforensics.collector.storage.retention import SegmentRetention
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import GOES_ON, NO_NUMBERS, SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import Array, count
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.heartbeat import Heartbeat

Warn = Callable[[str, str], None]  # takes a warning's kind and its message

_COMMIT_SECONDS = 0.1
_BUSY_FACTOR = 10  # commits are this much rarer while requests are in flight: one takes as long as several steps
_DISK_RETRY_SECONDS = 10.0
# What a segment may hold on top of its checkpoint. The two counts keep the collector's memory flat.
_MAX_BYTES = 1 << 30
_MAX_EVENTS = 2_000_000
_MAX_REQUESTS = 50_000
_SEGMENT_DIVISOR = 16  # a segment may take 1/16 of --keep
# A checkpoint's cost is counted in slots. A small one takes less time than a fork and an overlap would.
_SLOTS_PER_REQUEST = 32
_MAX_SLOTS_WITHOUT_FORK = 1 << 16
# Checking waits this long for a rotation's work. With less, a rotation would not catch up with a busy engine.
_ROTATION_SLICE_SECONDS = 0.05
_MAX_OVERLAP_BYTES = 1 << 28
_CLOSE = int(Kind.CLOSE)  # looking up an enum's member is slow, and every event is tested against these
_TENSOR = int(Kind.TENSOR)


class PipelineObserver:
    """Sees every event but those of a checkpoint, and may store events of its own."""

    def before_check(self, event: Event) -> bool:
        """May change the event. Returns whether to keep it."""
        return True

    def after_check(self, event: Event) -> None:
        pass

    def on_finding(self, finding: RawFinding) -> None:
        """Called once for each finding, by the first `after_frame` or `upkeep` after it."""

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
        self._rotation: Rotation | None = None  # under way
        self._stop_overlap_at_bytes = 0  # from then on, checking waits for it
        self._begin_segment(self._new_segment(), [], NO_NUMBERS)
        self._segment.commit()

    def _new_segment(self) -> CheckedSegment:
        checked = CheckedSegment(
            OpenSegment(self._retention, self._max_segment_bytes, self._on_write_error), self._keep
        )
        checked.feed(Event(Kind.CAPTURE))  # `_begin_segment` fills it in
        return checked

    def _begin_segment(self, checked: CheckedSegment, checkpoint_header: list[Event], old_numbers: Array) -> None:
        self._checked = checked
        self._segment = checked.segment
        self.checker = checked.checker
        self.state = self.checker.state
        self.old_numbers = old_numbers  # of its first requests, in the previous segment
        number = self._retention.next_number
        info = self._info | {"segment": self._rotations + 1, "number": number, "began": time.time()}
        if not self._rotations and self._previous_run:
            info["previous_run"] = self._previous_run
        self.state.results.capture.update(info)
        self._segment.begin([Event(Kind.CAPTURE, info=info), *checkpoint_header])
        self._findings_writer.begin_segment(self.state, self._segment, self._rotations + 1, old_numbers)
        self._findings_seen = 0
        self._rotate_at_bytes = self._segment.bytes + self._max_segment_bytes
        self._rotate_at_events = self._segment.events + _MAX_EVENTS
        self._rotate_at_requests = len(self.state.results.requests) + _MAX_REQUESTS

    def store(self, event: Event) -> None:
        if self._keep and event.kind == _TENSOR and len(event.blob) > self._max_segment_bytes:
            event = Event(Kind.SKIPPED, 0, event.pool, stop=count(event.runs), ref=SKIPPED_TENSORS, source=event.source)
        for observer in self.observers:
            if not observer.before_check(event):
                return
        if event.kind == _CLOSE:  # the checker is about to forget the source's pools and tokens
            self._report_findings()
            self._save_findings(final=True)
        try:
            self._checked.feed(event)
        except Exception:
            self._segment.commit()
            raise
        if self._rotation:
            self._rotation.overlap.append(event)
        for observer in self.observers:
            observer.after_check(event)

    def after_frame(self) -> None:
        """Report new findings, and keep the segment within its limits."""
        self._report_findings()
        segment = self._segment
        if self._rotation:
            if segment.bytes > self._stop_overlap_at_bytes:
                self.rotate()
        elif (
            segment.bytes > self._rotate_at_bytes
            or segment.events > self._rotate_at_events
            or len(self.state.results.requests) > self._rotate_at_requests
            or (not segment.writing and time.monotonic() > self._retry_at)
        ):
            self.start_rotation()
        if self._segment.is_full:
            self.commit()

    def upkeep(self) -> None:
        """Also save findings, commit if that is due, and do a little of a rotation. Call on each pass of the loop."""
        self.after_frame()
        # One job a call, so that frames wait for no more than one.
        if self._segment.has_set_aside:
            self._segment.write_some()
        elif self._is_save_due():
            self._save_findings()
        elif self._rotation and not self._rotation.awaits_child:
            self._advance_rotation(self._rotation)
        if self._is_commit_due() and not self._segment.has_set_aside:
            self.commit()

    @property
    def last_seq(self) -> int:
        return self._segment.events

    @property
    def is_rotating(self) -> bool:
        return self._rotation is not None or self._segment.has_set_aside

    @property
    def has_work(self) -> bool:
        """Whether `upkeep` should be called again at once."""
        return self._segment.has_set_aside or (self._rotation is not None and not self._rotation.awaits_child)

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

    def event_times(self) -> Array:
        """The time of each event that the checker has been fed, in order."""
        self._segment.commit()
        return self._segment.event_rows()["time"]

    def mark_caught_up(self, unix_time: float) -> None:
        """Every event that the engines handed over before this time has been passed to `store`."""
        self._caught_up_to = unix_time
        self._update_heartbeat()

    def _update_heartbeat(self) -> None:
        if self._caught_up_to and self._segment.writing and self._segment.is_committed:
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

    def _is_save_due(self) -> bool:
        return self._findings_writer.has_findings and self._segment_may_be_lost and self._findings_writer.is_due

    def _save_findings(self, final: bool = False) -> None:
        if self._is_save_due() or (final and self._findings_writer.has_findings and self._segment_may_be_lost):
            self._segment.commit()
            self._call_findings_writer(lambda: self._findings_writer.save(refresh=final))

    def _call_findings_writer(self, call: Callable[[], None]) -> None:
        """A bug there must not end the recording, whose segments hold the findings too."""
        try:
            call()
        except Exception as error:
            self._warn("fault", f"findings may not outlive their segments ({type(error).__name__}); please report this")

    def start_rotation(self) -> None:
        """Checking goes on while `upkeep` prepares the next segment. If that is quick anyway, rotate now."""
        slots = sum(pool.size for pool in self.state.pools.values())
        if slots + _SLOTS_PER_REQUEST * len(self.state.sequences) > _MAX_SLOTS_WITHOUT_FORK:
            self._segment.commit()
            self._stop_overlap_at_bytes = self._segment.bytes + min(self._max_segment_bytes, _MAX_OVERLAP_BYTES)
            with contextlib.suppress(OSError):  # no memory or no process to spare
                self._rotation = Rotation(self._checked, self._new_segment(), self._keep, fork=True)
        if not self._rotation:
            self.rotate()

    def _advance_rotation(self, rotation: Rotation) -> None:
        try:
            is_ready = rotation.advance(_ROTATION_SLICE_SECONDS)
        except RotationFailed:
            self._drop_rotation()
            self.rotate()
        else:
            if is_ready:
                self._switch_segments()

    def _drop_rotation(self) -> None:
        if self._rotation:
            self._rotation.close()
            self._rotation = None

    def rotate(self) -> None:
        """Close the segment and commit the next one's checkpoint. Checking waits for that."""
        self._switch_segments()
        self._segment.commit()

    def _finish_rotation(self) -> Rotation:
        """The rotation that is under way, or else a new one. The present checker cannot be used afterwards."""
        try:
            with contextlib.suppress(RotationFailed):
                if self._rotation:
                    self._rotation.finish()
                    return self._rotation
        finally:
            self._drop_rotation()
        rotation = Rotation(self._checked, self._new_segment(), self._keep, fork=False)
        rotation.finish()
        return rotation

    def _switch_segments(self) -> None:
        self._report_findings()
        for observer in self.observers:
            observer.before_rotation()
        ended = self._segment
        ended.append(Event(Kind.BOUNDARY, stop=len(self.state.results.requests), ref=GOES_ON, time=time.time()))
        ended.commit(closed=True)
        self._save_findings(final=True)
        if not ended.writing:
            self._retention.evict_for_full_disk()
        self._retention.sync_with_folder()
        rotation = self._finish_rotation()
        rotation.end_checkpoint()
        if rotation.keep_needed:
            advice = f"so reads of older KV go unverified; raise it to {rotation.keep_needed * 1.5 / 1e6:.0f}MB or more"
            self._warn("keep-too-small", f"{GapReason.CHECKPOINT_TOO_SMALL.value}, {advice}")
        new_numbers = {old: new for new, old in enumerate([0, *rotation.old_numbers])}
        self._reported = {
            (kind, cause, pool, new_numbers[reader], new_numbers[writer])
            for kind, cause, pool, reader, writer in self._reported
            if reader in new_numbers and writer in new_numbers
        }
        self.ingest.renumber(rotation.old_numbers)
        self._rotations += 1
        following = rotation.following
        old_numbers = np.array(rotation.old_numbers, np.int64)
        header = Event(Kind.CHECKPOINT, stop=following.segment.events, time=rotation.time, numbers=old_numbers)
        header.info = {} if ended.writing else {"lost": True}
        self._begin_segment(following, [header], old_numbers)
        self._discount_overlap()
        for observer in self.observers:
            observer.after_rotation()

    def _discount_overlap(self) -> None:
        """The last segment has the findings of the overlap. They count in this one only if they go on."""
        findings = self.checker.results().findings
        known = [key for key in findings if key in self._reported]
        for key in known:
            findings[key].steps = 0
        if known and self._segment_may_be_lost:
            self._call_findings_writer(lambda: self._findings_writer.mark_saved(known))
        if len(known) == len(findings):
            self._findings_seen = len(findings)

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
        self._drop_rotation()
        self._report_findings()
        self._segment.commit(closed=True)
        self._heartbeat.remove()
        self._save_findings(final=True)
        if not self._retention.findings.flush():
            self._warn("disk", f"cannot write to {self._folder}, so some findings that were alerted on are not in it")
        self._retention.close()
        if self._segment.writing:
            manifest.write(self._folder, self._retention.checksums)
