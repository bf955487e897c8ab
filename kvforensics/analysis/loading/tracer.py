"""A checker that also logs each change to a pool's slots, and each transfer between pools."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.loading.slot_change_log import (
    ALLOCATED,
    CONTENT_SET,
    COPIED,
    GARBLED,
    HOLDER_SET,
    NOBODY,
    NOT_OBSERVED,
    WRITTEN,
    SlotChangeLog,
    SlotChangeLogWriter,
)
from kvforensics.check.checker import Checker
from kvforensics.check.ownership import change_kind
from kvforensics.check.pool import CLAIMS_LOST, UNFILLED, ShadowPool
from kvforensics.check.slots import Slots
from kvforensics.events.model import ABANDONED, BLANK, CORRUPT, UNKNOWN, Event, Kind, decode_columns
from kvforensics.events.runs import Array, count, expand, single, to_runs
from kvforensics.store.event_block import EventBlock

_PACK_EVERY = 1 << 13  # events; until it is packed, a change keeps alive the buffer that its event was read from
_ONE_SLOT = np.array([0, 1])
_ENDPOINT = [("pool", np.int32), ("seq", np.int64), ("time", np.float64), ("low", np.int32), ("high", np.int32)]
TRANSFER = np.dtype(
    [
        ("origin", _ENDPOINT),
        ("target", _ENDPOINT),
        ("request", "i4"),
        ("filled", "i4"),
        ("wanted", "i4"),
        ("late", "?"),
    ]
)


# Slots whose content changed at some time after event `since`, as the fingerprint at `seq` and `time` showed.
NOTICED = np.dtype([*_ENDPOINT, ("since", np.int64)])


class TransferEndpoint(NamedTuple):
    """Where and when a transfer left or arrived. `low` and `high` are its first run of slots."""

    pool: int
    seq: int
    time: float
    low: int
    high: int


UNKNOWN_ENDPOINT = TransferEndpoint(0, 0, 0.0, 0, 0)  # the sender is not on record


class Trace(NamedTuple):
    change_logs: dict[int, SlotChangeLog]  # by pool
    transfers: Array
    noticed: Array


class AppliedEvents(NamedTuple):
    """The events of a block that the compiled loop applied, and that `feed` never saw."""

    block: EventBlock
    pool: int
    is_applied: Array
    other_rows: Array  # these three as in `packed_kernels.BlockArrays`
    freed_runs: Array
    freed_counts: Array


def _endpoint(pool: int, event: Event, runs: Array) -> TransferEndpoint:
    return TransferEndpoint(pool, event.seq, event.time, runs.item(0), runs.item(1))


class TracingChecker(Checker):
    """It replays nothing itself: where an event's effect depends on the past, it reads the checker's shadow memory."""

    def __init__(self) -> None:
        super().__init__()
        self.sent: dict[str, TransferEndpoint] = {}  # by transfer
        self._logs: dict[int, SlotChangeLogWriter] = {}
        self._transfers: list[tuple[TransferEndpoint, TransferEndpoint, int, int, int, bool]] = []
        self._noticed: list[tuple[int, int, float, int, int, int]] = []
        # These need the state from before their event, so they call the checker themselves.
        self._around_check: dict[int, Callable[[Event], None]] = {
            Kind.FINGERPRINT: self._fingerprint,
            Kind.TRANSFER_END: self._transfer_end,
        }
        self._after_check: dict[int, Callable[[Event], None]] = {
            Kind.POOL: self._pool,
            Kind.ALLOC: self._alloc,
            Kind.GROW: lambda event: self._logs[event.pool].add_per_run(event, ALLOCATED, event.runs, event.numbers),
            Kind.SHARE: lambda event: self._logs[event.pool].add(event, HOLDER_SET, event.runs, event.request),
            Kind.RELEASE: self._release,
            Kind.WRITE: lambda event: self._logs[event.pool].add(event, WRITTEN, event.runs, event.request),
            Kind.DECODE: self._decode,
            Kind.SCRUB: lambda event: self._logs[event.pool].add(event, CONTENT_SET, event.runs, NOBODY),
            Kind.OVERLAY: lambda event: self._log_content(event, CONTENT_SET, expand(event.runs)),
            Kind.REGAINED: lambda event: self._log_content(event, CONTENT_SET, expand(event.runs)),
            Kind.COPY: self._copy,
            Kind.SEND: self._send,
            Kind.RECEIVE: self._receive,
            Kind.GAP: self._gap,
            Kind.CARRIED: self._carried,
            Kind.HOLDING: self._holding,
        }

    def feed(self, event: Event) -> None:
        if around := self._around_check.get(event.kind):
            around(event)
        else:
            Checker.feed(self, event)
            if after := self._after_check.get(event.kind):
                after(event)
        if not event.seq % _PACK_EVERY:
            for log in self._logs.values():
                log.pack()

    def log_applied(self, applied: AppliedEvents) -> None:
        """Log what `feed` would have, for all of them at once."""
        from kvforensics.analysis.loading.applied_changes import changes_of  # imports Numba

        block, pool, *arrays = applied
        self._logs[pool].merge(changes_of(block, *arrays))

    def trace(self) -> Trace:
        logs = {pool: log.finish() for pool, log in self._logs.items()}
        return Trace(logs, np.array(self._transfers, TRANSFER), np.array(self._noticed, NOTICED))

    def _log_content(self, event: Event, op: int, slots: Array) -> None:
        """Log whose KV the checker now has in these slots."""
        if not len(slots):
            return
        pool = self.state.pools[event.pool]
        contexts = pool.context[slots]
        writers = pool.writer[slots]
        writers[contexts == BLANK] = NOBODY
        writers[contexts == UNKNOWN] = NOT_OBSERVED
        writers[contexts == CORRUPT] = GARBLED
        breaks = np.flatnonzero((slots[1:] != slots[:-1] + 1) | (writers[1:] != writers[:-1]))
        firsts = np.append(0, breaks + 1)
        lasts = np.append(breaks, len(slots) - 1)
        runs = np.column_stack([slots[firsts], slots[lasts] + 1])
        self._logs[event.pool].add_per_run(event, op, runs, writers[firsts])

    def _log_unobserved(self, event: Event, pool: ShadowPool) -> None:
        for op in (CONTENT_SET, HOLDER_SET):
            self._logs[pool.number].add(event, op, single(0, pool.size), NOT_OBSERVED)

    def _pool(self, event: Event) -> None:
        self._logs[event.pool] = SlotChangeLogWriter()
        if event.info.get("warm"):
            self._log_unobserved(event, self.state.pools[event.pool])

    def _carried(self, event: Event) -> None:
        if pool := self.state.pools.get(event.pool):
            filled = pool.write_kind != UNFILLED
            self._log_content(event, CONTENT_SET, np.flatnonzero((pool.context != BLANK) & ~filled))
            self._log_content(event, WRITTEN, np.flatnonzero((pool.context != BLANK) & filled))
            lost = np.flatnonzero(pool.marks & CLAIMS_LOST)
            self._logs[event.pool].add(event, HOLDER_SET, to_runs(lost), NOT_OBSERVED)

    def _holding(self, event: Event) -> None:
        if change_kind(event):
            slots = expand(event.runs)
            unfilled = self.state.pools[event.pool].write_kind[slots] == UNFILLED
            self._logs[event.pool].add(event, HOLDER_SET, to_runs(slots[~unfilled]), event.request)
            self._logs[event.pool].add(event, ALLOCATED, to_runs(slots[unfilled]), event.request)

    def _gap(self, event: Event) -> None:
        if len(event.runs):
            self._logs[event.pool].add(event, CONTENT_SET, event.runs, NOT_OBSERVED)
        for pool in self.state.pools.values():
            if pool.last_gap == event.seq:
                self._log_unobserved(event, pool)

    def _alloc(self, event: Event) -> None:
        log = self._logs[event.pool]
        log.add(event, ALLOCATED, event.runs, event.request)
        if not event.request:  # for the prefix cache: no claim, and it ends none
            slots = expand(event.runs)
            still_claimed = slots[self.state.pools[event.pool].other_claims[slots] != 0]
            log.add(event, HOLDER_SET, to_runs(still_claimed), NOT_OBSERVED)

    def _release(self, event: Event) -> None:
        slots = Slots(event.runs)
        still_held = self.state.pools[event.pool].is_held(slots)
        freed = to_runs(slots.indices[~still_held]) if np.count_nonzero(still_held) else event.runs
        self._logs[event.pool].add(event, HOLDER_SET, freed, NOBODY)

    def _decode(self, event: Event) -> None:
        columns = decode_columns(event)
        self._logs[event.pool].add_per_run(event, WRITTEN, columns[3, :, None] + _ONE_SLOT, columns[0])

    def _copy(self, event: Event) -> None:
        self._log_content(event, COPIED, expand(event.runs))
        if size := count(event.runs):
            origin = _endpoint(event.ref, event, event.numbers)
            target = _endpoint(event.pool, event, event.runs)
            self._transfers.append((origin, target, event.request, size, size, False))

    def _send(self, event: Event) -> None:
        if len(event.runs) and not event.at:
            self.sent[event.info["transfer"]] = _endpoint(event.pool, event, event.runs)

    def _receive(self, event: Event) -> None:
        if not len(event.runs):
            return
        slots = expand(event.runs)
        self._log_content(event, COPIED, slots[self.state.pools[event.pool].write_kind[slots] != UNFILLED])
        wanted = min(len(slots), event.stop - event.at)
        filled = self.state.results.short_receipts.get(event.seq, wanted)
        origin = self.sent.get(event.info["transfer"], UNKNOWN_ENDPOINT)
        target = _endpoint(event.pool, event, event.runs)
        self._transfers.append((origin, target, event.request, filled, wanted, False))

    def _transfer_end(self, event: Event) -> None:
        start = self.state.transfers.get((event.source, event.info["transfer"]))
        Checker.feed(self, event)
        if start and event.ref == ABANDONED:
            self._logs[start.pool].add(event, CONTENT_SET, start.runs, NOT_OBSERVED)

    def _fingerprint(self, event: Event) -> None:
        pool = self.state.pools[event.pool]
        slots = pool.slots(event.runs).indices
        before = pool.context[slots]
        last_seen = pool.fingerprinted[slots]
        last_replaced = pool.replaced[slots]
        Checker.feed(self, event)
        has_changed = pool.context[slots] != before
        changed = slots[has_changed]
        if not len(changed):
            return
        # A copy's first fingerprint only shows what it brought, and one after a gap what was there all along.
        was_seen = has_changed & (last_seen >= last_replaced) & (before != UNKNOWN)
        for since in np.unique(last_seen[was_seen]).tolist():
            for low, high in to_runs(slots[was_seen & (last_seen == since)]).tolist():
                self._noticed.append((event.pool, event.seq, event.time, low, high, since))
        arrived = pool.replaced[changed] == event.seq  # the fingerprint showed a transfer's bytes
        self._log_content(event, COPIED, changed[arrived])
        self._log_content(event, CONTENT_SET, changed[~arrived])
        for transfer, start in self.state.pending_transfers.abandoned.items():
            if start.pool != event.pool:
                continue
            late = changed[arrived & (pool.copied_for[changed] == start.request)]
            if len(late):
                origin = self.sent.get(transfer, UNKNOWN_ENDPOINT)
                target = _endpoint(event.pool, event, to_runs(late))
                self._transfers.append((origin, target, start.request, len(late), len(late), True))
