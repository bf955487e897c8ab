"""Finds who computed some KV, by its fingerprints. A store outside the engine may have saved any write."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.results import CheckResults, RequestResult
from kvforensics.events.model import CORRUPT, FIRST_DIGEST, MAX_POSITION, UNKNOWN
from kvforensics.events.runs import Array

_MAX_RUN = 1 << 20  # slots; merging longer runs would delay an alert
_MAX_UNSORTED = 1 << 16
_DOUBTFUL = -1  # in place of a taint: it was computed from KV that is unverified


class _SortedRun(NamedTuple):
    """Writes in the order of their fingerprints."""

    writes: SlotProvenance
    is_repeated: Array  # several requests computed these bytes for this context


class Matches(NamedTuple):
    """For each fingerprint, its write. The context is UNKNOWN where there is none."""

    writes: SlotProvenance
    is_repeated: Array

    @classmethod
    def none(cls, size: int) -> "Matches":
        writes = SlotProvenance.zeros(size)
        writes.context[:] = UNKNOWN
        return cls(writes, np.zeros(size, np.bool_))

    def put(self, where: Array | slice, writes: SlotProvenance) -> None:
        for column, values in zip(self.writes, writes, strict=True):
            column[where] = values


def _shard_mask(pool: ShadowPool) -> np.uint64:
    """XORed into a context id on saving and on loading, so that KV of other layers or heads fits no reader."""
    digest = hashlib.blake2b(str(pool.result.info["store"]).encode(errors="replace"), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def _precedence(writes: SlotProvenance) -> Array:
    """Of writes with the same bytes and context, the lowest counts. A store keeps the first entry under a key."""
    is_tainted = writes.taint > 0  # that is known only after its read, so it may be on record without the taint too
    return np.select([is_tainted, writes.taint == _DOUBTFUL], [-1, np.iinfo(np.int64).max], writes.computed)


def with_doubts(results: CheckResults, writes: SlotProvenance) -> SlotProvenance:
    """A store can serve a page without the ones before it. So a doubt about those has to travel with the page."""
    writers, indices = np.unique(writes.writer, return_inverse=True)
    firsts = np.array([_first_doubtful_position(results.requests.get(writer)) for writer in writers.tolist()])
    is_doubtful = (writes.position >= firsts[indices]) & (writes.taint == 0)
    return writes._replace(taint=np.where(is_doubtful, np.int32(_DOUBTFUL), writes.taint))


def _first_doubtful_position(request: RequestResult | None) -> int:
    if request is None or request.in_gap:
        return 0
    return int(request.unverified[0, 0]) if len(request.unverified) else MAX_POSITION


def _sorted_run(writes: SlotProvenance, is_repeated: Array) -> _SortedRun:
    """It keeps one of several writes with the same bytes and context: by precedence, and then the last added."""
    order = np.argsort(writes.fingerprint, kind="stable")
    writes = writes.select(order)
    is_repeated = is_repeated[order]
    same_as_next = (writes.fingerprint[1:] == writes.fingerprint[:-1]) & (writes.context[1:] == writes.context[:-1])
    if not same_as_next.any():
        return _SortedRun(writes, is_repeated)
    is_repeated[1:] |= same_as_next & (writes.writer[1:] != writes.writer[:-1])
    firsts = np.flatnonzero(np.append(True, ~same_as_next))
    precedence = _precedence(writes)
    lowest = np.minimum.reduceat(precedence, firsts).repeat(np.diff(firsts, append=len(order)))
    kept = np.maximum.reduceat(np.where(precedence == lowest, np.arange(len(order)), 0), firsts)
    return _SortedRun(writes.select(kept), np.logical_or.reduceat(is_repeated, firsts))


class SaveIndex:
    """A log-structured index: new writes form a sorted run, and runs of similar length are merged."""

    def __init__(self, max_slots: int | None = None) -> None:
        """Beyond `max_slots`, the oldest writes are forgotten."""
        self._max_slots = max_slots
        self._runs: list[_SortedRun] = []  # oldest first
        self._unsorted: list[SlotProvenance] = []
        self._unsorted_slots = 0

    def add(self, pool: ShadowPool, writes: SlotProvenance) -> None:
        writes = writes.select((writes.fingerprint >= FIRST_DIGEST) & (writes.context >= FIRST_DIGEST))
        if len(writes.context):
            self._unsorted.append(writes._replace(context=writes.context ^ _shard_mask(pool)))
            self._unsorted_slots += len(writes.context)
        if self._unsorted_slots > _MAX_UNSORTED:
            self._sort()

    def _sort(self) -> None:
        if not self._unsorted:
            return
        run = _sorted_run(SlotProvenance.concatenate(self._unsorted), np.zeros(self._unsorted_slots, np.bool_))
        self._unsorted = []
        self._unsorted_slots = 0
        runs = self._runs
        while runs and self._should_merge(len(runs[-1].is_repeated), len(run.is_repeated)):
            older = runs.pop()
            writes = SlotProvenance.concatenate([older.writes, run.writes])
            run = _sorted_run(writes, np.concatenate([older.is_repeated, run.is_repeated]))
        runs.append(run)
        while self._max_slots and len(runs) > 1 and sum(len(run.is_repeated) for run in runs) > self._max_slots:
            del runs[0]

    def _should_merge(self, older: int, newer: int) -> bool:
        return older <= 2 * newer and (self._max_slots is None or older + newer <= min(_MAX_RUN, self._max_slots // 2))

    def find(self, pool: ShadowPool, fingerprints: Array, contexts_at: Callable[[Array], Array]) -> Matches:
        """A write for each fingerprint. `contexts_at` gives the reader's contexts, which win over any other."""
        self._sort()
        found = Matches.none(len(fingerprints))
        is_right = np.zeros(len(fingerprints), np.bool_)
        is_ambiguous = np.zeros(len(fingerprints), np.bool_)
        mask = _shard_mask(pool)
        [wanted] = (fingerprints >= FIRST_DIGEST).nonzero()
        in_order = wanted[np.argsort(fingerprints[wanted])]  # a search in order is several times faster
        for run in reversed(self._runs):
            indices = in_order
            rows = run.writes.fingerprint.searchsorted(fingerprints[indices], "right") - 1
            # Each pass takes one more of the contexts that have these bytes. Mostly there is only one.
            while (hit := (rows >= 0) & (run.writes.fingerprint[rows] == fingerprints[indices])).any():
                indices = indices[hit]
                rows = rows[hit]
                writes = run.writes.select(rows)
                writes.context[:] ^= mask
                expected = contexts_at(writes.position)
                right = expected == writes.context
                better = (found.writes.context[indices] == UNKNOWN) | (right & ~is_right[indices])
                found.put(indices[better], writes.select(better))
                found.is_repeated[indices[better]] = False
                same = found.writes.context[indices] == writes.context
                found.is_repeated[indices] |= same & run.is_repeated[rows]
                found.is_repeated[indices] |= same & (found.writes.writer[indices] != writes.writer)
                earlier = same & (_precedence(writes) < _precedence(found.writes.select(indices)))
                found.put(indices[earlier], writes.select(earlier))
                is_ambiguous[indices] |= ~same & (expected == UNKNOWN)
                is_right[indices] |= right
                indices = indices[~right]
                rows = rows[~right] - 1
        found.put(is_ambiguous & ~is_right, Matches.none(1).writes)
        return found


