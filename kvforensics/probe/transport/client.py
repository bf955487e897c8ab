"""Keeps an engine connected to whichever collector is recording: none on standby, and a new one after a restart."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvforensics.errors import describe_error, warn
from kvforensics.events import guard, guard_notes
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.guard_notes import GuardNote
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import RECONNECT_SECONDS, STRICT, OtherRelease, Settings
from kvforensics.probe.transport.refusal import NO_FINGERPRINTS, lasting_doubts, refuse_if_strict
from kvforensics.probe.transport.source import EventSource

# After a recording has failed, the same one is joined again only after a pause, which doubles each time.
_FIRST_BACKOFF_SECONDS = 60.0
_MAX_BACKOFF_SECONDS = 3600.0
_REPORT_SECONDS = 0.5
_CAUSES: dict[type[Exception], str] = {
    PermissionError: "it is another user's",
    OtherRelease: "it is of another release of kvforensics; give the engine the same one",
}


class CollectorClient:
    """`on_connect` gets each new source. `on_disconnect` must drop everything that was built on it."""

    def __init__(
        self, info: dict[str, Any], on_connect: Callable[[EventSource], object], on_disconnect: Callable[[], object]
    ) -> None:
        self.info = info
        self.source: EventSource | None = None
        self.served = False  # the adapter sets this once the engine has had a request
        self._on_connect = on_connect
        self._on_disconnect = on_disconnect
        self._address = Settings.from_environment()
        self._due = 0.0 if self._address else math.inf  # when `poll` next does anything
        self._why_unrecorded: str = GapReason.JOINED_LATE.message()  # the gap that the next recording begins with
        self._warned = False
        self._failed_recording = ""
        self._backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._backoff_until = 0.0

    def poll(self, at_once: bool = False) -> None:
        """Notice a collector's coming or going. Call at the top of the engine's loop, outside every other hook."""
        now = time.monotonic()
        if now < self._due and not (at_once and self._address):
            return
        self._due = now + RECONNECT_SECONDS
        if self.source:
            self.source.link.listen()
            if self.source.link.open:
                return
            self.disconnect()
        if source := self._connect():
            self._start_recording(source)

    def disconnect(self, why: str = "") -> None:
        """`why` is recorded as a gap, if the collector is still there."""
        source = self.source
        if source is None:
            return
        self.source = None
        self._on_disconnect()
        link = source.link
        link.listen()
        if link.recording_stopped:
            why_unrecorded: str = GapReason.RECORDING_PAUSED.message()
        elif link.collector_gone:
            why_unrecorded = GapReason.COLLECTOR_GONE.message()
        elif link.open:
            why_unrecorded = why
        else:  # we closed it, after errors
            why_unrecorded = GapReason.RECORDING_FAILED.message()
            self._failed_recording = source.settings.recording
            self._backoff_until = time.monotonic() + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        if why_unrecorded and not source.settings.for_snapshot:
            self._why_unrecorded = why_unrecorded
        self._warned = True
        source.d2h_queue.waiting.clear()
        if why and link.open:
            source.emit(Event(Kind.GAP, info=gap_info(why)))
            source.flush()
        link.close()

    def close(self) -> None:
        """Disconnect for good, as the engine has shut down."""
        self.disconnect()
        self._address = None
        self._due = math.inf

    def reconnect(self, info: dict[str, Any]) -> EventSource:
        """Replace a source that has sent nothing yet with one that introduces itself with `info`."""
        assert self.source is not None
        with contextlib.suppress(OSError):
            former = self.source
            self.source = EventSource(former.settings, info)
            former.link.close()
        return self.source

    def _connect(self) -> EventSource | None:
        assert self._address is not None
        try:
            if time.monotonic() < self._backoff_until and self._address.published().recording == self._failed_recording:
                return None
            return EventSource(self._address, self.info)
        except Exception as error:
            if not self._warned and not self.info.get("front_end") and not _on_standby(self._address):
                cause = _CAUSES.get(type(error), type(error).__name__)
                warn(f"cannot reach the collector ({cause}); the engine serves unrecorded until it can")
            self._warned = True
            return None

    def _start_recording(self, source: EventSource) -> None:
        self.source = source
        source.warm = self.served
        late_on_purpose = source.settings.after_standby and self._why_unrecorded == GapReason.JOINED_LATE.message()
        if self.served and not late_on_purpose:
            source.emit(Event(Kind.GAP, info=gap_info(self._why_unrecorded)))
        try:
            self._on_connect(source)
            source.flush()
        except Exception as error:
            engine = " ".join(filter(None, (self.info.get("engine"), self.info.get("version"))))
            why = GapReason.SETUP_UNKNOWN.message(engine=engine, error=describe_error(error))
            source.fail(why)
            source.link.close()
            self.disconnect()
            source.lasting_gap = why
        if source.settings.guard and not self.served and (doubt := _why_unverifiable(source)):
            refuse_if_strict(source.settings, doubt)


def _why_unverifiable(source: EventSource) -> str:
    pools, _ = source.declarations()
    if source.settings.tensors == "none" and any("store" in pool.info for pool in pools):
        return NO_FINGERPRINTS
    return source.lasting_gap


def _on_standby(address: Settings) -> bool:
    with contextlib.suppress(Exception):
        return not address.published().recording
    return False


def report_unrecorded(engine: str, why: str) -> None:
    """The whole engine goes unrecorded. Raises under `--guard strict`."""
    cannot_guard(why)
    report_gap(engine, why, "the engine goes on unrecorded")


def report_gap(engine: str, why: str, outcome: str = "the capture has a gap") -> None:
    """Warn, and record `why` as a gap in this recording and in every later one while this process lives."""
    warn(f"{why}; {outcome}")
    if address := Settings.from_environment():
        if address.guard == STRICT:
            lasting_doubts.append(why)
        _emit_in_every_recording(address, engine, Event(Kind.GAP, info=gap_info(why)))


def cannot_guard(why: str) -> None:
    """Call as the engine starts. `--guard` warns and records why; `--guard strict` raises `GuardRefused`.

    `why` gives the cause, and what to change if anything helps. Without a guard, this does nothing.
    """
    address = Settings.from_environment()
    if address is None or not address.guard:
        return
    refuse_if_strict(address, why)
    warn(f"NOT GUARDED: {why}; output that was computed from wrong KV can reach clients")
    guard_notes.write(address, GuardNote(guard_notes.UNGUARDED, why))
    info = {"outcome": guard.UNCHECKED, "reason": guard.UNGUARDED, "why": str(why)}
    _emit_in_every_recording(address, "", Event(Kind.OUTPUT, info=info))


def _emit_in_every_recording(address: Settings, engine: str, event: Event) -> None:
    reported: set[str] = set()

    def report() -> None:
        with contextlib.suppress(Exception):
            if address.published().recording not in reported:
                source = EventSource(address, {"engine": engine} if engine else {})
                source.emit(replace(event))
                source.flush()
                source.link.close()
                reported.add(source.settings.recording)

    def keep_reporting() -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            report()

    report()
    with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        threading.Thread(target=keep_reporting, name="kvforensics", daemon=True).start()
