"""How long the collector may still wait for a peer. Waits never add up: all that follows a frame waits with it."""

import bisect
import time

WAIT_SECONDS = 0.5
_MAX_MARKS = 4096


class WaitBudget:
    def __init__(self) -> None:
        self._waited = 0.0  # in all, with waits that overlap counted once
        self._marks: list[tuple[float, float]] = [(0.0, 0.0)]  # the time of day, and that total then
        self._counted_until = 0.0

    def limit(self, written: float) -> float:
        """The total at which an event with this time has been held up long enough."""
        index = bisect.bisect(self._marks, (written, float("inf")))
        return self._marks[max(index - 1, 0)][1] + WAIT_SECONDS

    def allows(self, limit: float) -> bool:
        return self._waited < limit

    def waited(self, since: float) -> None:
        now = time.monotonic()
        self._waited, self._counted_until = self._waited + now - max(since, self._counted_until), now
        self._marks.append((max(time.time(), self._marks[-1][0]), self._waited))
        if len(self._marks) > 2 * _MAX_MARKS:
            del self._marks[:_MAX_MARKS]
