"""All of the probe's memory on one device. It is allocated once, if possible before the engine sizes its KV cache."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from kvforensics.errors import describe_error, warn
from kvforensics.events.runs import Array
from kvforensics.probe.device.allocator import Allocation, PinnedAllocator
from kvforensics.probe.device.numpy_ops import NumpyOps
from kvforensics.probe.device.torch_ops import TorchOps

KERNELS_VARIABLE = "KVFORENSICS_KERNELS"
SHADOW_MIB_VARIABLE = "KVFORENSICS_SHADOW_MIB"
_MIRRORED_WORDS = 1 << 20
_PINNED_WORDS = 1 << 23
_GPU_SHADOW_MIB = 128
_CPU_SHADOW_MIB = 512  # only the pages that are touched take memory
_MAX_SHADOW_MIB = 4096


class BufferOwner(Protocol):
    open: bool


@dataclass
class _TableBuffer:
    tensor: Tensor
    owner: "weakref.ref[BufferOwner] | None" = None

    def is_free_for(self, claimant: BufferOwner) -> bool:
        owner = self.owner() if self.owner else None
        return owner is None or owner is claimant or not owner.open


class PendingDownload:
    """`query` says whether a copy to the host has finished. Its memory is not reused until this is dropped."""

    def __init__(self, event: Any, allocation: Allocation) -> None:
        self.query = event.query
        self._allocation = allocation


class DeviceBuffers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.mirrored = PinnedAllocator(_MIRRORED_WORDS, device, mirrored=True)  # kernels' arguments and results
        self.pinned = PinnedAllocator(_PINNED_WORDS, device, mirrored=False)  # logs, uploads and downloads
        self._table_entries = _shadow_mib(device) << 18
        self._table_buffers: dict[bool, list[_TableBuffer]] = {False: [], True: []}  # by whether they are for staging
        self._last_events: dict[int, Any] = {}  # by stream
        self.ops = _choose_ops(device)

    def preallocate_table_buffer(self, staging: bool) -> None:
        if not self._table_buffers[staging]:
            self._add_table_buffer(staging)

    def _add_table_buffer(self, staging: bool) -> _TableBuffer:
        with torch.inference_mode(False):
            buffer = _TableBuffer(torch.empty(self._table_entries, dtype=torch.int32, device=self.device))
        self._table_buffers[staging].append(buffer)
        return buffer

    def claim_table_buffer(self, owner: BufferOwner, staging: bool = False) -> Tensor:
        """Memory for a batch's block tables, which is the owner's while it is open. Call on the stream that uses it."""
        with _lock:
            free = [buffer for buffer in self._table_buffers[staging] if buffer.is_free_for(owner)]
            buffer = free[0] if free else self._add_table_buffer(staging)
            was_used = buffer.owner is not None
            buffer.owner = weakref.ref(owner)
        if was_used:
            for event in list(self._last_events.values()):
                event.wait()  # makes the stream wait, not the host
        return buffer.tensor

    def record_event(self, *allocations: Allocation) -> Any:
        """Record an event on the current stream, and keep the allocations until it has passed. None on a CPU."""
        if self.device.type == "cpu":
            return None
        event = torch.Event(self.device)
        stream = torch.accelerator.current_stream(self.device.index)
        event.record(stream)
        self._last_events[stream.stream_id] = event
        for allocation in allocations:
            allocation.event = event
        return event

    def upload(self, indices: Array) -> Tensor:
        pinned = self.pinned.allocate(len(indices))
        pinned.array[:] = indices
        on_device = torch.empty(len(indices), dtype=torch.int64, device=self.device)
        try:
            self.ops.copy(on_device, pinned.host)
        finally:
            self.record_event(pinned)
        return on_device

    def download(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], PendingDownload]:
        sizes = [-(-tensor.nbytes // 8) for tensor in tensors]
        pinned = self.pinned.allocate(sum(sizes))
        copies = []
        try:
            targets = torch.split(pinned.host, sizes) if sizes[1:] else [pinned.host]
            for tensor, target in zip(tensors, targets, strict=True):
                if tensor.dtype != target.dtype or tensor.ndim != 1:
                    target = target.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
                self.ops.copy(target, tensor)
                copies.append(target)
        finally:
            event = self.record_event(pinned)
        return copies, PendingDownload(event, pinned)


def _shadow_mib(device: torch.device) -> int:
    default = _CPU_SHADOW_MIB if device.type == "cpu" else _GPU_SHADOW_MIB
    setting = os.environ.get(SHADOW_MIB_VARIABLE, str(default))
    if setting.isdecimal() and 1 <= int(setting) <= _MAX_SHADOW_MIB:
        return int(setting)
    warn(f"{SHADOW_MIB_VARIABLE} must be a whole number from 1 to {_MAX_SHADOW_MIB}; using {default}")
    return default


def _warn_no_triton(error: Exception) -> None:
    warn(f"the Triton kernels cannot be used ({describe_error(error)}); torch does their work, at a higher cost")


def _choose_ops(device: torch.device) -> TorchOps:
    default = "triton" if device.type == "cuda" else ""
    setting = os.environ.get(KERNELS_VARIABLE) or default
    if setting not in ("torch", "triton", default):
        warn(f"{KERNELS_VARIABLE} must be torch or triton, and is ignored")
        setting = default
    if setting == "triton":
        try:
            from kvforensics.probe.device.kernels.self_test import tested_triton_ops

            return tested_triton_ops(device, _warn_no_triton)
        except Exception as error:
            _warn_no_triton(error)
    return NumpyOps() if device.type == "cpu" and not setting else TorchOps()


_buffers: dict[torch.device, DeviceBuffers] = {}
_lock = threading.RLock()


def device_buffers(device: torch.device, staging: bool = False) -> DeviceBuffers:
    """The first call allocates the memory, and compiles and tests the kernels, so it synchronizes with the device.

    `staging` adds a second table buffer, for an engine whose block tables must be copied before the forward pass.
    """
    if not staging and (buffers := _buffers.get(device)):
        return buffers
    device = torch.empty(0, device=device).device  # resolves "cuda" to "cuda:N"
    with _lock:
        if device not in _buffers:
            _buffers[device] = DeviceBuffers(device)
        _buffers[device].preallocate_table_buffer(staging=False)
        _buffers[device].preallocate_table_buffer(staging)
        return _buffers[device]


def upload(indices: Array, device: torch.device) -> Tensor:
    """Copy integers to an int64 vector on the device, on the current stream and without blocking.

    `non_blocking=True` is not enough: the driver may wait for the stream before it copies from pageable memory.
    """
    if device.type == "cpu":
        return torch.from_numpy(indices).long()
    return device_buffers(device).upload(indices)


def _reset_after_fork() -> None:
    """A forked child cannot use its parent's CUDA context, and must not free what belongs to it either.

    Torch records an event when it frees pinned memory, and an error in a destructor ends the process. DeviceBuffers
    holds all our pinned memory and events, so it is given a reference that is never dropped.
    """
    global _lock
    _lock = threading.RLock()  # another thread may have held it
    for inherited in _buffers.values():
        if inherited.device.type != "cpu":
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    _buffers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
