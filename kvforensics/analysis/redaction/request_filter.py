"""A stream's events with only some of its requests.

The writes of the other requests cannot just be dropped: the slot's earlier KV would seem to have stayed, and make a
finding. So before a kept request uses such a slot, an OVERLAY event marks its content as unknown.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.redaction.dependencies import RequiredEvents
from kvforensics.check.ownership import PREFIX_CACHE, SlotOwnership
from kvforensics.events import carried
from kvforensics.events.model import ABANDONED, NO_FINGERPRINT, UNKNOWN, WITH_SOURCE_POOL, Event, Kind, decode_columns
from kvforensics.events.runs import Array, expand, to_runs
from kvforensics.store.kept_findings import named_requests

# What the copy knows of a slot's content. STALE: a dropped event changed it. OVERLAID: and the copy has said so.
_UNTOUCHED, _KEPT, _STALE, _OVERLAID = range(4)
_NOBODY = 0

_CLAIM_KINDS = frozenset((Kind.ALLOC, Kind.SHARE, Kind.RELEASE))
_FILL_KINDS = frozenset((Kind.WRITE, Kind.SCRUB, Kind.COPY, Kind.OVERLAY, Kind.RECEIVE, Kind.REGAINED))
_CHECKPOINT_KINDS = frozenset((Kind.PAST, Kind.CARRIED, Kind.COLUMN, Kind.HOLDING, Kind.ROW, Kind.PARCEL))
# What a checkpoint's columns say of a slot whose writer is dropped.
_MASKED_COLUMNS = {"context": UNKNOWN, "shelved": UNKNOWN, "fingerprint": NO_FINGERPRINT, "taint": 0}


class _FilteredPool:
    """Each array has an entry for each slot."""

    def __init__(self, size: int, kept_requests: Array) -> None:
        self.ownership = SlotOwnership(size)
        self.content = np.zeros(size, np.uint8)
        self.in_table = np.zeros(size, np.bool_)  # of a kept request, at any time so far
        self.last_dropped = np.zeros(size, np.int32)  # the last dropped request that touched it
        self.overlays_due: list[Array] = []  # before the next read
        self._kept_requests = kept_requests

    def is_kept(self, slots: Array) -> Array:
        """Whether each slot's last claim or release is in the copy. The prefix cache's are tracked only if they are."""
        holders = self.ownership.last_holder[slots]
        kept: Array = self._kept_requests[holders] | (holders == PREFIX_CACHE)
        return kept

    def mark_stale(self, slots: Array) -> None:
        content = self.content[slots]
        self.content[slots] = np.maximum(content, _STALE)
        in_table = self.in_table[slots]
        if np.count_nonzero(in_table):
            due = slots[in_table & (content < _STALE)]
            if len(due):
                self.overlays_due.append(due)


class RequestFilter:
    def __init__(self, stream: CheckedStream, required: RequiredEvents) -> None:
        self.stream = stream
        self.required = required
        self.neighbours: set[int] = set()  # dropped requests that had a slot just before or after a kept one
        self._kept = np.zeros(len(stream.results.requests) + 1, np.bool_)
        self._kept[list(required.requests)] = True
        self._still_running = set(required.requests)
        self._last_required = max(required.events, default=0)
        self._pools = {
            number: _FilteredPool(pool.info["slots"], self._kept) for number, pool in stream.results.pools.items()
        }
        self._open_transfers: dict[tuple[int, str], Event] = {}
        self._dropped_senders: dict[str, int] = {}  # by transfer
        self._columns: list[Event] = []  # of one pool or pending transfer, until all have come
        self._pending_transfer_kept = False
        self._without_request: dict[int, Callable[[Event], Iterator[Event]]] = {
            Kind.DECODE: self._decode,
            Kind.GROW: self._grow,
            Kind.TRANSFER_END: self._transfer_end,
            Kind.FINGERPRINT: self._fingerprint,
            **dict.fromkeys(WITH_SOURCE_POOL, self._cache_copy),
            **dict.fromkeys((Kind.ALLOC, Kind.FREE, Kind.WRITE, Kind.SCRUB, Kind.NAN), self._housekeeping),
            Kind.SKIPPED: lambda event: iter(()),
        }

    def events(self) -> Iterator[Event]:
        for event in self.stream.events():
            if event.kind == Kind.TRANSFER_START:
                self._open_transfers[event.source, event.info["transfer"]] = replace(event, runs=event.runs.copy())
            if self._columns and (event.kind != Kind.COLUMN or event.pool != self._columns[0].pool):
                yield from self._masked_columns()
            if event.kind in (Kind.SENDERS, Kind.EXPOSED):
                continue  # they describe dropped requests
            if event.kind == Kind.FINDING and not named_requests([event]) <= self.required.requests:
                continue
            if event.kind in _CHECKPOINT_KINDS:
                yield from self._checkpoint(event)
            elif event.request in self.required.requests:
                yield from self._keep(event)
            elif event.request:
                self._drop(event)
            elif handler := self._without_request.get(event.kind):
                yield from handler(event)
            else:
                yield event
        self.neighbours.discard(_NOBODY)

    def _checkpoint(self, event: Event) -> Iterator[Event]:
        kept = event.request in self.required.requests
        if event.kind == Kind.PARCEL:
            self._pending_transfer_kept = kept
        if event.kind == Kind.COLUMN:
            if event.pool or self._pending_transfer_kept:
                self._columns.append(event)
        elif event.kind == Kind.ROW:
            if kept or self._kept[carried.run_length_values(event.numbers)].any():
                yield event
        # An event with no request describes the pool. Other events refer to a PAST by its index, so all of those stay.
        elif kept or not event.request or event.kind == Kind.PAST:
            if event.kind == Kind.HOLDING:
                self._pools[event.pool].ownership.feed(event)
            elif event.kind == Kind.CARRIED and kept and event.info["status"] != "open":
                self._still_running.discard(event.request)
            yield event

    def _masked_columns(self) -> Iterator[Event]:
        """The collected columns, without the KV that dropped requests wrote."""
        columns = self._columns
        self._columns = []
        writers = _writers(columns)
        hidden = (writers != _NOBODY) & ~self._kept[writers]
        if pool := self._pools.get(columns[0].pool):
            pool.content[: len(writers)] = np.select([hidden, writers != _NOBODY], [_OVERLAID, _KEPT], _UNTOUCHED)
            pool.last_dropped[: len(writers)] = np.where(hidden, writers, _NOBODY)
        for event in columns:
            name = carried.COLUMNS[event.ref]
            if name in _MASKED_COLUMNS:
                values = carried.column_values(event)
                values[hidden] = _MASKED_COLUMNS[name]
                masked = carried.column_event(name, values)
                event = replace(event, numbers=masked.numbers, digests=masked.digests)
            yield event

    def _keep(self, event: Event) -> Iterator[Event]:
        if event.kind == Kind.END:
            self._still_running.discard(event.request)
        elif event.kind == Kind.READ:
            yield from self._due_overlays(event)
        elif len(event.runs):
            pool = self._pools[event.pool]
            slots = expand(event.runs)
            self._add_neighbours(pool, slots)
            if event.kind in _CLAIM_KINDS:
                pool.ownership.feed(event)
            elif event.kind == Kind.TABLE:
                pool.in_table[slots] = True
                pool.overlays_due.append(slots[pool.content[slots] == _STALE])
            elif event.kind in (Kind.SEND, Kind.RECEIVE):  # a RECEIVE may fill only some of its slots
                self.neighbours.add(self._dropped_senders.get(event.info["transfer"], _NOBODY))
                yield from self._overlay(event, event.pool, slots)
            elif event.kind in WITH_SOURCE_POOL and event.ref:
                origins = _origins(event)
                self._add_neighbours(self._pools[event.ref], origins)
                yield from self._overlay(event, event.ref, origins)
            if event.kind in _FILL_KINDS:
                pool.content[slots] = _KEPT
        yield event

    def _drop(self, event: Event) -> None:
        if event.kind in _FILL_KINDS or event.kind in _CLAIM_KINDS:
            pool = self._pools[event.pool]
            slots = expand(event.runs)
            if event.request:
                self._note_dropped(pool, slots, event.request)
                pool.ownership.feed(event)
            if event.kind in _FILL_KINDS:
                pool.mark_stale(slots)
        elif event.kind == Kind.SEND:
            self._dropped_senders[event.info["transfer"]] = event.request
        if event.kind == Kind.RECEIVE:
            self._open_transfers.pop((event.source, event.info["transfer"]), None)

    def _add_neighbours(self, pool: _FilteredPool, slots: Array) -> None:
        self.neighbours.update(np.unique(pool.last_dropped[slots]).tolist())

    def _note_dropped(self, pool: _FilteredPool, slots: Array, requests: Array | int) -> None:
        pool.last_dropped[slots] = requests
        kept = pool.is_kept(slots)
        if np.count_nonzero(kept):
            self._add_neighbours(pool, slots[kept])

    def _overlay(self, next_event: Event, pool: int, slots: Array) -> Iterator[Event]:
        """An OVERLAY for those of the slots that are stale, if any are."""
        content = self._pools[pool].content
        stale = np.unique(slots[content[slots] == _STALE])
        if len(stale):
            content[stale] = _OVERLAID
            yield Event(Kind.OVERLAY, pool=pool, runs=to_runs(stale), time=next_event.time, source=next_event.source)

    def _due_overlays(self, read: Event) -> Iterator[Event]:
        due = self._pools[read.pool].overlays_due
        if due:
            slots = np.concatenate(due)
            due.clear()
            yield from self._overlay(read, read.pool, slots)

    def _decode(self, event: Event) -> Iterator[Event]:
        pool = self._pools[event.pool]
        columns = decode_columns(event)
        kept = self._kept[columns[0]]
        kept_count = int(np.count_nonzero(kept))
        dropped = columns[:, ~kept] if kept_count else columns
        self._note_dropped(pool, dropped[3], dropped[0])
        pool.mark_stale(dropped[3])
        if kept_count:
            slots = columns[3, kept]
            pool.content[slots] = _KEPT
            pool.in_table[slots] = True
            yield from self._due_overlays(event)
            yield replace(event, stop=kept_count, numbers=columns[:, kept].ravel(), digests=event.digests[kept])

    def _grow(self, event: Event) -> Iterator[Event]:
        pool = self._pools[event.pool]
        kept = self._kept[event.numbers]
        dropped_runs = event.runs[~kept]
        dropped_requests = event.numbers[~kept].repeat(dropped_runs[:, 1] - dropped_runs[:, 0])
        self._note_dropped(pool, expand(dropped_runs), dropped_requests)
        pool.ownership.feed(event)
        if np.count_nonzero(kept):
            self._add_neighbours(pool, expand(event.runs[kept]))
            yield replace(event, runs=event.runs[kept], numbers=event.numbers[kept])

    def _transfer_end(self, event: Event) -> Iterator[Event]:
        start = self._open_transfers.pop((event.source, event.info["transfer"]), None)
        if start and start.request in self.required.requests:
            yield event
        elif start and event.ref == ABANDONED:
            self._pools[start.pool].mark_stale(expand(start.runs))

    def _wanted(self, event: Event, slots: Array) -> Array:
        """On which of its slots an event with no request matters: those of kept requests, or all for a witness."""
        wanted: Array = self._pools[event.pool].is_kept(slots) | (event.seq in self.required.events)
        return wanted

    def _fingerprint(self, event: Event) -> Iterator[Event]:
        if not self._still_running and event.seq > self._last_required:
            return
        slots = expand(event.runs)
        content = self._pools[event.pool].content[slots]
        wanted = (content == _KEPT) | ((content == _UNTOUCHED) & self._wanted(event, slots))
        if np.count_nonzero(wanted):
            yield replace(event, runs=to_runs(slots[wanted]), digests=event.digests[wanted])

    def _cache_copy(self, event: Event) -> Iterator[Event]:
        """Keep the cache's own copy only where it moves a kept request's KV, or overwrites its slots."""
        if not event.ref:
            yield from self._housekeeping(event)
            return
        slots = expand(event.runs)
        origins = _origins(event)
        wanted = self._wanted(event, slots) | (self._pools[event.ref].content[origins] == _KEPT)
        self._pools[event.pool].mark_stale(slots[~wanted])
        if np.count_nonzero(wanted):
            yield from self._keep(replace(event, runs=to_runs(slots[wanted]), numbers=to_runs(origins[wanted]).ravel()))

    def _housekeeping(self, event: Event) -> Iterator[Event]:
        """Cut an event for no request, such as a scrub, down to the slots where it matters."""
        slots = expand(event.runs)
        wanted = self._wanted(event, slots)
        if not np.count_nonzero(wanted):
            self._drop(event)
            return
        self._drop(replace(event, runs=to_runs(slots[~wanted])))
        yield from self._keep(replace(event, runs=to_runs(slots[wanted])))


def _writers(columns: list[Event]) -> Array:
    for event in columns:
        if carried.COLUMNS[event.ref] == "writer":
            return carried.column_values(event)
    return np.zeros(max(event.stop for event in columns), int)


def _origins(copy: Event) -> Array:
    return expand(copy.numbers.reshape(-1, 2))
