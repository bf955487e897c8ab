"""Gives whole blocks of a stream to the checker's compiled loop, and yields the events that it leaves to `feed`."""

from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from kvforensics.analysis.loading.tracer import AppliedEvents
from kvforensics.check import packed_kernels
from kvforensics.check.packed_kernels import PARTLY_APPLIED, PAUSED, REFUSED, BlockArrays, PoolArrays, RequestArrays
from kvforensics.check.packed_requests import POOL_PROGRESS, PROGRESS, PackedState
from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.results import RequestResult
from kvforensics.events.model import Event, Kind, Record, decode_columns
from kvforensics.events.runs import Array, expand
from kvforensics.store.errors import DamagedFile
from kvforensics.store.event_block import EventBlock
from kvforensics.store.layout import SCALARS
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun
from kvforensics.store.validation import parse_info

# Leaving the loop for one event costs as much as feeding several, so it pays only where few are left.
_MAX_SHARE_OF_OTHER_KINDS = 1 / 16
_MAX_SHARE_LEFT = 1 / 4
_MAX_BLOCKS_SKIPPED = 64
_RING_PARTS = 16  # two are cleared at a time, and the loop pauses when it has used one
_SCRATCH_ENTRIES = 1 << 18
_MAX_FREED_RUNS = 1 << 22
_MAY_CHANGE_ROWS = frozenset((Kind.TABLE, Kind.ROW, Kind.POOL))
_IS_COMPILED_KIND = np.isin(np.arange(256), packed_kernels.KINDS)


