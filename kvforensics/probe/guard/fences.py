"""A rank's side of the guard: tells the collector that it has every event of the steps so far."""

import time
from collections import deque
from dataclasses import dataclass

from kvforensics.events.guard import guard_number
from kvforensics.events.model import INCOMPLETE, Kind
from kvforensics.events.wire import arrays_record
from kvforensics.probe.transport.source import EventSource

_FENCE = int(Kind.FENCE)  # looking up an enum's member is slow


@dataclass(slots=True)
class _Fence:
    number: int
    is_ready: bool = False


class FenceRecorder:
    """A fence follows the device's results, and the fingerprints that were launched when those arrived."""

    def __init__(self, source: EventSource, guard_id: str) -> None:
        self._source = source
        self._guard = [guard_number(guard_id)]
        self._unsent: deque[_Fence] = deque()
        self._losses = source.losses
        self._follow_ups_done = source.d2h_queue.follow_ups

    def record(self, number: int) -> None:
        """Numbers start at 1, never fall, and go on from one recording to the next.

        At the start of a recording, record the last fence that was given out before it, if there was one. Otherwise
        the first step cannot be told from the unrecorded ones before it.
        """
        source = self._source
        if self._losses != source.losses:  # their callbacks may be gone, and the gap covers their steps
            self._losses = source.losses
            self._unsent.clear()
        fence = _Fence(number)
        self._unsent.append(fence)
        source.d2h_queue.enqueue(None, self._on_results, fence)
        source.flush()

    def _on_results(self, fence: _Fence) -> None:
        queue = self._source.d2h_queue
        if queue.follow_ups == self._follow_ups_done or not queue.waiting:
            self._follow_ups_done = queue.follow_ups
            self._send(fence)
        else:
            queue.waiting.append((None, self._on_follow_ups, (fence, queue.follow_ups, queue.confirmations)))
        if self._unsent and self._unsent[0].number <= fence.number:
            self._emit(fence.number, INCOMPLETE)

    def _on_follow_ups(self, fence: _Fence, follow_ups: int, confirmations: int) -> None:
        """Later steps' follow-ups are not waited for, or a busy engine's fences would never be sent."""
        queue = self._source.d2h_queue
        self._follow_ups_done = max(self._follow_ups_done, follow_ups)
        if queue.confirmations == confirmations:
            self._send(fence)
        else:
            queue.waiting.append((None, self._send, (fence,)))

    def _send(self, fence: _Fence) -> None:
        fence.is_ready = True
        number = 0
        while self._unsent and self._unsent[0].is_ready:
            number = self._unsent.popleft().number
        if number:
            self._emit(number)
            self._source.wakes_collector = True

    def _emit(self, number: int, flag: int = 0) -> None:
        self._source.emit_record(arrays_record(_FENCE, 0, 0, flag, number, time.time(), 1, (), self._guard))
