"""Runs in an engine's HTTP process, which alone knows the client's headers and the ids that the client sees.

It sends a LABEL for each request before the engine gets it, and a late LABEL for ids that appear only in the response.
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

from kvforensics.errors import describe_error, warn
from kvforensics.events import credentials
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.request_ids import spellings
from kvforensics.events.settings import Settings
from kvforensics.probe import hooks, response_ids
from kvforensics.probe.transport.client import CollectorClient
from kvforensics.probe.transport.source import EventSource

_ID_HEADER = b"x-request-id"
_MAX_ID_LENGTH = 512
_MAX_ALIASES = 1024
_ALIASES_PER_REQUEST = 8  # only a response's first request gets all of them, so that a batch's cost stays linear
_CHUNKS_SEARCHED_FOR_ID = 3  # a stream may begin with a ping


@dataclass
class _LabeledRequest:
    name: str  # the engine's id for it
    client_id: str
    pid: int
    port: int
    sent_to: EventSource | None = None


class ResponseLabeler:
    """Labels the engine requests that serve one HTTP request, or one call of an offline engine."""

    def __init__(self, scope: dict[str, Any] | None = None) -> None:
        self.scope = scope or {}  # ASGI's
        self._response_id = ""  # our own, which ties the requests together
        self._requests: list[_LabeledRequest] = []
        self._aliases: dict[str, None] = {}  # an ordered set
        self._body_id: str | None = None
        self._chunks_seen = 0

    def add_aliases(self, ids: Iterable[str]) -> bool:
        """Note further ids by which the client may know the response. Returns whether any was new."""
        count_before = len(self._aliases)
        for alias in ids:
            if 0 < len(alias) <= _MAX_ID_LENGTH and len(self._aliases) < _MAX_ALIASES:
                self._aliases[alias] = None
        return len(self._aliases) > count_before

    def label(self, name: str, client_id: str, pid: int = 0, port: int = 0) -> None:
        """Call before the engine gets the request. Give the engine's `pid` or `port` if `name` is unique only there."""
        if not self._requests:
            self._response_id = secrets.token_hex(8)
            self.add_aliases(_header_ids(self.scope.get("headers", ())))
        request = _LabeledRequest(name, client_id, pid, port)
        self._requests.append(request)
        if source := _current_source():
            self._emit_label(source, request, late=False)
            source.flush()

    def on_send(self, message: dict[str, Any]) -> None:
        """Look for ids in an ASGI message that is about to go to the client."""
        found_ids = self.add_aliases(_header_ids(message.get("headers", ())))
        if chunk := message.get("body"):
            self._chunks_seen += 1
            if self._body_id is None and self._chunks_seen <= _CHUNKS_SEARCHED_FOR_ID:
                self._body_id = response_ids.own_id(chunk)
                found_ids |= self._body_id is not None
            if self.scope["path"].endswith("/responses"):
                found_ids |= self.add_aliases(response_ids.item_ids(chunk))
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if not self._requests or not (found_ids or is_last):
            return
        if source := _current_source():
            for request in self._requests:
                recording_is_new = request.sent_to is not source
                if recording_is_new or (found_ids and self._has_other_ids(request)):
                    self._emit_label(source, request, late=True)
            source.flush()

    def _has_other_ids(self, request: _LabeledRequest) -> bool:
        return self._body_id not in (None, request.client_id) or bool(self._aliases_of(request))

    def _aliases_of(self, request: _LabeledRequest) -> list[str]:
        limit = _MAX_ALIASES if request is self._requests[0] else _ALIASES_PER_REQUEST
        implied = spellings(self._body_id or request.client_id, request.name)
        ids = [request.client_id, *itertools.islice(self._aliases, limit)]
        return [alias for alias in dict.fromkeys(ids) if alias not in implied]

    def _emit_label(self, source: EventSource, request: _LabeledRequest, late: bool) -> None:
        info: Record = {
            "name": request.name,
            "pid": request.pid,
            "port": request.port,
            "late": late,
            "response": self._response_id,
            "client_id": self._body_id or request.client_id,
        }
        if aliases := self._aliases_of(request):
            info["aliases"] = aliases
        source.emit(Event(Kind.LABEL, info=info | self._tenant_info(source.settings.tenant_header)))
        request.sent_to = source

    def _tenant_info(self, header: str | None) -> Record:
        if not header:
            return {}
        # Of several such headers the last counts, since a gateway adds its own after any that the client sent.
        value = dict(self.scope.get("headers", ())).get(header.lower().encode(), b"").strip()
        if not value:
            return {}
        if credentials.is_credential(header, value):
            return {"credential": credentials.hashed(value)}
        return {"tenant": value.decode(errors="replace")}


def _header_ids(headers: Iterable[tuple[bytes, bytes]]) -> list[str]:
    return [value.decode(errors="replace") for name, value in headers if name.lower() == _ID_HEADER]


_response: ContextVar[ResponseLabeler | None] = ContextVar("kvforensics_response", default=None)


def current_response() -> ResponseLabeler | None:
    """The labeler of the response that this asyncio task is working on."""
    return _response.get()


def begin_offline_call(is_one_response: bool) -> ResponseLabeler | None:
    _response.set(ResponseLabeler() if is_one_response else None)
    return _response.get()


def call_before(owner: Any, function: str, call: Callable[..., object]) -> None:
    """Run `call` with the function's arguments first. A failure loses labels but no step, so it is not a gap."""
    hooks.attach_always(
        owner, function, call, on_failure=lambda why: warn(f"{why}; requests may lack their ids and tenants")
    )


def track_http_requests(application: Any) -> None:
    """Wrap an ASGI application class, so that `current_response` works in the tasks that serve a request."""
    original = application.__call__

    @functools.wraps(original)
    async def wrapper(self: Any, scope: dict[str, Any], receive: Any, send: Callable[..., Awaitable[None]]) -> Any:
        outer = _response.get()
        if scope["type"] == "lifespan" or (outer and outer.scope is scope):
            return await original(self, scope, receive, send)
        response = ResponseLabeler(scope)
        _response.set(response)

        async def labeling_send(message: dict[str, Any]) -> None:
            try:
                response.on_send(message)
            except Exception as error:
                warn(f"a response's id was not recorded ({describe_error(error)})")
            await send(message)

        return await original(self, scope, receive, labeling_send)

    application.__call__ = wrapper


def warn_of_unread_headers(front_end: str) -> None:
    """Call when a front end starts whose headers we cannot read, such as a gRPC server."""
    settings = Settings.from_environment()
    with contextlib.suppress(OSError, ValueError):  # a sidecar has the options, and may not have started yet
        settings = settings and settings.published()
    if settings and settings.tenant_header:
        warn(
            f"--tenant-header {settings.tenant_header} cannot be read from {front_end}, so those requests get no "
            "tenant; use --tenant-pattern, or give the analysis your gateway's log with --tenants"
        )


def warn_if_called(owner: Any, function: str, front_end: str) -> None:
    """`warn_of_unread_headers`, if the function that starts that front end is ever called."""
    call_before(owner, function, lambda *_, **__: warn_of_unread_headers(front_end))


@functools.cache
def _client() -> CollectorClient:
    return CollectorClient({"front_end": True}, on_connect=lambda source: None, on_disconnect=lambda: None)


def _current_source() -> EventSource | None:
    _client().poll(at_once=True)  # the engine's own process may have joined a recording a moment ago
    return _client().source


os.register_at_fork(after_in_child=_client.cache_clear)
