"""A stand-in for a GPU's stream. The CPU does each kernel's work at once, but its event passes only in its turn."""

import time
from collections import deque
from typing import Any

from benchmarks.stubbed import device
from benchmarks.stubbed.meter import UNCOUNTED, meter
from kvforensics.probe.device import buffers

# Assumed. The kernel that hashes a slot of Qwen2.5-7B is bound by memory.
_LAUNCH_SECONDS = 5e-6
_SLOT_SECONDS = (56 << 10) / 2e12


class _Event:
    def __init__(self, due: float) -> None:
        self._due = due

    def query(self) -> bool:
        return time.monotonic() >= self._due

    def wait(self) -> None:
        pass


class Stream:
    def __init__(self) -> None:
        self.step_seconds = 0.0
        self._busy_until = 0.0
        self._outputs: deque[float] = deque()  # when each launched step's tokens will be on the host
        self._launches = 0
        self._slots = 0

    def install(self) -> None:
        buffers.DeviceBuffers.record_event = meter.metered(UNCOUNTED, self._record_event)

    def _enqueue(self, seconds: float) -> float:
        self._busy_until = max(self._busy_until, time.monotonic()) + seconds
        return self._busy_until

    def _record_event(self, *allocations: Any) -> _Event:
        launches = device.counts["launches"]
        slots = device.counts["slots"]
        seconds = (launches - self._launches) * _LAUNCH_SECONDS + (slots - self._slots) * _SLOT_SECONDS
        self._launches = launches
        self._slots = slots
        event = _Event(self._enqueue(seconds))
        for allocation in allocations:
            allocation.event = event
        return event

    def launch_forward(self) -> None:
        self._enqueue(self.step_seconds)

    def launch_sampling(self) -> None:
        self._outputs.append(self._busy_until)

    def wait_for_tokens(self) -> None:
        """Of the oldest step in flight. As in a real wait for the device, other threads get the GIL."""
        account = meter.switch(UNCOUNTED)
        time.sleep(max(0.0, self._outputs.popleft() - time.monotonic()))
        meter.switch(account)


stream = Stream()
