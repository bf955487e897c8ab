"""The wrong and tainted positions of one block table, kept so that a later read need not check them again."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from kvforensics.check.results import FindingKey
from kvforensics.events.runs import Array

# A request's `checked_from` while it has bad ranges. No read starts that late, so every shortcut for right reads
# passes it on to the general code.
HAS_BAD_RANGES = np.iinfo(np.int64).max


@dataclass(slots=True)
class BadRange:
    """Consecutive positions that are bad in the same way."""

    start: int
    stop: int
    finding: FindingKey | None  # None for the reader's own tainted KV
    origin: int  # the number of the taint origin that KV computed from them gets


class BadRanges:
    """They hold up to the request's `checked_to`, which falls when a slot, a claim or a table entry changes."""

    def __init__(self) -> None:
        self.checked_from = 0
        self.last_read = 0  # the event
        self.ranges: deque[BadRange] = deque()  # in order
        self.findings: Counter[FindingKey] = Counter()  # how many ranges each has
        # KV of a later position is misplaced if the reader has that context, and foreign if not. New tokens can
        # turn one into the other.
        self._later_contexts: set[int] = set()
        self._last_own_position = -1

    def add(self, bad: BadRange) -> None:
        last = self.ranges[-1] if self.ranges else None
        if last and last.stop == bad.start and last.origin == bad.origin and last.finding == bad.finding:
            last.stop = bad.stop
            return
        self.ranges.append(bad)
        if bad.finding:
            self.findings[bad.finding] += 1

    def keep_only(self, start: int, stop: int) -> None:
        ranges = self.ranges
        while ranges and max(ranges[-1].start, start) >= stop:
            self._uncount(ranges.pop())
        while ranges and ranges[0].stop <= start:
            self._uncount(ranges.popleft())
        if ranges:
            ranges[0].start = max(ranges[0].start, start)
            ranges[-1].stop = min(ranges[-1].stop, stop)
        else:
            self._later_contexts.clear()
            self._last_own_position = -1

    def _uncount(self, bad: BadRange) -> None:
        if bad.finding:
            self.findings[bad.finding] -= 1
            if not self.findings[bad.finding]:
                del self.findings[bad.finding]

    def note_later_kv(self, positions: Array, contexts: Array, is_own: Array) -> None:
        """Wrong KV that was computed for `positions`, which are later than those at which it was read."""
        self._later_contexts.update(contexts[~is_own].tolist())
        self._last_own_position = max(self._last_own_position, int(positions[is_own].max(initial=-1)))

    def depends_on_tokens(self, at: int, contexts: Array) -> bool:
        """Whether a kind of finding may have changed, now that the reader has these contexts from `at` on."""
        if at <= self._last_own_position:
            return True
        return bool(self._later_contexts) and not self._later_contexts.isdisjoint(contexts.tolist())
