"""A step's results, as arrays."""

from dataclasses import dataclass

import numpy as np

from kvforensics.events.raw_step import PoolShape
from kvforensics.events.runs import Array


@dataclass(slots=True)
class PoolStep:
    """What one pool's attention kernels were given. `shadow` is valid only until the next step is decoded."""

    pool: PoolShape
    tokens_per_entry: int
    reads_cache: bool
    shadow: Array
    # By batch row:
    offsets: Array  # of the request's region in `shadow`
    firsts: Array  # it reads the positions [first, stop)
    stops: Array
    last_entries: Array
    edits: dict[int, Array]  # the entries that differ from what the region held before
    # By token:
    slot_mapping: Array  # the indices that the kernel got
    written_slots: Array
    digests: Array  # empty if the pool is not fingerprinted
    nans: Array

    def slots(self, row: int | Array, positions: Array) -> Array:
        entries, offsets_in_page = np.divmod(positions, self.tokens_per_entry)
        return self.pool.slots_in_table(self.shadow[self.offsets[row] + entries] + offsets_in_page)

    def edited_positions(self, row: int, first: int, stop: int) -> Array:
        """Which of the positions `[first, stop)`, all of which the previous step read, have another slot now."""
        positions = (self.edits[row][:, None] * self.tokens_per_entry + np.arange(self.tokens_per_entry)).ravel()
        in_range: Array = positions[(positions >= first) & (positions < stop)]
        return in_range


@dataclass(slots=True)
class Step:
    number: int
    time: float
    requests: Array
    previous_rows: Array | None  # each request's batch row in the previous step, or -1; None if the batch is unchanged
    # As in the probe's `StepInputs`:
    table_rows: list[int]
    discarded: list[int]
    warm_ups: list[int]
    input_ids: Array
    positions: Array
    query_start_loc: Array
    pools: list[PoolStep]
    has_tokens: Array | None = None  # by batch row, whether it computed a token; None if all did
