"""Accepts probes, and drains their rings into the capture."""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from kvforensics.collector import directories
from kvforensics.collector.probes import shutdown
from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.collector.probes.tensor_fetcher import TensorFetcher
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings

# One probe's share of a poll.
_MAX_FRAMES = 256
_MAX_SECONDS = 0.05


class ProbeStatus(NamedTuple):
    recording: bool
    engines: int
    backlog_bytes: int
    lag_seconds: float
    dropped: bool = False  # an engine's last frame did not fit in its ring, and no gap records that yet


class ProbeServer:
    def __init__(
        self,
        path: str,
        ingest: Ingest,
        after_frame: Callable[[], None] = lambda: None,
        should_defer: Callable[[list[Event]], bool] = lambda frame: False,
        tensor_fetcher: TensorFetcher | None = None,
    ) -> None:
        self.probes: list[ProbeConnection] = []
        self.ingest = ingest
        self._settings = Settings(socket=path)
        self._after_frame = after_frame
        self._should_defer = should_defer
        self._tensor_fetcher = tensor_fetcher
        self._interrupted: set[ProbeConnection] = set()  # their next frame waits while other probes' are read
        self._listener: socket.socket | None = None

    @property
    def recording(self) -> bool:
        return self._listener is not None

    @property
    def engines(self) -> list[ProbeConnection]:
        """The processes, or ranks, that have a KV pool."""
        return [probe for probe in self.probes if probe.ingest and probe.ingest.pools]

    @property
    def has_frames(self) -> bool:
        return any(probe.ring.backlog for probe in self.probes if probe.ring)

    def descriptors(self) -> list[int]:
        """One of them is readable when a probe connects, disconnects or has recorded a fence."""
        sockets = [self._listener, *(probe.socket for probe in self.probes if not probe.drained_at)]
        return [each.fileno() for each in sockets if each]

    def status(self) -> ProbeStatus:
        frame_times = [probe.next_frame_time() for probe in self.probes if probe.ingest]
        oldest = min(filter(None, frame_times), default=math.inf)
        return ProbeStatus(
            recording=self.recording,
            engines=len(self.engines),
            backlog_bytes=sum(probe.ring.backlog for probe in self.probes if probe.ring),
            lag_seconds=max(0.0, time.time() - oldest),
            dropped=any(probe.ring.lost for probe in self.probes if probe.ring and probe.ingest),
        )

    def start(self) -> None:
        self._listener = self._listener or directories.listen(self._settings.socket)

    def stop(self, gap_reason: str | None = None) -> None:
        """`gap_reason` is recorded for each engine that is still running. Without it, they are told to stand by."""
        self._accept()
        if self._listener:
            self._listener.close()
            self._listener = None
        running = [probe for probe in self.probes if not probe.is_disconnected()]
        if gap_reason is None:
            for probe in self.probes:
                probe.send({"stop": True})
        # Fix the end of each ring now, as a running engine goes on writing.
        ends = {probe: probe.consumed_bytes + probe.ring.backlog for probe in self.probes if probe.ring}
        for probe, end in ends.items():
            while probe.consumed_bytes < end and self._drain(probe, may_defer=False):
                pass
        for probe in self.probes:
            if probe not in running:
                probe.drained_at = time.monotonic()
        self.ingest.store_unclaimed_labels(math.inf)
        self._close(list(self.probes), running, gap_reason)

    def poll(self) -> bool:
        """Read some frames of each probe. Returns whether more may be waiting."""
        self._accept()
        has_more = False
        for probe in list(self.probes):
            # Test this first: everything that a probe wrote before it disconnected is in its ring by then.
            disconnected = probe.is_disconnected()
            has_more |= self._drain(probe)
            if disconnected and not self._handshake(probe) and probe.peek() is None:
                probe.drained_at = probe.drained_at or time.monotonic()
        if drained := [probe for probe in self.probes if probe.drained_at]:
            self._close([probe for probe in drained if not shutdown.is_undecided(probe, self.probes, self._settings)])
        if not has_more:  # otherwise the labels' requests may still be unread
            self.ingest.store_unclaimed_labels(time.time())
        return has_more

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._listener:
                self.probes.append(ProbeConnection(self._listener.accept()[0]))
        for probe in self.probes:
            self._handshake(probe)

    def _handshake(self, probe: ProbeConnection) -> bool:
        received = probe.receive_handshake()
        if received and not probe.info.get("front_end"):
            probe.ingest = SourceIngest(self.ingest, dict(probe.info))
        return received

    def _drain(self, probe: ProbeConnection, may_defer: bool = True, max_frames: int = _MAX_FRAMES) -> bool:
        """Read one poll's share of frames. Returns whether there may be more."""
        deadline = time.monotonic() + _MAX_SECONDS
        # Frames that come meanwhile wait for the next poll, or a busy engine would leave no time for a rotation.
        end = probe.consumed_bytes + (probe.ring.backlog if probe.ring else 0)
        for _ in range(max_frames):
            frame = probe.peek()
            if frame is None or (may_defer and probe.ingest and self._should_defer(frame)):
                return False
            self._ingest_frame(probe, frame)
            probe.consume()
            self._after_frame()
            if probe.consumed_bytes >= end or time.monotonic() > deadline:
                break
        return bool(probe.ring and probe.ring.backlog)

    def _ingest_frame(self, probe: ProbeConnection, frame: list[Event]) -> None:
        if probe.ingest is None:
            for event in frame:
                if event.kind == Kind.LABEL:
                    self.ingest.label(event)
            return
        kinds = {event.kind for event in frame}
        if Kind.REQUEST in kinds or Kind.LABEL in kinds:
            self._drain_front_ends()
        if Kind.REQUEST in kinds:
            self._drain_earlier_frames(probe)
        if Kind.RECEIVE in kinds:
            self._drain_senders(probe)
        for event in frame:
            probe.ingest.feed(event)
        if self._tensor_fetcher:
            self._tensor_fetcher.send_requests(self.probes)

    def _drain_front_ends(self) -> None:
        """A front end labels a request before it passes it on, so the label is in its ring by now."""
        self._accept()
        for probe in self.probes:
            while probe.ingest is None and self._drain(probe):
                pass

    def _drain_earlier_frames(self, probe: ProbeConnection) -> None:
        """An earlier request with the same id may be in another engine's ring, and must claim its own label first."""
        until = probe.next_frame_time()
        self._interrupted.add(probe)
        for other in self.probes:
            while other not in self._interrupted and 0 < other.next_frame_time() < until:
                if not self._drain(other, max_frames=1):
                    break
        self._interrupted.remove(probe)

    def _drain_senders(self, receiver: ProbeConnection) -> None:
        """A sender records a transfer before it starts it, so that event is in its ring by now."""
        self._interrupted.add(receiver)
        for probe in self.probes:
            while probe not in self._interrupted and self._drain(probe):
                pass
        self._interrupted.remove(receiver)

    def _close(
        self, probes: list[ProbeConnection], running: Collection[ProbeConnection] = (), gap_reason: str | None = None
    ) -> None:
        # Decide for all before closing any, since a rank is compared with the other ranks.
        complete = [probe for probe in probes if shutdown.lost_nothing(probe, self.probes, self._settings)]
        for probe in probes:
            self.probes.remove(probe)
            probe.socket.close()
            if probe.ingest:
                if probe in complete:
                    probe.ingest.end_all(time.time())
                is_running = probe in running
                missing = gap_reason if is_running and gap_reason else shutdown.what_is_missing(probe, is_running)
                probe.ingest.close(missing, left_running=is_running)
