"""The collector's figures as Prometheus metrics. No label is ever a request's id or a tenant.

They are built anew from the parts' counts: prometheus_client's own counters would write into an engine's
PROMETHEUS_MULTIPROC_DIR.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from kvforensics.collector.alerts.reporter import AlertReporter
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live.part import Status
from kvforensics.collector.metrics.cache import REUSE_BUCKETS, CacheMetrics
from kvforensics.collector.metrics.coverage import CoverageCounters
from kvforensics.collector.peers.senders import MISMATCH, SILENT
from kvforensics.collector.peers.transfer_client import TransferClient
from kvforensics.collector.peers.transfer_server import TransferServer
from kvforensics.collector.pipeline import EventPipeline

_PUBLISH_SECONDS = 0.25
Values = float | Mapping[Any, float]


def _family(kind: type[Any], name: str, meaning: str, values: Values, labels: tuple[str, ...]) -> Metric:
    family = kind(f"kvforensics_{name}", meaning, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(list(map(_printable, key if isinstance(key, tuple) else [key])), float(value))
    metric: Metric = family
    return metric


def _printable(label: str) -> str:
    return label.encode(errors="replace").decode()


def _counter(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _family(CounterMetricFamily, name, meaning, values, labels)


def _gauge(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _family(GaugeMetricFamily, name, meaning, values, labels)


class MetricsExporter:
    def __init__(
        self,
        pipeline: EventPipeline,
        lines: AlertWriter,
        news: AlertReporter,
        inbox: TransferClient | None,
        outbox: TransferServer | None,
    ) -> None:
        self.coverage, self.caches = CoverageCounters(pipeline), CacheMetrics(pipeline)
        self._pipeline, self._lines, self._news, self._inbox, self._outbox = pipeline, lines, news, inbox, outbox
        self._published: tuple[float, float, list[Metric]] = (float("-inf"), 0.0, [])
        self.publish(Status(False, 0, 0, 0.0))
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def publish(self, status: Status) -> None:
        if time.monotonic() - self._published[0] >= _PUBLISH_SECONDS:
            families = [*self._results(), *self._caches(), *self._collector(status), *self._peers()]
            self._published = time.monotonic(), status.lag_seconds, families

    def collect(self) -> list[Metric]:
        """On the server's threads. A loop that is stuck publishes nothing, and that is lag too."""
        when, lag, families = self._published
        overdue = max(time.monotonic() - when - 2 * _PUBLISH_SECONDS, 0)
        return [*families, _gauge("lag_seconds", "Age of the oldest event not yet checked", lag + overdue)]

    def _results(self) -> Iterator[Metric]:
        news, coverage, now = self._news, self.coverage, time.monotonic()
        ages = {what: now - when for what, when in news.last_found.items()}
        yield _counter("findings", "Findings, once for all ranks", news.findings, "kind", "cause")
        yield _gauge("last_finding_age_seconds", "Time since the latest finding", ages, "kind", "cause")
        yield _counter("hazards", "Hazards, once for all ranks", news.hazards, "kind")
        yield _counter("gaps", "Times that something went unrecorded", news.gaps)
        yield _counter("requests", "Requests that have ended", coverage.requests, "verdict")
        yield _counter("read_positions", "Positions that ended requests read", coverage.positions, "result")
        yield _counter("fingerprints", "Slots fingerprinted, or skipped", coverage.fingerprints(), "result")

    def _caches(self) -> Iterator[Metric]:
        pools = self.caches.pools.values()
        prompts, hits = {it.name: it.prompt_tokens for it in pools}, {it.name: it.hit_tokens for it in pools}
        slots = {(it.name, state): number for it in pools for state, number in it.slots.items()}
        yield _counter("prompt_tokens", "Tokens in the prompts of requests that got slots", prompts, "pool")
        yield _counter("hit_tokens", "Prompt tokens served from the prefix cache", hits, "pool")
        yield _gauge("slots", "Slots by what they hold; unscrubbed ones are free and hold KV", slots, "pool", "state")
        meaning = "Time from a slot's release to its next allocation"
        reuse = HistogramMetricFamily("kvforensics_slot_reuse_seconds", meaning, labels=["pool"])
        for health in pools:
            health.sort_waits()
            buckets = zip([*map(str, REUSE_BUCKETS), "+Inf"], health.reused.cumsum().tolist(), strict=True)
            reuse.add_metric([_printable(health.name)], list(buckets), health.seconds_to_reuse)
        yield reuse

    def _collector(self, status: Status) -> Iterator[Metric]:
        storage, lines = self._pipeline.storage(), self._lines
        yield _gauge("recording", "1 while recording, 0 on standby", status.recording)
        yield _gauge("engines", "Engine processes or ranks being recorded", status.engines)
        yield _gauge("backlog_bytes", "Events handed over and not yet checked", status.backlog_bytes)
        yield _gauge("writing", "0 while events are checked but cannot be stored", storage.writing)
        yield _gauge("storage_bytes", "Size of the capture", storage.bytes)
        yield _gauge("segments", "Segments in the capture", storage.segments)
        yield _gauge("pinned_segments", "Segments kept for their findings", storage.pinned)
        yield _counter("rotations", "Segments begun after the first", storage.rotations)
        yield _counter("warnings", "Warnings, printed or not", lines.warnings(), "kind")
        yield _counter("alerts_dropped", "Lines left out in a storm, or by a slow outlet", lines.dropped(), "by")

    def _peers(self) -> Iterator[Metric]:
        peers = {str(address): peer for address, peer in self._inbox.peers.all.items()} if self._inbox else {}
        mismatches = dict.fromkeys(self._outbox.mismatches if self._outbox else (), True)
        mismatches |= {name: peer.trouble == MISMATCH for name, peer in peers.items()}
        silent = {name: peer.trouble == SILENT for name, peer in peers.items()}
        connected = {"sender": sum(peer.connected for peer in peers.values())}
        connected["receiver"] = self._outbox.connected if self._outbox else 0
        receipts = self._inbox.receipts if self._inbox else {}
        yield _gauge("peers_connected", "Collectors connected to this one", connected, "role")
        yield _gauge("peer_silent", "1 while a --peer does not answer", silent, "peer")
        yield _gauge("peer_key_mismatch", "1 while a peer has another key", mismatches, "peer")
        yield _counter("receipts", "Transfers received, by whether the sender's record came", receipts, "sender")
