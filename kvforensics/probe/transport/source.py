"""One ordered stream of events to the collector. Events that cannot be sent are dropped, and a gap is recorded."""

import time
from dataclasses import replace
from typing import Any

from kvforensics.errors import describe_error, warn
from kvforensics.events import wire
from kvforensics.events.gap_reasons import GapReason, gap_info, read_gap
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings
from kvforensics.probe.device.d2h_queue import DeviceToHostQueue
from kvforensics.probe.transport.link import CollectorLink
from kvforensics.probe.transport.refusal import lasting_doubts

_MAX_FAILURES = 20
_GAP = int(Kind.GAP)  # looking up an enum's member is slow


class EventSource:
    """Used from one thread at a time."""

    def __init__(self, settings: Settings, info: dict[str, Any]) -> None:
        self.link = CollectorLink(settings, info)
        self.settings = self.link.settings
        self.d2h_queue = DeviceToHostQueue()
        self.warm = False  # the engine served requests before this source began, so its pools hold unknown KV
        self.losses = 0  # how often events were lost; after each time, state must be sent whole and not as a change
        self.wakes_collector = False  # at the next flush, since output waits for what is in it
        self.lasting_gap = ""  # the first reason why its reads can never be verified
        self._unsent: list[Event | bytes] = []
        self._pools: list[Event] = []
        self._live_requests: dict[int, Event] = {}
        self._recovery: list[Event] = []  # sent first after a loss: the pools, the live requests and the gap
        self._failures = 0

    def emit(self, event: Event) -> None:
        """Queue an event, after those of earlier steps whose results are still on the device."""
        event.time = event.time or time.time()
        if event.kind == _GAP and event.info.get("lasting"):
            self.lasting_gap = self.lasting_gap or read_gap(event.info)
        self.emit_record(event)

    def emit_record(self, record: Event | bytes) -> None:
        """The same, for a record that `wire` has made."""
        if self.d2h_queue.waiting and not self.d2h_queue.in_callback:
            self.d2h_queue.enqueue(None, self._unsent.append, record)
        else:
            self._unsent.append(record)

    def declare(self, event: Event) -> None:
        """Emit a POOL or a REQUEST, and keep it to send again after a loss."""
        if event.kind == Kind.POOL:
            self._pools.append(event)
        else:
            self._live_requests[event.request] = event
        self.emit(event)

    def end(self, event: Event) -> None:
        """Emit a request's END."""
        self._live_requests.pop(event.request, None)
        self.emit(event)
        if not self._live_requests:
            self.emit(Event(Kind.IDLE))

    def declarations(self) -> tuple[list[Event], list[Event]]:
        """The pools and the live requests, marked for a reader that has missed their earlier events."""
        pools = [replace(event, info={**event.info, "warm": True}) for event in self._pools]
        requests = [replace(event, info={**event.info, "after_gap": True}) for event in self._live_requests.values()]
        return pools, requests

    @property
    def congested(self) -> bool:
        """Whether events are being dropped, so that preparing more would be wasted."""
        return self.link.ring.lost and self.link.ring.backlog > self.link.ring.capacity // 2

    def flush(self) -> None:
        """Write all that is ready to the ring, where it survives even if the engine is killed next."""
        try:
            if self.d2h_queue.waiting:
                self.d2h_queue.poll()
            if self._unsent or self._recovery:
                self._send()
            if self.wakes_collector:
                self.wakes_collector = False
                self.link.wake()
        except (KeyboardInterrupt, SystemExit) as error:
            if not self.link.ring.caught_up:  # what was lost may be an earlier step, whose tokens clients have seen
                self._prepare_recovery(GapReason.ENGINE_RAISED.message(error=describe_error(error), method="flush"))
            raise
        if self.link.open:
            self.link.ring.caught_up = not (self.d2h_queue.waiting or self._recovery)

    def _send(self) -> None:
        if not (self._unsent or self._recovery) or not self.link.open:
            return
        if lasting_doubts and not self.lasting_gap and self._pools:  # so that it precedes this rank's next fence
            self.lasting_gap = lasting_doubts[0]
            self._unsent.insert(0, Event(Kind.GAP, time=time.time(), info=gap_info(self.lasting_gap, lasting=True)))
        items = [*self._recovery, *self._unsent]
        self._unsent.clear()
        if not self.congested and self.link.ring.write(wire.encode(items)):
            self._recovery = []
            return
        self._prepare_recovery(GapReason.COLLECTOR_BEHIND.message())
        self.link.listen()

    def try_send(self, event: Event) -> bool:
        """Send a large, optional event at once, unless that would leave too little of the ring for the others."""
        self._send()
        ring = self.link.ring
        fits = ring.backlog + len(event.blob) < ring.capacity // 2
        return self.link.open and fits and not self._recovery and ring.write(wire.encode([event]))

    def _prepare_recovery(self, why: str, **flags: bool) -> None:
        self.losses += 1
        pools, requests = self.declarations()
        self._recovery = [*pools, *requests, Event(Kind.GAP, time=time.time(), info=gap_info(why, lost=True, **flags))]
        if self.lasting_gap:  # it may be among what was lost
            self._recovery.append(Event(Kind.GAP, time=time.time(), info=gap_info(self.lasting_gap, lasting=True)))
        if not requests:
            self._recovery.append(Event(Kind.IDLE))

    def skip(self, why: str) -> None:
        """Record a gap for a step that is left out on purpose. Unlike `fail`, this never ends the recording."""
        self.d2h_queue.submit((), lambda: self.lose(why))
        self.flush()

    def lose(self, why: str) -> None:
        """Record a gap now, ahead of all that is still in `d2h_queue`. Call from one of its callbacks."""
        self._send()
        self._prepare_recovery(why)

    def interrupt(self, why: str) -> None:
        """A signal broke off a step, whose output reached no client. That is a gap only if the engine goes on."""

        def record_gap() -> None:
            self._send()
            if not self._recovery:  # a real loss that is still unsent takes precedence
                self._prepare_recovery(why, interrupted=True)

        try:
            self.d2h_queue.submit((), record_gap)
            self.flush()
        except Exception:
            self.fail(why)

    def fail(self, why: str) -> None:
        """Record a gap for an error, and stop recording after too many. Never raises."""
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
