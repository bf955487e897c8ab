"""Limits on the time and memory of a check, by the size of its files. A few hostile bytes could ask for any amount."""

import os
import time
from pathlib import Path

from kvforensics.check.state import CheckerState
from kvforensics.events.model import Event, Kind
from kvforensics.store.errors import LimitExceeded
from kvforensics.store.joined import Stream
from kvforensics.store.validation import POOL_EXTENT_FACTOR

SECONDS = 4.0
SECONDS_A_MEGABYTE = 60.0
MEMORY = 768 << 20
MEMORY_A_BYTE = 64
_MAY_TOUCH_A_WHOLE_POOL = frozenset((Kind.GAP, Kind.COLUMN, Kind.CARRIED))


def _resident_bytes() -> int:
    """0 where the system does not tell. psutil goes by pid, which is wrong if /proc is another PID namespace's."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def _touches_whole_pool(event: Event) -> bool:
    if event.kind == Kind.POOL:
        return bool(event.info.get("warm"))
    return event.kind != Kind.GAP or not len(event.runs)


class CheckLimits:
    def __init__(self, stream: Stream, state: CheckerState) -> None:
        self._stream = stream
        self._state = state
        self._is_enforced = all(segment.limited for segment in stream.segments)
        size = sum(segment.size for segment in stream.segments)
        self._max_seconds = SECONDS + SECONDS_A_MEGABYTE * size / 1e6
        self._max_memory = MEMORY + MEMORY_A_BYTE * size
        self._max_pool = POOL_EXTENT_FACTOR * max(segment.max_extent for segment in stream.segments)
        self._seconds_before = self._cpu_seconds()
        self._memory_before = _resident_bytes()
        self.watched = frozenset[int]([Kind.POOL])  # the kinds of event for which to call `check_event`

    def _cpu_seconds(self) -> float:
        compiling = self._state.kernels.compiling_seconds() if self._state.kernels else 0
        return time.thread_time() - compiling

    def exceeded(self, seq: int, reason: str) -> LimitExceeded:
        segment, _ = self._stream.locate(seq)
        return LimitExceeded(segment.path, reason, valid_events=0)

    def check_event(self, event: Event) -> None:
        """A huge pool costs nothing until one event touches all of it."""
        if event.kind == Kind.POOL:
            if event.info["slots"] <= self._max_pool:
                return
            self.watched |= _MAY_TOUCH_A_WHOLE_POOL
        if _touches_whole_pool(event):
            raise self.exceeded(event.seq, f"has an event on all of a pool of more than {self._max_pool:,} slots")

    def check_usage(self, seq: int) -> None:
        if not self._is_enforced:
            return
        if self._cpu_seconds() - self._seconds_before > self._max_seconds:
            raise self.exceeded(seq, f"takes more than {self._max_seconds:,.0f} s to check")
        if _resident_bytes() - self._memory_before > self._max_memory:
            raise self.exceeded(seq, f"takes more than {self._max_memory >> 20:,} MiB to check")
