"""A step's tensor work in plain torch: for a GPU without Triton, and as the oracle of the faster versions.

Shapes depend only on what the host knows, so nothing here waits for a device.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.block_table import NO_INDEX, leading, load_entries
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.kernel_args import UNSEEN, DiffTablesJob, PackRowsJob

if TYPE_CHECKING:
    from kvforensics.probe.device.hashing import SlotHasher

_PIECE_ENTRIES = 1 << 18  # bounds the temporary memory taken from the engine's device


def _spread(counts: Array, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """A row and a column for each of `counts[row]` columns of each row, in pieces."""
    bounds = np.append(0, np.cumsum(counts))
    total = int(bounds[-1])
    on_host = torch.from_numpy(bounds)
    if device.type == "cuda":  # the driver may wait for the stream before it copies from pageable memory
        on_host = on_host.pin_memory()
    on_device = on_host.to(device, non_blocking=True)
    for start in range(0, total, _PIECE_ENTRIES):
        places = torch.arange(start, min(total, start + _PIECE_ENTRIES), device=device)
        rows = torch.searchsorted(on_device[1:], places, right=True)
        yield rows, places - on_device.index_select(0, rows)


class TorchOps:
    """With Triton, each of these is one launch."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def fingerprint(self, hasher: "SlotHasher", words: Tensor, indices_at: int, count: int, sums_at: int) -> None:
        """From `sums_at` on, `words` has zeros. It gets `count` fingerprints, and then as many flags for NaN."""
        sums, nans = words[sums_at : sums_at + 2 * count].view(2, count)
        for start in range(0, count, hasher.piece):
            part = slice(start, min(count, start + hasher.piece))
            indices = words[indices_at:][part]
            known = (indices >= 0) & (indices < hasher.kv.shape[0])
            if hasher.periods == 1:
                sums[part], nans[part] = (each * known for each in hasher.digest(hasher.gather(indices)))
                continue
            for row in range(len(indices)):
                for factor, period in zip(hasher.factors, hasher.by_period(indices[row : row + 1]), strict=True):
                    its_sum, has_nan = hasher.digest(period)
                    sums[start + row] += its_sum[0] * factor
                    nans[start + row] |= has_nan[0]
            sums[part] *= known
            nans[part] *= known

    def stage(self, job: PackRowsJob) -> None:
        count, nowhere = len(job.longest), len(job.entries) - 1
        lengths = (leading(job.lengths, count) + job.extra).clamp_(0, job.table.shape[1])
        job.bounds.zero_()[1:] = lengths.cumsum(0)
        origins = leading(job.rows, count) * job.table.stride(0)
        for rows, columns in _spread(job.longest, lengths.device):
            entries = load_entries(job.table, origins.index_select(0, rows) + columns * job.table.stride(1))
            if job.mapping is not None:
                entries = load_entries(job.mapping, entries)
            places = (job.bounds.index_select(0, rows) + columns).clamp_(max=nowhere)
            job.entries.scatter_(
                0, places.masked_fill_(columns >= lengths.index_select(0, rows), nowhere), entries.int()
            )

    def compare(self, job: DiffTablesJob) -> None:
        tables, count, words = job.tables, len(job.rooms), job.words[job.at :]
        places, rooms, fresh, *results = words[kernel_args.WORDS :][: kernel_args.COLUMNS * count].view(
            kernel_args.COLUMNS, count
        )
        firsts, stops, listed = tables.extents(count)
        ends = torch.minimum(-(-stops // tables.unit), rooms)
        begins = torch.where(firsts < stops, firsts // tables.unit, ends)

        # Here place 0 of the shadow, and the end of the log, take what is to go nowhere.
        log = job.shadow.new_empty(len(job.log), dtype=torch.int64)
        logged = words[kernel_args.LOGGED]
        for rows, columns in _spread(job.rooms, stops.device):
            place, begin, end, is_fresh = (each.index_select(0, rows) for each in (places, begins, ends, fresh != 0))
            place += columns
            old = job.shadow.index_select(0, place).masked_fill_(is_fresh, UNSEEN)
            covered = (columns >= begin) & (columns < end)
            new = torch.where(covered, tables.indices(listed, rows, columns * tables.unit), old)
            job.shadow.scatter_(0, place, new.int())
            changed = (new != old) & ((columns != end - 1) | (old != UNSEEN) | is_fresh)
            lines = torch.where(changed, logged + changed.cumsum(0) - 1, len(log)).clamp_(max=len(log) - 1)
            log.scatter_(0, lines, place << 32 | new & 0xFFFFFFFF)
            logged += changed.sum()
        job.log.copy_(log, non_blocking=True)

        last = (places + ends - 1) * (begins < ends)
        newest = job.shadow.index_select(0, last).masked_fill_(last == 0, NO_INDEX)
        for column, values in zip(results, (firsts, stops, newest, last), strict=True):
            column.copy_(values)
        self._copy_inputs(job)

    def _copy_inputs(self, job: DiffTablesJob) -> None:
        tables, count, columns = job.tables, len(job.rooms), job.at + kernel_args.WORDS
        if tables.writes is None:
            writes = job.words[columns + kernel_args.NEWEST * count :][:count].clamp(min=0)
        else:
            writes = tables.written(count)
        load_entries = columns + kernel_args.COLUMNS * count
        for part in (leading(tables.bounds, count + 1), writes, job.tokens, job.positions):
            if part is not None:
                job.words[load_entries : (load_entries := load_entries + len(part))] = part
