"""From probe to collector: frames of events in a ring of shared memory.

Writing is a memory copy, so it cannot block, and what is written outlives a killed engine.
"""

import io
import mmap
import os
import pickle
import struct
import zlib
from typing import Any, NoReturn

import numpy as np

from kvforensics.events.model import Event
from kvforensics.events.runs import to_runs

_WRITTEN, _READ, _LOST, _CAUGHT_UP = range(0, 32, 8)  # the header's counters, in 8-byte words, a cache line apart
_HEADER_BYTES = 256
_FRAME = struct.Struct("<II")  # length, CRC-32


def encode(events: list[Event]) -> bytes:
    """An event's `runs` may be a flat list of slots. The reader makes runs of them, which spares the engine that."""
    # Built-in types only: the two sides may have different versions of numpy.
    rows = [
        (
            (int(e.kind), e.request, e.pool, e.at, e.stop, e.step, e.ref, e.time),
            (e.runs.ndim, e.runs.tobytes(), e.numbers.tobytes(), e.digests.tobytes(), e.blob, e.info),
        )
        for e in events
    ]
    return pickle.dumps(rows, protocol=4)


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a frame may hold built-in data only")


def decode(frame: bytes) -> list[Event]:
    events = []
    rows: Any = _DataOnlyUnpickler(io.BytesIO(frame)).load()
    for scalars, (dimensions, runs, numbers, digests, blob, info) in rows:
        event = Event(*scalars)
        if runs:
            values = np.frombuffer(runs, np.int64)
            event.runs = to_runs(values) if dimensions == 1 else values.reshape(-1, 2)
        if numbers:
            event.numbers = np.frombuffer(numbers, np.int64)
        if digests:
            event.digests = np.frombuffer(digests, np.uint64)
        event.blob = blob
        event.info = info
        events.append(event)
    return events


class Ring:
    """One writer, one reader."""

    def __init__(self, descriptor: int) -> None:
        # Mapped in full now, so that no step pays for a page fault.
        self._memory = mmap.mmap(descriptor, os.fstat(descriptor).st_size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._counters = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")
        self.capacity = len(self._memory) - _HEADER_BYTES

    @property
    def backlog(self) -> int:
        return self._counters[_WRITTEN] - self._counters[_READ]

    @property
    def lost(self) -> bool:
        """Whether the writer's last frame was dropped."""
        return bool(self._counters[_LOST])

    @property
    def caught_up(self) -> bool:
        """Whether, at the writer's last flush, every step that it had run was in the ring."""
        return bool(self._counters[_CAUGHT_UP])

    @caught_up.setter
    def caught_up(self, value: bool) -> None:
        self._counters[_CAUGHT_UP] = value

    def write(self, frame: bytes) -> bool:
        size = _FRAME.size + len(frame)
        fits = self.backlog + size <= self.capacity
        if fits:
            self._put(self._counters[_WRITTEN], _FRAME.pack(len(frame), zlib.crc32(frame)) + frame)
            self._counters[_WRITTEN] += size
        self._counters[_LOST] = not fits
        return fits

    def peek(self) -> bytes | None:
        """The next frame, which stays in the ring until `consume`."""
        if not self.backlog:
            return None
        start = self._counters[_READ]
        length, checksum = _FRAME.unpack(self._get(start, _FRAME.size))
        # A weakly ordered processor may show the counter before the bytes.
        if not 0 < length <= self.backlog - _FRAME.size:
            return None
        frame = self._get(start + _FRAME.size, length)
        return frame if zlib.crc32(frame) == checksum else None

    def consume(self, frame: bytes) -> None:
        self._counters[_READ] += _FRAME.size + len(frame)

    def _put(self, offset: int, data: bytes) -> None:
        start = _HEADER_BYTES + offset % self.capacity
        before_wrap = len(self._memory) - start
        if len(data) > before_wrap:
            self._memory[_HEADER_BYTES : _HEADER_BYTES + len(data) - before_wrap] = data[before_wrap:]
            data = data[:before_wrap]
        self._memory[start : start + len(data)] = data

    def _get(self, offset: int, length: int) -> bytes:
        start = _HEADER_BYTES + offset % self.capacity
        head = self._memory[start : start + length]
        return head + self._memory[_HEADER_BYTES : _HEADER_BYTES + length - len(head)]
