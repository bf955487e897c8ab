"""The host's part of recording a step: from its landed inputs to events. Only what changed is recorded."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvforensics.events.model import DISCARDED, TOKENS_REPEATED, Event, Kind
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.attention_metadata import HostTables
from kvforensics.probe.cache.pool import KVPool, UnknownLayout
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.transport.source import EventSource


@dataclass
class Landed:
    """One pool's part of a step, on the host."""

    tables: HostTables
    write_indices: Array  # as the kernel got them
    writes: Array
    read: bool
    fingerprints: list[Array]


@dataclass
class Step:
    number: int
    time: float
    requests: Array
    rows: Array | None  # each request's row in the step before, or -1; None if the batch is the same
    prompt: Callable[[int], Sequence[int]]
    table_rows: Sequence[int]
    discarded: Collection[int] = ()
    warm_ups: Collection[int] = ()
    ran: Array | None = None  # which rows had a token; None if all had
    pools: Sequence[Landed] = ()


def _chosen(rows: Array) -> Array | slice:
    """An index for the rows that are set. Mostly all are, and a slice copies nothing."""
    return slice(None) if np.count_nonzero(rows) == len(rows) else np.flatnonzero(rows)


def _distinct(slots: Array, unwanted: Array) -> Array:
    """As `np.setdiff1d`, which is far slower on what is mostly in order."""
    slots = np.sort(slots, kind="stable")
    kept = np.ones(len(slots) + 1, np.bool_)
    kept[1:-1] = slots[1:] != slots[:-1]
    places = slots.searchsorted(unwanted)
    kept[places[np.append(slots, -1)[places] == unwanted]] = False
    distinct: Array = slots[kept[:-1]]
    return distinct


