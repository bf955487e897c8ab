"""Recording a runtime of your own. docs/other-runtimes.md has an example and every event's fields."""

import atexit
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvforensics.collector import disk_space
from kvforensics.collector.launch import CollectorProcess
from kvforensics.errors import BadInput, describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.probe.transport.client import CollectorClient
from kvforensics.probe.transport.source import EventSource

Name = str | int
Runs = Sequence[Sequence[int]]

_MIN_DISK_BYTES = 1 << 20  # for a first commit, besides the room that a collector keeps for findings


class Recorder:
    """Writes a new capture to `path`. With no path it reports to the enclosing `capture`, or else does nothing.

    Only the constructor raises. An event that cannot be recorded becomes a gap and a warning.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, tokens: bool = False) -> None:
        self._parser = PublicEventParser()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._collector: CollectorProcess | None = None
        self._source: EventSource | None = None
        self._client: CollectorClient | None = None
        self._declared: dict[tuple[int, int], Event] = {}  # pools and live requests, for a recording that begins late
        if path is None:
            if Settings.from_environment():
                self._client = CollectorClient({"engine": "Recorder"}, self._on_connect, self._on_disconnect)
                self._client.poll()
        else:
            folder = Path(path)
            with disk_space.removed_on_failure(folder):
                disk_space.require(folder, _MIN_DISK_BYTES)
                self._collector = CollectorProcess(
                    folder, Settings(tensors="none", tokens=tokens), {"origin": "Recorder"}
                )
            self._source = EventSource(self._collector.settings, {"engine": "Recorder"})
        atexit.register(self._finish, orderly=False)

    def _on_connect(self, source: EventSource) -> None:
        self._source = source
        for event in self._declared.values():
            info = dict(event.info)
            if source.warm:
                info["warm" if event.kind == Kind.POOL else "after_gap"] = True
            source.declare(replace(event, info=info))

    def _on_disconnect(self) -> None:
        self._source = None

    def event(self, event: str, **fields: Any) -> None:
        """Record any event, with the fields that it has in a file for `import`."""
        if not (self._client or self._source) or os.getpid() != self._pid:
            return
        with self._lock:
            if self._client:
                self._client.poll()
                self._client.served |= event != "pool"
            source = self._source if self._source and self._source.link.open else None
            if source is None and event not in ("pool", "request", "end"):
                return
            try:
                for parsed in self._parser.translate({"event": event, **fields}):
                    self._record(parsed, source)
                if source:
                    source.flush()
            except Exception as error:
                if source:
                    cause = error if isinstance(error, BadInput) else describe_error(error)
                    source.fail(GapReason.EVENT_REFUSED.message(event=event, cause=cause))

    def _record(self, event: Event, source: EventSource | None) -> None:
        if event.kind in (Kind.POOL, Kind.REQUEST):
            self._declared[event.pool, event.request] = event
            if source:
                source.declare(event)
        elif event.kind == Kind.END:
            self._declared.pop((0, event.request), None)
            if source:
                source.end(event)
        elif source:
            source.emit(event)

    def pool(self, pool: Name, slots: int, page: int = 1, **fields: Any) -> None:
        self.event("pool", pool=pool, slots=slots, page=page, **fields)

    def request(self, request: Name, tokens: Sequence[int], **fields: Any) -> None:
        self.event("request", request=request, tokens=tokens, **fields)

    def tokens(self, request: Name, at: int, tokens: Sequence[int], **fields: Any) -> None:
        self.event("tokens", request=request, at=at, tokens=tokens, **fields)

    def alloc(self, pool: Name, request: Name, slots: Runs, **fields: Any) -> None:
        self.event("alloc", pool=pool, request=request, slots=slots, **fields)

    def share(self, pool: Name, request: Name, slots: Runs, **fields: Any) -> None:
        self.event("share", pool=pool, request=request, slots=slots, **fields)

    def release(self, pool: Name, request: Name, slots: Runs, **fields: Any) -> None:
        self.event("release", pool=pool, request=request, slots=slots, **fields)

    def write(
        self, pool: Name, request: Name | None = None, at: int = 0, slots: Runs | None = None, **fields: Any
    ) -> None:
        self.event("write", pool=pool, request=request, at=at, slots=slots, **fields)

    def read(self, pool: Name, request: Name, at: int, slots: Runs, **fields: Any) -> None:
        self.event("read", pool=pool, request=request, at=at, slots=slots, **fields)

    def copy(self, request: Name, from_pool: Name, from_slots: Runs, pool: Name, slots: Runs, **fields: Any) -> None:
        self.event(
            "copy", request=request, from_pool=from_pool, from_slots=from_slots, pool=pool, slots=slots, **fields
        )

    def scrub(self, pool: Name, slots: Runs, **fields: Any) -> None:
        self.event("scrub", pool=pool, slots=slots, **fields)

    def end(self, request: Name, status: str = "finished", **fields: Any) -> None:
        self.event("end", request=request, status=status, **fields)

    def gap(self, why: str, **fields: Any) -> None:
        self.event("gap", why=why, **fields)

    def close(self) -> None:
        """Say that nothing more will happen, and wait until the capture can be opened."""
        self._finish(orderly=True)

    def _finish(self, orderly: bool) -> None:
        atexit.unregister(self._finish)
        if os.getpid() != self._pid:
            return
        with self._lock:
            source = self._source
            collector = self._collector
            self._source = None
            self._collector = None
            self._client = None
            if source is not None:
                if orderly:
                    source.emit(Event(Kind.IDLE))
                source.flush()
                source.link.close()
        if collector is not None:
            collector.finish()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._finish(orderly=error_type is None)
