"""Replaces a source's local request and pool numbers with the capture's, and its tokens with keyed digests."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import kvforensics
from kvforensics.collector.sources.credential_names import CredentialNames
from kvforensics.collector.sources.decode_batch import DecodeBatch, RequestLookup
from kvforensics.collector.sources.digests import Digests, PrefixSums
from kvforensics.collector.sources.labels import PendingLabels, label_fields
from kvforensics.collector.sources.pooled_rows import drop_empty_slots
from kvforensics.events.gap_reasons import gap_info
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

# Looking up an enum's member is slow, and every event is tested against these.
_TOKENS = Kind.TOKENS
_DECODE = Kind.DECODE
_GROW = Kind.GROW
_END = Kind.END
_GAP = Kind.GAP
_FENCE = Kind.FENCE
_BOOKKEEPING = frozenset((Kind.POOL, Kind.REQUEST, Kind.LABEL, Kind.IDLE))
_WITH_FINGERPRINTS = frozenset((Kind.FINGERPRINT, Kind.TENSOR, Kind.SEND, Kind.RECEIVE))
# What an engine still does while it shuts down. None of these reads or writes KV.
_SHUTDOWN_KINDS = _BOOKKEEPING | {Kind.END, Kind.RELEASE, Kind.FREE}


@dataclass
class IngestedRequest:
    number: int  # in the capture
    prefix: PrefixSums
    info: dict[str, Any]


@dataclass
class Ingest:
    """The state that all sources of a capture share."""

    settings: Settings
    store: Callable[[Event], None]
    digests: Digests = field(default_factory=Digests)
    source_count: int = 0
    request_count: int = 0
    pool_names: set[str] = field(default_factory=set)
    labels: PendingLabels = field(default_factory=PendingLabels)
    credential_names: CredentialNames = field(default_factory=CredentialNames)
    open_sources: "list[SourceIngest]" = field(default_factory=list)
    on_fence: "Callable[[SourceIngest, Event], None]" = lambda source, fence: None

    def capture_info(self, info: dict[str, Any]) -> dict[str, Any]:
        recorded = {"tensors": self.settings.tensors, "tokens": self.settings.tokens, "key": self.digests.key_id}
        return {"kvforensics": kvforensics.__version__, **recorded, **info}

    def start(self, info: dict[str, Any]) -> None:
        self.store(Event(Kind.CAPTURE, info=self.capture_info(info)))

    def declare_remote_request(self, info: dict[str, Any], prompt_length: int) -> int:
        """Add a request that ran on another node, and so has no source here. Returns its number."""
        self.request_count += 1
        self.store(Event(Kind.REQUEST, self.request_count, stop=prompt_length, info=info))
        return self.request_count

    def renumber(self, old_numbers: list[int]) -> None:
        """After a rotation, only these requests are still known, and they are numbered from 1 in this order."""
        self.request_count = len(old_numbers)
        new_numbers = {old: new for new, old in enumerate(old_numbers, 1)}
        for source in self.open_sources:
            source.renumber(new_numbers)

    def label(self, event: Event) -> None:
        """Take a LABEL event from an HTTP front end."""
        info = event.info
        name = info.pop("name")
        pid = info.pop("pid")
        port = info.pop("port")
        if "credential" in info:
            info["tenant"] = self.credential_names(info.pop("credential"))
        self.apply_tenant_pattern(name, info)
        if info.pop("late"):
            self.store(Event(Kind.LABEL, info={"name": name, **info}))
        else:
            self.labels.add(pid, port, name, event.time, info)

    def store_unclaimed_labels(self, now: float) -> None:
        for info in self.labels.pop_unclaimed(now):
            self.store(Event(Kind.LABEL, info=info))

    def apply_tenant_pattern(self, name: str, info: dict[str, Any]) -> None:
        """Fill in a missing tenant by --tenant-pattern. Aliases count, as the engine may have replaced the id."""
        pattern = self.settings.tenant_pattern
        if "tenant" in info or not pattern:
            return
        for ids in ([info.get("client_id", name)], info.get("aliases", ())):
            matches = (re.search(pattern, request_id) for request_id in ids)
            tenants = {match[1] for match in matches if match and match[1]}
            if len(tenants) == 1:
                info["tenant"] = tenants.pop()
                return


class SourceIngest:
    """One source's state. Its dicts are keyed by `local` numbers, which are the source's own."""

    def __init__(self, shared: Ingest, info: dict[str, Any]) -> None:
        shared.source_count += 1
        self.number = shared.source_count
        self.interruption: Event | None = None  # an interrupted step's GAP, stored only if the engine goes on
        self.pools: dict[int, int] = {}
        self.in_flight: dict[int, IngestedRequest] = {}
        self._shared = shared
        self._tokens_per_row: dict[int, int] = {}  # where it is above 1, by the capture's pool number
        self._pid = info.get("pid", 0)
        self._port = info.pop("port", 0)
        self._has_other_ranks = info.get("ranks", 1) > 1
        self._requests: dict[int, IngestedRequest] = {}  # in flight, or recently ended
        self._numbers: dict[int, int] = {}  # of every request in this segment
        self._last_forgotten = 0  # the highest local number that a rotation dropped
        self._ended = EndedRequests()
        self._batch = DecodeBatch(shared.digests, lambda local: self._request(local).prefix)
        self._numbers_of = RequestLookup(lambda local: self._request(local).number)
        shared.open_sources.append(self)
        self._store(Event(Kind.SOURCE, info=info))

    def renumber(self, new_numbers: dict[int, int]) -> None:
        self._batch.keep_only(set(self.in_flight))
        self._numbers_of.clear()
        forgotten = [local for local, old in self._numbers.items() if old not in new_numbers]
        self._last_forgotten = max([self._last_forgotten, *forgotten])
        self._numbers = {local: new_numbers[old] for local, old in self._numbers.items() if old in new_numbers}
        self._requests = {local: request for local, request in self._requests.items() if local in self._numbers}
        for local, request in self._requests.items():
            request.number = self._numbers[local]

    def _store(self, event: Event) -> None:
        event.source = self.number
        self._shared.store(event)

    def feed(self, event: Event) -> None:
        if event.kind == _FENCE:
            if not self.interruption:  # otherwise a step before it is missing
                self._shared.on_fence(self, event)
            return
        if event.kind == _GAP and event.info.pop("interrupted", False):
            self.interruption = self.interruption or event
            return
        if self.interruption and event.kind not in _SHUTDOWN_KINDS:
            self._translate(self.interruption)
            self.interruption = None
        if event.kind not in _BOOKKEEPING:
            self._translate(event)
        elif event.kind == Kind.POOL:
            self._declare_pool(event)
        elif event.kind == Kind.REQUEST:
            self._declare_request(event)
        elif event.kind == Kind.LABEL:
            if label := self._shared.labels.claim(0, self._port, event.info["name"], event.time):
                event.info |= label
                self._store(event)
        # IDLE. After an interruption it proves nothing if another rank may have finished the interrupted step.
        elif not (self.interruption and self._has_other_ranks):
            self.end_all(event.time)

    def end_all(self, unix_time: float) -> None:
        for local in list(self.in_flight):
            self.feed(Event(Kind.END, local, time=unix_time, info={"status": "unknown"}))

    def seq_lens(self) -> dict[str, int]:
        """By the id of each request in flight, how many of its tokens are recorded, or -1 if they are not counted."""
        self._batch.keep_only(set())
        return {request.info["name"]: request.prefix.length for request in self.in_flight.values()}

    def _translate(self, event: Event) -> None:
        digests = self._shared.digests
        keep_tokens = self._shared.settings.tokens
        local = event.request
        request = self._request(local) if local else None
        event.request = request.number if request else 0
        event.pool = self.pools[event.pool] if event.pool else 0
        if event.kind == _TOKENS and request:
            self._batch.remove(local)
            if "context" in event.info:
                context = event.info.pop("context")
                is_opaque = request.info.get("opaque")
                request.prefix = digests.new_prefix(None if is_opaque else context, request.prefix.contents)
            event.digests = digests.extend(request.prefix, event.at, event.numbers)
            event.numbers = event.numbers if keep_tokens else NO_NUMBERS
        elif event.kind == _DECODE:
            columns = decode_columns(event).copy()  # requests come first, then positions; tokens come last
            requests = event.numbers[: event.stop]
            columns[0] = self._numbers_of(requests)
            event.digests = self._batch.extend(requests, columns[1], columns[4], event.ref == TOKENS_REPEATED)
            event.numbers = columns[: 5 if keep_tokens else 4].ravel()
        elif event.kind in WITH_SOURCE_POOL and event.ref:
            event.ref = self.pools[event.ref]
        elif event.kind == _GROW:
            event.numbers = self._numbers_of(event.numbers)
        elif event.kind in _WITH_FINGERPRINTS:
            event.digests = digests.of_fingerprints(event.digests)
            if event.pool in self._tokens_per_row and not drop_empty_slots(event, self._tokens_per_row[event.pool]):
                return
        elif event.kind == _END and request:
            self.in_flight.pop(local, None)
            self._batch.remove(local)
            for expired in self._ended.retire(local, request.prefix.length):
                self._batch.remove(expired)
                self._requests.pop(expired, None)
        self._store(event)
        if event.kind == _GAP and event.info.get("lost"):
            self._forget_tokens(event.time)

    def _forget_tokens(self, unix_time: float) -> None:
        """Tokens may have been replaced while events were lost. The probe sends them again."""
        self._batch.keep_only(set())
        for request in self.in_flight.values():
            request.prefix.length = min(request.prefix.length, 0)
            self._store(Event(Kind.TOKENS, request.number, time=unix_time, digests=NO_DIGESTS))

    def _declare_pool(self, event: Event) -> None:
        if event.pool in self.pools:
            return
        names = self._shared.pool_names
        given_name = event.info["name"]
        suffix = 1
        while event.info["name"] in names:
            suffix += 1
            event.info["name"] = f"{given_name}-{suffix}"
        names.add(event.info["name"])
        self.pools[event.pool] = len(names)
        event.pool = len(names)
        if tokens_per_row := event.info.pop("tokens_per_row", None):
            self._tokens_per_row[event.pool] = tokens_per_row
        self._store(event)

    def _request(self, local: int) -> IngestedRequest:
        if local not in self._requests:
            if local in self._numbers:  # it ended too long ago for its tokens to be known
                return IngestedRequest(self._numbers[local], self._shared.digests.new_prefix(None), {})
            self._declare_request(Event(Kind.REQUEST, local, info={"name": f"unrecorded-{local}", "after_gap": True}))
            if local <= self._last_forgotten:
                self._translate(Event(Kind.END, local, info={"status": "unknown"}))
        return self._requests[local]

    def _declare_request(self, event: Event) -> None:
        local = event.request
        shared = self._shared
        if local in self._numbers:
            return
        info = {key: value for key, value in event.info.items() if value is not None}
        context = info.pop("context", None)
        contents = {position: -1 for start, stop in info.pop("placeholders", ()) for position in range(start, stop)}
        contents.update(info.pop("contents", ()))
        prefix = shared.digests.new_prefix(None if info.get("opaque") else context, contents)
        if "salt" in info:
            info["salt"] = shared.digests.of_salt(info["salt"])
        if parent := self._requests.get(event.ref):  # this is a fork
            info |= label_fields(parent.info)
        info |= shared.labels.claim(self._pid, self._port, info["name"], event.time)
        shared.apply_tenant_pattern(info["name"], info)
        shared.request_count += 1
        request = IngestedRequest(shared.request_count, prefix, info)
        self._numbers[local] = request.number
        self._requests[local] = request
        self.in_flight[local] = request
        event.request = request.number
        event.info = info
        event.ref = parent.number if parent else 0
        self._store(event)

    def close(self, why: str | None = None, timed: bool = True, left_running: bool = False) -> None:
        """`why` says what is missing from the end of the source's events, if anything is."""
        self._shared.open_sources.remove(self)
        info = gap_info(why) if why else {}
        if left_running:
            info["left_running"] = True
        self._store(Event(Kind.CLOSE, time=time.time() if timed else 0.0, info=info))
