"""Runs the parts that report while recording goes on: alerts, metrics, and the exchange with other collectors."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from kvforensics.check.results import RawFinding
from kvforensics.collector.alerts.guard import GuardStatus
from kvforensics.collector.alerts.reporter import AlertReporter
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.guard.server import GuardServer
from kvforensics.collector.live_options import LiveOptions
from kvforensics.collector.peers.transfer_client import TransferClient
from kvforensics.collector.peers.transfer_server import TransferServer
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.probes.server import ProbeStatus
from kvforensics.collector.tcp_port import TcpPort
from kvforensics.events.model import Event


class LiveMonitor(PipelineObserver):
    """An exception in any part becomes a warning, and recording goes on."""

    def __init__(self, options: LiveOptions, pipeline: EventPipeline, key: bytes | None, key_id: str) -> None:
        self._pipeline = pipeline
        self._updated_at = 0.0
        self._alerts = AlertWriter(options, key_id)
        self.warn = self._alerts.warn
        self._reporter = AlertReporter(pipeline, self._alerts, options.capture)
        self._client = TransferClient(pipeline, self._alerts, options.peers, key) if options.peers and key else None
        server = None
        if options.listen and key:
            server = TransferServer(pipeline, self._alerts, TcpPort("--listen", options.listen, self.warn), key)
        parts = self._reporter, self._reporter.guard, self._client, server
        self._parts: list[PipelineObserver] = [part for part in parts if part]
        self._exporter = None
        if options.metrics:
            # Imported here because prometheus_client is slow to load, and the engine waits for the collector's start.
            from kvforensics.collector.metrics.exporter import MetricsExporter
            from kvforensics.collector.metrics.server import MetricsServer

            self._exporter = MetricsExporter(pipeline, self._alerts, self._reporter, self._client, server)
            http_server = MetricsServer(TcpPort("--metrics", options.metrics, self.warn), self._exporter.registry)
            self._parts += [self._exporter.coverage, self._exporter.caches, http_server]
        self._before_check = self._overrides("before_check")
        self._after_check = self._overrides("after_check")

    def _overrides(self, hook: str) -> list[Callable[[Event], object]]:
        """The parts' own versions of a hook. Calling the empty default for every event would cost time."""
        default = getattr(PipelineObserver, hook)
        return [getattr(part, hook) for part in self._parts if getattr(type(part), hook) is not default]

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            # The exception's message is left out, as it could quote an event.
            where = f"{type(error).__name__} in {function.__qualname__}"
            self.warn("fault", f"alerts or metrics may be incomplete ({where}); please report this")
            return None

    def before_check(self, event: Event) -> bool:
        for hook in self._before_check:
            self._guarded(hook, event)
        return True

    def after_check(self, event: Event) -> None:
        for hook in self._after_check:
            self._guarded(hook, event)

    def on_finding(self, finding: RawFinding) -> None:
        self._guarded(self._reporter.on_finding, finding)

    def watch(self, guards: GuardServer) -> None:
        self._reporter.guard.server = guards
        guards.on_report = partial(self._guarded, self._reporter.guard.on_report)

    def guard_status(self) -> GuardStatus:
        return self._reporter.guard.status()

    def before_rotation(self) -> None:
        for part in self._parts:
            self._guarded(part.before_rotation)

    def after_rotation(self) -> None:
        for part in self._parts:
            self._guarded(part.after_rotation)

    def should_defer(self, frame: list[Event]) -> bool:
        """Whether to leave the frame unread for now, until a peer says what a transfer in it carried."""
        return bool(self._client and self._guarded(self._client.should_defer, frame))

    def update(self, status: ProbeStatus) -> None:
        """Call on each pass of the main loop."""
        # `status` is known to be newer than the last update, but may be old by now if the process was suspended.
        if status.recording and not status.backlog_bytes and not status.dropped:
            self._pipeline.mark_caught_up(self._updated_at)
        self._updated_at = time.time()
        if self._client:  # output is held anyway, and a peer's late answer would stop or leak a request
            self._client.budget.guard_seconds = (
                max((hello.wait_seconds for hello in self._reporter.guard.connected), default=0) / 2
            )
        for part in self._parts:
            self._guarded(part.poll)
        self._alerts.poll()
        if self._exporter:
            self._guarded(self._exporter.publish, status)

    def close(self) -> None:
        """Call after closing the pipeline."""
        for part in self._parts:
            self._guarded(part.close)
        self._alerts.close()
