"""From one source's events to the capture's: its numbers become ours, and its tokens become digests."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import kvforensics
from kvforensics.collector.batching import Batch
from kvforensics.collector.digests import Chain, Digests
from kvforensics.collector.lookup import Lookup
from kvforensics.events.model import (
    NO_DIGESTS,
    NO_NUMBERS,
    TOKENS_REPEATED,
    WITH_SOURCE_POOL,
    Event,
    Kind,
    decode_columns,
)
from kvforensics.events.retention import Retention
from kvforensics.events.settings import Settings

_MAX_LABELS = 100_000
# An enum's members are slow to look up, and every event passes these tests.
_OF_THE_SOURCE = frozenset((Kind.POOL, Kind.REQUEST, Kind.LABEL, Kind.IDLE))
_WITH_FINGERPRINTS = frozenset((Kind.FINGERPRINT, Kind.TENSOR, Kind.RECEIVE))
_TOKENS, _DECODE, _GROW, _END, _GAP = Kind.TOKENS, Kind.DECODE, Kind.GROW, Kind.END, Kind.GAP


@dataclass
class _Request:
    number: int
    chain: Chain
    info: dict[str, Any]


@dataclass
class Ingest:
    """What all sources of a capture share."""

    settings: Settings
    store: Callable[[Event], None]
    digests: Digests = field(default_factory=Digests)
    sources: int = 0
    requests: int = 0
    pool_names: set[str] = field(default_factory=set)
    # What a front end knows of a request, by the engine's process (0 for any) and its id there.
    labels: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    running: "list[SourceIngest]" = field(default_factory=list)

    def description(self, info: dict[str, Any]) -> dict[str, Any]:
        recorded = {"tensors": self.settings.tensors, "tokens": self.settings.tokens, "key": self.digests.key_id}
        return {"kvforensics": kvforensics.__version__, **recorded, **info}

    def start(self, info: dict[str, Any]) -> None:
        self.store(Event(Kind.CAPTURE, info=self.description(info)))

    def remote_request(self, info: dict[str, Any], prompt_length: int) -> int:
        """One that ran on another node, and so has no source here."""
        self.requests += 1
        self.store(Event(Kind.REQUEST, self.requests, stop=prompt_length, info=info))
        return self.requests

    def renumber(self, former: list[int]) -> None:
        """Only these requests are still known, and they now count from 1."""
        self.requests, numbers = len(former), {old: new for new, old in enumerate(former, 1)}
        for source in self.running:
            source.renumber(numbers)

    def label(self, info: dict[str, Any]) -> None:
        self.labels[info.pop("pid"), info.pop("name")] = info
        if len(self.labels) > _MAX_LABELS:
            del self.labels[next(iter(self.labels))]


class SourceIngest:
    def __init__(self, shared: Ingest, info: dict[str, Any]) -> None:
        shared.sources += 1
        self.number, self._shared, self._pid = shared.sources, shared, info.get("pid", 0)
        self.pools: dict[int, int] = {}
        self.live: dict[int, _Request] = {}
        self._requests: dict[int, _Request] = {}
        self._numbers: dict[int, int] = {}
        self._retention = Retention()
        self._batch = Batch(shared.digests, lambda local: self._request(local).chain)
        self._last_forgotten, self._ours = 0, Lookup(lambda local: self._request(local).number)
        shared.running.append(self)
        self._store(Event(Kind.SOURCE, info=info))

    def renumber(self, numbers: dict[int, int]) -> None:
        self._batch.keep_only(set(self.live))
        self._ours.clear()
        forgotten = [local for local, old in self._numbers.items() if old not in numbers]
        self._last_forgotten = max([self._last_forgotten, *forgotten])
        self._numbers = {local: numbers[old] for local, old in self._numbers.items() if old in numbers}
        self._requests = {local: each for local, each in self._requests.items() if local in self._numbers}
        for local, request in self._requests.items():
            request.number = self._numbers[local]

    def _store(self, event: Event) -> None:
        event.source = self.number
        self._shared.store(event)

    def feed(self, event: Event) -> None:
        if event.kind not in _OF_THE_SOURCE:
            self._translate(event)
        elif event.kind == Kind.POOL:
            self._pool(event)
        elif event.kind == Kind.REQUEST:
            self._declare(event)
        elif event.kind == Kind.LABEL:
            if label := self._shared.labels.get((0, event.info["name"])):
                event.info |= label
                self._store(event)
        else:
            for local in list(self.live):
                self.feed(Event(Kind.END, local, time=event.time, info={"status": "unknown"}))

    def _translate(self, event: Event) -> None:
        digests, keep_tokens, local = self._shared.digests, self._shared.settings.tokens, event.request
        request = self._request(local) if local else None
        event.request, event.pool = request.number if request else 0, self.pools[event.pool] if event.pool else 0
        if event.kind == _TOKENS and request:
            self._batch.leave(local)
            if "context" in event.info:
                context = event.info.pop("context")
                request.chain = digests.chain(None if request.info.get("opaque") else context, request.chain.contents)
            event.digests = digests.extend(request.chain, event.at, event.numbers)
            event.numbers = event.numbers if keep_tokens else NO_NUMBERS
        elif event.kind == _DECODE:
            columns = decode_columns(event).copy()
            requests, repeated = event.numbers[: event.stop], event.ref == TOKENS_REPEATED
            columns[0] = self._ours(requests)
            event.digests = self._batch.extend(requests, columns[1], columns[4], repeated)
            event.numbers = columns[: 5 if keep_tokens else 4].ravel()
        elif event.kind in WITH_SOURCE_POOL and event.ref:
            event.ref = self.pools[event.ref]
        elif event.kind == _GROW:
            event.numbers = self._ours(event.numbers)
        elif event.kind in _WITH_FINGERPRINTS:
            event.digests = digests.of_fingerprints(event.digests)
        elif event.kind == _END and request:
            self.live.pop(local, None)
            self._batch.leave(local)
            for old in self._retention.retire(local, request.chain.length):
                self._batch.leave(old)
                self._requests.pop(old, None)
        self._store(event)
        if event.kind == _GAP and event.info.get("lost"):
            self._forget_tokens(event.time)

    def _forget_tokens(self, when: float) -> None:
        """Tokens may have been replaced unseen. The probe sends them again."""
        self._batch.keep_only(set())
        for request in self.live.values():
            request.chain.length = min(request.chain.length, 0)
            self._store(Event(Kind.TOKENS, request.number, time=when, digests=NO_DIGESTS))

    def _pool(self, event: Event) -> None:
        if event.pool in self.pools:
            return
        names, name, copies = self._shared.pool_names, event.info["name"], 1
        while event.info["name"] in names:
            copies += 1
            event.info["name"] = f"{name}-{copies}"
        names.add(event.info["name"])
        self.pools[event.pool] = len(names)
        event.pool = len(names)
        self._store(event)

    def _request(self, local: int) -> _Request:
        if local not in self._requests:
            if local not in self._numbers:
                self._declare(Event(Kind.REQUEST, local, info={"name": f"unrecorded-{local}", "after_gap": True}))
                if local <= self._last_forgotten:
                    self._translate(Event(Kind.END, local, info={"status": "unknown"}))
            else:
                # It ended too long ago for its tokens to be known.
                return _Request(self._numbers[local], self._shared.digests.chain(None), {})
        return self._requests[local]

    def _declare(self, event: Event) -> None:
        local, shared = event.request, self._shared
        if local in self._numbers:
            return
        info = {key: value for key, value in event.info.items() if value is not None}
        context = info.pop("context", None)
        chain = shared.digests.chain(None if info.get("opaque") else context, dict(info.pop("contents", ())))
        if "salt" in info:
            info["salt"] = shared.digests.of_salt(info["salt"])
        if parent := self._requests.get(event.ref):
            info |= {key: parent.info[key] for key in ("client_id", "tenant") if key in parent.info}
        # A label for any process is kept: each rank declares the request.
        info |= shared.labels.pop((self._pid, info["name"]), {}) or shared.labels.get((0, info["name"]), {})
        if "tenant" not in info and shared.settings.tenant_pattern:
            match = re.search(shared.settings.tenant_pattern, info.get("client_id", info["name"]))
            info |= {"tenant": match[1]} if match and match[1] else {}
        shared.requests += 1
        self._numbers[local] = event.request = shared.requests
        self._requests[local] = self.live[local] = _Request(shared.requests, chain, info)
        event.info, event.ref = info, parent.number if parent else 0
        self._store(event)

    def close(self, why: str | None = None, timed: bool = True) -> None:
        """`why` says what is missing from the source's end, if anything is."""
        self._shared.running.remove(self)
        self._store(Event(Kind.CLOSE, time=time.time() if timed else 0.0, info={"why": why} if why else {}))
