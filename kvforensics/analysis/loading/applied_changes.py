"""The changes to slots that a block's events made in the checker's compiled loop. Importing this imports Numba."""

import numpy as np

from kvforensics.analysis.loading.slot_change_log import ALLOCATED, HOLDER_SET, NOBODY, WRITTEN, SlotChangeLog
from kvforensics.compiling import compiled
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.store.event_block import DIGESTS, NUMBERS, RUNS, EventBlock

_OPS = {
    Kind.ALLOC: ALLOCATED,
    Kind.GROW: ALLOCATED,
    Kind.SHARE: HOLDER_SET,
    Kind.RELEASE: HOLDER_SET,
    Kind.WRITE: WRITTEN,
    Kind.DECODE: WRITTEN,
}
_OP_BY_KIND = np.zeros(256, np.uint8)
_OP_BY_KIND[list(_OPS)] = list(_OPS.values())
_GROW = int(Kind.GROW)
_RELEASE = int(Kind.RELEASE)
_DECODE = int(Kind.DECODE)
_SLOT_COLUMN = 3  # of a decode step's numbers, whose first column has the requests


def changes_of(
    block: EventBlock, is_applied: Array, other_rows: Array, freed_runs: Array, freed_counts: Array
) -> SlotChangeLog:
    """Each change's `end` is its count of entries. The last three are as in `packed_kernels.BlockArrays`."""
    [indices] = (is_applied & np.isin(block.rows["kind"], list(_OPS))).nonzero()
    rows = block.rows.take(indices)
    runs = block.heaps[RUNS].reshape(-1, 2)
    most_entries = len(runs) + freed_counts.sum() + rows["stop"][rows["kind"] == _DECODE].sum(dtype=np.int64)
    entries = np.empty((3, most_entries), np.int32)
    counts = np.zeros(len(indices), np.int64)
    bounds = np.ascontiguousarray(block.bounds)
    _list_entries(
        rows, indices, bounds, runs, block.heaps[NUMBERS], other_rows, freed_runs, freed_counts, entries, counts
    )
    starts, stops, values = entries[:, : counts.sum()]
    changes = SlotChangeLog.changes_for(rows, block.before + indices + 1, counts)
    return SlotChangeLog(changes[counts > 0], starts, stops, _OP_BY_KIND[rows["kind"]].repeat(counts), values)


@compiled()
def _list_entries(
    rows: Array,
    indices: Array,
    bounds: Array,
    runs: Array,
    numbers: Array,
    other_rows: Array,
    freed_runs: Array,
    freed_counts: Array,
    entries: Array,
    counts: Array,
) -> None:
    """Fill in the start, stop and value of each entry, and how many entries each event has."""
    done = 0
    freed = 0
    for event, index in enumerate(indices):
        row = rows[event]
        before = done
        first_number = bounds[index, NUMBERS]
        if row.kind == _DECODE:
            for offset in range(row.stop):
                if not other_rows[bounds[index, DIGESTS] + offset]:
                    entries[0, done] = numbers[first_number + _SLOT_COLUMN * row.stop + offset]
                    entries[1, done] = entries[0, done] + 1
                    entries[2, done] = numbers[first_number + offset]
                    done += 1
        else:
            changed = runs[bounds[index, RUNS] // 2 : bounds[index + 1, RUNS] // 2]
            value = NOBODY if row.kind == _RELEASE else row.request
            if row.kind == _RELEASE:
                changed = freed_runs[freed : freed + freed_counts[index]]
                freed += len(changed)
            for offset in range(len(changed)):
                entries[0, done] = changed[offset, 0]
                entries[1, done] = changed[offset, 1]
                entries[2, done] = numbers[first_number + offset] if row.kind == _GROW else value
                done += 1
        counts[event] = done - before
