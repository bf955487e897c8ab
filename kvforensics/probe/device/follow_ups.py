"""Fingerprints that were launched when earlier results arrived. A fence waits for them, though they lie behind it."""

import math
from collections import deque
from collections.abc import Callable


class FollowUps:
    def __init__(self) -> None:
        self._last_serial = 0
        self._launches: dict[int, int] = {}  # by serial, the oldest first: how many are still to arrive
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()  # each with the last serial that it waits for

    @property
    def any_open(self) -> bool:
        return bool(self._launches)

    def open(self, serial: int = 0) -> int:
        """Returns what to `close` on arrival. With the serial of an open one, whoever waits for that waits for both."""
        if serial not in self._launches:
            self._last_serial += 1
            serial = self._last_serial
        self._launches[serial] = self._launches.get(serial, 0) + 1
        return serial

    def close(self, serial: int) -> None:
        if self._launches.get(serial, 0) > 1:
            self._launches[serial] -= 1
            return
        self._launches.pop(serial, None)
        while self._waiting and self._waiting[0][0] < next(iter(self._launches), math.inf):
            self._waiting.popleft()[1]()

    def call_when_closed(self, callback: Callable[[], None]) -> None:
        """For those that are open now. Later ones are not waited for, or a busy engine's fences would never be sent."""
        self._waiting.append((self._last_serial, callback))

    def clear(self) -> None:
        self._launches.clear()
        self._waiting.clear()