class StepEncoder:
    def __init__(
        self, source: EventSource, step: Step, previous: Step | None, tokens: Array, positions: Array, bounds: Array
    ) -> None:
        self._source, self._step, self._previous = source, step, previous
        self._tokens, self._positions = tokens, positions
        self._starts, self._stops = bounds[:-1], bounds[1:]
        self._lengths = self._stops - self._starts
        step.ran = self._lengths > 0
        self._old_rows: Array | slice = slice(None) if step.rows is None else step.rows
        if previous is None:
            self._continues = np.zeros(len(step.requests), np.bool_)
        else:
            ran = np.ones(len(previous.requests), np.bool_) if previous.ran is None else previous.ran
            self._continues = ran if step.rows is None else ran[step.rows] & (step.rows >= 0)

    def _event(self, kind: Kind, row: int | None = None, pool: KVPool | None = None, **fields: Any) -> None:
        request = 0 if row is None else int(self._step.requests[row])
        number = pool.number if pool else 0
        self._source.emit(Event(kind, request, number, step=self._step.number, time=self._step.time, **fields))

    def _decoding(self) -> Array:
        """The rows that only add one token to an unchanged table."""
        plain: Array = self._continues & (self._lengths == 1)
        if special := [*self._step.discarded, *self._step.warm_ups]:
            plain &= ~np.isin(self._step.requests, special)
        if self._previous is None or not (candidates := np.count_nonzero(plain)):
            return plain
        starts = slice(len(plain)) if candidates == len(plain) and not self._starts[0] else self._starts * plain
        at = self._positions[starts]
        for now, before in zip(self._step.pools, self._previous.pools, strict=True):
            tables, old, written = now.tables, before.tables, now.writes[starts]
            wrong = (old.stops[self._old_rows] != at) | (tables.stops - at != 1) | (written == tables.pool.trash)
            wrong |= tables.newest + at % tables.unit != now.write_indices[starts]
            for row in tables.edits:
                wrong[row] = wrong[row] or len(tables.edited(row, tables.firsts[row], at[row]))
            if tables.pool.window or np.count_nonzero(tables.firsts) or np.count_nonzero(old.firsts):
                wrong |= (tables.firsts > at) | (tables.firsts < old.firsts[self._old_rows])
            plain &= ~wrong if now.read else False
        return plain

    def emit(self, witness: Fingerprinter, tokens_sent: dict[int, int]) -> None:
        plain = self._decoding()
        decoding = _chosen(plain)
        others = [] if isinstance(decoding, slice) else np.flatnonzero(~plain & (self._lengths > 0)).tolist()
        for row in others:
            self._emit_tokens(row, tokens_sent)
        for landed_index, landed in enumerate(self._step.pools):
            first_reads = [self._emit_table(row, landed_index) for row in others]
            if first_reads:
                # Before the reads, so that they are judged by what the bytes were.
                witness.recheck(landed.tables.pool, _distinct(np.concatenate(first_reads), landed.writes))
        for index, landed in enumerate(self._step.pools):
            before, after = self._emit_writes, self._emit_reads
            if landed.tables.pool.window:
                before, after = after, before
            before(landed, others)
            if isinstance(decoding, slice) or len(decoding):
                self._emit_decode(landed, decoding, TOKENS_REPEATED if index else 0)
            after(landed, others)
        for landed in self._step.pools:
            witness.finish_writes(landed.tables.pool, self._step.number, landed.writes, landed.fingerprints)

    def _span(self, row: int) -> tuple[slice, int]:
        """The row's part of the step's tokens, and the position of the first."""
        span = slice(int(self._starts[row]), int(self._stops[row]))
        return span, int(self._positions[span.start])

    def _emit_tokens(self, row: int, tokens_sent: dict[int, int]) -> None:
        (span, at), request = self._span(row), int(self._step.requests[row])
        if np.count_nonzero(np.diff(self._positions[span]) != 1):
            raise UnknownLayout
        sent = tokens_sent.get(request, 0)
        if self._continues[row] and self._previous is not None:
            sent = int(self._previous.pools[0].tables.stops[self._old_row(row)])
        if sent < at and len(unseen := self._step.prompt(row)[sent:at]):
            self._event(Kind.TOKENS, row, at=sent, numbers=np.array(unseen, np.int64))
        self._event(Kind.TOKENS, row, at=at, numbers=self._tokens[span].astype(np.int64))
        tokens_sent[request] = at + span.stop - span.start

    def _old_row(self, row: int) -> int:
        return row if self._step.rows is None else int(self._step.rows[row])

    def _emit_table(self, row: int, index: int) -> Array:
        """Record the entries that are new or have changed, and return their slots."""
        landed = self._step.pools[index]
        tables, first, stop = landed.tables, int(landed.tables.firsts[row]), int(landed.tables.stops[row])
        old = self._previous.pools[index].tables if self._previous is not None and self._continues[row] else None
        known = first
        if old is not None and old.firsts[self._old_row(row)] <= first:
            known = max(first, min(stop, int(old.stops[self._old_row(row)])))
        positions = np.arange(known, stop)
        if known > first and row in tables.edits:
            positions = np.append(tables.edited(row, first, known), positions)
        return self._emit_pieces(Kind.TABLE, row, tables.pool, positions, tables.slots(row, positions))

    def _emit_pieces(self, kind: Kind, row: int, pool: KVPool, positions: Array, slots: Array) -> Array:
        """One event for each stretch of positions. What a chunk longer than the window trashes is left out."""
        if kind == Kind.WRITE or pool.window:
            positions, slots = positions[slots != pool.trash], slots[slots != pool.trash]
        done, table_row = 0, self._step.table_rows[row] + 1 if kind == Kind.TABLE and self._step.table_rows else 0
        for start, stop in to_runs(positions).tolist():
            self._event(kind, row, pool, at=start, ref=table_row, runs=to_runs(slots[done : done + stop - start]))
            done += stop - start
        return slots

    def _emit_writes(self, landed: Landed, rows: list[int]) -> None:
        pool = landed.tables.pool
        for row in rows:
            span, _ = self._span(row)
            self._emit_pieces(Kind.WRITE, row, pool, self._positions[span], landed.writes[span])
        padding = landed.writes[int(self._stops[-1]) :]
        if len(padding) and len(padding := padding[padding != pool.trash]):
            self._event(Kind.WRITE, pool=pool, runs=to_runs(padding))

    def _emit_reads(self, landed: Landed, rows: list[int]) -> None:
        tables = landed.tables
        for row in rows if landed.read else ():
            first, stop = int(tables.firsts[row]), self._span(row)[1] if tables.pool.window else int(tables.stops[row])
            if first < stop and (request := self._step.requests[row]) not in self._step.warm_ups:
                discarded = DISCARDED if request in self._step.discarded else 0
                self._event(Kind.READ, row, tables.pool, at=first, stop=stop, ref=discarded)

    def _emit_decode(self, landed: Landed, rows: Array | slice, repeated: int) -> None:
        starts = self._starts[rows]
        columns = self._step.requests[rows], self._positions[starts], landed.tables.firsts[rows], landed.writes[starts]
        numbers = np.concatenate([*columns, self._tokens[starts]], dtype=np.int64)
        self._event(Kind.DECODE, pool=landed.tables.pool, stop=len(starts), ref=repeated, numbers=numbers)
