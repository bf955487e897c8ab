"""Recording a runtime of your own. docs/other-runtimes.md has an example and every event's fields."""

import atexit
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvforensics.collector import disk_space
from kvforensics.collector.launch import CollectorProcess
from kvforensics.errors import BadInput, describe_error, warn
from kvforensics.events.fields import Fields
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import MAX_POSITION, Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import GUARD_POLICIES, MAX_GUARD_WAIT_SECONDS, Settings
from kvforensics.probe.transport.client import CollectorClient
from kvforensics.probe.transport.source import EventSource

if TYPE_CHECKING:
    from kvforensics.probe.guard.requests import GuardedRequest
    from kvforensics.recorder_guard import RuntimeGuard

Name = str | int
Runs = Sequence[Sequence[int]]

_MIN_DISK_BYTES = 1 << 20  # for a first commit, besides the room that a collector keeps for findings


@dataclass(frozen=True)
class OutputCheck:
    """The guard's answer about one request."""

    released: int  # how many of its output tokens may leave, counted from the first
    stopped: bool  # no more ever may: end it with an error, and cache none of its KV


@dataclass(frozen=True)
class SlotsToEvict:
    """No later request may get these slots from a cache."""

    pool: str
    slots: Runs


def _check_guard_arguments(path: object, guard: str | None, guard_wait: float) -> None:
    if guard is not None and guard not in GUARD_POLICIES:
        raise BadInput(f'guard must be "on", "strict" or None, and not {guard!r}')
    if guard and path is None:
        raise BadInput("a Recorder with no path takes its guard from `kvforensics capture --guard`; leave out `guard`")
    if not isinstance(guard_wait, int | float) or not 0 < guard_wait <= MAX_GUARD_WAIT_SECONDS:
        raise BadInput(f"guard_wait must be above 0 and at most {MAX_GUARD_WAIT_SECONDS:g} seconds")


