"""What a collector tells while it records: alerts, metrics, and what its peers need to know."""

import time
from collections.abc import Callable
from typing import Any

from kvforensics.check.results import Finding
from kvforensics.collector.ledger import Ledger, Observer
from kvforensics.collector.live.endpoint import Endpoint
from kvforensics.collector.live.inbox import Inbox
from kvforensics.collector.live.lines import Lines
from kvforensics.collector.live.metrics import Metrics
from kvforensics.collector.live.news import News
from kvforensics.collector.live.outbox import Outbox
from kvforensics.collector.live.part import Part, Status
from kvforensics.collector.live.port import Port
from kvforensics.collector.live_options import LiveOptions
from kvforensics.events.model import Event

__all__ = ["Live", "Status"]


class Live(Observer):
    """A fault in any of its parts is a warning, and recording goes on."""

    def __init__(self, options: LiveOptions, ledger: Ledger, key: bytes | None, key_id: str) -> None:
        self._ledger = ledger
        self._last_poll = 0.0
        lines = self._lines = Lines(options, key_id)
        news = self._news = News(ledger, lines, options.capture)
        self._inbox = Inbox(ledger, lines, options.peers, key) if options.peers and key else None
        outbox = (
            Outbox(ledger, lines, Port("--listen", options.listen, lines.warn), key) if options.listen and key else None
        )
        self._parts: list[Part] = [part for part in (news, self._inbox, outbox) if part]
        self._metrics = None
        if options.metrics:
            metrics = self._metrics = Metrics(ledger, lines, news, self._inbox, outbox)
            endpoint = Endpoint(Port("--metrics", options.metrics, lines.warn), metrics.registry)
            self._parts += [metrics.coverage, metrics.caches, endpoint]
        # Every event passes here, so parts that have no use for it are not called.
        self._before = [part.admit for part in self._parts if type(part).admit is not Observer.admit]
        self._after = [part.checked for part in self._parts if type(part).checked is not Observer.checked]

    def _safely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            # Its message could quote an event.
            where = f"{type(error).__name__} in {function.__qualname__}"
            self.warn("fault", f"alerts or metrics may be incomplete ({where}); please report this")
            return None

    def admit(self, event: Event) -> bool:
        for function in self._before:
            self._safely(function, event)
        return True

    def checked(self, event: Event) -> None:
        for function in self._after:
            self._safely(function, event)

    def found(self, finding: Finding) -> None:
        self._safely(self._news.found, finding)

    def rotating(self) -> None:
        for part in self._parts:
            self._safely(part.rotating)

    def rotated(self) -> None:
        for part in self._parts:
            self._safely(part.rotated)

    def warn(self, kind: str, sentence: str) -> None:
        self._lines.warn(kind, sentence)

    def holds(self, events: list[Event]) -> bool:
        """Whether to leave this frame unread for now, as a peer is yet to say what a transfer in it carried."""
        return bool(self._inbox and self._safely(self._inbox.holds, events))

    def poll(self, status: Status) -> None:
        # `status` was taken after the last poll. It may be far older than this one, if the process was stopped between.
        if status.recording and not status.backlog_bytes and not status.dropped:
            self._ledger.caught_up(self._last_poll)
        self._last_poll = time.time()
        for part in self._parts:
            self._safely(part.poll)
        self._lines.poll()
        if self._metrics:
            self._safely(self._metrics.publish, status)

    def close(self) -> None:
        """After the ledger's."""
        for part in self._parts:
            self._safely(part.close)
        self._lines.close()
