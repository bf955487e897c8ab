"""The collector's copy of a probe's shadow table, which holds each running request's block table."""

import numpy as np

from kvforensics.events import raw_step
from kvforensics.events.raw_step import Move
from kvforensics.events.runs import Array


def apply_log(shadow: Array, columns: Array, moves: list[Move], log: Array) -> dict[int, Array]:
    """Bring the copy up to date with one pool's step. Returns, by batch row, which of a request's entries changed."""
    edits = {}
    if moves:
        # All are read before any is written, as a new region may overlap another request's old one.
        moved = [(target, shadow[origin : origin + size].copy()) for origin, target, size in moves]
        for target, entries in moved:
            shadow[target : target + len(entries)] = entries
    if len(log):
        offsets = log >> 32
        values = log.astype(np.int32)
        changed = np.sort(offsets[shadow[offsets] != values], kind="stable")
        shadow[offsets] = values
        region_offsets = columns[raw_step.OFFSETS]
        starts = changed.searchsorted(region_offsets)
        stops = changed.searchsorted(region_offsets + columns[raw_step.CAPACITIES])
        for row in (stops > starts).nonzero()[0].tolist():
            edits[row] = changed[starts[row] : stops[row]] - region_offsets[row]
    shadow[columns[raw_step.LAST_OFFSETS]] = columns[raw_step.LAST_ENTRIES]
    return edits
