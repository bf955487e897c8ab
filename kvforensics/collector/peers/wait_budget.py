"""Limits how long an event is delayed by waiting for peers.

A wait delays all events that are queued behind it, so it is charged to each of them. Waits therefore never add up to
more than WAIT_SECONDS for any event.
"""

import bisect
import math
import time

WAIT_SECONDS = 0.5
_MAX_HISTORY = 4096


class WaitBudget:
    def __init__(self) -> None:
        self.total_seconds = 0.0  # waited so far, with waits that overlap counted once
        self.guard_seconds = 0.0  # a longer limit, while a guard holds the output
        self._history: list[tuple[float, float]] = [(0.0, 0.0)]  # Unix times, and `total_seconds` at each
        self._charged_until = 0.0

    def limit(self, event_time: float) -> float:
        """The `total_seconds` at which an event that was written at this time has waited long enough."""
        index = bisect.bisect(self._history, (event_time, math.inf))
        return self._history[max(index - 1, 0)][1] + max(WAIT_SECONDS, self.guard_seconds)

    def charge(self, waiting_since: float) -> None:
        now = time.monotonic()
        self.total_seconds += now - max(waiting_since, self._charged_until)
        self._charged_until = now
        self._history.append((max(time.time(), self._history[-1][0]), self.total_seconds))
        if len(self._history) > 2 * _MAX_HISTORY:
            del self._history[:_MAX_HISTORY]
