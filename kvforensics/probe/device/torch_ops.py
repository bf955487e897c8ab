"""The probe's tensor operations in plain torch: the fallback without Triton, and the reference for faster versions.

Shapes depend only on what the host knows, so nothing here synchronizes with the device.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvforensics.events import raw_step
from kvforensics.events.runs import Array
from kvforensics.probe.cache.block_table import NO_INDEX, first_n, load_entries
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernel_args import UNSEEN, DiffTablesJob, PackRowsJob

Launch = Callable[[], None]

_CHUNK_ENTRIES = 1 << 18  # bounds the temporary memory taken from the engine's device


def _ragged_indices(row_lengths: Array, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """The row and the column of every element of a ragged array, a chunk at a time."""
    bounds = np.append(0, np.cumsum(row_lengths))
    total = int(bounds[-1])
    on_host = torch.from_numpy(bounds)
    if device.type == "cuda":  # the driver may wait for the stream before it copies from pageable memory
        on_host = on_host.pin_memory()
    on_device = on_host.to(device, non_blocking=True)
    for start in range(0, total, _CHUNK_ENTRIES):
        elements = torch.arange(start, min(total, start + _CHUNK_ENTRIES), device=device)
        rows = torch.searchsorted(on_device[1:], elements, right=True)
        yield rows, elements - on_device.index_select(0, rows)


class TorchOps:
    """With Triton, each of `copy`, `fingerprint`, `pack_rows` and `diff_tables` is one launch."""

    def prepare_fingerprint(
        self, hasher: SlotHasher, buffer: Tensor, indices_at: int, count: int, results_at: int
    ) -> Launch:
        """A call of `fingerprint` that can be made many times, with its arguments worked out once."""
        return partial(self.fingerprint, hasher, buffer, indices_at, count, results_at)

    def prepare_diff_tables(self, job: DiffTablesJob) -> Launch:
        return partial(self.diff_tables, job)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def fingerprint(self, hasher: SlotHasher, buffer: Tensor, indices_at: int, count: int, results_at: int) -> None:
        """For `count` indices in `buffer`, write their fingerprints and then their NaN flags over zeros in `buffer`."""
        digests, nans = buffer[results_at : results_at + 2 * count].view(2, count)
        for start in range(0, count, hasher.slots_per_chunk):
            chunk = slice(start, min(count, start + hasher.slots_per_chunk))
            indices = buffer[indices_at:][chunk]
            if hasher.num_periods == 1:
                digests[chunk], nans[chunk] = hasher.digest(hasher.gather(indices))
            else:
                for row in range(len(indices)):
                    periods = hasher.gather_periods(indices[row : row + 1])
                    for factor, period in zip(hasher.factors, periods, strict=True):
                        digest, has_nan = hasher.digest(period)
                        digests[start + row] += digest[0] * factor
                        nans[start + row] |= has_nan[0]
            out_of_range = (indices < 0) | (indices >= hasher.kv.shape[0])
            digests[chunk].masked_fill_(out_of_range, 0)
            nans[chunk].masked_fill_(out_of_range, 0)

    def fingerprints(self, hasher: SlotHasher, indices: Tensor) -> tuple[Tensor, Tensor]:
        """`fingerprint` into new tensors. An index that is out of range gets a fingerprint and a flag of 0."""
        count = len(indices)
        buffer = hasher.weights.new_zeros(3, count)
        if count:
            buffer[0] = indices
            self.fingerprint(hasher, buffer.view(-1), 0, count, count)
        return buffer[1], buffer[2]

    def pack_rows(self, job: PackRowsJob) -> None:
        num_reqs = len(job.max_seq_lens)
        scratch = len(job.entries) - 1
        lengths = (first_n(job.seq_lens, num_reqs) + job.extra).clamp_(0, job.table.shape[1])
        job.kv_indptr.zero_()[1:] = lengths.cumsum(0)
        origins = first_n(job.rows, num_reqs) * job.table.stride(0)
        for rows, columns in _ragged_indices(job.max_seq_lens, lengths.device):
            entries = load_entries(job.table, origins.index_select(0, rows) + columns * job.table.stride(1))
            if job.mapping is not None:
                entries = load_entries(job.mapping, entries)
            targets = (job.kv_indptr.index_select(0, rows) + columns).clamp_(max=scratch)
            targets.masked_fill_(columns >= lengths.index_select(0, rows), scratch)
            job.entries.scatter_(0, targets, entries.int())

    def diff_tables(self, job: DiffTablesJob) -> None:
        metadata = job.metadata
        num_reqs = len(job.capacities)
        section = job.buffer[job.start :]
        request_columns = section[kernel_args.ARG_WORDS :][: raw_step.NUM_COLUMNS * num_reqs]
        offsets, capacities, new_flags, *results = request_columns.view(raw_step.NUM_COLUMNS, num_reqs)
        firsts, stops, table_extents = metadata.extents(num_reqs)
        ends = torch.minimum(-(-stops // metadata.tokens_per_entry), capacities)
        begins = torch.where(firsts < stops, firsts // metadata.tokens_per_entry, ends)

        section[kernel_args.OUTGROWN] |= (stops > capacities * metadata.tokens_per_entry).any()

        # A scatter cannot be masked, so unchanged entries all go to the log's last word.
        log = job.shadow.new_empty(len(job.log), dtype=torch.int64)
        log.copy_(job.log, non_blocking=True)  # the host may not have read an earlier step's records yet
        log_count = section[kernel_args.LOG_COUNT]
        for rows, columns in _ragged_indices(job.capacities, stops.device):
            offset = offsets.index_select(0, rows) + columns
            end = ends.index_select(0, rows)
            is_new = (new_flags.index_select(0, rows) != 0) & (not job.is_repeat)
            covered = (columns >= begins.index_select(0, rows)) & (columns < end)
            old = job.shadow.index_select(0, offset).masked_fill_(is_new, UNSEEN)
            new = torch.where(covered, metadata.indices(table_extents, rows, columns * metadata.tokens_per_entry), old)
            job.shadow.scatter_(0, offset, new.int())
            changed = (new != old) & ((columns != end - 1) | (old != UNSEEN) | is_new)
            log_rows = torch.where(changed, log_count + changed.cumsum(0) - 1, len(log)).clamp_(max=len(log) - 1)
            log.scatter_(0, log_rows, offset << 32 | new & 0xFFFFFFFF)
            log_count += changed.sum()
        job.log.copy_(log, non_blocking=True)

        last_offsets = (offsets + ends - 1).masked_fill_(begins >= ends, 0)  # offset 0 is in no region
        last_entries = job.shadow.index_select(0, last_offsets).masked_fill_(last_offsets == 0, NO_INDEX)
        for column, values in zip(results, (firsts, stops, last_entries, last_offsets), strict=True):
            column.copy_(values)
        self._copy_inputs(job)

    def _copy_inputs(self, job: DiffTablesJob) -> None:
        metadata = job.metadata
        num_reqs = len(job.capacities)
        columns_at = job.start + kernel_args.ARG_WORDS
        if metadata.slot_mapping is None:
            slot_mapping = job.buffer[columns_at + raw_step.LAST_ENTRIES * num_reqs :][:num_reqs].clamp(min=0)
        else:
            slot_mapping = metadata.written_indices(num_reqs)
        start = columns_at + raw_step.NUM_COLUMNS * num_reqs
        query_start_loc = first_n(metadata.query_start_loc, num_reqs + 1)
        for vector in (query_start_loc, slot_mapping, job.input_ids, job.positions, job.allocated):
            if vector is not None:
                stop = start + len(vector)
                job.buffer[start:stop] = vector
                start = stop
        job.buffer[start : start + job.num_zeroed] = 0
