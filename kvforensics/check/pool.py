"""Shadow memory: what we know of each slot of a pool."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvforensics.check.results import PoolResult
from kvforensics.check.slots import Slots
from kvforensics.events.model import NO_DIGESTS
from kvforensics.events.runs import Array, grown

# How a slot was last written.
UNFILLED, BY_OWNER, LATE, STRAY, BY_SHARER, RIGHT_COPY, WRONG_COPY, UNSEEN, UNCLEAR = range(9)
PRESUMED = 9  # received from a sender that is not on record
BY_CACHE = 10  # copied for no request: to or from a lower tier, or into a checkpoint

THE_CACHE = -1  # in `copied_for`
_SEVERAL = -1  # in `watcher`

# Marks on a slot's claims, cleared when it is next allocated.
DOUBLED, FREED, CLAIMS_LOST = 1, 2, 4
GIVEN_TWICE = 8  # allocated twice to one request; DOUBLED is for two requests
_NO_TAINT = np.empty(0, np.int32)


def _extent(bounds: Array) -> tuple[int, int]:
    # On short arrays these take a third of the time of min and max.
    return bounds.item(bounds.argmin()), bounds.item(bounds.argmax())


class SlotProvenance(NamedTuple):
    """What travels with the bytes when they are copied."""

    context: Array
    writer: Array
    position: Array
    computed: Array
    taint: Array
    fingerprint: Array

    @classmethod
    def none(cls, size: int) -> "SlotProvenance":
        return cls(*(np.zeros(size, each) for each in (np.uint64, np.int32, np.int32, np.int64, np.int32, np.uint64)))

    @classmethod
    def joined(cls, pieces: "Iterable[SlotProvenance]") -> "SlotProvenance":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


class ShadowPool:
    """Columns start as zeros, which take no memory until they are touched. Times are event numbers."""

    def __init__(self, number: int, result: PoolResult) -> None:
        self.number, self.source, self.result, info = number, result.source, result, result.info
        self.size: int = info["slots"]
        self.page: int = min(info["page"], self.size)
        self.ring = bool(info.get("ring"))
        self.recurrent = bool(info.get("recurrent"))
        padded = -(-self.size // self.page) * self.page

        def column(dtype: type) -> Array:
            return np.zeros(padded, dtype)

        self.context = column(np.uint64)
        self.writer = column(np.int32)
        self.position = column(np.int32)
        self.computed = column(np.int64)
        self.taint = column(np.int32)  # which origin, from 1
        self.fingerprint = column(np.uint64)

        self.how = column(np.uint8)
        self.landed = column(np.int64)  # the last copy, scrub or unseen change
        self.copied_for = column(np.int32)
        self.fingerprinted = column(np.int64)
        self.changed = column(np.int64)  # the fingerprint that showed an unseen change
        self.last_intact = column(np.int64)  # and the one before it
        self.shelved = column(np.uint64)  # the context before a gap, until a fingerprint restores it
        self.nan = column(np.bool_)

        # How copied KV got here. See provenance.py.
        self.fault = column(np.uint8)
        self.fault_event = column(np.int64)
        self.hop_1 = column(np.int64)  # the copy before the one in `landed`
        self.hop_2 = column(np.int64)  # the copy before that
        self.hop_3 = column(np.int64)
        self.provenance = self.fault, self.fault_event, self.hop_1, self.hop_2, self.hop_3

        self.owner = column(np.int32)  # whom it was last allocated to, while that claim lasts
        self.others = column(np.int32)  # how many further claims there are
        self.marks = column(np.uint8)
        self.allocated = column(np.int64)
        self.released = column(np.int64)
        self.released_by = column(np.int32)
        self.scratch = column(np.uint8)
        self.watcher = column(np.int32)  # whose table is quiet only while the stamp stays, with no claim to ensure that

        # Rare columns are left alone until something is put in them.
        self.has_taint = self.has_fingerprints = self.has_nan = self.has_presumed = self.has_watchers = False
        self.has_provenance = False

        # By request: positions whose reads have nothing new to tell, until `disturb` says otherwise.
        self.quiet_from: Array = np.zeros(0, np.int64)
        self.quiet_to: Array = np.zeros(0, np.int64)
        self.held: Array = np.zeros(0, np.int64)  # and how many slots it has a claim on

        self.last_gap = 0
        self.restored = 0  # the event at which a checkpoint had brought its columns
        self.merged_steps: list[int] = []  # a checkpoint's events that may each stand for several decode steps
        self.step = 0
        self.step_writes: list[Slots | Array] = []
        self.former_stamps: deque[SlotProvenance] = deque()
        self.former_count = 0
        self.rows: dict[int, BlockTableRow] = {}

    def admit(self, runs: Array) -> None:
        """Refuse slots outside the pool, and note how far the used ones reach."""
        if len(runs):
            low, high = runs[0].tolist() if len(runs) == 1 else _extent(runs.ravel())
            if not 0 <= low <= high <= self.size:
                raise IndexError("slots outside the pool")
            if low < self.result.low or high > self.result.high:
                self.result.low, self.result.high = min(low, self.result.low), max(high, self.result.high)

    def slots(self, runs: Array) -> Slots:
        self.admit(runs)
        return Slots(runs)

    def columns(self) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """Claims and stamps for the compiled loops. A rare column is empty while it is not in use."""
        taint = self.taint if self.has_taint else _NO_TAINT
        fingerprint = self.fingerprint if self.has_fingerprints else NO_DIGESTS
        stamps = self.context, self.writer, self.position, self.computed, taint, fingerprint
        return (self.owner, self.others, self.how), stamps

    def make_room(self, request: int) -> None:
        self.quiet_from, self.quiet_to = grown(self.quiet_from, request + 1), grown(self.quiet_to, request + 1)
        self.held = grown(self.held, request + 1)

    def disturb(self, request: int | None = None) -> None:
        """Have the next read of one request, or of all, checked in full."""
        self.quiet_to[slice(None) if request is None else request] = 0

    def watch(self, indices: Array, requests: Array | int) -> None:
        watchers, self.has_watchers = self.watcher[indices], True
        self.watcher[indices] = np.where((watchers == 0) | (watchers == requests), requests, _SEVERAL)

    def restamping(self, slots: Slots | Array) -> None:
        """Call whenever stamps change."""
        if not self.has_watchers:
            return
        indices = slots.indices if isinstance(slots, Slots) else slots
        if np.count_nonzero(watchers := self.watcher[indices]):
            self.quiet_to[watchers[watchers > 0]] = self.watcher[indices] = 0
            if watchers.min() == _SEVERAL:
                self.disturb()
                self.watcher[:], self.has_watchers = 0, False

    def note_write(self, step: int, slots: Slots | Array) -> None:
        if step != self.step:
            self.step, self.step_writes = step, []
        if step:
            self.step_writes.append(slots)

    def stamps(self, indices: Array) -> SlotProvenance:
        taint = self.taint[indices] if self.has_taint else np.zeros(len(indices), np.int32)
        written = self.context[indices], self.writer[indices], self.position[indices], self.computed[indices]
        return SlotProvenance(*written, taint, self.fingerprint[indices])

    def clear_provenance(self, slots: Slots | Array) -> None:
        if self.has_provenance:
            indices = slots.indices if isinstance(slots, Slots) else slots
            # Zeros that are written take memory.
            for column in self.provenance:
                if np.count_nonzero(column[indices]):
                    column[indices] = 0

    def restamp(self, indices: Array, stamps: SlotProvenance) -> None:
        self.restamping(indices)
        self.clear_provenance(indices)
        for name, values in zip(SlotProvenance._fields, stamps, strict=True):
            getattr(self, name)[indices] = values
        self.has_taint |= bool(stamps.taint.any())
        self.has_fingerprints |= bool(stamps.fingerprint.any())


class BlockTableRow:
    """A row of the engine's block table, which outlives the requests that use it."""

    def __init__(self) -> None:
        self.occupant = 0
        self.slots: Array = np.zeros(0, np.int64)
        self.left_by: Array = np.zeros(0, np.int32)
