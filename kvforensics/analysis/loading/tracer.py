"""A checker that also notes what changes in each pool, and what moves between pools."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading import carried_kv
from kvforensics.analysis.loading.slot_change_log import (
    ALLOCATED,
    CLAIMED,
    COPIED,
    GARBLED,
    NOBODY,
    RESTAMPED,
    UNOBSERVED,
    WRITTEN,
    SlotChangeLog,
    SlotChangeLogWriter,
)
from kvforensics.check.checker import Checker
from kvforensics.check.pool import CLAIMS_LOST, UNFILLED, ShadowPool
from kvforensics.check.slots import Slots
from kvforensics.events.model import ABANDONED, BLANK, CORRUPT, UNKNOWN, Event, Kind, decode_columns
from kvforensics.events.runs import Array, count, expand, single, to_runs

_PACK_EVERY = 1 << 13  # events; until then, notes keep alive the blocks that they were read from
_ONE_SLOT = np.array([0, 1])
_PLACE = [("pool", np.int32), ("seq", np.int64), ("time", np.float64), ("low", np.int32), ("high", np.int32)]
# Each end has its first run of slots. The origin's pool is 0 where the sender is not on record.
TRANSFER = np.dtype(
    [("origin", _PLACE), ("target", _PLACE), ("request", "i4"), ("filled", "i4"), ("wanted", "i4"), ("late", "?")]
)


class TransferEndpoint(NamedTuple):
    pool: int
    seq: int
    time: float
    low: int
    high: int


UNKNOWN_ENDPOINT = TransferEndpoint(0, 0, 0.0, 0, 0)


class Trace(NamedTuple):
    trails: dict[int, SlotChangeLog]  # by pool
    transfers: Array


def _place(pool: int, event: Event, runs: Array) -> TransferEndpoint:
    return TransferEndpoint(pool, event.seq, event.time, runs.item(0), runs.item(1))


class TracingChecker(Checker):
    """Where an event's effect depends on what came before, it is read from the checker's own shadow memory."""

    def __init__(self) -> None:
        super().__init__()
        self._trails: dict[int, SlotChangeLogWriter] = {}
        self.sent: dict[str, TransferEndpoint] = {}
        self._transfers: list[tuple[TransferEndpoint, TransferEndpoint, int, int, int, bool]] = []
        self._around: dict[int, Callable[[Event], None]] = {
            Kind.FINGERPRINT: self._fingerprint,
            Kind.TRANSFER_END: self._transfer_end,
        }
        self._after: dict[int, Callable[[Event], None]] = {
            Kind.POOL: self._pool,
            Kind.ALLOC: self._alloc,
            Kind.GROW: lambda event: self._trails[event.pool].add_each(event, ALLOCATED, event.runs, event.numbers),
            Kind.SHARE: lambda event: self._trails[event.pool].add(event, CLAIMED, event.runs, event.request),
            Kind.RELEASE: self._release,
            Kind.WRITE: lambda event: self._trails[event.pool].add(event, WRITTEN, event.runs, event.request),
            Kind.DECODE: self._decode,
            Kind.SCRUB: lambda event: self._trails[event.pool].add(event, RESTAMPED, event.runs, NOBODY),
            Kind.OVERLAY: lambda event: self._look(event, RESTAMPED, expand(event.runs)),
            Kind.COPY: self._copy,
            Kind.SEND: self._send,
            Kind.RECEIVE: self._receive,
            Kind.GAP: self._gap,
            Kind.CARRIED: self._carried,
            Kind.HOLDING: self._holding,
        }

    def feed(self, event: Event) -> None:
        if around := self._around.get(event.kind):
            around(event)
        else:
            Checker.feed(self, event)
            if after := self._after.get(event.kind):
                after(event)
        if not event.seq % _PACK_EVERY:
            for trail in self._trails.values():
                trail.pack()

    def trace(self) -> Trace:
        trails = {pool: trail.finish() for pool, trail in self._trails.items()}
        return Trace(trails, np.array(self._transfers, TRANSFER))

    def _look(self, event: Event, op: int, slots: Array) -> None:
        if not len(slots):
            return
        pool = self.state.pools[event.pool]
        contexts, values = pool.context[slots], pool.writer[slots]
        values[contexts == BLANK], values[contexts == UNKNOWN], values[contexts == CORRUPT] = (
            NOBODY,
            UNOBSERVED,
            GARBLED,
        )
        breaks = np.flatnonzero((slots[1:] != slots[:-1] + 1) | (values[1:] != values[:-1]))
        firsts, lasts = np.append(0, breaks + 1), np.append(breaks, len(slots) - 1)
        self._trails[event.pool].add_each(event, op, np.column_stack([slots[firsts], slots[lasts] + 1]), values[firsts])

    def _pool(self, event: Event) -> None:
        self._trails[event.pool] = SlotChangeLogWriter()
        if event.info.get("warm"):
            self._forget(event, self.state.pools[event.pool])

    def _carried(self, event: Event) -> None:
        if pool := self.state.pools.get(event.pool):
            filled = pool.how != UNFILLED
            self._look(event, RESTAMPED, np.flatnonzero((pool.context != BLANK) & ~filled))
            self._look(event, WRITTEN, np.flatnonzero((pool.context != BLANK) & filled))
            self._trails[event.pool].add(event, CLAIMED, to_runs(np.flatnonzero(pool.marks & CLAIMS_LOST)), UNOBSERVED)

    def _holding(self, event: Event) -> None:
        if carried_kv.claim(event):
            trail, slots = self._trails[event.pool], expand(event.runs)
            unfilled = self.state.pools[event.pool].how[slots] == UNFILLED
            trail.add(event, CLAIMED, to_runs(slots[~unfilled]), event.request)
            trail.add(event, ALLOCATED, to_runs(slots[unfilled]), event.request)

    def _forget(self, event: Event, pool: ShadowPool) -> None:
        for op in (RESTAMPED, CLAIMED):
            self._trails[pool.number].add(event, op, single(0, pool.size), UNOBSERVED)

    def _gap(self, event: Event) -> None:
        if len(event.runs):
            self._trails[event.pool].add(event, RESTAMPED, event.runs, UNOBSERVED)
        for pool in self.state.pools.values():
            if pool.last_gap == event.seq:
                self._forget(event, pool)

    def _alloc(self, event: Event) -> None:
        trail = self._trails[event.pool]
        trail.add(event, ALLOCATED, event.runs, event.request)
        if not event.request:  # the cache's own allocation is no claim, and ends none
            slots = expand(event.runs)
            trail.add(event, CLAIMED, to_runs(slots[self.state.pools[event.pool].others[slots] != 0]), UNOBSERVED)

    def _release(self, event: Event) -> None:
        pool, slots = self.state.pools[event.pool], Slots(event.runs)
        held = slots.take(pool.owner) | slots.take(pool.others)
        freed = to_runs(slots.indices[held == 0]) if np.count_nonzero(held) else event.runs
        self._trails[event.pool].add(event, CLAIMED, freed, NOBODY)

    def _decode(self, event: Event) -> None:
        columns = decode_columns(event)
        self._trails[event.pool].add_each(event, WRITTEN, columns[3, :, None] + _ONE_SLOT, columns[0])

    def _copy(self, event: Event) -> None:
        self._look(event, COPIED, expand(event.runs))
        if size := count(event.runs):
            ends = _place(event.ref, event, event.numbers), _place(event.pool, event, event.runs)
            self._transfers.append((*ends, event.request, size, size, False))

    def _send(self, event: Event) -> None:
        if len(event.runs) and not event.at:
            self.sent[event.info["transfer"]] = _place(event.pool, event, event.runs)

    def _receive(self, event: Event) -> None:
        if not len(event.runs):
            return
        pool, slots = self.state.pools[event.pool], expand(event.runs)
        self._look(event, COPIED, slots[pool.how[slots] != UNFILLED])
        wanted = min(len(slots), event.stop - event.at)
        filled = self.state.results.short_receipts.get(event.seq, wanted)
        ends = self.sent.get(event.info["transfer"], UNKNOWN_ENDPOINT), _place(event.pool, event, event.runs)
        self._transfers.append((*ends, event.request, filled, wanted, False))

    def _transfer_end(self, event: Event) -> None:
        started = self.state.transfers.get((event.source, event.info["transfer"]))
        Checker.feed(self, event)
        if started and event.ref == ABANDONED:
            self._trails[started.pool].add(event, RESTAMPED, started.runs, UNOBSERVED)

    def _fingerprint(self, event: Event) -> None:
        pool = self.state.pools[event.pool]
        slots = pool.slots(event.runs).indices
        before = pool.context[slots]
        Checker.feed(self, event)
        if not len(changed := slots[pool.context[slots] != before]):
            return
        landed = pool.landed[changed] == event.seq
        self._look(event, COPIED, changed[landed])
        self._look(event, RESTAMPED, changed[~landed])
        for transfer, start in self.state.pending_transfers.abandoned.items():
            if start.pool == event.pool and len(late := changed[landed & (pool.copied_for[changed] == start.request)]):
                ends = self.sent.get(transfer, UNKNOWN_ENDPOINT), _place(event.pool, event, to_runs(late))
                self._transfers.append((*ends, start.request, len(late), len(late), True))
