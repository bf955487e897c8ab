"""What befell each request, of the things that faults need. A fix does not make any of these go away."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import ABANDONED, Event, Kind
from kvforensics.events.runs import Array, expand

REFUSED, FOLLOWED, CROWDED, COPIED, SHARED = "refused", "followed", "crowded", "copied", "shared"
REUSED, REUSED_STATE, AFTER_ABORT, AFTER_TRANSFER = "reused", "reused-state", "after-abort", "after-transfer"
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


def described(names: list[str]) -> str:
    """A request to which all of these happened."""
    implied = {REUSED} if {AFTER_ABORT, AFTER_TRANSFER} & set(names) else set()
    phrases = [WORDS[name] for name in names if name not in implied]
    return f"a request that {', and that '.join(phrases) or 'read the cache'}"


class Circumstances(NamedTuple):
    """By the request's number in its part."""

    met: dict[str, Array]  # whether each circumstance befell it; REFUSED takes all its sides, and is left to the caller
    prefilled: dict[int, float]  # when it first read its whole prompt


class _Watcher:
    def __init__(self, part: CheckedStream) -> None:
        self._results, size = part.results, len(part.results.requests) + 1
        self.seen = Circumstances({name: np.zeros(size, np.bool_) for name in WORDS}, {})
        self._users = {pool: np.zeros(each.info["slots"], np.int32) for pool, each in part.results.pools.items()}
        self._aborted = np.array([False, *(each.status == "aborted" for each in part.results.requests.values())])
        self._live: dict[int, set[int]] = defaultdict(set)  # by source
        self._ended: dict[int, set[int]] = defaultdict(set)
        self._expecting: dict[int, set[str]] = defaultdict(set)  # open transfers, by request
        self._receivers: dict[str, int] = {}
        self._sent: set[str] = set()
        self._gave_up = np.zeros(size, np.bool_)
        self._given_up: dict[int, set[str]] = {}
        self._heirs: set[tuple[int, int]] = set()  # of those who gave up

    def feed(self, event: Event) -> None:
        if handler := self._HANDLERS.get(event.kind):
            handler(self, event)

    def finish(self) -> Circumstances:
        for heir, former in self._heirs:
            # Where senders are recorded, a transfer that none began could never have landed.
            self.seen.met[AFTER_TRANSFER][heir] |= not self._sent or not self._sent.isdisjoint(self._given_up[former])
        return self.seen

    def _take(self, pool: int, slots: Array, requests: Array) -> None:
        formers, met = self._users[pool][slots], self.seen.met
        self._users[pool][slots] = requests
        if np.count_nonzero(reused := (formers != 0) & (formers != requests)):
            formers, requests = formers[reused], requests[reused]
            met[REUSED_STATE if self._results.pools[pool].info.get("recurrent") else REUSED][requests] = True
            met[AFTER_ABORT][requests[self._aborted[formers]]] = True
            cut = self._gave_up[formers]
            self._heirs.update(zip(requests[cut].tolist(), formers[cut].tolist(), strict=True))

    def _allocate(self, event: Event) -> None:
        if event.request:
            slots = expand(event.runs)
            self._take(event.pool, slots, np.full(len(slots), event.request))

    def _write(self, event: Event) -> None:
        if not self._results.pools[event.pool].has_claims:
            self._allocate(event)

    def _grow(self, event: Event) -> None:
        self._take(event.pool, expand(event.runs), event.numbers.repeat(event.runs[:, 1] - event.runs[:, 0]))

    def _share(self, event: Event) -> None:
        users = self._users[event.pool][expand(event.runs)]
        if np.count_nonzero(users != event.request):
            self.seen.met[SHARED][users] = self.seen.met[SHARED][event.request] = True

    def _read(self, event: Event) -> None:
        request, live, ended = event.request, self._live[event.source], self._ended[event.source]
        self.seen.met[FOLLOWED][request] |= len(ended) > (request in ended)
        self.seen.met[CROWDED][request] |= len(live) > (request in live)
        if event.time and event.stop >= self._results.requests[request].prompt_length:
            self.seen.prefilled.setdefault(request, event.time)

    def _arrive(self, event: Event) -> None:
        result = self._results.requests[event.request]
        (self._ended if result.carried and not result.reads else self._live)[event.source].add(event.request)

    def _release(self, event: Event) -> None:
        if transfers := self._expecting.get(event.request):
            self._gave_up[event.request] = True
            self._given_up.setdefault(event.request, set()).update(transfers)

    def _end(self, event: Event) -> None:
        self._release(event)
        self._live[event.source].discard(event.request)
        self._ended[event.source].add(event.request)

    def _start_transfer(self, event: Event) -> None:
        self._receivers[event.info["transfer"]] = event.request
        self._expecting[event.request].add(event.info["transfer"])

    def _end_transfer(self, event: Event) -> None:
        request = self._receivers.pop(event.info["transfer"], 0)
        if event.kind == Kind.TRANSFER_END and event.ref == ABANDONED:
            self._release(Event(Kind.RELEASE, request))
        self._expecting[request].discard(event.info["transfer"])

    def _copy(self, event: Event) -> None:
        self.seen.met[COPIED][event.request] = True

    def _receive(self, event: Event) -> None:
        self._copy(event)
        self._end_transfer(event)

    def _send(self, event: Event) -> None:
        self._sent.add(event.info["transfer"])

    _HANDLERS: ClassVar[dict[int, Callable[["_Watcher", Event], None]]] = {
        Kind.REQUEST: _arrive,
        Kind.ALLOC: _allocate,
        Kind.GROW: _grow,
        Kind.WRITE: _write,
        Kind.SHARE: _share,
        Kind.READ: _read,
        Kind.RELEASE: _release,
        Kind.END: _end,
        Kind.COPY: _copy,
        Kind.SEND: _send,
        Kind.RECEIVE: _receive,
        Kind.TRANSFER_START: _start_transfer,
        Kind.TRANSFER_END: _end_transfer,
    }


def observe(part: CheckedStream) -> Circumstances:
    watcher = _Watcher(part)
    for event in part.stored.events():
        watcher.feed(event)
    return watcher.finish()
