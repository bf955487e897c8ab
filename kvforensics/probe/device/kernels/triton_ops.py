"""Launching the kernels. If one cannot be compiled or launched, torch takes over where it left off."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvforensics.probe.cache import block_table
from kvforensics.probe.device import kernel_args, pointer_table
from kvforensics.probe.device.kernel_args import DiffTablesJob, PackRowsJob
from kvforensics.probe.device.kernels import fingerprints, tables
from kvforensics.probe.device.kernels.layout_key import layout_key
from kvforensics.probe.device.torch_ops import TorchOps

if TYPE_CHECKING:
    from kvforensics.probe.device.hashing import SlotHasher

_ENTRIES_A_PROGRAM, _MAX_SHARES = 4 * tables.BLOCK.value, 64
_SLOTS = fingerprints.SLOTS.value
_PIECES_A_PROGRAM = 8
_MAX_GRID_COLUMNS = 65_535  # CUDA's limit on a grid's second dimension


def _shares(widest: int) -> int:
    return min(1 + widest // _ENTRIES_A_PROGRAM, _MAX_SHARES)


class TritonOps(TorchOps):
    def __init__(self, device: torch.device, failed: Callable[[Exception], None]) -> None:
        self._index, self._failed = -1 if device.type == "cpu" else device.index, failed
        self._layout = layout_key(block_table, kernel_args, pointer_table)
        self.working = True

    def _launch(self, kernel: Any, grid: tuple[int, int], *arguments: Any) -> bool:
        if self.working:
            try:
                elsewhere = self._index >= 0 and torch.cuda.current_device() != self._index
                with torch.cuda.device(self._index) if elsewhere else nullcontext():
                    kernel[grid](*arguments, self._layout)
            except Exception as error:
                self.working = False
                self._failed(error)
        return self.working

    def fingerprint(self, hasher: "SlotHasher", words: Tensor, indices_at: int, count: int, sums_at: int) -> None:
        if found := hasher.pointers:
            grid = -(-count // _SLOTS), min(-(-found.pieces // _PIECES_A_PROGRAM), _MAX_GRID_COLUMNS)
            constants = found.table, hasher.weights, hasher.factors
            places = words.data_ptr() + 8 * indices_at, count, words.data_ptr() + 8 * sums_at
            if self._launch(fingerprints.fingerprint, grid, *constants, *places, found.unit, hasher.word):
                return
        super().fingerprint(hasher, words, indices_at, count, sums_at)

    def stage(self, job: PackRowsJob) -> None:
        table, table_size, _, table_length = kernel_args.memory(job.table, self._index)
        mapping, size, _, length = (0, 0, 0, 0) if job.mapping is None else kernel_args.memory(job.mapping, self._index)
        arguments = (
            *(table, table_size, table_length, *job.table.stride(), job.table.shape[1]),
            *(*kernel_args.vector(job.rows, self._index), *kernel_args.vector(job.lengths, self._index), job.extra),
            *(mapping, size, length, job.entries.data_ptr(), job.entries.numel() - 1, job.bounds),
        )
        if not self._launch(tables.stage, (len(job.longest), _shares(int(job.longest.max()))), *arguments):
            super().stage(job)

    def compare(self, job: DiffTablesJob) -> None:
        # The log goes as a tensor, so that Triton asks the driver whether the device can reach it.
        grid = len(job.rooms), _shares(job.widest)
        if not self._launch(tables.compare, grid, job.words.data_ptr() + 8 * job.at, job.shadow, job.log):
            super().compare(job)
