"""A rank's side of the guard: tells the collector that it has every event of the steps so far."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvforensics.errors import describe_error
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.guard import guard_number
from kvforensics.events.model import INCOMPLETE, Kind
from kvforensics.events.wire import arrays_record
from kvforensics.probe.transport.source import EventSource

_FENCE = int(Kind.FENCE)  # looking up an enum's member is slow
_POLL_SECONDS = 0.0005


@dataclass(slots=True)
class _Fence:
    number: int
    is_ready: bool = False


class FenceRecorder:
    """A fence follows the device's results, and the fingerprints that were launched when those arrived.

    An error in its methods is recorded as a gap, and does not reach the caller.
    """

    def __init__(self, source: EventSource, guard_id: str) -> None:
        self._source = source
        self._guard = [guard_number(guard_id)]
        self._unsent: deque[_Fence] = deque()
        self._losses = source.losses

    def record(self, number: int) -> None:
        """Numbers start at 1, never fall, and go on from one recording to the next.

        At the start of a recording, record the last fence that was given out before it, if there was one. Otherwise
        the first step cannot be told from the unrecorded ones before it.
        """
        self.enqueue(number)
        self._while_recording(self._source.flush)

    def enqueue(self, number: int) -> None:
        """Like `record`, but it leaves only with the next flush."""
        self._while_recording(self._enqueue, number)

    def take_results(self) -> None:
        """Launch the fingerprints that the device's results call for. The results leave with the next flush."""
        self._while_recording(self._source.d2h_queue.poll)

    def flush(self, seconds: float = 0.0, is_over: Callable[[], bool] = lambda: False) -> None:
        """A fence leaves once the device is done, and only a flush notices that. Waits up to `seconds` for it."""
        source = self._source
        deadline = time.monotonic() + seconds
        while source.link.open:
            self._while_recording(source.flush)
            if not source.d2h_queue.waiting or is_over() or time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _while_recording(self, call: Callable[..., None], *arguments: int) -> None:
        try:
            if self._source.link.open:
                call(*arguments)
        except Exception as error:
            self._source.fail(GapReason.HOOK_FAILED.message(method="a step's fence", error=describe_error(error)))

    def _enqueue(self, number: int) -> None:
        source = self._source
        if self._losses != source.losses:  # their callbacks may be gone, and the gap covers their steps
            self._losses = source.losses
            self._unsent.clear()
            source.d2h_queue.follow_ups.clear()
        fence = _Fence(number)
        self._unsent.append(fence)
        source.d2h_queue.enqueue(None, self._on_results, fence)

    def _on_results(self, fence: _Fence) -> None:
        follow_ups = self._source.d2h_queue.follow_ups
        if follow_ups.any_open:
            follow_ups.call_when_closed(partial(self._send, fence))
        else:
            self._send(fence)
        if self._unsent and self._unsent[0].number <= fence.number:
            self._emit(fence.number, INCOMPLETE)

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
