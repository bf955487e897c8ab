"""An engine's HTTP process alone knows the id that the client saw, and the client's headers."""

import functools
import os
from contextvars import ContextVar
from typing import Any

from kvforensics.events.model import Event, Kind
from kvforensics.probe.line import Line

_scope: ContextVar[dict[str, Any] | None] = ContextVar("kvforensics_http_request", default=None)


def follow_requests(application: Any) -> None:
    """Note, for each task of an ASGI application class, which HTTP request it serves."""
    handle = application.__call__

    @functools.wraps(handle)
    async def handle_http(self: Any, scope: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        _scope.set(scope)
        return await handle(self, scope, *args, **kwargs)

    application.__call__ = handle_http


def http_state() -> dict[str, Any] | None:
    """What the server has noted on the HTTP request now being served, if there is one."""
    return None if (scope := _scope.get()) is None else scope.get("state", {})


@functools.cache
def _line() -> Line:
    return Line({"front_end": True}, lambda source: None, lambda: None)


def label(name: str, client_id: str, pid: int = 0) -> None:
    """Call before the request is passed on. `pid` is the engine's process, where names are unique only within one."""
    # At once: the engine may have joined a recording a moment ago.
    _line().turn(at_once=True)
    scope, source = _scope.get(), _line().source
    if scope is None or source is None:
        return
    info = {"pid": pid, "name": name, "client_id": client_id}
    header = (source.settings.tenant_header or "").lower().encode()
    if header and (tenant := dict(scope["headers"]).get(header)) is not None:
        info["tenant"] = tenant.decode(errors="replace")
    source.emit(Event(Kind.LABEL, info=info))
    source.flush()


os.register_at_fork(after_in_child=_line.cache_clear)
