"""A ring allocator over pinned memory. An allocation is reused once both the host and the device are done with it."""

import functools
import operator
import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from kvforensics.events.runs import Array

_ALIGNMENT = 16  # words, so that no two allocations share a GPU cache line
_MAX_OVERFLOW_WORDS = 1 << 27
_IS_DONE = operator.methodcaller("query")


class Allocation:
    """int64s in pinned memory and, if the ring is mirrored, as many on the device."""

    __slots__ = ("__weakref__", "array", "device", "events", "host")

    def __init__(self, host: Tensor, device: Tensor, array: Array) -> None:
        self.host = host
        self.device = device
        self.array = array  # a numpy view of `host`
        self.events: list[Any] = []  # recorded after the device's uses of it


class RingAllocator:
    """What does not fit gets temporary memory, up to 1 GiB. Engines on several threads may share one ring."""

    def __init__(self, words: int, device: torch.device, mirrored: bool) -> None:
        self._device = device
        self._mirrored = mirrored
        self._lock = threading.Lock()
        self.host, self._mirror = self._new_memory(words)
        self._array = self.host.numpy()
        self._cursor = 0
        # Oldest first: each allocation's start, or its temporary memory; the allocation; and its events.
        self._live: deque[tuple[int, weakref.ref[Allocation], list[Any]]] = deque()
        self._overflow: deque[tuple[tuple[Tensor, Tensor], weakref.ref[Allocation], list[Any]]] = deque()
        self._views = functools.lru_cache(maxsize=64)(self._slice)  # steady steps ask for the same slices

    def _new_memory(self, words: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            host = torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=self._device.type != "cpu")
            mirror = torch.empty(words, dtype=torch.int64, device=self._device) if self._mirrored else host
        return host, mirror

    def _slice(self, start: int, stop: int) -> tuple[Tensor, Tensor, Array]:
        host = self.host[start:stop]
        mirror = self._mirror[start:stop] if self._mirrored else host
        return host, mirror, self._array[start:stop]

    def _find_free(self, words: int) -> int | None:
        for queue in (self._live, self._overflow):
            # Reclaim the oldest allocations that the host has dropped and the device has finished with.
            while queue and queue[0][1]() is None and all(map(_IS_DONE, queue[0][2])):
                queue.popleft()
        if not self._live:
            return 0 if words <= len(self._array) else None
        oldest = self._live[0][0]
        if self._cursor <= oldest:
            return self._cursor if self._cursor + words <= oldest else None
        if self._cursor + words <= len(self._array):
            return self._cursor
        return 0 if words <= oldest else None

    def allocate(self, words: int) -> Allocation:
        with self._lock:
            padded = (words // _ALIGNMENT + 1) * _ALIGNMENT
            start = self._find_free(padded)
            if start is not None:
                self._cursor = start + padded
                allocation = Allocation(*self._views(start, start + words))
                self._live.append((start, weakref.ref(allocation), allocation.events))
            elif words + sum(len(host) for (host, _), _, _ in self._overflow) <= _MAX_OVERFLOW_WORDS:
                host, mirror = self._new_memory(words)
                allocation = Allocation(host, mirror, host.numpy())
                self._overflow.append(((host, mirror), weakref.ref(allocation), allocation.events))
            else:
                raise BufferError("the device is too far behind")
        return allocation

    def pending_events(self) -> list[Any]:
        with self._lock:
            return [event for _, _, events in (*self._live, *self._overflow) for event in events]
