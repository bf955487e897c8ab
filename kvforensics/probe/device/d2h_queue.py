"""Asynchronous device-to-host copies, with callbacks that run in order. The host never waits for the device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from kvforensics.probe.device.follow_ups import FollowUps

if TYPE_CHECKING:  # `kvforensics.Recorder` uses this module without torch
    from torch import Tensor

_MAX_WAITING = 100_000


class DeviceEvent(Protocol):
    """Such as `torch.cuda.Event`."""

    def query(self) -> bool: ...


def start_copy(tensors: Sequence["Tensor"]) -> tuple[Sequence["Tensor"], DeviceEvent | None]:
    """Start copying to the host on the current stream. The copies may be read once the event has passed."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None:
        return tensors, None
    from kvforensics.probe.device.buffers import device_buffers

    return device_buffers(device).download(tensors)


class DeviceToHostQueue:
    """Callbacks run in the order submitted, each once its tensors are on the host. For CPU tensors that is at once."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[DeviceEvent | None, Callable[..., object], tuple[Any, ...]]] = deque()
        self.in_callback = False
        self.is_paused = False
        self.follow_ups = FollowUps()

    def submit(self, tensors: Sequence["Tensor"], callback: Callable[..., object]) -> None:
        """`callback` gets a numpy array for each tensor. With no tensors, it just runs after all earlier ones."""
        if not tensors:
            self.enqueue(None, callback)
            return
        copies, done = start_copy(tensors)
        if done is None and self.waiting:  # these are the engine's own CPU tensors, which it will overwrite
            copies = [tensor.clone() for tensor in copies]
        self.enqueue(done, _call_with_arrays, callback, copies)

    def submit_download(
        self, target: "Tensor", done: DeviceEvent | None, callback: Callable[..., object], *arguments: Any
    ) -> None:
        """For a copy to `target`, on the host, that the caller has started. On a CPU, `done` is None."""
        self.enqueue(done or start_copy([target])[1], callback, *arguments)

    def enqueue(self, done: DeviceEvent | None, callback: Callable[..., object], *arguments: Any) -> None:
        if done is None and not self.waiting:
            self._run(callback, arguments)
        elif len(self.waiting) < _MAX_WAITING:
            self.waiting.append((done, callback, arguments))
        else:
            raise BufferError("the device is too far behind")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Callbacks that are submitted meanwhile wait for the first `poll` afterwards."""
        resumed = Event()
        self.enqueue(SimpleNamespace(query=resumed.is_set), lambda: None)
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False
            resumed.set()

    def poll(self) -> None:
        waiting = self.waiting
        while waiting:
            done, callback, arguments = waiting[0]  # holding `done` keeps the copies' memory from being reused
            if done is not None and not done.query():
                return
            waiting.popleft()
            self._run(callback, arguments)

    def _run(self, callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        was_in_callback = self.in_callback
        self.in_callback = True
        try:
            callback(*arguments)
        finally:
            self.in_callback = was_in_callback


def _call_with_arrays(callback: Callable[..., object], copies: Sequence["Tensor"]) -> None:
    callback(*[tensor.numpy().copy() for tensor in copies])
