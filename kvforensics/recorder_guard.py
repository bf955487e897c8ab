"""The guard of a runtime that uses `Recorder`. It holds the output itself, and asks how much of it may leave."""

import secrets
from dataclasses import dataclass, field

from kvforensics.events.guard import Eviction
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest
from kvforensics.probe.transport.source import EventSource


@dataclass
class _Questions:
    """A request's `address`."""

    tokens: int = 0  # the most that the runtime has asked about
    deferred_stops: list[tuple[str, int | None, int]] = field(default_factory=list)


class RuntimeGuard(OutputGuard):
    """Call `start_recording`, `begin`, `end` and `ask` from one thread at a time, in order with the events."""

    def __init__(self, settings: Settings) -> None:
        self.has_new_events = True  # since the last fence
        self._fence = 0
        self._fences: FenceRecorder | None = None
        self._running: dict[int, GuardedRequest] = {}  # by number; the registry keeps only the latest alive
        super().__init__(settings, secrets.token_hex(8), 1, send_error=lambda request: None)

    def start_recording(self, source: EventSource) -> None:
        self._fences = FenceRecorder(source, self.id)
        self.has_new_events = True
        if self._fence:
            self._fences.record(self._fence)

    def begin(self, number: int, name: str) -> None:
        self._running[number] = self.add_request(name, self._fence, _Questions())

    def end(self, number: int) -> None:
        self._running.pop(number, None)

    def find(self, name: str) -> GuardedRequest | None:
        with self._lock:
            return self._requests.find(name, self._fence + 1)

    def ask(self, request: GuardedRequest, tokens: int) -> None:
        """Hold those of its first `tokens` that are not yet held, until all events so far are checked."""
        questions: _Questions = request.address
        new_tokens = tokens - questions.tokens
        if new_tokens > 0 and self.has_new_events:
            self.has_new_events = False
            self._fence += 1
            if self._fences:
                self._fences.record(self._fence)
        with self._lock:
            while questions.deferred_stops:
                super().stop(request, *questions.deferred_stops.pop(0))
            if new_tokens > 0 and not request.stop_reason:
                questions.tokens = tokens
                self.hold(Output(self._fence, [request], [new_tokens], (), send=lambda stopped: None))

    def stop(self, request: GuardedRequest, reason: str, position: int | None = None, order: int = 0) -> None:
        """A runtime that is not waiting for an answer may have sent the output. So report a stop only once it asks."""
        with self._lock:
            questions: _Questions = request.address
            if questions.tokens > request.released_tokens:
                super().stop(request, reason, position, order)
            else:
                questions.deferred_stops.append((reason, position, order))

    def take_evictions(self) -> list[Eviction]:
        with self._lock:
            orders = [self.orders.popleft() for _ in range(len(self.orders))]
        return [order for order in orders if isinstance(order, Eviction)]
