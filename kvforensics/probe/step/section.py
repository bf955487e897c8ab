"""One pool's section of a step's buffer: writing the kernels' arguments into it, and reading their results back."""

import struct

import numpy as np
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.d2h_queue import DeviceToHostQueue
from kvforensics.probe.device.kernel_args import DiffTablesJob
from kvforensics.probe.device.ring_allocator import Allocation
from kvforensics.probe.device.torch_ops import TorchOps
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.host_step import HostAttention
from kvforensics.probe.step.shadow_table import Regions, ShadowTable

_MAX_EDITS = 1 << 20  # the log has room for this many changed entries, besides those of new requests and tokens


class PoolSection:
    """It holds what `kernel_args` lays out, then a fingerprint for each written slot, then their NaN flags."""

    def __init__(
        self,
        start: int,
        metadata: AttentionMetadata,
        input_ids: Tensor | None,
        positions: Tensor | None,
        shadow: ShadowTable,
        regions: Regions,
        fingerprinter: Fingerprinter,
    ) -> None:
        """Only a step's first section copies `input_ids` and `positions`."""
        self._engine_tensors: tuple[AttentionMetadata, Tensor | None, Tensor | None] | None
        self._engine_tensors = metadata, input_ids, positions
        self._pool = metadata.pool
        self._tokens_per_entry = metadata.tokens_per_entry
        self._reads_cache = metadata.reads_cache
        self._shadow = shadow
        self._regions = regions
        self._hasher = fingerprinter.before_writes(metadata.pool)
        self._keeps_raw_kv = fingerprinter.keeps_raw_kv
        self._raw_kv: list[Array] = []

        num_reqs = regions.columns.shape[1]
        num_writes = num_reqs if metadata.slot_mapping is None else metadata.slot_mapping.numel()
        self._num_hashed = num_writes if self._hasher else 0
        self.log_capacity = min(regions.total_capacity, regions.new_capacity + num_writes + _MAX_EDITS)

        self._start = start
        self._columns_at = start + kernel_args.ARG_WORDS
        self._query_start_loc_at = self._columns_at + kernel_args.NUM_COLUMNS * num_reqs
        self._slot_mapping_at = self._query_start_loc_at + num_reqs + 1
        self._input_ids_at = self._slot_mapping_at + num_writes
        self._positions_at = self._input_ids_at + (0 if input_ids is None else input_ids.numel())
        self._digests_at = self._positions_at + (0 if positions is None else positions.numel())
        self._nans_at = self._digests_at + self._num_hashed
        self.stop = self._nans_at + self._num_hashed

    def write_args(self, step_buffer: Allocation, log: Allocation) -> DiffTablesJob:
        assert self._engine_tensors is not None
        columns = self._regions.columns
        job = DiffTablesJob(
            *self._engine_tensors,
            columns[kernel_args.CAPACITIES],
            self._regions.max_capacity,
            step_buffer.device,
            self._start,
            self._shadow.memory.device,
            log.host,
        )
        self._engine_tensors = None  # the section outlives the step, and must not keep them from being freed
        args = kernel_args.pack_args(job, self.log_capacity)
        struct.pack_into(f"{len(args)}q", step_buffer.array.data, 8 * self._start, *args)
        step_buffer.array[self._columns_at : self._columns_at + columns.size] = columns.ravel()
        return job

    def fingerprint_writes(self, ops: TorchOps, step_buffer: Allocation, d2h_queue: DeviceToHostQueue) -> None:
        """Call after `diff_tables`, which copies the slot mapping into the buffer."""
        if not (self._hasher and self._num_hashed):
            return
        ops.fingerprint(self._hasher, step_buffer.device, self._slot_mapping_at, self._num_hashed, self._digests_at)
        if self._keeps_raw_kv and self._pool.can_copy_raw:
            slot_mapping = step_buffer.device[self._slot_mapping_at : self._input_ids_at]
            d2h_queue.submit([self._hasher.gather_bytes(slot_mapping)], self._raw_kv.append)

    def read_inputs(self, results: Array) -> tuple[Array, Array, Array]:
        """The step's input_ids, positions and query_start_loc."""
        return (
            results[self._input_ids_at : self._positions_at],
            results[self._positions_at : self._digests_at],
            results[self._query_start_loc_at : self._slot_mapping_at],
        )

    def read_results(self, results: Array, log: Array) -> HostAttention | None:
        """None if the log overflowed, or a request read beyond its region."""
        columns = results[self._columns_at : self._query_start_loc_at].reshape(kernel_args.NUM_COLUMNS, -1)
        offsets, capacities, _, firsts, stops, last_entries, last_offsets = columns
        log_count = int(results[self._start + kernel_args.LOG_COUNT])
        max_stops = capacities if self._tokens_per_entry == 1 else capacities * self._tokens_per_entry
        if log_count > self.log_capacity or np.count_nonzero(stops > max_stops):
            return None
        edits = self._shadow.apply_log(self._regions, log[:log_count], last_offsets, last_entries)
        slot_mapping = results[self._slot_mapping_at : self._input_ids_at]
        fingerprints = []
        if self._hasher:
            fingerprints = [
                results[self._digests_at : self._nans_at],
                results[self._nans_at : self.stop],
                *self._raw_kv,
            ]
        return HostAttention(
            self._pool,
            self._tokens_per_entry,
            self._reads_cache,
            self._shadow.memory.host,
            offsets,
            firsts,
            stops,
            last_entries,
            edits,
            slot_mapping,
            self._pool.slots_at(slot_mapping),
            fingerprints,
        )