class BlockCheck:
    def __init__(
        self, state: PackedState, on_pause: Callable[[int], None], on_applied: Callable[[AppliedEvents], None] | None
    ) -> None:
        """`on_pause` gets the number of the last event applied, at short intervals."""
        self._state = state
        self._on_pause = on_pause
        self._on_applied = on_applied
        self._progress: Array = np.zeros(1, PROGRESS)
        self._scratch = np.empty(_SCRATCH_ENTRIES, np.int64)
        self._scratch_digests = np.empty(_SCRATCH_ENTRIES, np.uint64)
        self._copied = tuple(SlotProvenance.zeros(_SCRATCH_ENTRIES))
        self._freed_runs = np.empty((_MAX_FREED_RUNS, 2), np.int64)
        self._label_numbers: dict[Hashable, int] = {}
        self._labelled = 0  # the last request whose record has its labels
        self._blocks_to_skip = 0
        self._next_skip = 1

    def events_left(self, stream: Segment | SegmentRun) -> Generator[Event, None, None]:
        """Each must be fed to the checker before the next is taken."""
        with closing(stream.blocks()) as blocks:
            for block in blocks:
                try:
                    if pools := self._pools_of(block):
                        yield from self._check(block, pools)
                    else:
                        self._state.row_occupants.clear()
                        yield from block.events()
                except ValueError as error:  # from an event's description
                    raise DamagedFile(stream.locate(block.before + 1)[0].path, str(error)) from None

    def _pools_of(self, block: EventBlock) -> list[int]:
        """The one or two pools that it mostly concerns, or none if the block is not for the compiled loop."""
        if self._blocks_to_skip:
            self._blocks_to_skip -= 1
            return []
        rows = block.rows
        numbers, counts = np.unique(rows["pool"][rows["pool"] != 0], return_counts=True)
        # A trace follows the loop in one pool only.
        pools: list[int] = numbers[np.argsort(-counts, kind="stable")][: 1 if self._on_applied else 2].tolist()
        is_other = ~_IS_COMPILED_KIND[rows["kind"]] | ~np.isin(rows["pool"], [0, *pools])
        arrivals = rows["request"][rows["kind"] == Kind.REQUEST]
        in_order = np.array_equal(arrivals, len(self._state.results.requests) + 1 + np.arange(len(arrivals)))
        return pools if in_order and is_other.mean() <= _MAX_SHARE_OF_OTHER_KINDS else []

    def _check(self, block: EventBlock, pool_numbers: list[int]) -> Iterator[Event]:
        run = _BlockRun(self._state, block, self._freed_runs, lists_freed=self._on_applied is not None)
        self._prepare_records(run.arrivals)
        self._progress["freed_runs"] = 0
        applied = np.zeros(len(block.rows), np.bool_)
        left = 0
        index = 0
        while index < len(block.rows):
            pools = [pool for pool in map(self._state.pools.get, pool_numbers) if pool and _is_plain(pool)]
            outcome = REFUSED
            if pools:
                start = index
                index, outcome = self._apply(run, [pool for pool in pools if pool.source == pools[0].source], start)
                applied[start:index] = True
                self._on_pause(block.before + max(index, 1))
            if outcome == PARTLY_APPLIED:
                yield run.rest_of_step(index - 1)
            elif outcome == REFUSED:
                event = _event(block, index)
                if event.kind in _MAY_CHANGE_ROWS:
                    self._state.row_occupants.clear()
                yield event
                index += 1
            left += outcome != PAUSED
        if self._on_applied and applied.any():
            arrays = run.arrays
            self._on_applied(
                AppliedEvents(
                    block, pool_numbers[0], applied, arrays.other_rows, arrays.freed_runs, arrays.freed_counts
                )
            )
        is_worthwhile = left <= _MAX_SHARE_LEFT * len(block.rows)
        self._blocks_to_skip = 0 if is_worthwhile else self._next_skip - 1
        self._next_skip = 1 if is_worthwhile else min(2 * self._next_skip, _MAX_BLOCKS_SKIPPED)

    def _prepare_records(self, arrivals: list[Event]) -> None:
        state = self._state
        declared = len(state.results.requests)
        last = declared + len(arrivals)
        state.make_room_for(last)
        infos: list[Record] = [
            state.results.requests[number].info for number in range(self._labelled + 1, declared + 1)
        ]
        infos += [event.info for event in arrivals]
        numbers = self._label_numbers
        labels = [numbers.setdefault((info.get("tenant"), info.get("salt")), len(numbers) + 1) for info in infos]
        state.records["labels"][self._labelled + 1 : last + 1] = labels
        state.records["can_be_packed"][declared + 1 : last + 1] = [
            not event.info.get("after_gap") for event in arrivals
        ]
        self._labelled = last

    def _apply(self, run: "_BlockRun", pools: list[ShadowPool], start: int) -> tuple[int, int]:
        """Run the compiled loop from this event on, and bring all that it does not keep itself up to date."""
        state = self._state
        state.make_room_for(self._labelled)
        ring_used, _, freed_runs, *_ = self._progress.item()
        part = len(state.ring) // _RING_PARTS
        ring_limit = ring_used + 2 * part
        state.unpack_before(ring_limit - len(state.ring))
        self._progress[0] = (ring_used, ring_limit, freed_runs, *[0] * 5)
        first = pools[0]
        last = pools[-1]
        pool_arrays = _pool_arrays(state, first, last), _pool_arrays(state, last, first)
        changed = np.empty(self._labelled + 1, np.int64)
        requests = RequestArrays(
            records=state.records,
            lengths=state.lengths,
            last_bad_step=state.last_bad_step,
            has_deferred=state.has_deferred,
            ring=state.ring,
            ring_digests=state.ring.view(np.uint64),
            changed=changed,
            scratch=self._scratch,
            scratch_digests=self._scratch_digests,
        )
        stop, outcome = packed_kernels.apply_events(
            requests, pool_arrays, self._progress, run.arrays, self._copied, start, ring_used + part
        )
        if stop > start:
            progress = dict(zip(PROGRESS.names or (), self._progress.item(), strict=True))
            # With one pool, the loop uses the second entry for all that concerns slots.
            for pool, arrays in zip(pools, pool_arrays[-len(pools) :], strict=True):
                pool.result.low, pool.result.high, recent_writes, fingerprints = arrays.progress.item()
                pool.result.fingerprints += fingerprints
                pool.recent_writes.advance(recent_writes - pool.recent_writes.start_for(0))
                run.note_writes(pool, start, stop)
            results = state.results
            results.last_time = max(results.last_time, progress["last_time"])
            if progress["source_time"] > results.source_times.get(first.source, 0.0):
                results.source_times[first.source] = progress["source_time"]
            run.declare_arrivals(start, stop)
            state.update_results(changed[: progress["changed"]])
            run.note_ends_and_rows(start, stop)
        return stop, outcome


def _event(block: EventBlock, index: int) -> Event:
    """For one event, this is many times faster than `block.events`."""
    *scalars, source = block.rows[index].item()[: len(SCALARS)]
    starts, stops = block.bounds[index : index + 2].tolist()
    runs, numbers, digests, blob, text = (heap[a:b] for heap, a, b in zip(block.heaps, starts, stops, strict=True))
    info = parse_info(scalars[0], text.tobytes()) if len(text) else {}
    fields: Any = (
        *scalars,
        runs.reshape(-1, 2),
        numbers,
        digests,
        blob.tobytes(),
        info,
        source,
        block.before + index + 1,
    )
    return Event(*fields)


def _is_plain(pool: ShadowPool) -> bool:
    return pool.result.has_claims and not (pool.ring or pool.recurrent or pool.has_nan)


