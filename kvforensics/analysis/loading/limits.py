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
# A late start, a gap and a checkpoint each take a few bytes of a file, but a pass over whole pools. So each such event
# adds to the limits, by the slots of its pools, up to a maximum.
_SECONDS_A_SLOT = 50e-9
_MAX_POOL_SECONDS = 60.0
_MEMORY_A_SLOT = 40  # once for each pool
_MAX_POOL_MEMORY = 4 << 30


def _resident_bytes() -> int:
    """0 where the system does not tell. psutil goes by pid, which is wrong if /proc is another PID namespace's."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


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
        self._pool_seconds = 0.0
        self._pool_memory: dict[int, int] = {}
        # The kinds of event for which to call `check_event`.
        self.watched = frozenset[int]((Kind.POOL, Kind.GAP, Kind.COLUMN, Kind.CARRIED))

    def _cpu_seconds(self) -> float:
        compiling = self._state.kernels.compiling_seconds() if self._state.kernels else 0
        return time.thread_time() - compiling

    def exceeded(self, seq: int, reason: str) -> LimitExceeded:
        segment, _ = self._stream.locate(seq)
        return LimitExceeded(segment.path, reason, valid_events=0)

    def check_event(self, event: Event) -> None:
        """A huge pool costs nothing until one event touches all of it."""
        for pool, slots in self._whole_pools(event).items():
            if slots > self._max_pool:
                raise self.exceeded(event.seq, f"has an event on all of a pool of more than {self._max_pool:,} slots")
            self._pool_seconds += _SECONDS_A_SLOT * slots
            self._pool_memory[pool] = _MEMORY_A_SLOT * slots

    def _whole_pools(self, event: Event) -> dict[int, int]:
        """The sizes of the pools that the event touches all of."""
        if event.kind == Kind.POOL:
            return {event.pool: event.info["slots"]} if event.info.get("warm") else {}
        pools = self._state.pools
        if event.kind == Kind.GAP and len(event.runs):
            return {}
        if event.pool or event.kind != Kind.GAP:
            return {event.pool: pools[event.pool].size} if event.pool in pools else {}
        return {number: pool.size for number, pool in pools.items() if pool.source == event.source}

    def check_usage(self, seq: int) -> None:
        if not self._is_enforced:
            return
        max_seconds = self._max_seconds + min(self._pool_seconds, _MAX_POOL_SECONDS)
        if self._cpu_seconds() - self._seconds_before > max_seconds:
            raise self.exceeded(seq, f"takes more than {max_seconds:,.0f} s to check")
        max_memory = self._max_memory + min(sum(self._pool_memory.values()), _MAX_POOL_MEMORY)
        if _resident_bytes() - self._memory_before > max_memory:
            raise self.exceeded(seq, f"takes more than {max_memory >> 20:,} MiB to check")
