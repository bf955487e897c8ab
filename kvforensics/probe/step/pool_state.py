"""What the probe remembers of a pool's slots from one fingerprint to the next."""

import numpy as np

from kvforensics.events.raw_step import Section, UnknownLayout
from kvforensics.events.runs import Array
from kvforensics.events.wire import RESULTS_HEADER_BYTES
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.hashing import SlotHasher


class PoolState:
    def __init__(self, pool: KVPool, hasher: SlotHasher | None) -> None:
        self.hasher = hasher  # None if the pool is not fingerprinted
        self.head_hashers: dict[int, list[SlotHasher]] = {}  # by how many parts the heads are split into
        self.asleep = False  # its memory is unmapped, and must not be read
        self.sweep_cursor = 0
        self.sweep_credit = 0.0  # unspent budget in bytes, which builds up until it covers a slot
        self.ever_transferred = False
        self.unread_steps: list[tuple[Section, bytes]] = []  # results records that `last_digest` has yet to take in
        self._pool = pool
        # By slot:
        self._last_digest = np.zeros(pool.slots, np.int64)
        self.open_transfers = np.zeros(pool.slots, np.int8)  # while not 0, its bytes may change at any moment
        self.scratch = np.empty(pool.slots if hasher else 0, np.int32)
        # By page: when a release last had it checked.
        self.released_in_step = np.full(-(-pool.slots // pool.page) if hasher else 0, -1, np.int64)
        self.holders: Array | None = None  # under the guard: how many requests hold it

    @property
    def last_digest(self) -> Array:
        """By slot; 0 if there is none."""
        if self.unread_steps:
            self.take_in_steps()
        return self._last_digest

    def take_in_steps(self) -> None:
        """Steps' writes are entered here, several at once, to keep numpy out of a step."""
        if not self.unread_steps:
            return
        index_bytes = []
        digest_bytes = []
        for section, record in self.unread_steps:
            results = memoryview(record)[RESULTS_HEADER_BYTES:]
            index_bytes.append(results[8 * section.slot_mapping_at : 8 * section.input_ids_at])
            digest_bytes.append(results[8 * section.digests_at : 8 * section.nans_at])
        self.unread_steps.clear()
        indices = np.frombuffer(b"".join(index_bytes), np.int64)
        digests = np.frombuffer(b"".join(digest_bytes), np.int64)
        shape = self._pool.shape
        try:
            slots = shape.slots_at(indices)
        except UnknownLayout:  # the collector records the gap
            is_slot = shape.is_slot(indices)
            slots = shape.slots_at(indices[is_slot])
            digests = digests[is_slot]
        self._last_digest[slots] = digests
        if shape.trash >= 0:
            self._last_digest[shape.trash] = 0
        if self.holders is not None:  # the pages that a decode step gets may be known only from its writes
            pages = slots // shape.page
            self.holders[pages] = np.maximum(self.holders[pages], 1)
