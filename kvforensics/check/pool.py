"""Shadow memory: what is known of each slot of a KV pool.

A context id is a digest of a request's tokens up to one position, and so says which KV belongs there.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from kvforensics.check import slot_columns
from kvforensics.check.results import PoolResult
from kvforensics.check.slot_columns import SlotColumns
from kvforensics.check.slots import Slots
from kvforensics.events.position_shard import PositionShard
from kvforensics.events.runs import Array, grown

# Values of `write_kind`: how a slot was last written. Checkpoints store them.
UNFILLED = 0  # not at all since it was allocated
BY_OWNER = 1
LATE = 2  # for a request that had released it
STRAY = 3  # for a request that never held it, or for none
BY_SHARER = 4  # for a request that got it by a prefix hit or a fork
RIGHT_COPY = 5  # a copy of its owner's KV
WRONG_COPY = 6  # a copy of other KV
UNRECORDED = 7  # only a fingerprint showed the change
UNCLEAR = 8  # for a request whose claims are not on record
PRESUMED = 9  # received from a sender that is not on record
BY_CACHE = 10  # copied for no request: to or from a lower tier, or into a checkpoint

# Bits of `marks`, which are cleared when the slot is next allocated.
DOUBLED = 1  # allocated while another request held it
FREED = 2
CLAIMS_LOST = 4  # in a gap
GIVEN_TWICE = 8  # allocated twice to one request

THE_CACHE = -1  # in `copied_for`
_SEVERAL = -1  # in `watcher`
_MIN_RECENT_WRITES = 1 << 16  # slots
_ATTRIBUTE_OF_STORED_COLUMN = {"how": "write_kind", "landed": "replaced", "shelved": "context_before_gap"}


class SlotProvenance(NamedTuple):
    """Who computed the KV in some slots, and from what. It follows the bytes when they are copied."""

    context: Array
    writer: Array
    position: Array  # in the writer's sequence
    computed: Array  # the event
    taint: Array  # the number of its taint origin, from 1; 0 if it was computed from right KV
    fingerprint: Array

    @classmethod
    def zeros(cls, size: int) -> "SlotProvenance":
        return cls(*(np.zeros(size, dtype) for dtype in PROVENANCE_DTYPES))

    @classmethod
    def concatenate(cls, pieces: "Iterable[SlotProvenance]") -> "SlotProvenance":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def select(self, index: Array | slice) -> "SlotProvenance":
        return SlotProvenance(*(column[index] for column in self))


PROVENANCE_DTYPES = (np.uint64, np.int32, np.int32, np.int64, np.int32, np.uint64)


class RecentWrites:
    """A ring with the provenance of the latest slots written. It identifies bytes after their slots were reused."""

    def __init__(self, capacity: int) -> None:
        self.arrays = tuple(SlotProvenance.zeros(capacity))
        self._capacity = capacity
        self._next = 0
        self._filled = 0
        self._listener: Callable[[SlotProvenance], None] | None = None
        self._passed_on = 0

    def listen(self, listener: Callable[[SlotProvenance], None]) -> None:
        """It gets each later write, at `pass_on` or else before that is overwritten. It must copy what it keeps."""
        self._listener = listener
        self._passed_on = self._next

    def pass_on(self) -> None:
        if self._listener and self._passed_on < self._next:
            self._listener(SlotProvenance(*self.arrays).select(slice(self._passed_on, self._next)))
            self._passed_on = self._next

    @property
    def has_listener(self) -> bool:
        return self._listener is not None

    def start_for(self, count: int) -> int:
        """Where so many slots would go. One write is never split."""
        if self._next + count <= self._capacity:
            return self._next
        self.pass_on()
        return 0

    def advance(self, count: int) -> None:
        """So many slots were put at `start_for(count)`."""
        start = self.start_for(count)
        self._passed_on = min(self._passed_on, start)
        self._next = start + count
        self._filled = max(self._filled, self._next)

    def add(self, provenance: SlotProvenance) -> None:
        count = min(len(provenance.context), self._capacity)
        start = self.start_for(count)
        for array, values in zip(self.arrays, provenance, strict=True):
            array[start : start + count] = values[:count]
        self.advance(count)

    def provenance(self) -> SlotProvenance:
        return SlotProvenance(*self.arrays).select(slice(self._filled))


class _SummarizedColumn:
    """A column of which the compiled loops may keep one value for a whole page. Getting it brings it up to date.

    So the array must not be kept across a call of those loops.
    """

    def __init__(self, column: np.int64) -> None:
        self._column = int(column)

    def __get__(self, pool: "ShadowPool", owner: type) -> Array:
        if pool.columns.listed_counts.item(self._column):
            from kvforensics.check import page_summaries  # imports Numba, which the compiled loops have done already

            page_summaries.expand_summaries(pool.columns, np.int64(self._column))
        return pool.entries[self._column]


class ShadowPool:
    """Columns with a value per slot. They start as zeros, which take no memory until touched.

    Times are event numbers.
    """

    writer = _SummarizedColumn(slot_columns.WRITER)
    position = _SummarizedColumn(slot_columns.POSITION)
    computed = _SummarizedColumn(slot_columns.COMPUTED)
    taint = _SummarizedColumn(slot_columns.TAINT)
    write_kind = _SummarizedColumn(slot_columns.WRITE_KIND)
    replaced = _SummarizedColumn(slot_columns.REPLACED)  # the event of the last copy, scrub or unrecorded change
    copied_for = _SummarizedColumn(slot_columns.COPIED_FOR)  # the request of that copy; 0 after a scrub
    fingerprinted = _SummarizedColumn(slot_columns.FINGERPRINTED)

    owner = _SummarizedColumn(slot_columns.OWNER)  # the request that it was last allocated to, until that releases it
    other_claims = _SummarizedColumn(slot_columns.OTHER_CLAIMS)  # how many further requests hold it
    marks = _SummarizedColumn(slot_columns.MARKS)
    allocated = _SummarizedColumn(slot_columns.ALLOCATED)
    released = _SummarizedColumn(slot_columns.RELEASED)
    released_by = _SummarizedColumn(slot_columns.RELEASED_BY)

    def __init__(self, number: int, result: PoolResult) -> None:
        self.number = number
        self.source = result.source
        self.result = result
        self.size: int = result.info["slots"]
        self.page: int = min(result.info["page"], self.size)
        self.ring = bool(result.info.get("ring"))
        self.recurrent = bool(result.info.get("recurrent"))
        self.shard = PositionShard.from_info(result.info)
        padded = -(-self.size // self.page) * self.page

        def column(dtype: type) -> Array:
            return np.zeros(padded, dtype)

        self.columns = SlotColumns.zeros(padded, self.page)
        self.entries = self.columns.by_column()
        self.context = self.columns.context
        self.fingerprint = self.columns.fingerprint
        self.changed = column(np.int64)  # the fingerprint that showed an unrecorded change
        self.last_intact = column(np.int64)  # the fingerprint before that one
        self.context_before_gap = column(np.uint64)  # an unchanged fingerprint restores it
        self.nan = column(np.bool_)

        # How copied KV got here. See copy_route.py.
        self.fault = column(np.uint8)
        self.fault_event = column(np.int64)
        self.hop_1 = column(np.int64)  # the copy before the one in `replaced`
        self.hop_2 = column(np.int64)  # the copy before that
        self.hop_3 = column(np.int64)
        self.route_columns = self.fault, self.fault_event, self.hop_1, self.hop_2, self.hop_3

        self.scratch = column(np.uint8)  # all zeros between uses
        self.watcher = column(np.int32)  # a request to invalidate when the slot changes
        self.restore_is_harmless = column(np.bool_)  # its watcher's read stays right if a fingerprint restores it

        # Columns that are rarely used stay untouched until their flag is set.
        self.has_taint = False
        self.has_fingerprints = False
        self.has_nan = False
        self.has_presumed = False
        self._watched_slots = 0  # how many have a watcher, at most
        self.has_routes = False

        # By request: the positions that need no further check when they are read again, until `invalidate`.
        self.checked_from: Array = np.zeros(0, np.int64)
        self.checked_to: Array = np.zeros(0, np.int64)
        self.claim_counts: Array = np.zeros(0, np.int64)  # by request: how many slots it holds
        self._is_watching: Array = np.zeros(0, np.bool_)  # by request

        self.last_gap = 0
        self.restored = 0  # the event at which a checkpoint had restored the columns
        self.merged_steps: list[int] = []  # a checkpoint's events that may each stand for several decode steps
        self.step = 0
        self.step_writes: list[Slots | Array] = []
        self.recent_writes = RecentWrites(max(self.size, _MIN_RECENT_WRITES))
        self.rows: dict[int, BlockTableRow] = {}

    @property
    def has_watchers(self) -> bool:
        return self._watched_slots > 0

    def stored_column(self, name: str) -> Array:
        """By its name in `carried.COLUMNS`."""
        column: Array = getattr(self, _ATTRIBUTE_OF_STORED_COLUMN.get(name, name))
        return column

    def check_bounds(self, runs: Array) -> None:
        """Refuse slots outside the pool, and note how far the used ones reach."""
        if not len(runs):
            return
        if len(runs) == 1:
            low, high = runs[0].tolist()
        else:
            # On short arrays, argmin and argmax take a third of the time of min and max.
            bounds = runs.ravel()
            low = bounds.item(bounds.argmin())
            high = bounds.item(bounds.argmax())
        if not 0 <= low <= high <= self.size:
            raise IndexError("slots outside the pool")
        if low < self.result.low:
            self.result.low = low
        if high > self.result.high:
            self.result.high = high

    def slots(self, runs: Array) -> Slots:
        self.check_bounds(runs)
        return Slots(runs)

    def is_held(self, slots: Slots) -> Array:
        held: Array = (slots.take(self.owner) | slots.take(self.other_claims)) != 0
        return held

    def kernel_columns(self) -> tuple[SlotColumns, bool, bool]:
        """The last arguments of the compiled loops that deal with provenance."""
        return self.columns, self.has_taint, self.has_fingerprints

    def make_room(self, request: int) -> None:
        self.checked_from = grown(self.checked_from, request + 1)
        self.checked_to = grown(self.checked_to, request + 1)
        self.claim_counts = grown(self.claim_counts, request + 1)
        self._is_watching = grown(self._is_watching, request + 1)

    def invalidate(self, request: int | None = None) -> None:
        """Have the next read of one request, or of all, checked in full."""
        self.checked_to[slice(None) if request is None else request] = 0

    def watch(self, indices: Array, requests: Array | int) -> None:
        """Have these requests checked again when these slots change, as no claim on record would prompt that."""
        self._is_watching[requests] = True
        watchers = self.watcher[indices]
        self._watched_slots += len(watchers) - int(np.count_nonzero(watchers))
        self.watcher[indices] = np.where((watchers == 0) | (watchers == requests), requests, _SEVERAL)

    def invalidate_watchers(self, slots: Slots | Array) -> None:
        """Call it whenever the provenance of slots changes."""
        if not self._watched_slots:
            return
        indices = slots.indices if isinstance(slots, Slots) else slots
        watchers = self.watcher[indices]
        if np.count_nonzero(watchers):
            self.checked_to[watchers[watchers > 0]] = 0
            self.watcher[indices] = 0
            self._watched_slots -= len(np.unique(indices[watchers != 0]))
            if watchers.min() == _SEVERAL:
                self.checked_to[self._is_watching] = 0
                self._is_watching[:] = False
                self.watcher[:] = 0
                self._watched_slots = 0

    def note_write(self, step: int, slots: Slots | Array) -> None:
        if step != self.step:
            self.step = step
            self.step_writes = []
        if step:
            self.step_writes.append(slots)

    def provenance(self, indices: Array) -> SlotProvenance:
        taint = self.taint[indices] if self.has_taint else np.zeros(len(indices), np.int32)
        written = self.context[indices], self.writer[indices], self.position[indices], self.computed[indices]
        return SlotProvenance(*written, taint, self.fingerprint[indices])

    def set_provenance(self, indices: Array, provenance: SlotProvenance) -> None:
        self.invalidate_watchers(indices)
        self.clear_routes(indices)
        for name, values in zip(SlotProvenance._fields, provenance, strict=True):
            getattr(self, name)[indices] = values
        self.has_taint |= bool(provenance.taint.any())
        self.has_fingerprints |= bool(provenance.fingerprint.any())

    def clear_routes(self, slots: Slots | Array) -> None:
        if self.has_routes:
            indices = slots.indices if isinstance(slots, Slots) else slots
            for column in self.route_columns:
                if np.count_nonzero(column[indices]):  # zeros that are written take memory
                    column[indices] = 0


class BlockTableRow:
    """A row of the engine's block table, which outlives the requests that use it."""

    def __init__(self) -> None:
        self.occupant = 0
        self.slots: Array = np.zeros(0, np.int64)
        self.left_by: Array = np.zeros(0, np.int32)  # the request that put each entry there
