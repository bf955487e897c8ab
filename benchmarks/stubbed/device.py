"""A pretended GPU for the probe, so that the Python that it runs here is the Python that it would run there.

Each kernel's arguments are prepared for Triton, and the CPU then does its work, which is metered apart. Results come
back through the reserved buffers, one step late.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.stubbed.meter import TENSORS, UNCOUNTED, meter
from kvforensics.probe import d2h_queue
from kvforensics.probe.device import buffers
from kvforensics.probe.device.numpy_ops import NumpyOps
from kvforensics.probe.device.torch_ops import TorchOps

CPU = torch.device("cpu")
_SHADOW_ENTRY_BYTES = 4

counts = Counter[str]()


def _compared_bytes(job: Any) -> int:
    firsts, stops, _ = job.tables.extents(len(job.rooms))
    listings = (job.tables.listing, *job.tables.overlays)
    entry = _SHADOW_ENTRY_BYTES + sum(each.entries.element_size() for each in listings)
    return int((stops - firsts).sum()) // job.tables.unit * entry


# By kernel: the kind of bytes that it touches, and how many.
_TOUCHED: dict[str, tuple[str, Callable[..., int]]] = {
    "stage": ("table bytes", lambda job: int(job.longest.sum()) * (job.table.element_size() + _SHADOW_ENTRY_BYTES)),
    "compare": ("table bytes", _compared_bytes),
    "fingerprint": ("slots", lambda hasher, words, indices_at, count, sums_at: count),
    "copy": ("copied bytes", lambda target, source: source.nbytes),
}


class _Fence:
    step = 0

    def __init__(self, *leases: Any) -> None:
        counts["events"] += 1
        self._step = _Fence.step
        for lease in leases:
            lease.fences.append(self)

    def query(self) -> bool:
        return _Fence.step > self._step

    def wait(self) -> None:
        pass


def finish_step() -> None:
    _Fence.step += 1


def _launched(name: str) -> Callable[..., None]:
    work, (kind, touched) = meter.metered(TENSORS, getattr(NumpyOps, name)), _TOUCHED[name]

    def launch(self: TorchOps, *arguments: Any) -> None:
        counts["launches"] += 1
        counts[kind] += touched(*arguments)
        work(self, *arguments)

    return meter.metered(UNCOUNTED, launch)


def _kernels(device: torch.device) -> TorchOps:
    # Not before the engine has imported Triton in its own way.
    from kvforensics.probe.device.kernels.triton_ops import TritonOps

    TritonOps._launch = lambda *arguments: False
    return TritonOps(device, print)


def _start_copy(tensors: Sequence[Tensor]) -> Any:
    return buffers.device_buffers(CPU).download(tensors) if tensors else (tensors, None)


def install() -> None:
    for name in _TOUCHED:
        setattr(TorchOps, name, _launched(name))
    buffers._kernels, d2h_queue.start_copy = _kernels, _start_copy
    buffers.DeviceBuffers.fence = lambda self, *leases: _Fence(*leases)


def pinned() -> list[Tensor]:
    memory = buffers.device_buffers(CPU)
    return [memory.sheets._host, memory.results._host]