def resolve_doubts(found: Matches, contexts_at: Callable[[Array], Array]) -> None:
    """Doubtful KV verifies nothing, but is still wrong for another context."""
    writes = found.writes
    is_doubtful = writes.taint == _DOUBTFUL
    expected = contexts_at(writes.position)
    writes.taint[is_doubtful] = 0
    found.put(is_doubtful & ((expected == writes.context) | (expected == UNKNOWN)), Matches.none(1).writes)


def mark_damaged(found: SlotProvenance, fingerprints: Array, pages: Array) -> None:
    """Bytes that match no write are CORRUPT if they lie within a page, between the slots of one recorded write.

    A store keeps whole pages, so it had those bytes from that write too. Others may come from an unrecorded saver.
    """
    matched = np.flatnonzero(found.context != UNKNOWN)
    missing = np.flatnonzero((found.context == UNKNOWN) & (fingerprints >= FIRST_DIGEST))
    following = matched.searchsorted(missing)
    inside = (following > 0) & (following < len(matched))
    before = matched[following[inside] - 1]
    after = matched[following[inside]]
    one_write = (pages[before] == pages[after]) & (found.position[after] - found.position[before] == after - before)
    one_write &= (found.writer[before] == found.writer[after]) & (found.computed[before] == found.computed[after])
    found.context[missing[inside][one_write]] = CORRUPT
