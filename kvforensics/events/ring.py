"""From probe to collector: frames in a ring of shared memory.

Writing is a memory copy, so it cannot block, and what is written outlives a killed engine.
"""

import mmap
import os
import platform
import struct
import zlib

_WRITTEN, _READ, _LOST, _CAUGHT_UP = range(0, 32, 8)  # the header's counters, in 8-byte words, a cache line apart
_HEADER_BYTES = 256
_FRAME = struct.Struct("<II")  # length, checksum
# Other processors may show the reader the counter before the bytes, which only a checksum reveals.
_STORES_ARE_ORDERED = platform.machine() == "x86_64"


class Ring:
    """One writer, one reader."""

    def __init__(self, descriptor: int) -> None:
        # Mapped in full now, so that no step pays for a page fault.
        self._memory = mmap.mmap(descriptor, os.fstat(descriptor).st_size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._counters = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")
        self._data = memoryview(self._memory)[_HEADER_BYTES:]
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
        counters = self._counters
        start = counters[_WRITTEN]
        stop = start + _FRAME.size + len(frame)
        fits = stop - counters[_READ] <= self.capacity
        if fits:
            header = _FRAME.pack(len(frame), 0 if _STORES_ARE_ORDERED else zlib.crc32(frame))
            self._put(start, header)
            self._put(start + _FRAME.size, frame)
            counters[_WRITTEN] = stop
        counters[_LOST] = not fits
        return fits

    def peek(self) -> bytes | None:
        """The next frame, which stays in the ring until `consume`."""
        if not self.backlog:
            return None
        start = self._counters[_READ]
        length, checksum = _FRAME.unpack(self._get(start, _FRAME.size))
        if not 0 < length <= self.backlog - _FRAME.size:
            return None
        frame = self._get(start + _FRAME.size, length)
        return frame if _STORES_ARE_ORDERED or zlib.crc32(frame) == checksum else None

    def consume(self, frame: bytes) -> None:
        self._counters[_READ] += _FRAME.size + len(frame)

    def _put(self, offset: int, data: bytes) -> None:
        start = offset % self.capacity
        stop = start + len(data)
        if stop <= self.capacity:
            self._data[start:stop] = data
        else:
            before_wrap = self.capacity - start
            self._data[start:] = data[:before_wrap]
            self._data[: stop - self.capacity] = data[before_wrap:]

    def _get(self, offset: int, length: int) -> bytes:
        start = _HEADER_BYTES + offset % self.capacity
        head = self._memory[start : start + length]
        return head + self._memory[_HEADER_BYTES : _HEADER_BYTES + length - len(head)]
