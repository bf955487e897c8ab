"""A fake GPU for the probe, so that the Python that it runs here is the Python that it would run there.

Each kernel's arguments are prepared for Triton, and the CPU then does its work, which is metered apart. Results come
back through the preallocated buffers, one step late.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.stubbed.meter import TENSORS, UNCOUNTED, meter
from kvforensics.probe.device import buffers, d2h_queue
from kvforensics.probe.device.numpy_ops import NumpyOps
from kvforensics.probe.device.torch_ops import TorchOps

CPU = torch.device("cpu")
_SHADOW_ENTRY_BYTES = 4

counts = Counter[str]()


def _compared_bytes(job: Any) -> int:
    firsts, stops, _ = job.metadata.extents(len(job.capacities))
    tables = (job.metadata.block_table, *job.metadata.backend_tables)
    entry = _SHADOW_ENTRY_BYTES + sum(table.entries.element_size() for table in tables)
    return int((stops - firsts).sum()) // job.metadata.tokens_per_entry * entry


# By kernel: the kind of bytes that it touches, and how many.
_TOUCHED: dict[str, tuple[str, Callable[..., int]]] = {
    "pack_rows": (
        "table bytes",
        lambda job: int(job.max_seq_lens.sum()) * (job.table.element_size() + _SHADOW_ENTRY_BYTES),
    ),
    "diff_tables": ("table bytes", _compared_bytes),
    "fingerprint": ("slots", lambda hasher, buffer, indices_at, count, results_at: count),
    "copy": ("copied bytes", lambda target, source: source.nbytes),
}


class _FakeEvent:
    step = 0

    def __init__(self, *allocations: Any) -> None:
        counts["events"] += 1
        self._step = _FakeEvent.step
        for allocation in allocations:
            allocation.event = self

    def query(self) -> bool:
        return _FakeEvent.step > self._step

    def wait(self) -> None:
        pass


def finish_step() -> None:
    _FakeEvent.step += 1


def _launched(name: str) -> Callable[..., None]:
    work = meter.metered(TENSORS, getattr(NumpyOps, name))
    (kind, touched) = _TOUCHED[name]

    def launch(self: TorchOps, *arguments: Any) -> None:
        counts["launches"] += 1
        counts[kind] += touched(*arguments)
        work(self, *arguments)

    return meter.metered(UNCOUNTED, launch)


def _choose_ops(device: torch.device) -> TorchOps:
    # Not before the engine has imported Triton in its own way.
    from kvforensics.probe.device.kernels.triton_ops import TritonOps

    TritonOps._launch = lambda *arguments: False
    return TritonOps(device, print)


def _start_copy(tensors: Sequence[Tensor]) -> Any:
    return buffers.device_buffers(CPU).download(tensors) if tensors else (tensors, None)


def install() -> None:
    for name in _TOUCHED:
        setattr(TorchOps, name, _launched(name))
    buffers._choose_ops = _choose_ops
    d2h_queue.start_copy = _start_copy
    buffers.DeviceBuffers.record_event = lambda self, *allocations: _FakeEvent(*allocations)


def pinned() -> list[Tensor]:
    memory = buffers.device_buffers(CPU)
    return [memory.mirrored.host, memory.pinned.host]
