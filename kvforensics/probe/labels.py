"""An engine's HTTP process alone knows the ids that the client saw, and the client's headers.

It labels each request before it passes it on. What it learns only from the response follows in a late label.
"""

import contextlib
import functools
import itertools
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kvforensics.errors import warn
from kvforensics.events import credentials
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.request_ids import spellings
from kvforensics.events.settings import Settings
from kvforensics.probe import response_ids
from kvforensics.probe.transport.client import CollectorClient
from kvforensics.probe.transport.source import EventSource, describe_error

_ID_HEADER = b"x-request-id"
_MAX_ID_LENGTH = 512
_MAX_ALIASES = 1024
_REPEATED_ALIASES = 8  # the rest go with a response's first request alone, so that a batch's cost stays linear
_CHUNKS_WITH_ID = 3  # a stream may begin with a ping


@dataclass
class _Request:
    name: str
    client_id: str
    pid: int
    port: int
    told: EventSource | None = None


class ResponseLabeler:
    """One HTTP request, or one call of an offline engine, with the engine requests that serve it."""

    def __init__(self, scope: dict[str, Any] | None = None) -> None:
        self.scope = scope or {}
        self._id = ""
        self._requests: list[_Request] = []
        self._aliases: dict[str, None] = {}
        self._body_id: str | None = None
        self._chunks = 0

    def add_aliases(self, ids: Iterable[str]) -> bool:
        """Returns whether any was new."""
        call_before = len(self._aliases)
        for each in ids:
            if 0 < len(each) <= _MAX_ID_LENGTH and len(self._aliases) < _MAX_ALIASES:
                self._aliases[each] = None
        return len(self._aliases) > call_before

    def label(self, name: str, client_id: str, pid: int = 0, port: int = 0) -> None:
        """Call before the request is passed on. Give the engine's `pid` or `port` where names are unique only there."""
        if not self._requests:
            self._id = secrets.token_hex(8)
            self.add_aliases(_header_ids(self.scope.get("headers", ())))
        request = _Request(name, client_id, pid, port)
        self._requests.append(request)
        if source := _source():
            self._tell(source, request, late=False)
            source.flush()

    def sending(self, message: dict[str, Any]) -> None:
        """An ASGI message is about to go to the client."""
        news = self.add_aliases(_header_ids(message.get("headers", ())))
        if chunk := message.get("body"):
            self._chunks += 1
            if self._body_id is None and self._chunks <= _CHUNKS_WITH_ID:
                self._body_id = response_ids.own_id(chunk)
                news |= self._body_id is not None
            if self.scope["path"].endswith("/responses"):
                news |= self.add_aliases(response_ids.item_ids(chunk))
        ends = message["type"] == "http.response.body" and not message.get("more_body")
        if self._requests and (news or ends) and (source := _source()):
            for request in self._requests:
                # A recording may have begun since the request was passed on.
                if request.told is not source or (news and self._has_other_ids(request)):
                    self._tell(source, request, late=True)
            source.flush()

    def _has_other_ids(self, request: _Request) -> bool:
        return self._body_id not in (None, request.client_id) or bool(self._aliases_of(request))

    def _aliases_of(self, request: _Request) -> list[str]:
        most = _MAX_ALIASES if request is self._requests[0] else _REPEATED_ALIASES
        known = spellings(self._body_id or request.client_id, request.name)
        ids = [request.client_id, *itertools.islice(self._aliases, most)]
        return [each for each in dict.fromkeys(ids) if each not in known]

    def _tell(self, source: EventSource, request: _Request, late: bool) -> None:
        info: Record = {"name": request.name, "pid": request.pid, "port": request.port, "late": late}
        info["response"] = self._id
        info["client_id"] = self._body_id or request.client_id
        if aliases := self._aliases_of(request):
            info["aliases"] = aliases
        source.emit(Event(Kind.LABEL, info=info | self._tenant(source.settings.tenant_header)))
        request.told = source

    def _header(self, name: str) -> bytes | None:
        """The last of several: a gateway adds its own after any that the client sent."""
        value: bytes = dict(self.scope.get("headers", ())).get(name.lower().encode(), b"")
        return value.strip() or None

    def _tenant(self, header: str | None) -> Record:
        if not header or not (value := self._header(header)):
            return {}
        if credentials.is_credential(header, value):
            return {"credential": credentials.hashed(value)}
        return {"tenant": value.decode(errors="replace")}


def _header_ids(headers: Iterable[tuple[bytes, bytes]]) -> list[str]:
    return [value.decode(errors="replace") for name, value in headers if name.lower() == _ID_HEADER]


_response: ContextVar[ResponseLabeler | None] = ContextVar("kvforensics_response", default=None)


def current_response() -> ResponseLabeler | None:
    """The response that this task is working on."""
    return _response.get()


def begin_offline_call(is_one_response: bool) -> ResponseLabeler | None:
    _response.set(ResponseLabeler() if is_one_response else None)
    return _response.get()


def call_before(owner: Any, function: str, call: Callable[..., object]) -> None:
    """`call` gets the function's arguments first. If it fails, labels are lost but no step, so that is no gap."""
    original = getattr(owner, function)
    failed = False

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal failed
        try:
            call(*args, **kwargs)
        except Exception as error:
            if not failed:
                warn(
                    f"the hook on {function} failed ({describe_error(error)}); requests may lack their ids and tenants"
                )
            failed = True
        return original(*args, **kwargs)

    setattr(owner, function, watched)


def warn_if_called(owner: Any, function: str, front_end: str) -> None:
    call_before(owner, function, lambda *_, **__: warn_of_unread_headers(front_end))


def track_http_requests(application: Any) -> None:
    """Note, for each task of an ASGI application class, which HTTP request it serves."""
    handle = application.__call__

    @functools.wraps(handle)
    async def handle_http(self: Any, scope: dict[str, Any], receive: Any, send: Callable[..., Awaitable[None]]) -> Any:
        outer = _response.get()
        if scope["type"] == "lifespan" or (outer and outer.scope is scope):
            return await handle(self, scope, receive, send)
        _response.set(response := ResponseLabeler(scope))

        async def watched_send(message: dict[str, Any]) -> None:
            try:
                response.sending(message)
            except Exception as error:
                warn(f"a response's id was not recorded ({describe_error(error)})")
            await send(message)

        return await handle(self, scope, receive, watched_send)

    application.__call__ = handle_http


def warn_of_unread_headers(front_end: str) -> None:
    """Call at start-up, where requests come in by a way that is out of our reach."""
    settings = Settings.from_environment()
    with contextlib.suppress(OSError, ValueError):  # a sidecar has the options, and may not have started yet
        settings = settings and settings.published()
    if settings and settings.tenant_header:
        warn(
            f"--tenant-header {settings.tenant_header} cannot be read from {front_end}, so those requests get no "
            "tenant; use --tenant-pattern, or give the analysis your gateway's log with --tenants"
        )


@functools.cache
def _line() -> CollectorClient:
    return CollectorClient({"front_end": True}, lambda source: None, lambda: None)


def _source() -> EventSource | None:
    # At once: the engine may have joined a recording a moment ago.
    _line().turn(at_once=True)
    return _line().source


os.register_at_fork(after_in_child=_line.cache_clear)
