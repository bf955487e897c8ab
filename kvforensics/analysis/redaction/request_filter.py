"""A part's events with only some of its requests.

What the others wrote cannot just be dropped: the slot's earlier KV would seem to have stayed, and make a finding. So
before a kept request meets such a slot, an OVERLAY makes its stamp unknown.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kvforensics.analysis.loading import carried_kv
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.redaction import masking
from kvforensics.analysis.redaction.dependencies import RequiredEvents
from kvforensics.events import carried
from kvforensics.events.model import ABANDONED, WITH_SOURCE_POOL, Event, Kind, decode_columns
from kvforensics.events.runs import Array, expand, to_runs
from kvforensics.store.kept_findings import named_requests

# What the copy knows of a slot's content. LOST: an event that was left out changed it. TOLD: and the copy says so.
_UNTOUCHED, _KEPT, _LOST, _TOLD = range(4)
_NOBODY = 0

_CLAIMS = frozenset((Kind.ALLOC, Kind.SHARE, Kind.RELEASE))
_FILLS = frozenset((Kind.WRITE, Kind.SCRUB, Kind.COPY, Kind.OVERLAY, Kind.RECEIVE))
_CARRYING = frozenset((Kind.PAST, Kind.CARRIED, Kind.COLUMN, Kind.HOLDING, Kind.ROW, Kind.PARCEL))


class _Trail:
    """By slot of one pool."""

    def __init__(self, size: int) -> None:
        self.content = np.zeros(size, np.uint8)
        self.ours = np.zeros(size, np.bool_)  # the last claim or release was a kept request's
        self.in_table = np.zeros(size, np.bool_)  # of a kept request, at any time so far
        self.stranger = np.zeros(size, np.int32)  # the last request left out that touched it
        self.to_tell: list[Array] = []  # before the next read

    def lose(self, slots: Array) -> None:
        content = self.content[slots]
        self.content[slots] = np.maximum(content, _LOST)
        if np.count_nonzero(in_table := self.in_table[slots]) and len(due := slots[in_table & (content < _LOST)]):
            self.to_tell.append(due)


class RequestFilter:
    def __init__(self, part: CheckedStream, need: RequiredEvents) -> None:
        self.part, self.need = part, need
        self.neighbours: set[int] = set()  # requests left out that had a slot just before or after a kept one
        self._kept = np.zeros(len(part.results.requests) + 1, np.bool_)
        self._kept[list(need.requests)] = True
        self._unended, self._last_needed = set(need.requests), max(need.events, default=0)
        self._trails = {number: _Trail(pool.info["slots"]) for number, pool in part.results.pools.items()}
        self._transfers: dict[tuple[int, str], Event] = {}
        self._senders: dict[str, int] = {}  # left out, by transfer
        self._columns: list[Event] = []  # of one pool or parcel, until all have come
        self._parcel_kept = False
        self._for_no_request: dict[int, Callable[[Event], Iterator[Event]]] = {
            Kind.DECODE: self._decode,
            Kind.GROW: self._grow,
            Kind.TRANSFER_END: self._transfer_end,
            Kind.FINGERPRINT: self._fingerprint,
            **dict.fromkeys(WITH_SOURCE_POOL, self._cache_copy),
            **dict.fromkeys((Kind.ALLOC, Kind.FREE, Kind.WRITE, Kind.SCRUB, Kind.NAN), self._upkeep),
            Kind.SKIPPED: lambda event: iter(()),
        }

    def events(self) -> Iterator[Event]:
        for event in self.part.events():
            if event.kind == Kind.TRANSFER_START:
                self._transfers[event.source, event.info["transfer"]] = replace(event, runs=event.runs.copy())
            if self._columns and (event.kind != Kind.COLUMN or event.pool != self._columns[0].pool):
                yield from self._stamps()
            if event.kind in (Kind.SENDERS, Kind.EXPOSED):
                continue  # of requests that are left out
            if event.kind == Kind.FINDING and not named_requests([event]) <= self.need.requests:
                continue
            if event.kind in _CARRYING:
                yield from self._carried(event)
            elif event.request in self.need.requests:
                yield from self._keep(event)
            elif event.request:
                self._leave_out(event)
            elif handle := self._for_no_request.get(event.kind):
                yield from handle(event)
            else:
                yield event
        self.neighbours.discard(_NOBODY)

    def _carried(self, event: Event) -> Iterator[Event]:
        kind, kept = event.kind, event.request in self.need.requests
        if kind == Kind.PARCEL:
            self._parcel_kept = kept
        if kind == Kind.COLUMN:
            self._columns += [event] * bool(event.pool or self._parcel_kept)
        elif kind == Kind.ROW:
            if kept or self._kept[carried.run_length_values(event.numbers)].any():
                yield event
        # What has no request is the pool's, and others point to a PAST by its place.
        elif kept or not event.request or kind == Kind.PAST:
            if carried_kv.claim(event):
                self._trails[event.pool].ours[expand(event.runs)] = True
            elif kind == Kind.CARRIED and kept and event.info["status"] != "open":
                self._unended.discard(event.request)
            yield event

    def _stamps(self) -> Iterator[Event]:
        columns, self._columns = self._columns, []
        writers = masking.writers(columns)
        hidden = (writers != _NOBODY) & ~self._kept[writers]
        if trail := self._trails.get(columns[0].pool):
            trail.content[: len(writers)] = np.select([hidden, writers != _NOBODY], [_TOLD, _KEPT], _UNTOUCHED)
            trail.stranger[: len(writers)] = writers * hidden
        yield from masking.masked(columns, hidden)

    def _keep(self, event: Event) -> Iterator[Event]:
        kind = event.kind
        if kind == Kind.END:
            self._unended.discard(event.request)
        elif kind == Kind.READ:
            yield from self._before_read(event)
        elif len(event.runs):
            trail, slots = self._trails[event.pool], expand(event.runs)
            self._meet(trail, slots)
            if kind in _CLAIMS:
                trail.ours[slots] = True
            elif kind == Kind.TABLE:
                trail.in_table[slots] = True
                trail.to_tell.append(slots[trail.content[slots] == _LOST])
            elif kind in (Kind.SEND, Kind.RECEIVE):  # a receipt may fill only some of its slots
                self.neighbours.add(self._senders.get(event.info["transfer"], _NOBODY))
                yield from self._tell(event, event.pool, slots)
            elif kind in WITH_SOURCE_POOL and event.ref:
                self._meet(self._trails[event.ref], origins := _origins(event))
                yield from self._tell(event, event.ref, origins)
            if kind in _FILLS:
                trail.content[slots] = _KEPT
        yield event

    def _leave_out(self, event: Event) -> None:
        if event.kind in _FILLS or event.kind in _CLAIMS:
            trail, slots = self._trails[event.pool], expand(event.runs)
            if event.request:
                self._pass_by(trail, slots, event.request)
            if event.kind in _FILLS:
                trail.lose(slots)
            else:
                trail.ours[slots] = False
        elif event.kind == Kind.SEND:
            self._senders[event.info["transfer"]] = event.request
        if event.kind == Kind.RECEIVE:
            self._transfers.pop((event.source, event.info["transfer"]), None)

    def _meet(self, trail: _Trail, slots: Array) -> None:
        self.neighbours.update(np.unique(trail.stranger[slots]).tolist())

    def _pass_by(self, trail: _Trail, slots: Array, strangers: Array | int) -> None:
        trail.stranger[slots] = strangers
        if np.count_nonzero(ours := trail.ours[slots]):
            self._meet(trail, slots[ours])

    def _tell(self, before: Event, pool: int, slots: Array) -> Iterator[Event]:
        trail = self._trails[pool]
        if len(lost := np.unique(slots[trail.content[slots] == _LOST])):
            trail.content[lost] = _TOLD
            yield Event(Kind.OVERLAY, pool=pool, runs=to_runs(lost), time=before.time, source=before.source)

    def _before_read(self, read: Event) -> Iterator[Event]:
        trail = self._trails[read.pool]
        if trail.to_tell:
            slots, trail.to_tell = np.concatenate(trail.to_tell), []
            yield from self._tell(read, read.pool, slots)

    def _decode(self, event: Event) -> Iterator[Event]:
        trail, columns = self._trails[event.pool], decode_columns(event)
        kept = self._kept[columns[0]]
        count = int(np.count_nonzero(kept))
        others = columns[:, ~kept] if count else columns
        self._pass_by(trail, others[3], others[0])
        trail.lose(others[3])
        if count:
            slots = columns[3, kept]
            trail.content[slots], trail.in_table[slots] = _KEPT, True
            yield from self._before_read(event)
            yield replace(event, stop=count, numbers=columns[:, kept].ravel(), digests=event.digests[kept])

    def _grow(self, event: Event) -> Iterator[Event]:
        trail, slots = self._trails[event.pool], expand(event.runs)
        owners = event.numbers.repeat(event.runs[:, 1] - event.runs[:, 0])
        ours = self._kept[owners]
        self._pass_by(trail, slots[~ours], owners[~ours])
        trail.ours[slots] = ours
        if np.count_nonzero(kept := self._kept[event.numbers]):
            self._meet(trail, slots[ours])
            yield replace(event, runs=event.runs[kept], numbers=event.numbers[kept])

    def _transfer_end(self, event: Event) -> Iterator[Event]:
        start = self._transfers.pop((event.source, event.info["transfer"]), None)
        if start and start.request in self.need.requests:
            yield event
        elif start and event.ref == ABANDONED:
            self._trails[start.pool].lose(expand(start.runs))

    def _fingerprint(self, event: Event) -> Iterator[Event]:
        if not self._unended and event.seq > self._last_needed:
            return
        trail, slots = self._trails[event.pool], expand(event.runs)
        content = trail.content[slots]
        wanted = (content == _KEPT) | ((content == _UNTOUCHED) & (trail.ours[slots] | (event.seq in self.need.events)))
        if np.count_nonzero(wanted):
            yield replace(event, runs=to_runs(slots[wanted]), digests=event.digests[wanted])

    def _cache_copy(self, event: Event) -> Iterator[Event]:
        """It matters if it moves a kept request's KV, or lands on its slots."""
        if not event.ref:
            yield from self._upkeep(event)
            return
        slots, origins = expand(event.runs), _origins(event)
        wanted = self._trails[event.pool].ours[slots] | (self._trails[event.ref].content[origins] == _KEPT)
        wanted |= event.seq in self.need.events
        self._trails[event.pool].lose(slots[~wanted])
        if np.count_nonzero(wanted):
            yield from self._keep(replace(event, runs=to_runs(slots[wanted]), numbers=to_runs(origins[wanted]).ravel()))

    def _upkeep(self, event: Event) -> Iterator[Event]:
        """What the engine does for nobody matters on the slots of kept requests."""
        slots = expand(event.runs)
        wanted = self._trails[event.pool].ours[slots] | (event.seq in self.need.events)
        if not np.count_nonzero(wanted):
            self._leave_out(event)
            return
        self._leave_out(replace(event, runs=to_runs(slots[~wanted])))
        yield from self._keep(replace(event, runs=to_runs(slots[wanted])))


def _origins(event: Event) -> Array:
    return expand(event.numbers.reshape(-1, 2))
