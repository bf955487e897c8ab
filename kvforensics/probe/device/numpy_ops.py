"""The probe's tensor operations for an engine on a CPU. Shapes may depend on data there, and numpy is far faster."""

import numpy as np
from torch import Tensor

from kvforensics.events import raw_step
from kvforensics.events.runs import Array
from kvforensics.probe.cache.block_table import (
    MAX_INDEX,
    NO_INDEX,
    BlockTable,
    Extents,
    PagedBlockTable,
    first_n,
    storage_length,
)
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernel_args import UNSEEN, DiffTablesJob, PackRowsJob
from kvforensics.probe.device.torch_ops import TorchOps


def _storage(tensor: Tensor) -> Array:
    return tensor.as_strided((max(0, storage_length(tensor)),), (1,)).numpy()


def _load_range(storage: Array, start: int, count: int, stride: int, max_entry: int = MAX_INDEX) -> Array:
    """Like `load_entries`. The result is a view, which may be int32, only if no entry is above `max_entry`."""
    if count > 0 and start >= 0 and stride > 0:
        entries = storage[start : start + count * stride : stride]
        if len(entries) == count and np.maximum.reduce(entries.view(f"u{entries.itemsize}")) <= max_entry:
            return entries
    return _load(storage, start + np.arange(count) * stride)


def _load(storage: Array, offsets: Array) -> Array:
    entries = np.full(len(offsets), NO_INDEX)
    in_range = (offsets >= 0) & (offsets < len(storage))
    entries[in_range] = storage[offsets[in_range]]
    return _mask_invalid(entries)


def _mask_invalid(indices: Array) -> Array:
    return np.where((indices < 0) | (indices > MAX_INDEX), NO_INDEX, indices)


