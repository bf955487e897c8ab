"""A forward pass as the probe sends it: the kernels' raw results, and a layout that says how to read them."""

from typing import NamedTuple

import numpy as np

from kvforensics.events.position_shard import PositionShard
from kvforensics.events.runs import Array

# A section's columns, with one word for each request. The host gives each request's region of the shadow table, and
# whether that region is new. The kernel gives the positions [first, stop) that the request reads, and its last entry
# with that entry's offset in the shadow table.
OFFSETS, CAPACITIES, IS_NEW, FIRSTS, STOPS, LAST_ENTRIES, LAST_OFFSETS, NUM_COLUMNS = range(8)

_NEXT_LOG_RECORD = (1 << 32) + 1  # a record is `offset << 32 | value`, and this adds 1 to both


class UnknownLayout(Exception):
    """The attention kernel was given an index that is not a slot, or a tensor that we cannot interpret."""


class PoolShape(NamedTuple):
    """The fields of `KVPool` that say which slot an attention kernel's index means."""

    number: int
    slots: int
    page: int
    stride: int
    trash: int
    window: int
    shard: PositionShard | None = None

    def slots_at(self, indices: Array) -> Array:
        """For indices into the KV tensors, as in a slot mapping."""
        return self.slots_in_table(self.shard.widen(indices) if self.shard else indices)

    def slots_in_table(self, indices: Array) -> Array:
        """For indices from a block table, which also cover the tokens that other ranks store."""
        slots = indices.astype(np.int64, copy=False)
        if self.stride != self.page:
            pages = slots // self.stride
            offsets = slots - pages * self.stride
            if np.count_nonzero(offsets >= self.page):
                raise UnknownLayout
            slots = pages * self.page + offsets
        if np.count_nonzero(slots.view(np.uint64) >= self.slots):  # as unsigned, this catches negatives too
            raise UnknownLayout
        return slots

    def stored_here(self, slots: Array) -> Array:
        """Those of the slots whose bytes this rank has."""
        return slots[self.shard.holds(slots)] if self.shard else slots

    def is_slot(self, indices: Array) -> Array:
        pages, offsets = np.divmod(self.shard.widen(indices) if self.shard else indices, self.stride)
        valid: Array = (pages >= 0) & (offsets < self.page) & (pages * self.page + offsets < self.slots)
        return valid


class Section(NamedTuple):
    """One pool's part of the results. Each `_at` is a word's index, and each array ends where the next begins.

    Only a step's first section has `input_ids`, `positions` and `allocated`.
    """

    tokens_per_entry: int
    reads_cache: bool
    columns_at: int
    query_start_loc_at: int
    slot_mapping_at: int
    input_ids_at: int
    positions_at: int
    allocated_at: int
    digests_at: int  # one for each word of the slot mapping, if the pool is fingerprinted
    nans_at: int
    stop: int

    def columns(self, results: Array) -> Array:
        return results[self.columns_at : self.query_start_loc_at].reshape(NUM_COLUMNS, -1)

    def query_start_loc(self, results: Array) -> Array:
        return results[self.query_start_loc_at : self.slot_mapping_at]

    def slot_mapping(self, results: Array) -> Array:
        return results[self.slot_mapping_at : self.input_ids_at]

    def input_ids(self, results: Array) -> Array:
        return results[self.input_ids_at : self.positions_at]

    def positions(self, results: Array) -> Array:
        return results[self.positions_at : self.allocated_at]

    def allocated(self, results: Array) -> Array:
        return results[self.allocated_at : self.digests_at]

    def digests(self, results: Array) -> Array:
        return results[self.digests_at : self.nans_at]

    def nans(self, results: Array) -> Array:
        return results[self.nans_at : self.stop]


Move = tuple[int, int, int]  # a region of the shadow table: its old offset, its new offset, and its size


class StepLayout(NamedTuple):
    """Describes the next step of a lane, and the repeats of it that follow."""

    lane: int
    is_reset: bool  # the step logs every entry, and so depends on no earlier one
    shadow_entries: int
    requests: Array
    previous_rows: Array | None  # each request's batch row in the previous step, or -1; None if the batch is unchanged
    # As in `StepInputs`:
    table_rows: list[int]
    discarded: list[int]
    warm_ups: list[int]
    # By pool:
    pools: list[PoolShape]
    sections: list[Section]
    moves: list[list[Move]]


class StepResults(NamedTuple):
    lane: int
    serial: int  # counts the lane's steps, so that a missing one shows
    step: int
    time: float
    # The sections. Unless every log is empty, then for each pool the length of its log, and that log.
    words: Array


def pack_log(log: Array) -> Array:
    """Replace n records that each continue the one before with -n. Consecutive slots then take no room."""
    heads = np.flatnonzero(np.append(True, np.diff(log) != _NEXT_LOG_RECORD))
    counts = np.diff(heads, append=len(log)) - 1
    is_kept = np.column_stack([np.ones(len(heads), np.bool_), counts > 0])
    packed: Array = np.column_stack([log[heads], -counts])[is_kept]
    return packed


def unpack_log(packed: Array) -> Array:
    """The inverse of `pack_log`. A log that was not packed comes back as it is."""
    is_count = packed < 0
    if not np.count_nonzero(is_count):
        return packed
    heads = np.flatnonzero(~is_count)
    lengths = 1 - np.minimum(np.append(packed, 0)[heads + 1], 0)
    distances = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    log: Array = packed[heads].repeat(lengths) + distances * _NEXT_LOG_RECORD
    return log
