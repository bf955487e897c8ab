"""One probe's connection: a Unix socket for control messages, and a shared-memory ring for frames of events."""

import contextlib
import json
import os
import socket
import time
from typing import Any

from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.collector.steps.decoder import StepDecoder
from kvforensics.events import wire
from kvforensics.events.model import Event
from kvforensics.events.ring import Ring

_FRAME_HEADER_BYTES = 8  # the ring's backlog counts them


class ProbeConnection:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ring: Ring | None = None
        self.ingest: SourceIngest | None = None  # stays None for a front end, which only sends labels
        self.info: dict[str, Any] = {}
        self.consumed_bytes = 0
        self.connected_at = time.time()
        self.drained_at = 0.0  # the monotonic time at which it was found disconnected, with all its events read
        self._steps = StepDecoder()
        self._peeked: tuple[bytes, list[Event]] | None = None

    def receive_handshake(self) -> bool:
        """Returns True once: from the call that receives the probe's `ring` and `info`."""
        if self.ring is not None:
            return False
        try:
            message, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 1)
        except OSError:
            return False
        for descriptor in descriptors:
            self.ring = Ring(descriptor)
            self.info = json.loads(message)
            os.close(descriptor)
        return bool(descriptors)

    def describe(self) -> dict[str, Any]:
        """The engine's entry in `status --json`."""
        fields = {key: self.info.get(key) for key in ("engine", "version", "pid", "rank")}
        return fields | {"requests": len(self.ingest.in_flight) if self.ingest else 0}

    def is_disconnected(self) -> bool:
        """Also takes the bytes with which a guarded engine wakes the collector."""
        try:
            while self.ring is not None and self.socket.recv(1):
                pass
            return not self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def send(self, message: dict[str, Any]) -> None:
        """Never blocks, so the message may be lost."""
        with contextlib.suppress(OSError):
            self.socket.send(json.dumps(message).encode())

    def peek(self) -> list[Event] | None:
        """The events of the next frame, which stays in the ring until `consume`."""
        if self._peeked is None and self.ring is not None and (frame := self.ring.peek()) is not None:
            self._peeked = frame, self._steps.events(wire.decode(frame))
        return self._peeked[1] if self._peeked else None

    def consume(self) -> None:
        assert self.ring is not None and self._peeked is not None
        self.ring.consume(self._peeked[0])
        self.consumed_bytes += len(self._peeked[0]) + _FRAME_HEADER_BYTES
        self._peeked = None

    def next_frame_time(self) -> float:
        """0 if there is none. This is its latest event's time, since a frame after a loss repeats old events."""
        return max((event.time for event in self.peek() or ()), default=0.0)