class _TableReader:
    def __init__(self, table: BlockTable, extents: Extents, tokens_per_entry: int) -> None:
        self._storage = _storage(table.entries)
        self._extents = list(zip(*(column.tolist() for column in extents), strict=True))
        self._tokens_per_entry = tokens_per_entry
        self._page_size = 1
        self._stride = 1
        if isinstance(table, PagedBlockTable):
            self._page_size = table.page_size
            self._stride = table.entries.stride(1)
        self._page_offsets = np.arange(self._page_size, dtype=np.int32)

    def read(self, row: int, begin: int, end: int) -> tuple[slice, Array]:
        """Which of a row's shadow entries `[begin, end)` this table covers, and its indices for them."""
        first, stop, origin = self._extents[row]
        step = self._tokens_per_entry
        page_size = self._page_size
        low = max(begin, -(-first // step))
        high = min(end, -(-stop // step))
        if high <= low:
            return slice(0), self._page_offsets[:0]
        first_page, offset = divmod(low * step, page_size)
        num_pages = (high - 1) * step // page_size + 1 - first_page
        start = origin + first_page * self._stride
        pages = _load_range(self._storage, start, num_pages, self._stride, MAX_INDEX // page_size - 1)
        if page_size == 1:
            indices = pages[::step]
        elif page_size == step:
            indices = pages * page_size
        else:
            indices = (pages[:, None] * page_size + self._page_offsets).ravel()[offset::step]
        return slice(low - begin, high - begin), indices[: high - low]


def _read_row(readers: list[_TableReader], row: int, begin: int, end: int) -> Array:
    """Like `AttentionMetadata.indices`. The first reader is that of the scheduler's table."""
    covered, scheduled = readers[0].read(row, begin, end)
    if len(scheduled) < end - begin:
        padded = np.full(end - begin, NO_INDEX)
        padded[covered] = scheduled
        scheduled = padded
    indices = scheduled
    for reader in readers[1:]:
        covered, in_backend = reader.read(row, begin, end)
        differs = in_backend != scheduled[covered]
        if np.count_nonzero(differs):
            indices = indices.astype(np.int64)
            indices[covered][differs] = in_backend[differs]
    return indices if indices.itemsize == 4 else _mask_invalid(indices)


def _digest(hasher: SlotHasher, rows: Tensor) -> tuple[Array, Array]:
    words = hasher.as_words(rows).numpy()
    # einsum multiplies and adds in one pass, without a 64-bit copy of the rows.
    digests = np.einsum("ij,j->i", words, hasher.weights.numpy()[: words.shape[1]])
    if not rows.is_floating_point():
        return digests, np.zeros(len(digests), np.bool_)
    if rows.element_size() > 1:  # torch has no amax for fp8
        rows = rows.amax(1, keepdim=True)  # NaN if any element is
    return digests, rows.isnan().any(1).numpy()


class NumpyOps(TorchOps):
    def fingerprint(self, hasher: SlotHasher, buffer: Tensor, indices_at: int, count: int, results_at: int) -> None:
        indices = buffer[indices_at : indices_at + count]
        out_of_range = indices.numpy().view(np.uint64) >= hasher.kv.shape[0]
        results = buffer.numpy()[results_at : results_at + 2 * count].reshape(2, count)
        digests, nans = results
        if hasher.num_periods == 1:
            for start in range(0, count, hasher.slots_per_chunk):
                chunk = slice(start, start + hasher.slots_per_chunk)
                digests[chunk], nans[chunk] = _digest(hasher, hasher.gather(indices[chunk]))
            results[:, out_of_range] = 0
            return
        for row in np.flatnonzero(~out_of_range).tolist():
            chunk = slice(row, row + 1)
            for factor, period in zip(hasher.factors.numpy(), hasher.gather_periods(indices[chunk]), strict=True):
                digest, has_nan = _digest(hasher, period)
                digests[chunk] += digest * factor
                nans[chunk] |= has_nan

    def pack_rows(self, job: PackRowsJob) -> None:
        num_reqs = len(job.max_seq_lens)
        table = _storage(job.table)
        row_stride, column_stride = job.table.stride()
        mapping = None if job.mapping is None else _storage(job.mapping)
        lengths = (first_n(job.seq_lens, num_reqs).numpy() + job.extra).clip(0, job.table.shape[1])
        job.kv_indptr.numpy()[:] = np.append(0, lengths.cumsum())
        packed = job.entries.numpy()[:-1]
        start = 0
        for row, length in zip(first_n(job.rows, num_reqs).tolist(), lengths.tolist(), strict=True):
            target = packed[start : start + length]
            entries = _load_range(table, row * row_stride, len(target), column_stride)
            target[:] = entries if mapping is None else _load(mapping, entries)
            start += length

    def diff_tables(self, job: DiffTablesJob) -> None:
        metadata = job.metadata
        num_reqs = len(job.capacities)
        step = metadata.tokens_per_entry
        section = job.buffer.numpy()[job.start :]
        columns = section[kernel_args.ARG_WORDS :][: raw_step.NUM_COLUMNS * num_reqs]
        columns = columns.reshape(raw_step.NUM_COLUMNS, num_reqs)
        firsts, stops, table_extents = metadata.extents(num_reqs)
        columns[raw_step.FIRSTS] = firsts.numpy()
        columns[raw_step.STOPS] = stops.numpy()
        tables = (metadata.block_table, *metadata.backend_tables)
        readers = [_TableReader(table, extents, step) for table, extents in zip(tables, table_extents, strict=True)]

        shadow = job.shadow.numpy()
        records = []
        last_entries = []  # with their offsets
        for row, (offset, capacity, is_new, first, stop) in enumerate(columns[: raw_step.LAST_ENTRIES].T.tolist()):
            is_new = is_new and not job.is_repeat
            if is_new:
                shadow[offset : offset + capacity] = UNSEEN
            if stop > capacity * step:
                section[kernel_args.OUTGROWN] = 1
            begin = first // step
            end = min(-(-stop // step), capacity)
            if first >= stop or begin >= end:
                last_entries.append((NO_INDEX, 0))
                continue
            old = shadow[offset + begin : offset + end]
            new = _read_row(readers, row, begin, end)
            last_entries.append((new[-1], offset + end - 1))
            if old[-1] == UNSEEN and not is_new:
                old[-1] = new[-1]
            [changed] = (old != new).nonzero()
            if len(changed):
                values = new[changed]
                old[changed] = values
                records.append((changed + (offset + begin)) << 32 | values.astype(np.uint32))
        columns[raw_step.LAST_ENTRIES :] = np.array(last_entries).T
        if records:
            logged = np.concatenate(records)
            log = job.log.numpy()[:-1][section[kernel_args.LOG_COUNT] :]
            log[: len(logged)] = logged[: len(log)]
            section[kernel_args.LOG_COUNT] += len(logged)
        self._copy_inputs(job)
