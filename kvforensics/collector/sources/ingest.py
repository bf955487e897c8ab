"""From one source's events to the capture's: its numbers become ours, and its tokens become digests."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import kvforensics
from kvforensics.collector.lookup import Lookup
from kvforensics.collector.sources.credential_names import CredentialNames
from kvforensics.collector.sources.decode_batch import DecodeBatch
from kvforensics.collector.sources.digests import Chain, Digests
from kvforensics.collector.sources.labels import PendingLabels
from kvforensics.events.model import (
    NO_DIGESTS,
    NO_NUMBERS,
    TOKENS_REPEATED,
    WITH_SOURCE_POOL,
    Event,
    Kind,
    decode_columns,
)
from kvforensics.events.retention import EndedRequests
from kvforensics.events.settings import Settings

# An enum's members are slow to look up, and every event passes these tests.
_OF_THE_SOURCE = frozenset((Kind.POOL, Kind.REQUEST, Kind.LABEL, Kind.IDLE))
_WITH_FINGERPRINTS = frozenset((Kind.FINGERPRINT, Kind.TENSOR, Kind.RECEIVE))
_TOKENS, _DECODE, _GROW, _END, _GAP = Kind.TOKENS, Kind.DECODE, Kind.GROW, Kind.END, Kind.GAP
# What an engine still does on its way out. None of it reads or writes KV.
_WINDING_DOWN = frozenset((Kind.POOL, Kind.REQUEST, Kind.LABEL, Kind.IDLE, Kind.END, Kind.RELEASE, Kind.FREE))
_INHERITED = ("client_id", "tenant", "response", "aliases")  # by a fork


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
    labels: PendingLabels = field(default_factory=PendingLabels)
    credential_names: CredentialNames = field(default_factory=CredentialNames)
    running: "list[SourceIngest]" = field(default_factory=list)

    def description(self, info: dict[str, Any]) -> dict[str, Any]:
        recorded = {"tensors": self.settings.tensors, "tokens": self.settings.tokens, "key": self.digests.key_id}
        return {"kvforensics": kvforensics.__version__, **recorded, **info}

    def start(self, info: dict[str, Any]) -> None:
        self.store(Event(Kind.CAPTURE, info=self.description(info)))

    def declare_remote_request(self, info: dict[str, Any], prompt_length: int) -> int:
        """One that ran on another node, and so has no source here."""
        self.requests += 1
        self.store(Event(Kind.REQUEST, self.requests, stop=prompt_length, info=info))
        return self.requests

    def renumber(self, former: list[int]) -> None:
        """Only these requests are still known, and they now count from 1."""
        self.requests, numbers = len(former), {old: new for new, old in enumerate(former, 1)}
        for source in self.running:
            source.renumber(numbers)

    def label(self, event: Event) -> None:
        """From a front end."""
        info = event.info
        name = info.pop("name")
        pid = info.pop("pid")
        port = info.pop("port")
        if "credential" in info:
            info["tenant"] = self.credential_names(info.pop("credential"))
        self.match_tenant(name, info)
        if info.pop("late"):
            self.store(Event(Kind.LABEL, info={"name": name, **info}))
        else:
            self.labels.add(pid, port, name, event.time, info)

    def store_unclaimed_labels(self, now: float) -> None:
        for info in self.labels.unclaimed(now):
            self.store(Event(Kind.LABEL, info=info))

    def match_tenant(self, name: str, info: dict[str, Any]) -> None:
        """By --tenant-pattern, for a request that has none. The engine may have replaced the id that it was given."""
        if "tenant" in info or not (pattern := self.settings.tenant_pattern):
            return
        for ids in ([info.get("client_id", name)], info.get("aliases", ())):
            matches = (re.search(pattern, each) for each in ids)
            tenants = {match[1] for match in matches if match and match[1]}
            if len(tenants) == 1:
                info["tenant"] = tenants.pop()
                return


class SourceIngest:
    def __init__(self, shared: Ingest, info: dict[str, Any]) -> None:
        shared.sources += 1
        self.number, self._shared, self._pid = shared.sources, shared, info.get("pid", 0)
        self._port = info.pop("port", 0)
        self._has_other_ranks = info.get("ranks", 1) > 1
        self.interruption: Event | None = None  # a gap, unless the engine runs no further step
        self.pools: dict[int, int] = {}
        self.live: dict[int, _Request] = {}
        self._requests: dict[int, _Request] = {}
        self._numbers: dict[int, int] = {}
        self._retention = EndedRequests()
        self._batch = DecodeBatch(shared.digests, lambda local: self._request(local).chain)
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
        if event.kind == _GAP and event.info.pop("interrupted", False):
            self.interruption = self.interruption or event
            return
        if self.interruption and event.kind not in _WINDING_DOWN:
            gap, self.interruption = self.interruption, None
            self._translate(gap)
        if event.kind not in _OF_THE_SOURCE:
            self._translate(event)
        elif event.kind == Kind.POOL:
            self._pool(event)
        elif event.kind == Kind.REQUEST:
            self._declare(event)
        elif event.kind == Kind.LABEL:
            if label := self._shared.labels.claim(0, self._port, event.info["name"], event.time):
                event.info |= label
                self._store(event)
        elif not (self.interruption and self._has_other_ranks):  # another rank may have finished that step
            self.end_all(event.time)

    def end_all(self, when: float) -> None:
        for local in list(self.live):
            self.feed(Event(Kind.END, local, time=when, info={"status": "unknown"}))

    def progress(self) -> dict[str, int]:
        """How many tokens of each live request are on record, or -1 where they are not counted."""
        self._batch.keep_only(set())
        return {request.info["name"]: request.chain.length for request in self.live.values()}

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
            info |= {key: parent.info[key] for key in _INHERITED if key in parent.info}
        info |= shared.labels.claim(self._pid, self._port, info["name"], event.time)
        shared.match_tenant(info["name"], info)
        shared.requests += 1
        self._numbers[local] = event.request = shared.requests
        self._requests[local] = self.live[local] = _Request(shared.requests, chain, info)
        event.info, event.ref = info, parent.number if parent else 0
        self._store(event)

    def close(self, why: str | None = None, timed: bool = True, left_running: bool = False) -> None:
        """`why` says what is missing from the source's end, if anything is."""
        self._shared.running.remove(self)
        info: dict[str, Any] = {"why": why} if why else {}
        if left_running:
            info["left_running"] = True
        self._store(Event(Kind.CLOSE, time=time.time() if timed else 0.0, info=info))
