"""Launches the Triton kernels. If one fails to compile or launch, torch does that job and all later ones."""

import operator
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvforensics.events import raw_step
from kvforensics.probe.cache import block_table
from kvforensics.probe.device import kernel_args, pointer_table
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernel_args import DiffTablesJob, PackRowsJob, storage_descriptor, vector_descriptor
from kvforensics.probe.device.kernels import fingerprints, tables
from kvforensics.probe.device.torch_ops import Launch, TorchOps

_ENTRIES_PER_PROGRAM = 4 * tables.BLOCK.value
_MAX_PROGRAMS_PER_ROW = 64
_SLOTS_PER_PROGRAM = fingerprints.BLOCK_SLOTS.value
_CHUNKS_PER_PROGRAM = 8
_MAX_GRID_Y = 65_535  # CUDA's limit


def _layout_key() -> int:
    """Triton's disk cache is keyed by a kernel's source and arguments, but not by constants from other modules.

    So their checksum is passed as a constexpr, which keeps a binary built for another release from being loaded.
    """
    constants = [
        (name, value)
        for module in (block_table, kernel_args, pointer_table, raw_step)
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int)
    ]
    return zlib.crc32(repr(constants).encode()) >> 1


def _programs_per_row(max_entries: int) -> int:
    return min(1 + max_entries // _ENTRIES_PER_PROGRAM, _MAX_PROGRAMS_PER_ROW)


class _FixedPackArgs(NamedTuple):
    key: tuple[object, ...]  # what they were made from
    grid: tuple[int, int]
    table: tuple[int, ...]
    rows: tuple[int, ...]
    mapping: tuple[int, ...]
    entries: tuple[int, ...]


class TritonOps(TorchOps):
    def __init__(self, device: torch.device, on_failure: Callable[[Exception], None]) -> None:
        self._device = -1 if device.type == "cpu" else device.index  # as `Tensor.get_device` gives it
        self._on_failure = on_failure
        self._layout_key = _layout_key()
        self._pack_args: _FixedPackArgs | None = None
        self.working = True

    def _launch(self, kernel: Any, grid: tuple[int, int], *arguments: Any) -> bool:
        if self.working:
            try:
                other_device = self._device >= 0 and torch.cuda.current_device() != self._device
                with torch.cuda.device(self._device) if other_device else nullcontext():
                    kernel[grid](*arguments, self._layout_key)
            except Exception as error:
                self.working = False
                self._on_failure(error)
        return self.working

    def _launch_or(self, fallback: Launch, kernel: Any, grid: tuple[int, int], *arguments: Any) -> None:
        if not self._launch(kernel, grid, *arguments):
            fallback()

    def prepare_fingerprint(
        self, hasher: SlotHasher, buffer: Tensor, indices_at: int, count: int, results_at: int
    ) -> Launch:
        in_torch = partial(super().fingerprint, hasher, buffer, indices_at, count, results_at)
        pointers = hasher.pointers
        if pointers is None:
            return in_torch
        grid = -(-count // _SLOTS_PER_PROGRAM), min(-(-pointers.num_chunks // _CHUNKS_PER_PROGRAM), _MAX_GRID_Y)
        base = buffer.data_ptr()
        arguments = (
            *(pointers.table, hasher.weights, hasher.factors),
            *(base + 8 * indices_at, count, base + 8 * results_at),
            *(pointers.load_bytes, hasher.word_bytes),
        )
        return partial(self._launch_or, in_torch, fingerprints.fingerprint, grid, *arguments)

    def fingerprint(self, hasher: SlotHasher, buffer: Tensor, indices_at: int, count: int, results_at: int) -> None:
        self.prepare_fingerprint(hasher, buffer, indices_at, count, results_at)()

    def _fixed_pack_args(self, job: PackRowsJob) -> _FixedPackArgs:
        """Consecutive decode steps differ only in `seq_lens`."""
        key = job.table, job.rows, job.mapping, job.entries, job.max_seq_lens
        fixed = self._pack_args
        if fixed is None or not all(map(operator.is_, key, fixed.key)):
            table, table_itemsize, _, table_length = storage_descriptor(job.table, self._device)
            mapping, mapping_itemsize, _, mapping_length = (
                kernel_args.NO_VECTOR if job.mapping is None else storage_descriptor(job.mapping, self._device)
            )
            fixed = _FixedPackArgs(
                key,
                grid=(len(job.max_seq_lens), _programs_per_row(int(job.max_seq_lens.max()))),
                table=(table, table_itemsize, table_length, *job.table.stride(), job.table.shape[1]),
                rows=vector_descriptor(job.rows, self._device),
                mapping=(mapping, mapping_itemsize, mapping_length),
                entries=(job.entries.data_ptr(), job.entries.numel() - 1),
            )
            self._pack_args = fixed
        return fixed

    def pack_rows(self, job: PackRowsJob) -> None:
        fixed = self._fixed_pack_args(job)
        seq_lens = vector_descriptor(job.seq_lens, self._device)
        arguments = *fixed.table, *fixed.rows, *seq_lens, job.extra, *fixed.mapping, *fixed.entries, job.kv_indptr
        if not self._launch(tables.pack_rows, fixed.grid, *arguments):
            super().pack_rows(job)

    def prepare_diff_tables(self, job: DiffTablesJob) -> Launch:
        grid = len(job.capacities), _programs_per_row(job.max_capacity)
        args = job.buffer.data_ptr() + 8 * job.start
        positions = 0 if job.positions is None else job.positions.data_ptr()
        allocated = 0 if job.allocated is None else job.allocated.data_ptr()
        # The log is passed as a tensor, so that Triton checks with the driver that the device can reach it.
        arguments = args, positions, allocated, int(job.is_repeat), job.shadow, job.log
        return partial(self._launch_or, partial(super().diff_tables, job), tables.diff_tables, grid, *arguments)

    def diff_tables(self, job: DiffTablesJob) -> None:
        self.prepare_diff_tables(job)()
