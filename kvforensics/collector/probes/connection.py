"""The collector's end of one probe's link."""

import contextlib
import json
import os
import socket
import time
from typing import Any

from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events import wire
from kvforensics.events.model import Event


class ProbeConnection:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.ring: wire.Ring | None = None
        self.ingest: SourceIngest | None = None  # None for a front end, which only sends labels
        self.info: dict[str, Any] = {}
        self.consumed = 0  # bytes
        self.connected_at = time.time()
        self.drained_at = 0.0  # on the monotonic clock: when it was found gone, with all its events read
        self._next: tuple[bytes, list[Event]] | None = None

    def greets(self) -> bool:
        """True once, when its `ring` and `info` have come."""
        if self.ring is not None:
            return False
        try:
            greeting, descriptors, _, _ = socket.recv_fds(self.connection, 1 << 16, 1)
        except OSError:
            return False
        for descriptor in descriptors:
            self.ring, self.info = wire.Ring(descriptor), json.loads(greeting)
            os.close(descriptor)
        return bool(descriptors)

    def describe(self) -> dict[str, Any]:
        known = {key: self.info.get(key) for key in ("engine", "version", "pid", "rank")}
        return known | {"requests": len(self.ingest.live) if self.ingest else 0}

    def hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def tell(self, message: dict[str, Any]) -> None:
        """Never waits, so it may not arrive."""
        with contextlib.suppress(OSError):
            self.connection.send(json.dumps(message).encode())

    def peek(self) -> list[Event] | None:
        """The next frame's events, until `consume`."""
        if self._next is None and self.ring is not None and (frame := self.ring.peek()) is not None:
            self._next = frame, wire.decode(frame)
        return self._next[1] if self._next else None

    def consume(self) -> None:
        assert self.ring is not None and self._next is not None
        self.ring.consume(self._next[0])
        self.consumed += len(self._next[0])
        self._next = None

    def unread_since(self) -> float:
        """0 if all is read. A frame's latest event dates it: after a loss it repeats old ones."""
        return max((event.time for event in self.peek() or ()), default=0.0)
