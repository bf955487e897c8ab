"""Asynchronous device-to-host copies, with callbacks that run in order. The host never waits for the device."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from kvforensics.events.runs import Array

if TYPE_CHECKING:  # `kvforensics.Recorder` uses this module without torch
    from torch import Tensor

    from kvforensics.probe.device.ring_allocator import Allocation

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
        self.waiting: deque[tuple[DeviceEvent | None, Sequence[Tensor], Callable[..., object]]] = deque()
        self.in_callback = False

    def submit(self, tensors: Sequence["Tensor"], callback: Callable[..., object]) -> None:
        """`callback` gets a numpy array for each tensor. With no tensors, it just runs after all earlier ones."""
        self._enqueue(*start_copy(tensors), callback)

    def submit_buffer(
        self, buffer: "Allocation", done: DeviceEvent | None, callback: Callable[[Array], object]
    ) -> None:
        """For a buffer whose copy to the host the caller has started. On a CPU, `done` is None."""
        self._enqueue((), done or start_copy([buffer.host])[1], lambda: callback(buffer.array.copy()))

    def _enqueue(self, copies: Sequence["Tensor"], done: DeviceEvent | None, callback: Callable[..., object]) -> None:
        if done is None and not self.waiting:
            self._run(copies, callback)
            return
        if len(self.waiting) >= _MAX_WAITING:
            raise BufferError("the device is too far behind")
        if done is None:  # these are the engine's own CPU tensors, which it will overwrite
            copies = [tensor.clone() for tensor in copies]
        self.waiting.append((done, copies, callback))

    def poll(self) -> None:
        while self.waiting:
            done, copies, callback = self.waiting[0]  # holding `done` keeps the copies' memory from being reused
            if done is not None and not done.query():
                return
            self.waiting.popleft()
            self._run(copies, callback)

    def _run(self, copies: Sequence["Tensor"], callback: Callable[..., object]) -> None:
        was_in_callback = self.in_callback
        self.in_callback = True
        try:
            callback(*[tensor.numpy().copy() for tensor in copies])
        finally:
            self.in_callback = was_in_callback
