"""Getting device tensors to the host in order, without ever waiting for the device."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from kvforensics.events.runs import Array

if TYPE_CHECKING:
    from torch import Tensor

    from kvforensics.probe.device.ring_allocator import Lease

MAX_WAITING = 100_000


class Marker(Protocol):
    def query(self) -> bool: ...


def start_copy(tensors: Sequence["Tensor"]) -> tuple[Sequence["Tensor"], Marker | None]:
    """Host copies of the tensors, and the marker that says when they may be read. Runs on the current stream."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None:
        return tensors, None
    # Not at the top: `Recorder` runs without torch.
    from kvforensics.probe.device.buffers import device_buffers

    return device_buffers(device).download(tensors)


class DeviceToHostQueue:
    """Callbacks run in the order given, each once its tensors are on the host. On a CPU that is at once."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Marker | None, Sequence[Tensor], Callable[..., object]]] = deque()
        self.running = False

    def submit(self, tensors: Sequence["Tensor"], callback: Callable[..., object]) -> None:
        self._queue(*start_copy(tensors), callback)

    def expect(self, sheet: "Lease", done: Marker | None, callback: Callable[[Array], object]) -> None:
        """The device is filling the sheet's words on the host. On a CPU, there is no `done` to wait for."""
        self._queue((), done or start_copy([sheet.host])[1], lambda: callback(sheet.array.copy()))

    def _queue(self, copies: Sequence["Tensor"], marker: Marker | None, callback: Callable[..., object]) -> None:
        if marker is None and not self.waiting:
            self._run(copies, callback)
        elif len(self.waiting) >= MAX_WAITING:
            raise BufferError("the device is too far behind")
        else:
            # The engine reuses its buffers.
            self.waiting.append((marker, copies if marker else [tensor.clone() for tensor in copies], callback))

    def poll(self) -> None:
        while self.waiting and ((marker := self.waiting[0][0]) is None or marker.query()):
            marker, tensors, callback = self.waiting.popleft()  # the marker keeps their memory
            self._run(tensors, callback)

    def _run(self, tensors: Sequence["Tensor"], callback: Callable[..., object]) -> None:
        was_running, self.running = self.running, True
        try:
            callback(*[tensor.numpy().copy() for tensor in tensors])
        finally:
            self.running = was_running
