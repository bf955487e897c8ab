"""Allocation from pinned memory. Words are reused once both the host and the device are done with them."""

import bisect
import functools
import threading
from collections import deque
from typing import Any

import torch
from torch import Tensor

from kvforensics.events.runs import Array

_ALIGNMENT = 16  # words, so that no two allocations share a GPU cache line
_MAX_OVERFLOW_WORDS = 1 << 27


class FreeList:
    """First-fit allocation from a range of numbers."""

    def __init__(self, start: int, stop: int) -> None:
        self._bounds = [start, stop]  # start, stop, start, stop...

    def allocate(self, size: int) -> int | None:
        bounds = self._bounds
        for index in range(0, len(bounds), 2):
            start, stop = bounds[index : index + 2]
            if start + size <= stop:
                bounds[index : index + 2] = [start + size, stop] if start + size < stop else []
                return start
        return None

    def free(self, start: int, size: int) -> None:
        for bound in (start, start + size):
            index = bisect.bisect_left(self._bounds, bound)
            if self._bounds[index : index + 1] == [bound]:  # merges with a free neighbour
                del self._bounds[index]
            else:
                self._bounds.insert(index, bound)


# An allocation's start (None for temporary memory), its padded size, its last event, and its tensors.
_Dropped = tuple[int | None, int, Any, Tensor, Tensor]


class Allocation:
    """int64s in pinned memory and, if the allocator is mirrored, as many on the device. Drop it to free them."""

    __slots__ = ("_dropped", "_size", "_start", "array", "device", "event", "host", "words")

    def __init__(
        self, views: tuple[Tensor, Tensor, Array, memoryview], start: int | None, size: int, dropped: deque[_Dropped]
    ) -> None:
        self.host, self.device, self.array, self.words = views  # the last two are views of `host`
        self.event: Any = None  # recorded after the device's last use of it
        self._start = start
        self._size = size
        self._dropped = dropped

    def __del__(self) -> None:
        # This may run on any thread, even within `allocate`. So it takes no lock, and only appends.
        self._dropped.append((self._start, self._size, self.event, self.host, self.device))


class PinnedAllocator:
    """What does not fit gets temporary memory, up to 1 GiB. Engines on several threads may share one allocator."""

    def __init__(self, words: int, device: torch.device, mirrored: bool) -> None:
        self._device = device
        self._mirrored = mirrored
        self._lock = threading.Lock()
        self.host, self._mirror = self._new_memory(words)
        self._array = self.host.numpy()
        self._free_list = FreeList(0, words)
        self._overflow_words = 0
        self._dropped: deque[_Dropped] = deque()
        self._views = functools.lru_cache(maxsize=256)(self._slice)  # steady traffic asks for the same slices

    def _new_memory(self, words: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            host = torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=self._device.type != "cpu")
            mirror = torch.empty(words, dtype=torch.int64, device=self._device) if self._mirrored else host
        return host, mirror

    def _slice(self, start: int, stop: int) -> tuple[Tensor, Tensor, Array, memoryview]:
        host = self.host[start:stop]
        mirror = self._mirror[start:stop] if self._mirrored else host
        array = self._array[start:stop]
        return host, mirror, array, array.data

    def _reclaim(self) -> None:
        """Oldest first, so that a device that is far behind costs one query."""
        while self._dropped:
            start, size, event, _, _ = self._dropped[0]
            if event is not None and not event.query():
                return
            self._dropped.popleft()
            if start is None:
                self._overflow_words -= size
            else:
                self._free_list.free(start, size)

    def allocate(self, words: int) -> Allocation:
        with self._lock:
            self._reclaim()
            size = (words // _ALIGNMENT + 1) * _ALIGNMENT
            start = self._free_list.allocate(size)
            if start is not None:
                return Allocation(self._views(start, start + words), start, size, self._dropped)
            if self._overflow_words + words > _MAX_OVERFLOW_WORDS:
                raise BufferError("the device is too far behind")
            host, mirror = self._new_memory(words)
            self._overflow_words += words
            array = host.numpy()
            return Allocation((host, mirror, array, array.data), None, words, self._dropped)