class Recorder:
    """Writes a new capture to `path`. With no path it reports to the enclosing `capture`, or else does nothing.

    Only the constructor raises. An event that cannot be recorded becomes a gap and a warning.
    `guard` and `guard_wait` are as for `capture`, and govern what `check_output` answers.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        tokens: bool = False,
        guard: str | None = None,
        guard_wait: float = Settings.guard_wait,
    ) -> None:
        _check_guard_arguments(path, guard, guard_wait)
        self._parser = PublicEventParser()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._collector: CollectorProcess | None = None
        self._source: EventSource | None = None
        self._client: CollectorClient | None = None
        self._guard: RuntimeGuard | None = None
        self._declared: dict[tuple[int, int], Event] = {}  # pools and live requests, for a recording that begins late
        if path is None:
            if settings := Settings.from_environment():
                self._start_guard(settings)
                self._client = CollectorClient({"engine": "Recorder"}, self._on_connect, self._on_disconnect)
                self._client.poll()
        else:
            folder = Path(path)
            if guard is None and (enclosing := Settings.from_environment()) and enclosing.guard:
                guard = enclosing.guard
                guard_wait = enclosing.guard_wait
            with disk_space.removed_on_failure(folder):
                disk_space.require(folder, _MIN_DISK_BYTES)
                settings = Settings(tensors="none", tokens=tokens, guard=guard or "", guard_wait=guard_wait)
                self._collector = CollectorProcess(folder, settings, {"origin": "Recorder"})
            self._start_guard(self._collector.settings)
            self._on_connect(EventSource(self._collector.settings, {"engine": "Recorder"}))
        atexit.register(self._finish, orderly=False)

    def _start_guard(self, settings: Settings) -> None:
        if settings.guard:
            from kvforensics.recorder_guard import RuntimeGuard

            self._guard = RuntimeGuard(settings)

    def _on_connect(self, source: EventSource) -> None:
        self._source = source
        for event in self._declared.values():
            info = dict(event.info)
            if source.warm:
                info["warm" if event.kind == Kind.POOL else "after_gap"] = True
            source.declare(replace(event, info=info))
        if self._guard:
            self._guard.start_recording(source)

    def _on_disconnect(self) -> None:
        self._source = None

    def event(self, event: str, **fields: Any) -> None:
        """Record any event, with the fields that it has in a file for `import`."""
        if not (self._client or self._source) or os.getpid() != self._pid:
            return
        with self._lock:
            if self._client:
                self._client.poll()
                self._client.served |= event != "pool"
            if self._guard:
                self._guard.has_new_events = True
            source = self._source if self._source and self._source.link.open else None
            if source is None and event not in ("pool", "request", "end"):
                return
            try:
                for parsed in self._parser.translate({"event": event, **fields}):
                    self._record(parsed, source)
                if source:
                    source.flush()
            except Exception as error:
                if self._guard and event == "request":  # or it would be answered for an earlier one with its id
                    self._guard.begin(0, str(fields.get("request")))
                self._refuse(event, error)

    def _refuse(self, event: str, error: Exception) -> None:
        if self._source and self._source.link.open:
            cause = error if isinstance(error, BadInput) else describe_error(error)
            self._source.fail(GapReason.EVENT_REFUSED.message(event=event, cause=cause))

    def _record(self, event: Event, source: EventSource | None) -> None:
        if event.kind in (Kind.POOL, Kind.REQUEST):
            self._declared[event.pool, event.request] = event
            if self._guard and event.kind == Kind.REQUEST:
                self._guard.begin(event.request, event.info["name"])
            if source:
                source.declare(event)
        elif event.kind == Kind.END:
            self._declared.pop((0, event.request), None)
            if self._guard:
                self._guard.end(event.request)
            if source:
                source.end(event)
        elif source:
            source.emit(event)

    def pool(self, pool: Name, slots: int, page: int = 1, **fields: Any) -> None:
        self.event("pool", pool=pool, slots=slots, page=page, **fields)

    def request(self, request: Name, tokens: Sequence[int], **fields: Any) -> None:
        self.event("request", request=request, tokens=tokens, **fields)

    def tokens(self, request: Name, at: int, tokens: Sequence[int], **fields: Any) -> None:
        self.event("tokens", request=request, at=at, tokens=tokens, **fields)

    def alloc(self, pool: Name, request: Name, slots: Runs, **fields: Any) -> None:
        self.event("alloc", pool=pool, request=request, slots=slots, **fields)

    def share(self, pool: Name, request: Name, slots: Runs, **fields: Any) -> None:
        self.event("share", pool=pool, request=request, slots=slots, **fields)

    def release(self, pool: Name, request: Name, slots: Runs, **fields: Any) -> None:
        self.event("release", pool=pool, request=request, slots=slots, **fields)

    def write(
        self, pool: Name, request: Name | None = None, at: int = 0, slots: Runs | None = None, **fields: Any
    ) -> None:
        self.event("write", pool=pool, request=request, at=at, slots=slots, **fields)

    def read(self, pool: Name, request: Name, at: int, slots: Runs, **fields: Any) -> None:
        self.event("read", pool=pool, request=request, at=at, slots=slots, **fields)

    def copy(self, request: Name, from_pool: Name, from_slots: Runs, pool: Name, slots: Runs, **fields: Any) -> None:
        self.event(
            "copy", request=request, from_pool=from_pool, from_slots=from_slots, pool=pool, slots=slots, **fields
        )

    def scrub(self, pool: Name, slots: Runs, **fields: Any) -> None:
        self.event("scrub", pool=pool, slots=slots, **fields)

    def end(self, request: Name, status: str = "finished", **fields: Any) -> None:
        self.event("end", request=request, status=status, **fields)

    def gap(self, why: str, **fields: Any) -> None:
        self.event("gap", why=why, **fields)

    def check_output(self, request: Name, tokens: int, *, wait: bool = True) -> OutputCheck:
        """Ask whether the request's first `tokens` output tokens may leave. Record the steps that made them first.

        With `wait`, it returns once all are released or the request is stopped, within the guard's wait. Without, it
        returns at once: ask again for the rest. The capture takes it that you send no more than `released`.
        """
        guard = self._guard
        if guard is None:
            return OutputCheck(tokens, stopped=False)
        if os.getpid() != self._pid:  # the capture would not know what a child released, and might say "contained"
            warn("a forked child cannot ask the guard, so its request is stopped; ask in the Recorder's own process")
            return OutputCheck(0, stopped=True)
        guarded = self._ask(guard, request, tokens)
        if guarded is None:
            may_leave = not guard.is_strict and isinstance(tokens, Integral)
            return OutputCheck(tokens, stopped=False) if may_leave else OutputCheck(0, stopped=True)
        if wait:
            guard.wait(lambda: guarded.released_tokens >= tokens or bool(guarded.stop_reason))
        stopped = bool(guarded.stop_reason)  # first, as the count is final once this is set
        return OutputCheck(min(guarded.released_tokens, tokens), stopped)

    def _ask(self, guard: "RuntimeGuard", request: Name, tokens: int) -> "GuardedRequest | None":
        with self._lock:
            if self._client:
                self._client.poll()
            try:
                fields = Fields({"request": request, "tokens": tokens})
                name = fields.name("request")
                guarded = guard.find(name)
                if guarded is None:
                    raise BadInput(f"request {name!r} is not declared, or ended long ago; ask while it runs")
                guard.ask(guarded, fields.number("tokens", 0, MAX_POSITION))
            except Exception as error:
                guard.has_new_events = True
                self._refuse("check_output", error)
                return None
            return guarded

    def take_evictions(self) -> list[SlotsToEvict]:
        """The slots that the guard has found wrong or tainted since the last call. Call before each cache lookup."""
        if self._guard is None or os.getpid() != self._pid:
            return []
        return [SlotsToEvict(eviction.pool_name, eviction.runs) for eviction in self._guard.take_evictions()]

    def close(self) -> None:
        """Say that nothing more will happen, and wait until the capture can be opened."""
        self._finish(orderly=True)

    def _finish(self, orderly: bool) -> None:
        atexit.unregister(self._finish)
        if os.getpid() != self._pid:
            return
        if self._guard:
            self._guard.close()
        with self._lock:
            source = self._source
            collector = self._collector
            self._source = None
            self._collector = None
            self._client = None
            if source is not None:
                if orderly:
                    source.emit(Event(Kind.IDLE))
                source.flush()
                source.link.close()
        if collector is not None:
            collector.finish()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._finish(orderly=error_type is None)
