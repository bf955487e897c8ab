"""For the requests of the cache-key tests: which of their prompt's KV they computed, and where the rest came from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import Event, Kind, is_store_load
from kvforensics.events.runs import count, expand

DEVICE = "device"
HOST = "host"
STORE = "store"
TRANSFER = "transfer"
TIERS = DEVICE, HOST, STORE, TRANSFER

Place = tuple[str, int]  # a pool's name, and a position or a slot


class Write(NamedTuple):
    pool: str
    start: int
    stop: int
    batch_tokens: int  # all that its step computed


@dataclass
class PromptKV:
    """Over all of a request's ranks, and both sides of its transfer."""

    length: int = 0
    contexts: dict[int, int] = field(default_factory=dict)  # by position
    fingerprints: dict[Place, int] = field(default_factory=dict)  # by position, of what it computed
    writes: list[Write] = field(default_factory=list)
    slots: set[Place] = field(default_factory=set)  # that it held
    allocated: set[Place] = field(default_factory=set)  # during its life, to it or to a cache
    from_store: set[Place] = field(default_factory=set)  # host slots that no recorded copy filled, during its life
    loaded: dict[Place, str] = field(default_factory=dict)  # by slot: the tier that filled it during its life

    @property
    def cached_tokens(self) -> int:
        return min((write.start for write in self.writes), default=self.length)

    @property
    def cache_tier(self) -> str:
        """The farthest from which its hit came."""
        return next((tier for tier in (STORE, HOST) if self.used(tier)), DEVICE)

    def used(self, tier: str) -> bool:
        return any(source == tier and slot in self.slots for slot, source in self.loaded.items())

    def is_comparable(self, other: "PromptKV") -> bool:
        """Kernels round differently for another shape of batch, so only equal shapes must give equal bytes."""
        shapes = [sorted((write.start, write.stop, write.batch_tokens) for write in kv.writes) for kv in (self, other)]
        return shapes[0] == shapes[1] and bool(self.fingerprints.keys() & other.fingerprints.keys())

    def differing_positions(self, other: "PromptKV") -> list[int]:
        places = self.fingerprints.keys() & other.fingerprints.keys()
        return sorted({place[1] for place in places if self.fingerprints[place] != other.fingerprints[place]})


class PromptKVTracker:
    """Is fed a stream's events. `by_number` has the requests to follow, by their numbers in that stream."""

    def __init__(self, stream: CheckedStream, by_number: dict[int, PromptKV]) -> None:
        pools = stream.results.pools
        self._names = {
            number: name
            for number, name in stream.pool_names.items()
            if "-media" not in name and not pools[number].info.get("first_token")
        }
        self._by_number = by_number
        self._in_flight: set[int] = set()
        self._step_tokens: Counter[tuple[int, int]] = Counter()  # by pool and step
        self._writes: list[tuple[PromptKV, Event]] = []
        self._unfingerprinted: dict[Place, tuple[PromptKV, int]] = {}  # by slot: its writer and position

    def _places(self, event: Event) -> list[Place]:
        return [(self._names[event.pool], slot) for slot in expand(event.runs).tolist()]

    def feed(self, event: Event) -> None:
        kv = self._by_number.get(event.request)
        if not (kv or self._in_flight or self._unfingerprinted) or (event.pool and event.pool not in self._names):
            return
        match event.kind:
            case Kind.REQUEST if kv:
                self._in_flight.add(event.request)
                kv.length = max(kv.length, event.stop)
            case Kind.END:
                self._in_flight.discard(event.request)
            case Kind.TOKENS if kv:
                kv.contexts.update(zip(range(event.at, kv.length), event.digests.tolist(), strict=False))
            case Kind.ALLOC | Kind.SHARE:
                self._claim(event, kv)
            case Kind.WRITE:
                self._write(event, kv)
            case Kind.DECODE:
                self._step_tokens[event.pool, event.step] += event.stop
            case Kind.FINGERPRINT if self._unfingerprinted:
                for place, fingerprint in zip(self._places(event), event.digests.tolist(), strict=True):
                    if writer := self._unfingerprinted.pop(place, None):
                        writer[0].fingerprints[place[0], writer[1]] = fingerprint
            case Kind.COPY if "-host" in self._names.get(event.ref, ""):
                self._copy_from_host(event)
            case Kind.OVERLAY:
                for each in self._concerned(event):
                    each.from_store.update(self._places(event))
            case Kind.COPY:
                for each in self._concerned(event):
                    each.from_store.difference_update(self._places(event))
            case Kind.RECEIVE:
                self._receive(event)

    def _write(self, event: Event, kv: PromptKV | None) -> None:
        self._step_tokens[event.pool, event.step] += count(event.runs)
        places = self._places(event)
        for place in places:
            self._unfingerprinted.pop(place, None)
        if kv and event.at < kv.length:
            self._writes.append((kv, event))
            for position, place in zip(range(event.at, kv.length), places, strict=False):
                self._unfingerprinted[place] = kv, position

    def _concerned(self, event: Event) -> list[PromptKV]:
        """A cache loads its own slots for no request, and then shares them."""
        return [self._by_number[number] for number in self._in_flight if event.request in (0, number)]

    def _claim(self, event: Event, kv: PromptKV | None) -> None:
        if kv:
            kv.slots.update(self._places(event))
        for each in self._concerned(event) if event.kind == Kind.ALLOC else ():
            each.allocated.update(self._places(event))

    def _copy_from_host(self, event: Event) -> None:
        sources = [(self._names[event.ref], slot) for slot in expand(event.numbers.reshape(-1, 2)).tolist()]
        for kv in self._concerned(event):
            tier = HOST if kv.from_store.isdisjoint(sources) else STORE
            kv.loaded.update(dict.fromkeys(self._places(event), tier))

    def _receive(self, event: Event) -> None:
        """Where SGLang has a store, every hit is recorded as a load. Only new slots were really loaded."""
        for kv in self._concerned(event):
            for slot in kv.allocated.intersection(self._places(event)):
                kv.loaded.setdefault(slot, STORE if is_store_load(event) else TRANSFER)

    def finish(self) -> None:
        for kv, event in self._writes:
            stop = event.at + count(event.runs)
            kv.writes.append(Write(self._names[event.pool], event.at, stop, self._step_tokens[event.pool, event.step]))
