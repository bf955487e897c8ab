"""One engine's connection to whichever collector is recording: none on standby, and a new one after a restart."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from kvforensics.errors import warn
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import RECONNECT_SECONDS, Settings
from kvforensics.probe.transport.source import EventSource, describe_error

_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 3600.0  # seconds, after a recording that failed
_REPORT_SECONDS = 0.5
_EARLY = "the engine served unrecorded before it joined a recording"
_STOPPED = "the engine went unrecorded between a stop and a start"
_GONE = "the engine went unrecorded while its collector was gone"
_FAILED = "the engine went unrecorded after its recording had failed"


class CollectorClient:
    """`begin` gets each new source, and `end` is to let go of all that was built on it."""

    def __init__(self, info: dict[str, Any], begin: Callable[[EventSource], object], end: Callable[[], object]) -> None:
        self.info, self._begin, self._end = info, begin, end
        self.source: EventSource | None = None
        self.served = False  # set by the adapter: the engine has had a request
        self._address = Settings.from_environment()
        self._due = 0.0 if self._address else math.inf
        self._missed, self._warned = _EARLY, False
        self._failed, self._pause, self._paused_until = "", _FIRST_PAUSE, 0.0

    def turn(self, at_once: bool = False) -> None:
        """Call at the start of a turn of the engine's loop, outside every other hook."""
        now = time.monotonic()
        if now < self._due and not (at_once and self._address):
            return
        self._due = now + RECONNECT_SECONDS
        if self.source:
            self.source.link.listen()
            if self.source.link.open:
                return
            self.disconnect()
        if source := self._dial():
            self._join(source)

    def disconnect(self, why: str = "") -> None:
        """`why` is a gap, if the collector is still there to hear it."""
        source, self.source = self.source, None
        if source is None:
            return
        self._end()
        link = source.link
        link.listen()
        missed = _STOPPED if link.dismissed else _GONE if link.gone else why if link.open else _FAILED
        if missed == _FAILED:
            self._failed, self._paused_until = source.settings.recording, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if not source.settings.for_snapshot:
            self._missed = missed or self._missed
        self._warned = True
        source.d2h_queue.waiting.clear()
        if why and link.open:
            source.emit(Event(Kind.GAP, info={"why": why}))
            source.flush()
        link.close()

    def close(self) -> None:
        """The engine has ended."""
        self.disconnect()
        self._address, self._due = None, math.inf

    def reconnect(self, info: dict[str, Any]) -> EventSource:
        """For a source that has said nothing yet."""
        assert self.source is not None
        with contextlib.suppress(OSError):
            former, self.source = self.source, EventSource(self.source.settings, info)
            former.link.close()
        return self.source

    def _dial(self) -> EventSource | None:
        assert self._address is not None
        try:
            if time.monotonic() < self._paused_until and self._address.published().recording == self._failed:
                return None
            return EventSource(self._address, self.info)
        except Exception as error:
            if not self._warned and not self.info.get("front_end") and not _on_standby(self._address):
                cause = "it is another user's" if isinstance(error, PermissionError) else type(error).__name__
                warn(f"cannot reach the collector ({cause}); the engine serves unrecorded until it can")
            self._warned = True
            return None

    def _join(self, source: EventSource) -> None:
        self.source, source.warm = source, self.served
        if self.served and not (self._missed == _EARLY and source.settings.after_standby):
            source.emit(Event(Kind.GAP, info={"why": self._missed}))
        try:
            self._begin(source)
            source.flush()
        except Exception as error:
            engine = " ".join(filter(None, (self.info.get("engine"), self.info.get("version"))))
            source.fail(f"this set-up of {engine} is unknown ({describe_error(error)})")
            source.link.close()
            self.disconnect()


def _on_standby(address: Settings) -> bool:
    with contextlib.suppress(Exception):
        return not address.published().recording
    return False


def report_unrecorded(engine: str, why: str, outcome: str = "the engine goes on unrecorded") -> None:
    """Every recording is told, for as long as this process lives."""
    warn(f"{why}; {outcome}")
    address, told = Settings.from_environment(), set[str]()

    def tell() -> None:
        with contextlib.suppress(Exception):
            if address and address.published().recording not in told:
                source = EventSource(address, {"engine": engine} if engine else {})
                source.emit(Event(Kind.GAP, info={"why": why}))
                source.flush()
                source.link.close()
                told.add(source.settings.recording)

    def keep_telling() -> None:
        while address:
            time.sleep(_REPORT_SECONDS)
            tell()

    tell()
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=keep_telling, name="kvforensics", daemon=True).start()