def _pool_arrays(state: PackedState, pool: ShadowPool, other: ShadowPool) -> PoolArrays:
    is_linked = (pool.number, other.number) in state.copy_links
    return PoolArrays(
        number=pool.number,
        source=pool.source,
        size=pool.size,
        columns=pool.columns,
        has_taint=pool.has_taint,
        has_fingerprints=pool.has_fingerprints,
        has_watchers=pool.has_watchers,
        has_open_transfers=bool(state.transfers),
        takes_copies=is_linked and not pool.has_routes and (pool.has_fingerprints or not other.has_fingerprints),
        holdings=state.holdings_in(pool.number),
        progress=np.array([(pool.result.low, pool.result.high, pool.recent_writes.start_for(0), 0)], POOL_PROGRESS),
        occupants=state.occupants_in(pool),
        watcher=pool.watcher,
        scratch=pool.scratch,
        claim_counts=pool.claim_counts,
        checked_from=pool.checked_from,
        checked_to=pool.checked_to,
        recent_writes=pool.recent_writes.arrays,
    )


class _BlockRun:
    """One block, and what is left to do in Python for a stretch of it that the loop has applied."""

    def __init__(self, state: PackedState, block: EventBlock, freed_runs: Array, lists_freed: bool) -> None:
        self._state = state
        self._block = block
        runs, numbers, digests, _, _ = block.heaps
        self.arrays = BlockArrays(
            rows=block.rows,
            bounds=np.ascontiguousarray(block.bounds),
            runs=runs.reshape(-1, 2),
            numbers=numbers,
            digests=digests,
            before=block.before,
            lists_freed=lists_freed,
            freed_runs=freed_runs,
            freed_counts=np.zeros(len(block.rows), np.int64),
            takes_row=np.zeros(len(block.rows), np.bool_),
            other_rows=np.zeros(len(digests), np.bool_),
        )
        kinds = block.rows["kind"]
        is_arrival = kinds == Kind.REQUEST
        is_end = kinds == Kind.END
        is_write = (kinds == Kind.WRITE) | (kinds == Kind.DECODE)
        self.arrivals = list(block.events(is_arrival))
        self._ends = list(block.events(is_end))
        self._writes = np.flatnonzero(is_write)
        # How many of each come before an event.
        self._arrivals_before, self._ends_before, self._writes_before = (
            np.append(0, mask.cumsum()) for mask in (is_arrival, is_end, is_write)
        )
        # The loop has no use for other descriptions, but they must be valid.
        is_described = np.diff(block.bounds[:, -1]) > 0
        if (is_other := is_described & ~is_arrival & ~is_end).any():
            list(block.events(is_other))

    def declare_arrivals(self, start: int, stop: int) -> None:
        state = self._state
        first = state.highest_request + 1
        for event in self.arrivals[self._arrivals_before[start] : self._arrivals_before[stop]]:
            in_gap = event.source in state.partly_observed
            state.results.requests[event.request] = RequestResult(
                event.info, event.source, event.time, event.stop, first_event=event.seq, in_gap=in_gap
            )
            state.highest_request = event.request
        numbers = range(first, state.highest_request + 1)
        if numbers:
            state.receivers[numbers.start : numbers.stop] = numbers
            state.packed.update(numbers)

    def note_ends_and_rows(self, start: int, stop: int) -> None:
        """In order, as an END can have a request forgotten, and it then leaves its row."""
        rows = self._block.rows
        for index in (start + np.flatnonzero(self.arrays.takes_row[start:stop])).tolist():
            self._retire_ended(start, index)
            _, request, pool, _, _, _, ref, *_ = rows[index].item()
            self._state.occupy_row(self._state.pools[pool], ref - 1, request)
            start = index
        self._retire_ended(start, stop)

    def _retire_ended(self, start: int, stop: int) -> None:
        state = self._state
        for event in self._ends[self._ends_before[start] : self._ends_before[stop]]:
            result = state.results.requests[event.request]
            result.status = event.info["status"]
            result.ended = event.time
            state.retire(event.request)

    def note_writes(self, pool: ShadowPool, start: int, stop: int) -> None:
        """Only the latest step's can still be tainted."""
        writes = self._writes[self._writes_before[start] : self._writes_before[stop]]
        writes = writes[self._block.rows["pool"][writes] == pool.number]
        if not len(writes):
            return
        steps = self._block.rows["step"][writes]
        step = steps.item(-1)
        [earlier] = (steps != step).nonzero()
        if len(earlier) or not step:
            pool.note_write(0, writes[:0])
        for index in writes[earlier[-1] + 1 if len(earlier) else 0 :].tolist() if step else ():
            event = _event(self._block, index)
            pool.note_write(step, expand(event.runs) if event.kind == Kind.WRITE else decode_columns(event)[3])

    def rest_of_step(self, index: int) -> Event:
        """A decode step with only the rows that the loop left."""
        event = _event(self._block, index)
        is_left = self.arrays.other_rows[self._block.bounds[index, 2] :][: event.stop]
        event.numbers = decode_columns(event).compress(is_left, axis=1).ravel()
        event.digests = event.digests[is_left]
        event.stop = len(event.digests)
        return event
