"""How much time and memory checking may take for files of a size. A few hostile bytes can ask for any amount."""

import os
import time
from pathlib import Path

from kvforensics.check.state import CheckerState
from kvforensics.events.model import Event, Kind
from kvforensics.store.errors import LimitExceeded
from kvforensics.store.joined import Stream
from kvforensics.store.validation import POOL_EXTENT_FACTOR

SECONDS, SECONDS_A_MEGABYTE = 4.0, 60.0
MEMORY, MEMORY_A_BYTE = 768 << 20, 64
_ON_A_WHOLE_POOL = frozenset((Kind.GAP, Kind.COLUMN, Kind.CARRIED))


def _resident_bytes() -> int:
    """0 where the system does not tell."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


class CheckLimits:
    def __init__(self, stream: Stream, state: CheckerState) -> None:
        self._stream, self._state, segments = stream, state, stream.segments
        self._limited, size = all(each.limited for each in segments), sum(each.size for each in segments)
        self._seconds, self._memory = SECONDS + SECONDS_A_MEGABYTE * size / 1e6, MEMORY + MEMORY_A_BYTE * size
        self._largest_pool = POOL_EXTENT_FACTOR * max(each.reach for each in segments)
        self._started, self._resident = self._spent(), _resident_bytes()
        self.watched = frozenset[int]([Kind.POOL])  # the kinds of event to `admit` before they are checked

    def _spent(self) -> float:
        return time.thread_time() - (self._state.kernels.compiling_seconds() if self._state.kernels else 0)

    def refusal(self, seq: int, what: str) -> LimitExceeded:
        return LimitExceeded(self._stream.locate(seq)[0].path, what, sound=0)

    def admit(self, event: Event) -> None:
        if event.kind == Kind.POOL:
            if event.info["slots"] <= self._largest_pool:
                return
            self.watched |= _ON_A_WHOLE_POOL
        if event.info.get("warm") if event.kind == Kind.POOL else event.kind != Kind.GAP or not len(event.runs):
            raise self.refusal(event.seq, f"has an event on all of a pool of more than {self._largest_pool:,} slots")

    def check(self, seq: int) -> None:
        if self._limited and self._spent() - self._started > self._seconds:
            raise self.refusal(seq, f"takes more than {self._seconds:,.0f} s to check")
        if self._limited and _resident_bytes() - self._resident > self._memory:
            raise self.refusal(seq, f"takes more than {self._memory >> 20:,} MiB to check")
