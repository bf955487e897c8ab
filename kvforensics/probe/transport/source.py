"""One stream of events to the collector. What cannot be handed over becomes a gap."""

import os
import time
import traceback
from dataclasses import replace
from typing import Any

from kvforensics.errors import warn
from kvforensics.events import wire
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings
from kvforensics.probe.device.d2h_queue import DeviceToHostQueue
from kvforensics.probe.transport.link import CollectorLink

_MAX_FAILURES = 20
_FELL_BEHIND = "the collector fell behind, and events were dropped"


def describe_error(error: BaseException) -> str:
    """Its type and place. The message could hold a customer's tokens."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


class EventSource:
    """Used from one thread at a time."""

    def __init__(self, settings: Settings, info: dict[str, Any]) -> None:
        self.link = CollectorLink(settings, info)
        self.settings = self.link.settings
        self.d2h_queue = DeviceToHostQueue()
        self.warm = False  # the engine has served before this source began
        self.losses = 0  # after a loss, nothing may be recorded as a change to what came before
        self._outbox: list[Event] = []
        self._pools: list[Event] = []
        self._live: dict[int, Event] = {}
        self._recovery: list[Event] = []
        self._failures = 0

    def emit(self, event: Event) -> None:
        """Queue an event behind whatever is still on its way from the device."""
        event.time = event.time or time.time()
        if self.d2h_queue.waiting and not self.d2h_queue.running:
            self.d2h_queue.submit((), lambda: self._outbox.append(event))
        else:
            self._outbox.append(event)

    def declare(self, event: Event) -> None:
        """Emit a pool or a request, and keep it to say again after a loss."""
        if event.kind == Kind.POOL:
            self._pools.append(event)
        else:
            self._live[event.request] = event
        self.emit(event)

    def end(self, event: Event) -> None:
        self._live.pop(event.request, None)
        self.emit(event)
        if not self._live:
            self.emit(Event(Kind.IDLE))

    @property
    def congested(self) -> bool:
        """Whether events are being dropped, so that preparing more is wasted."""
        return self.link.ring.lost and self.link.ring.backlog > self.link.ring.capacity // 2

    def flush(self) -> None:
        """The engine may pass a step's tokens on once this returns, and be killed the next moment."""
        try:
            self.d2h_queue.poll()
            self._hand_over()
        except (KeyboardInterrupt, SystemExit) as error:
            if not self.link.ring.caught_up:  # what was being handed over may be an earlier step
                self._prepare_recovery(f"the engine raised {describe_error(error)} in flush")
            raise
        if self.link.open:
            self.link.ring.caught_up = not (self.d2h_queue.waiting or self._recovery)

    def _hand_over(self) -> None:
        if not (self._outbox or self._recovery) or not self.link.open:
            return
        events, self._outbox = self._recovery + self._outbox, []
        if not self.congested and self.link.ring.write(wire.encode(events)):
            self._recovery = []
            return
        self._prepare_recovery(_FELL_BEHIND)
        self.link.listen()

    def offer(self, event: Event) -> bool:
        """Hand over a large event that may be left out, unless it would crowd out the others."""
        self._hand_over()
        ring = self.link.ring
        fits = ring.backlog + len(event.blob) < ring.capacity // 2
        return self.link.open and fits and not self._recovery and ring.write(wire.encode([event]))

    def declared(self) -> tuple[list[Event], list[Event]]:
        """The pools and the live requests, as they are told to one who has missed their past."""
        pools = [replace(event, info={**event.info, "warm": True}) for event in self._pools]
        return pools, [replace(event, info={**event.info, "after_gap": True}) for event in self._live.values()]

    def _prepare_recovery(self, why: str, **more: bool) -> None:
        self.losses += 1
        pools, requests = self.declared()
        gap = Event(Kind.GAP, time=time.time(), info={"why": why, "lost": True, **more})
        self._recovery = [*pools, *requests, gap, *([] if self._live else [Event(Kind.IDLE)])]

    def skip(self, why: str) -> None:
        """A step goes unrecorded by design. However often that happens, recording goes on."""
        self.d2h_queue.submit((), lambda: self.lose(why))
        self.flush()

    def lose(self, why: str) -> None:
        """From a landed callback: the gap is here, before all that has yet to land."""
        self._hand_over()
        self._prepare_recovery(why)

    def interrupt(self, why: str) -> None:
        """A signal broke off the engine's work, whose output reached nobody. That is a gap if the engine goes on."""

        def note() -> None:
            self._hand_over()
            if not self._recovery:  # else a real loss is still to be told
                self._prepare_recovery(why, interrupted=True)

        try:
            self.d2h_queue.submit((), note)
            self.flush()
        except Exception:
            self.fail(why)

    def fail(self, why: str) -> None:
        """Something went unrecorded. Never raises."""
        self._failures += 1
        giving_up = self._failures >= _MAX_FAILURES
        if giving_up:
            why += f"; recording stopped after {_MAX_FAILURES} failures"
        if self._failures == 1 or giving_up:
            warn(f"{why}; the capture has a gap")
        try:
            self.d2h_queue.waiting.clear()
            self.lose(why)
            self.flush()
        except Exception:
            giving_up = True
        if giving_up:
            self.link.close()


def connect(info: dict[str, Any]) -> EventSource | None:
    """A source for the running `capture`, if there is one and it answers."""
    try:
        settings = Settings.from_environment()
        return EventSource(settings, info) if settings else None
    except Exception as error:
        warn(f"cannot reach the collector ({describe_error(error)}); the engine goes on unrecorded")
        return None
