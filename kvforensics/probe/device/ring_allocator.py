"""Memory that is lent in the order of use, and taken back once both the device and the host are done with it."""

import functools
import operator
import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from kvforensics.events.runs import Array

_ALIGNMENT = 16  # words, so that no two leases share a line of the GPU's cache
_MAX_EXTRA_WORDS = 1 << 27
_PASSED = operator.methodcaller("query")


class Lease:
    """Words in host memory that the device can reach and, in a ring that has twins, as many on the device."""

    __slots__ = ("__weakref__", "array", "fences", "host", "twin")

    def __init__(self, host: Tensor, twin: Tensor, array: Array) -> None:
        self.host, self.twin, self.array = host, twin, array
        self.fences: list[Any] = []  # events that follow the device's use of it


class RingAllocator:
    """What does not fit is allocated for the moment, up to 1 GiB. Engines on several threads may share a ring."""

    def __init__(self, words: int, device: torch.device, twins: bool) -> None:
        self._device, self._twins, self._lock = device, twins, threading.Lock()
        self._host, self._twin = self._allocate(words)
        self._array = self._host.numpy()
        self._lent: deque[tuple[int, weakref.ref[Lease], list[Any]]] = deque()
        self._extra: deque[tuple[tuple[Tensor, Tensor], weakref.ref[Lease], list[Any]]] = deque()
        self._cursor = 0
        self._views = functools.lru_cache(maxsize=64)(self._slice)  # steps ask for the same again and again

    def _allocate(self, words: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            host = torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=self._device.type != "cpu")
            return host, torch.empty(words, dtype=torch.int64, device=self._device) if self._twins else host

    def _slice(self, start: int, stop: int) -> tuple[Tensor, Tensor, Array]:
        host = self._host[start:stop]
        return host, self._twin[start:stop] if self._twins else host, self._array[start:stop]

    def _room(self, words: int) -> int | None:
        for queue in (self._lent, self._extra):
            while queue and queue[0][1]() is None and all(map(_PASSED, queue[0][2])):
                queue.popleft()
        if not self._lent:
            return 0 if words <= len(self._array) else None
        oldest = self._lent[0][0]
        if self._cursor <= oldest:
            return self._cursor if self._cursor + words <= oldest else None
        return self._cursor if self._cursor + words <= len(self._array) else 0 if words <= oldest else None

    def lend(self, words: int) -> Lease:
        with self._lock:
            padded = (words // _ALIGNMENT + 1) * _ALIGNMENT
            if (start := self._room(padded)) is not None:
                self._cursor, lease = start + padded, Lease(*self._views(start, start + words))
                self._lent.append((start, weakref.ref(lease), lease.fences))
            elif words + sum(len(buffers[0]) for buffers, _, _ in self._extra) <= _MAX_EXTRA_WORDS:
                buffers = self._allocate(words)
                lease = Lease(*buffers, buffers[0].numpy())
                self._extra.append((buffers, weakref.ref(lease), lease.fences))
            else:
                raise BufferError("the device is too far behind")
        return lease

    def fences(self) -> list[Any]:
        with self._lock:
            return [fence for _, _, fences in (*self._lent, *self._extra) for fence in fences]
