"""Turns any step's results into events. Only what changed since the previous step is recorded."""

from typing import Any

import numpy as np

from kvforensics.collector.steps.step import PoolStep, Step
from kvforensics.events.model import DISCARDED, TOKENS_REPEATED, Event, Kind
from kvforensics.events.raw_step import PoolShape, UnknownLayout
from kvforensics.events.runs import Array, to_runs


class StepEncoder:
    """One DECODE event covers all rows that only add a token. Each other row gets TOKENS, TABLE, WRITE and READ."""

    def __init__(self, step: Step, previous: Step | None) -> None:
        self._events: list[Event] = []
        self._step = step
        self._previous = previous
        self._input_ids = step.input_ids
        self._positions = step.positions
        self._query_starts = step.query_start_loc[:-1]
        self._query_stops = step.query_start_loc[1:]
        self._query_lens = self._query_stops - self._query_starts
        step.has_tokens = self._query_lens > 0

        # By batch row: whether the request ran in the previous step, so that its block table is already recorded.
        if previous is None:
            self._continues = np.zeros(len(step.requests), np.bool_)
        else:
            ran = np.ones(len(previous.requests), np.bool_) if previous.has_tokens is None else previous.has_tokens
            rows = step.previous_rows
            self._continues = ran if rows is None else ran[rows] & (rows >= 0)

    def events(self) -> list[Event]:
        is_decode = self._plain_decodes()
        num_decodes = np.count_nonzero(is_decode)
        decode_rows: Array | slice = slice(None)  # usually all, and a slice copies nothing
        other_rows = []
        if num_decodes < len(is_decode):
            decode_rows = np.flatnonzero(is_decode)
            other_rows = np.flatnonzero(~is_decode & (self._query_lens > 0)).tolist()

        for row in other_rows:
            self._emit_tokens(row)
        for index in range(len(self._step.pools)):
            for row in other_rows:
                self._emit_table(row, index)
        for index, attention in enumerate(self._step.pools):
            # A step's writes precede its reads, except in a ring buffer, where they overwrite what it has just read.
            emit_first = self._emit_writes
            emit_last = self._emit_reads
            if attention.pool.window:
                emit_first, emit_last = emit_last, emit_first
            emit_first(attention, other_rows)
            if num_decodes:
                self._emit_decode(attention, decode_rows, TOKENS_REPEATED if index else 0)
            emit_last(attention, other_rows)
        return self._events

    def _plain_decodes(self) -> Array:
        """By batch row: whether the request only appends one token to an otherwise unchanged block table."""
        step = self._step
        plain: Array = self._continues & (self._query_lens == 1)
        if step.discarded or step.warm_ups:
            plain &= ~np.isin(step.requests, [*step.discarded, *step.warm_ups])
        num_candidates = np.count_nonzero(plain)
        if self._previous is None or not num_candidates:
            return plain
        tokens: Array | slice = slice(len(plain))  # where each candidate's token is; any token will do for other rows
        if num_candidates < len(plain) or self._query_starts[0]:
            tokens = np.where(plain, self._query_starts, 0)
        positions = self._positions[tokens]
        previous_rows = slice(None) if step.previous_rows is None else step.previous_rows
        for now, before in zip(step.pools, self._previous.pools, strict=True):
            irregular = (before.stops[previous_rows] != positions) | (now.stops - positions != 1)
            irregular |= now.written_slots[tokens] == now.pool.trash
            irregular |= now.last_entries + positions % now.tokens_per_entry != now.slot_mapping[tokens]
            for row in now.edits:
                irregular[row] = irregular[row] or len(now.edited_positions(row, now.firsts[row], positions[row]))
            if now.pool.window or np.count_nonzero(now.firsts) or np.count_nonzero(before.firsts):
                irregular |= (now.firsts > positions) | (now.firsts < before.firsts[previous_rows])
            plain &= ~irregular if now.reads_cache else False
        return plain

    def _emit_event(self, kind: Kind, row: int | None = None, pool: PoolShape | None = None, **fields: Any) -> None:
        request = 0 if row is None else int(self._step.requests[row])
        pool_number = pool.number if pool else 0
        self._events.append(Event(kind, request, pool_number, step=self._step.number, time=self._step.time, **fields))

    def _query(self, row: int) -> slice:
        """The row's part of the step's tokens."""
        return slice(int(self._query_starts[row]), int(self._query_stops[row]))

    def _previous_range(self, row: int, pool_index: int) -> tuple[int, int] | None:
        """The positions `[first, stop)` that the request read in the previous step, if it ran in that."""
        if self._previous is None or not self._continues[row]:
            return None
        before = self._previous.pools[pool_index]
        previous_row = row if self._step.previous_rows is None else self._step.previous_rows[row]
        return int(before.firsts[previous_row]), int(before.stops[previous_row])

    def _emit_tokens(self, row: int) -> None:
        query = self._query(row)
        positions = self._positions[query]
        if np.count_nonzero(np.diff(positions) != 1):
            raise UnknownLayout
        self._emit_event(Kind.TOKENS, row, at=int(positions[0]), numbers=self._input_ids[query])

    def _emit_table(self, row: int, pool_index: int) -> None:
        """Record the block-table entries that are new or have changed."""
        attention = self._step.pools[pool_index]
        first = int(attention.firsts[row])
        stop = int(attention.stops[row])
        recorded_stop = first
        if previous_range := self._previous_range(row, pool_index):
            previous_first, previous_stop = previous_range
            if previous_first <= first:
                recorded_stop = max(first, min(stop, previous_stop))
        positions = np.arange(recorded_stop, stop)
        if recorded_stop > first and row in attention.edits:
            positions = np.append(attention.edited_positions(row, first, recorded_stop), positions)
        self._emit_slots(Kind.TABLE, row, attention.pool, positions, attention.slots(row, positions))

    def _emit_slots(self, kind: Kind, row: int, pool: PoolShape, positions: Array, slots: Array) -> None:
        """Emit a TABLE or WRITE for each run of consecutive positions."""
        if kind == Kind.WRITE or pool.window:  # a chunk longer than the window sends its first tokens to the trash
            kept = slots != pool.trash
            positions = positions[kept]
            slots = slots[kept]
        table_row = self._step.table_rows[row] + 1 if kind == Kind.TABLE and self._step.table_rows else 0
        done = 0
        for start, stop in to_runs(positions).tolist():
            self._emit_event(kind, row, pool, at=start, ref=table_row, runs=to_runs(slots[done : done + stop - start]))
            done += stop - start

    def _emit_writes(self, attention: PoolStep, rows: list[int]) -> None:
        pool = attention.pool
        for row in rows:
            query = self._query(row)
            self._emit_slots(Kind.WRITE, row, pool, self._positions[query], attention.written_slots[query])
        padding = attention.written_slots[int(self._query_stops[-1]) :]
        if len(padding):
            stray_writes = padding[padding != pool.trash]
            if len(stray_writes):
                self._emit_event(Kind.WRITE, pool=pool, runs=to_runs(stray_writes))

    def _emit_reads(self, attention: PoolStep, rows: list[int]) -> None:
        if not attention.reads_cache:
            return
        for row in rows:
            request = self._step.requests[row]
            first = int(attention.firsts[row])
            # With a ring buffer, the kernel gets this step's own KV directly, and not from the pool.
            stop = int(self._positions[self._query_starts[row]] if attention.pool.window else attention.stops[row])
            if first < stop and request not in self._step.warm_ups:
                discarded = DISCARDED if request in self._step.discarded else 0
                self._emit_event(Kind.READ, row, attention.pool, at=first, stop=stop, ref=discarded)

    def _emit_decode(self, attention: PoolStep, rows: Array | slice, tokens_repeated: int) -> None:
        tokens = self._query_starts[rows]
        columns = [
            self._step.requests[rows],
            self._positions[tokens],
            attention.firsts[rows],
            attention.written_slots[tokens],
            self._input_ids[tokens],
        ]
        numbers = np.concatenate(columns, dtype=np.int64)
        self._emit_event(Kind.DECODE, pool=attention.pool, stop=len(tokens), ref=tokens_repeated, numbers=numbers)
