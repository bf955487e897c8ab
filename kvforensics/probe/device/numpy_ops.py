"""A step's tensor work on a CPU. Nothing needs a fixed shape there, and numpy takes a fraction of torch's time."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.block_table import (
    MAX_INDEX,
    NO_INDEX,
    BlockTable,
    Extents,
    PagedBlockTable,
    leading,
    reach,
)
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.kernel_args import UNSEEN, DiffTablesJob, PackRowsJob
from kvforensics.probe.device.torch_ops import TorchOps

if TYPE_CHECKING:
    from kvforensics.probe.device.hashing import SlotHasher


def _memory(tensor: Tensor) -> Array:
    return tensor.as_strided((max(0, reach(tensor)),), (1,)).numpy()


def _entries(memory: Array, start: int, count: int, stride: int = 1, most: int = MAX_INDEX) -> Array:
    """As `listings.at` gives them. They are int32 only if none is above `most`."""
    if count > 0 and start >= 0 and stride > 0:
        entries = memory[start : start + count * stride : stride]
        if len(entries) == count and np.maximum.reduce(entries.view(f"u{entries.itemsize}")) <= most:
            return entries
    return _taken(memory, start + np.arange(count) * stride)


def _taken(memory: Array, places: Array) -> Array:
    entries, inside = np.full(len(places), NO_INDEX), (places >= 0) & (places < len(memory))
    entries[inside] = memory[places[inside]]
    return _checked(entries)


def _checked(indices: Array) -> Array:
    return np.where((indices < 0) | (indices > MAX_INDEX), NO_INDEX, indices)


class _Reader:
    def __init__(self, listing: BlockTable, extents: Extents, unit: int) -> None:
        self._memory, self._unit = _memory(listing.entries), unit
        self._extents = list(zip(*(each.tolist() for each in extents), strict=True))
        self._page, self._stride = (
            (listing.page, listing.entries.stride(1)) if isinstance(listing, PagedBlockTable) else (1, 1)
        )
        self._offsets = np.arange(self._page, dtype=np.int32)

    def read(self, row: int, begin: int, end: int) -> tuple[slice, Array]:
        """Which of these entries of the row it lists, and their indices."""
        (first, stop, origin), unit, page = self._extents[row], self._unit, self._page
        low, high = max(begin, -(-first // unit)), min(end, -(-stop // unit))
        if high <= low:
            return slice(0), self._offsets[:0]
        start, offset = divmod(low * unit, page)
        count = (high - 1) * unit // page + 1 - start
        indices = _entries(self._memory, origin + start * self._stride, count, self._stride, MAX_INDEX // page - 1)
        if page == unit:
            indices = indices if page == 1 else indices * page
        else:
            indices = (indices if page == 1 else (indices[:, None] * page + self._offsets).ravel())[offset::unit]
        return slice(low - begin, high - begin), indices[: high - low]


def _row(readers: list[_Reader], row: int, begin: int, end: int) -> Array:
    part, scheduled = readers[0].read(row, begin, end)
    if len(scheduled) < end - begin:
        listed, scheduled = scheduled, np.full(end - begin, NO_INDEX)
        scheduled[part] = listed
    indices = scheduled
    for reader in readers[1:]:
        part, own = reader.read(row, begin, end)
        if np.count_nonzero(differs := own != scheduled[part]):
            indices = indices.astype(np.int64)
            indices[part][differs] = own[differs]
    return indices if indices.itemsize == 4 else _checked(indices)


def _digest(hasher: "SlotHasher", rows: Tensor) -> tuple[Array, Array]:
    words = hasher.words(rows).numpy()
    # It multiplies and adds in one pass, with no copy of the rows in 64 bits.
    sums = np.einsum("ij,j->i", words, hasher.weights.numpy()[: words.shape[1]])
    if not rows.is_floating_point():
        return sums, np.zeros(len(sums), np.bool_)
    # The largest of a row is NaN if any is. Torch has no `amax` for fp8.
    return sums, (rows.amax(1, keepdim=True) if rows.element_size() > 1 else rows).isnan().any(1).numpy()


class NumpyOps(TorchOps):
    def fingerprint(self, hasher: "SlotHasher", words: Tensor, indices_at: int, count: int, sums_at: int) -> None:
        indices = words[indices_at : indices_at + count]
        unknown = indices.numpy().view(np.uint64) >= hasher.kv.shape[0]
        sums, nans = results = words.numpy()[sums_at : sums_at + 2 * count].reshape(2, count)
        if hasher.periods == 1:
            for start in range(0, count, hasher.piece):
                part = slice(start, start + hasher.piece)
                sums[part], nans[part] = _digest(hasher, hasher.gather(indices[part]))
            results[:, unknown] = 0
            return
        for row in np.flatnonzero(~unknown).tolist():
            part = slice(row, row + 1)
            for factor, period in zip(hasher.factors.numpy(), hasher.by_period(indices[part]), strict=True):
                its_sum, has_nan = _digest(hasher, period)
                sums[part] += its_sum * factor
                nans[part] |= has_nan

    def stage(self, job: PackRowsJob) -> None:
        count, table, target, start = len(job.longest), _memory(job.table), job.entries.numpy()[:-1], 0
        lengths = (leading(job.lengths, count).numpy() + job.extra).clip(0, job.table.shape[1])
        job.bounds.numpy()[:] = np.append(0, lengths.cumsum())
        (row_stride, stride), mapping = job.table.stride(), None if job.mapping is None else _memory(job.mapping)
        for row, length in zip(leading(job.rows, count).tolist(), lengths.tolist(), strict=True):
            room, start = target[start : start + length], start + length
            entries = _entries(table, row * row_stride, len(room), stride)
            room[:] = entries if mapping is None else _taken(mapping, entries)

    def compare(self, job: DiffTablesJob) -> None:
        tables, count, words = job.tables, len(job.rooms), job.words.numpy()[job.at :]
        columns = words[kernel_args.WORDS :][: kernel_args.COLUMNS * count].reshape(kernel_args.COLUMNS, count)
        *extents, listed = tables.extents(count)
        columns[kernel_args.FIRSTS], columns[kernel_args.STOPS] = (each.numpy() for each in extents)
        readers = [_Reader(*each, tables.unit) for each in zip((tables.listing, *tables.overlays), listed, strict=True)]
        shadow, records, newest = job.shadow.numpy(), [], []
        for row, (place, room, fresh, first, stop) in enumerate(columns[: kernel_args.NEWEST].T.tolist()):
            if fresh:
                shadow[place : place + room] = UNSEEN
            begin, end = first // tables.unit, min(-(-stop // tables.unit), room)
            if first >= stop or begin >= end:
                newest.append((NO_INDEX, 0))
                continue
            old, new = shadow[place + begin : place + end], _row(readers, row, begin, end)
            newest.append((new[-1], place + end - 1))
            if old[-1] == UNSEEN and not fresh:
                old[-1] = new[-1]
            if len(changed := (old != new).nonzero()[0]):
                old[changed] = values = new[changed]
                records.append(changed + (place + begin) << 32 | values.astype(np.uint32))
        columns[kernel_args.NEWEST :] = np.array(newest).T
        if records:
            logged, log = np.concatenate(records), job.log.numpy()[:-1]
            words[kernel_args.LOGGED], log[: len(logged)] = len(logged), logged[: len(log)]
        self._copy_inputs(job)
