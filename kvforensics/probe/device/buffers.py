"""The probe's memory on one device. It is taken once for the process, if possible before the engine sizes its pool."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvforensics.errors import warn
from kvforensics.events.runs import Array
from kvforensics.probe.device.d2h_queue import Marker
from kvforensics.probe.device.numpy_ops import NumpyOps
from kvforensics.probe.device.ring_allocator import Lease, RingAllocator
from kvforensics.probe.device.torch_ops import TorchOps
from kvforensics.probe.transport.link import CollectorLink
from kvforensics.probe.transport.source import describe_error

KERNELS, SHADOW_MIB = "KVFORENSICS_KERNELS", "KVFORENSICS_SHADOW_MIB"
_SHEET_WORDS, _RESULT_WORDS = 1 << 20, 1 << 23
_GPU_SHADOW_MIB, _MAX_SHADOW_MIB = 128, 4096
_CPU_SHADOW_MIB = 512  # only what is touched is real


class Copied:
    """Says when copies to the host may be read, and keeps their memory until it is dropped."""

    def __init__(self, event: Any, lease: Lease) -> None:
        self.query, self._lease = event.query, lease


class DeviceBuffers:
    def __init__(self, device: torch.device) -> None:
        self.device, self.work = device, TorchOps()
        self.sheets, self.results = (
            RingAllocator(_SHEET_WORDS, device, twins=True),
            RingAllocator(_RESULT_WORDS, device, twins=False),
        )
        self._entries = _shadow_mib(device) << 18
        self._tables: dict[bool, list[tuple[Tensor, weakref.ref[CollectorLink] | None]]] = {False: [], True: []}

    def hold(self, staging: bool, count: int = 1) -> None:
        with torch.inference_mode(False):
            while len(tables := self._tables[staging]) < count:
                tables.append((torch.empty(self._entries, dtype=torch.int32, device=self.device), None))

    def table(self, link: CollectorLink, staging: bool = False) -> Tensor:
        """Room for a batch's tables, which is the caller's for as long as its link is open. Call on its stream."""
        with _lock:
            tables = self._tables[staging]
            owners = [owner() if owner else None for _, owner in tables]
            free = [owner is None or owner is link or not owner.open for owner in owners]
            self.hold(staging, 1 + (number := [*free, True].index(True)))
            table, former = tables[number]
            tables[number] = table, weakref.ref(link)
        for fence in self.sheets.fences() if former else ():
            fence.wait()  # the stream does, not the host
        return table

    def fence(self, *leases: Lease) -> Any:
        """An event after all that the current stream has been given, which the leases are kept for."""
        if self.device.type == "cpu":
            return None
        event = torch.Event(self.device)
        event.record(torch.accelerator.current_stream(self.device.index))
        for lease in leases:
            lease.fences.append(event)
        return event

    def upload(self, indices: Array) -> Tensor:
        lease = self.results.lend(len(indices))
        lease.array[:] = indices
        on_device = torch.empty(len(indices), dtype=torch.int64, device=self.device)
        try:
            self.work.copy(on_device, lease.host)
        finally:
            self.fence(lease)
        return on_device

    def download(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Marker]:
        sizes = [-(-tensor.nbytes // 8) for tensor in tensors]
        lease, copies = self.results.lend(sum(sizes)), []
        try:
            for tensor, words in zip(
                tensors, torch.split(lease.host, sizes) if sizes[1:] else [lease.host], strict=True
            ):
                if tensor.dtype != words.dtype or tensor.ndim != 1:
                    words = words.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
                self.work.copy(words, tensor)
                copies.append(words)
        finally:
            event = self.fence(lease)
        return copies, Copied(event, lease)


def _shadow_mib(device: torch.device) -> int:
    default = _CPU_SHADOW_MIB if device.type == "cpu" else _GPU_SHADOW_MIB
    asked = os.environ.get(SHADOW_MIB, str(default))
    if asked.isdecimal() and 1 <= int(asked) <= _MAX_SHADOW_MIB:
        return int(asked)
    warn(f"{SHADOW_MIB} must be a whole number from 1 to {_MAX_SHADOW_MIB}; using {default}")
    return default


def _without_kernels(error: Exception) -> None:
    warn(f"the Triton kernels cannot be used ({describe_error(error)}); torch does their work, at a higher cost")


def _kernels(device: torch.device) -> TorchOps:
    default = "triton" if device.type == "cuda" else ""
    if (asked := os.environ.get(KERNELS) or default) not in ("torch", "triton", default):
        warn(f"{KERNELS} must be torch or triton, and is ignored")
        asked = default
    if asked == "triton":
        try:
            from kvforensics.probe.device.kernels.self_test import tried

            return tried(device, _without_kernels)
        except Exception as error:
            _without_kernels(error)
    return NumpyOps() if device.type == "cpu" and not asked else TorchOps()


_reserves: dict[torch.device, DeviceBuffers] = {}
_lock = threading.RLock()


def device_buffers(device: torch.device, staging: bool = False) -> DeviceBuffers:
    """The first call takes the memory, and compiles and tries the kernels, for which it waits for the device.

    `staging` takes as much again for an engine whose tables must be copied before the pass.
    """
    if not staging and (found := _reserves.get(device)):
        return found
    device = torch.empty(0, device=device).device  # with its index
    with _lock:
        if device not in _reserves:
            _reserves[device] = DeviceBuffers(device)
            _reserves[device].work = _kernels(device)
        _reserves[device].hold(False)
        _reserves[device].hold(staging)
        return _reserves[device]


def upload(indices: Array, device: torch.device) -> Tensor:
    """Whole numbers as an int64 vector on the device, by way of pinned memory. Runs on the current stream.

    `non_blocking=True` is not enough: the driver may wait for the stream before it copies from pageable memory.
    """
    if device.type == "cpu":
        return torch.from_numpy(indices).long()
    return device_buffers(device).upload(indices)


def _forget_parent() -> None:
    """A forked child cannot use its parent's CUDA, and must not free what belongs to it either.

    Torch records an event when it frees pinned memory, and an error in a destructor ends the process. A reserve holds
    all our pinned memory and events, so it gets a reference that is never dropped.
    """
    global _lock
    _lock = threading.RLock()  # another thread may have held it
    for inherited in _reserves.values():
        if inherited.device.type != "cpu":
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    _reserves.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
