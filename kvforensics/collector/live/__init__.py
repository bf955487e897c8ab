"""What a collector tells while it records: alerts, metrics, and what its peers need to know."""

import time
from collections.abc import Callable
from typing import Any

from kvforensics.check.results import RawFinding
from kvforensics.collector.alerts.reporter import AlertReporter
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live.part import Part, Status
from kvforensics.collector.live_options import LiveOptions
from kvforensics.collector.metrics.exporter import MetricsExporter
from kvforensics.collector.metrics.server import MetricsServer
from kvforensics.collector.peers.transfer_client import TransferClient
from kvforensics.collector.peers.transfer_server import TransferServer
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.tcp_port import TcpPort
from kvforensics.events.model import Event

__all__ = ["Live", "Status"]


class Live(PipelineObserver):
    """A fault in any of its parts is a warning, and recording goes on."""

    def __init__(self, options: LiveOptions, pipeline: EventPipeline, key: bytes | None, key_id: str) -> None:
        self._pipeline = pipeline
        self._last_poll = 0.0
        lines = self._lines = AlertWriter(options, key_id)
        news = self._news = AlertReporter(pipeline, lines, options.capture)
        self._inbox = TransferClient(pipeline, lines, options.peers, key) if options.peers and key else None
        outbox = (
            TransferServer(pipeline, lines, TcpPort("--listen", options.listen, lines.warn), key)
            if options.listen and key
            else None
        )
        self._parts: list[Part] = [part for part in (news, self._inbox, outbox) if part]
        self._metrics = None
        if options.metrics:
            metrics = self._metrics = MetricsExporter(pipeline, lines, news, self._inbox, outbox)
            endpoint = MetricsServer(TcpPort("--metrics", options.metrics, lines.warn), metrics.registry)
            self._parts += [metrics.coverage, metrics.caches, endpoint]
        # Every event passes here, so parts that have no use for it are not called.
        self._before = [
            part.before_check for part in self._parts if type(part).before_check is not PipelineObserver.before_check
        ]
        self._after = [
            part.after_check for part in self._parts if type(part).after_check is not PipelineObserver.after_check
        ]

    def _safely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            # Its message could quote an event.
            where = f"{type(error).__name__} in {function.__qualname__}"
            self.warn("fault", f"alerts or metrics may be incomplete ({where}); please report this")
            return None

    def before_check(self, event: Event) -> bool:
        for function in self._before:
            self._safely(function, event)
        return True

    def after_check(self, event: Event) -> None:
        for function in self._after:
            self._safely(function, event)

    def found(self, finding: RawFinding) -> None:
        self._safely(self._news.found, finding)

    def before_rotation(self) -> None:
        for part in self._parts:
            self._safely(part.before_rotation)

    def after_rotation(self) -> None:
        for part in self._parts:
            self._safely(part.after_rotation)

    def warn(self, kind: str, sentence: str) -> None:
        self._lines.warn(kind, sentence)

    def holds(self, events: list[Event]) -> bool:
        """Whether to leave this frame unread for now, as a peer is yet to say what a transfer in it carried."""
        return bool(self._inbox and self._safely(self._inbox.holds, events))

    def poll(self, status: Status) -> None:
        # `status` was taken after the last poll. It may be far older than this one, if the process was stopped between.
        if status.recording and not status.backlog_bytes and not status.dropped:
            self._pipeline.caught_up(self._last_poll)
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
