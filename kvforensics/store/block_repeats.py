"""Puts back what repeats.py left out, for a whole block of events at once and without the GIL. It imports Numba."""

from collections.abc import Iterator

import numpy as np

from kvforensics.compiling import compiled
from kvforensics.events.model import MAX_SLOTS, NO_NUMBERS, Kind
from kvforensics.events.runs import Array, expand
from kvforensics.store.event_block import DIGESTS, MAX_ITEMS, NUMBERS, RUNS, EventBlock
from kvforensics.store.repeats import KINDS, SHORTENED, SLOT_COLUMN, RepeatCodec


class BadRepeat(ValueError):
    def __init__(self, reason: str, block: EventBlock, row: int) -> None:
        super().__init__(reason)
        self.valid_events = block.before + int(row)


class BlockRepeatCodec(RepeatCodec):
    """Must be given all of a segment's blocks, in order."""

    def restored(self, block: EventBlock) -> Iterator[EventBlock]:
        """As `restore` on each event. The block is split where its digests would get too many."""
        kinds = block.rows["kind"]
        counts, lowest, highest = np.zeros((3, len(kinds)), np.int64)
        _measure_runs(block.heaps[RUNS], block.bounds, counts, lowest, highest)
        outside = np.isin(kinds, list(KINDS)) & ((lowest < 0) | (highest > MAX_SLOTS))
        if outside.any():
            raise BadRepeat("slots outside any pool", block, int(outside.argmax()))
        shortened = (kinds == Kind.FINGERPRINT) & (block.rows["at"] == SHORTENED)
        ends = np.append(0, np.where(shortened, counts, np.diff(block.bounds[:, DIGESTS])).cumsum())
        block = self._with_decode_slots(block)
        first = 0
        while first < len(kinds):
            last = max(first + 1, int(np.searchsorted(ends, ends[first] + MAX_ITEMS)) - 1)
            part = block.part(first, last)
            yield self._with_fingerprints(part, shortened[first:last], ends[first : last + 1], highest[first:last])
            first = last

    def _with_fingerprints(self, block: EventBlock, shortened: Array, ends: Array, highest: Array) -> EventBlock:
        rows = block.rows
        stored = block.heaps[DIGESTS]
        ends = ends - ends[0]
        with_slots = np.isin(rows["kind"], (Kind.FINGERPRINT, Kind.RECEIVE)) & (np.diff(ends) > 0)
        digests = stored
        if shortened.any():
            digests = np.empty(ends[-1], np.uint64)
            _spread(stored, block.bounds, shortened, digests, ends)
        for pool in np.unique(rows["pool"][with_slots]).tolist():
            chosen = np.flatnonzero(with_slots & (rows["pool"] == pool))
            known = self._fingerprints_of(pool, highest[chosen] - 1)
            failed = _follow_fingerprints(chosen, shortened, block.heaps[RUNS], block.bounds, digests, ends, known)
            if failed >= 0:
                raise BadRepeat("a fingerprint repeats none", block, failed)
        rows["at"][shortened] = 0
        return block.with_heap(DIGESTS, digests, ends)

    def _with_decode_slots(self, block: EventBlock) -> EventBlock:
        rows = block.rows
        grows = rows["kind"] == Kind.GROW
        shortened = (rows["kind"] == Kind.DECODE) & (rows["at"] == SHORTENED)
        sizes = np.where(shortened, rows["stop"], 0).astype(np.int64)
        places = [NO_NUMBERS]
        slots = [NO_NUMBERS]
        for pool in np.unique(rows["pool"][grows | shortened]).tolist():
            [own_grows] = np.nonzero(grows & (rows["pool"] == pool))
            [steps] = np.nonzero(shortened & (rows["pool"] == pool))
            # Each GROW's slots are a stretch of `starts`. The first is the last GROW before this block.
            earlier = self._grown.get(pool, NO_NUMBERS)
            starts = np.concatenate([earlier, block.heaps[RUNS][::2]])
            stretches = block.bounds[own_grows[:, None] + (0, 1), RUNS] // 2 + len(earlier)
            stretches = np.vstack([(0, len(earlier)), stretches])
            self._grown[pool] = starts[slice(*stretches[-1])].copy()
            repeated = stretches[own_grows.searchsorted(steps)]
            mismatched = repeated[:, 1] - repeated[:, 0] != sizes[steps]
            if mismatched.any():
                raise BadRepeat("a decode step repeats no allocation", block, steps[mismatched][0])
            places.append((block.bounds[steps, NUMBERS] + SLOT_COLUMN * sizes[steps]).repeat(sizes[steps]))
            slots.append(starts[expand(repeated)])
        if not shortened.any():
            return block
        rows["at"][shortened] = 0
        numbers = np.insert(block.heaps[NUMBERS], np.concatenate(places), np.concatenate(slots))
        return block.with_heap(NUMBERS, numbers, block.bounds[:, NUMBERS] + np.append(0, sizes.cumsum()))


@compiled(nogil=True)
def _measure_runs(runs: Array, bounds: Array, counts: Array, lowest: Array, highest: Array) -> None:
    for row in range(len(counts)):
        for index in range(bounds[row, RUNS], bounds[row + 1, RUNS], 2):
            counts[row] += runs[index + 1] - runs[index]
            lowest[row] = min(lowest[row], runs[index])
            highest[row] = max(highest[row], runs[index + 1])


@compiled(forceinline=True)
def _copy(source: Array, target: Array) -> bool:
    """As many as both have. Returns whether any is 0."""
    any_zero = False
    for index in range(min(len(source), len(target))):
        target[index] = source[index]
        any_zero |= source[index] == 0
    return any_zero


@compiled(nogil=True)
def _spread(stored: Array, bounds: Array, shortened: Array, digests: Array, ends: Array) -> None:
    """Move each event's digests to their place among those that are to be put back."""
    for row in range(len(shortened)):
        if not shortened[row]:
            _copy(stored[bounds[row, DIGESTS] :], digests[ends[row] : ends[row + 1]])


@compiled(nogil=True)
def _follow_fingerprints(
    rows: Array, shortened: Array, runs: Array, bounds: Array, digests: Array, ends: Array, known: Array
) -> int:
    """`known` has the latest for each slot of one pool. Returns the first row that repeats none, or -1."""
    for row in rows:
        rest = digests[ends[row] : ends[row + 1]]
        for index in range(bounds[row, RUNS], bounds[row + 1, RUNS], 2):
            latest = known[runs[index] : runs[index + 1]]
            if not shortened[row]:
                _copy(rest, latest)
            elif _copy(latest, rest):
                return int(row)
            rest = rest[len(latest) :]
    return -1
