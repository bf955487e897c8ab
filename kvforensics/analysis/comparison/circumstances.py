"""Which preconditions of a fault each request met, such as getting reused slots. A fix leaves these as they are."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.check.ownership import SlotOwnership
from kvforensics.events.model import ABANDONED, Event, Kind
from kvforensics.events.runs import Array

REFUSED = "refused"
FOLLOWED = "followed"
CROWDED = "crowded"
COPIED = "copied"
SHARED = "shared"
REUSED = "reused"
REUSED_STATE = "reused-state"
AFTER_ABORT = "after-abort"
AFTER_TRANSFER = "after-transfer"
# Each follows the words "a request that".
WORDS = {
    FOLLOWED: "ran after another had ended",
    CROWDED: "ran beside another",
    REUSED: "got slots that another had used",
    REUSED_STATE: "got the slot of another's recurrent state",
    AFTER_ABORT: "got the slots of an aborted request",
    AFTER_TRANSFER: "got slots given up during a transfer",
    SHARED: "shared slots with another",
    COPIED: "had KV transferred or copied to it",
    REFUSED: "one server rejected and another took",
}


def describe(names: list[str]) -> str:
    """In words, a request that met all of these."""
    implied = {REUSED} if {AFTER_ABORT, AFTER_TRANSFER} & set(names) else set()
    phrases = [WORDS[name] for name in names if name not in implied]
    return f"a request that {', and that '.join(phrases) or 'read the cache'}"


class Circumstances(NamedTuple):
    """By the request's number in its stream."""

    met: dict[str, Array]  # a mask for each circumstance. REFUSED spans several streams, so the caller fills it in
    prefilled: dict[int, float]  # when it first read its whole prompt
    gave_up_a_transfer: bool  # some request did, while the transfer could still arrive


class _CircumstanceTracker:
    def __init__(self, stream: CheckedStream) -> None:
        results = stream.results
        self._results = results
        self._met = {name: np.zeros(len(results.requests) + 1, np.bool_) for name in WORDS}
        self._prefilled: dict[int, float] = {}
        self._ownership = {number: SlotOwnership(pool.info["slots"]) for number, pool in results.pools.items()}
        # That a first token's row was reused says nothing of whether KV was.
        self._first_token_pools = {number for number, pool in results.pools.items() if pool.info.get("first_token")}
        self._aborted = np.array([False, *(request.status == "aborted" for request in results.requests.values())])
        self._live: dict[int, set[int]] = defaultdict(set)  # by source
        self._ended: dict[int, set[int]] = defaultdict(set)
        self._open_transfers: dict[int, set[str]] = defaultdict(set)  # by receiving request
        self._receivers: dict[str, int] = {}
        self._sent: set[str] = set()
        self._abandoned: dict[int, set[str]] = defaultdict(set)  # transfers that were open when a request let go
        self._has_abandoned = np.zeros(len(results.requests) + 1, np.bool_)
        self._successors: set[tuple[int, int]] = set()  # a request, and the one with such transfers whose slots it got

    def feed(self, event: Event) -> None:
        handler = self._HANDLERS.get(event.kind)
        if handler and event.pool not in self._first_token_pools:
            handler(self, event)

    def finish(self) -> Circumstances:
        # Where senders are recorded, a transfer that none of them began could never have arrived.
        gave_up = {request for request, names in self._abandoned.items() if not self._sent or names & self._sent}
        for successor, previous in self._successors:
            if previous in gave_up:
                self._met[AFTER_TRANSFER][successor] = True
        return Circumstances(self._met, self._prefilled, bool(gave_up))

    def _claim(self, event: Event) -> None:
        if not event.request and event.kind != Kind.GROW:
            return  # for the prefix cache; the last request to own the slots is still the one that matters
        change = self._ownership[event.pool].feed(event)
        assert change is not None
        from_others = change.previous_owners != change.requests
        if change.kind == Kind.SHARE:
            if np.count_nonzero(from_others):
                self._met[SHARED][change.previous_owners] = True
                self._met[SHARED][event.request] = True
            return
        reused = from_others & (change.previous_owners != 0)
        if np.count_nonzero(reused):
            previous = change.previous_owners[reused]
            requests = change.requests[reused]
            recurrent = self._results.pools[event.pool].info.get("recurrent")
            self._met[REUSED_STATE if recurrent else REUSED][requests] = True
            self._met[AFTER_ABORT][requests[self._aborted[previous]]] = True
            abandoned = self._has_abandoned[previous]
            self._successors.update(zip(requests[abandoned].tolist(), previous[abandoned].tolist(), strict=True))

    def _write(self, event: Event) -> None:
        """Where a runtime reports no allocations, a write stands for one."""
        if not self._results.pools[event.pool].has_claims:
            self._claim(Event(Kind.ALLOC, event.request, event.pool, runs=event.runs))

    def _read(self, event: Event) -> None:
        request = event.request
        if not self._ended[event.source] <= {request}:
            self._met[FOLLOWED][request] = True
        if not self._live[event.source] <= {request}:
            self._met[CROWDED][request] = True
        if event.time and event.stop >= self._results.requests[request].prompt_length:
            self._prefilled.setdefault(request, event.time)

    def _arrive(self, event: Event) -> None:
        request = self._results.requests[event.request]
        if request.carried and not request.reads:
            self._ended[event.source].add(event.request)
        else:
            self._live[event.source].add(event.request)

    def _abandon_transfers(self, request: int) -> None:
        if transfers := self._open_transfers.get(request):
            self._has_abandoned[request] = True
            self._abandoned[request] |= transfers

    def _end(self, event: Event) -> None:
        self._abandon_transfers(event.request)
        self._live[event.source].discard(event.request)
        self._ended[event.source].add(event.request)

    def _start_transfer(self, event: Event) -> None:
        self._receivers[event.info["transfer"]] = event.request
        self._open_transfers[event.request].add(event.info["transfer"])

    def _end_transfer(self, event: Event) -> None:
        request = self._receivers.pop(event.info["transfer"], 0)
        if event.kind == Kind.TRANSFER_END and event.ref == ABANDONED:
            self._abandon_transfers(request)
        self._open_transfers[request].discard(event.info["transfer"])

    def _copy(self, event: Event) -> None:
        self._met[COPIED][event.request] = True
        if event.kind == Kind.RECEIVE:
            self._end_transfer(event)

    _HANDLERS: ClassVar[dict[int, Callable[["_CircumstanceTracker", Event], None]]] = {
        Kind.REQUEST: _arrive,
        Kind.ALLOC: _claim,
        Kind.GROW: _claim,
        Kind.SHARE: _claim,
        Kind.WRITE: _write,
        Kind.READ: _read,
        Kind.RELEASE: lambda self, event: self._abandon_transfers(event.request),
        Kind.END: _end,
        Kind.COPY: _copy,
        Kind.RECEIVE: _copy,
        Kind.SEND: lambda self, event: self._sent.add(event.info["transfer"]),
        Kind.TRANSFER_START: _start_transfer,
        Kind.TRANSFER_END: _end_transfer,
    }


def observe(stream: CheckedStream) -> Circumstances:
    tracker = _CircumstanceTracker(stream)
    for event in stream.stored.events():
        tracker.feed(event)
    return tracker.finish()
