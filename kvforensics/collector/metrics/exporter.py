"""The collector's figures as Prometheus metrics. No label is ever a request's id or a tenant.

Metrics are rebuilt from plain counts, as prometheus_client's own counters would write into an engine's
PROMETHEUS_MULTIPROC_DIR.
"""

import math
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from kvforensics.collector.alerts.reporter import AlertReporter
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.metrics.cache import REUSE_BUCKETS, CacheMetrics
from kvforensics.collector.metrics.coverage import CoverageCounters
from kvforensics.collector.peers.senders import KEY_MISMATCH, SILENT
from kvforensics.collector.peers.transfer_client import TransferClient
from kvforensics.collector.peers.transfer_server import TransferServer
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.probes.server import ProbeStatus

_PUBLISH_SECONDS = 0.25


def _metric(
    family: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    description: str,
    values: float | Mapping[Any, float],
    *labels: str,
) -> Metric:
    """With labels, `values` maps a label's value, or a tuple of several, to a number."""
    metric = family(f"kvforensics_{name}", description, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        label_values = key if isinstance(key, tuple) else [key]
        metric.add_metric(list(map(_valid_utf8, label_values)), float(value))
    return metric


_counter = partial(_metric, CounterMetricFamily)
_gauge = partial(_metric, GaugeMetricFamily)


def _valid_utf8(label: str) -> str:
    return label.encode(errors="replace").decode()


class MetricsExporter:
    def __init__(
        self,
        pipeline: EventPipeline,
        alerts: AlertWriter,
        reporter: AlertReporter,
        client: TransferClient | None,
        server: TransferServer | None,
    ) -> None:
        self.coverage = CoverageCounters(pipeline)
        self.caches = CacheMetrics(pipeline)
        self._pipeline = pipeline
        self._alerts = alerts
        self._reporter = reporter
        self._client = client
        self._server = server
        # The time, the lag and the metrics, as one value that the HTTP threads can read without a lock.
        self._published: tuple[float, float, list[Metric]] = (-math.inf, 0.0, [])
        self.publish(ProbeStatus(recording=False, engines=0, backlog_bytes=0, lag_seconds=0.0))
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def publish(self, status: ProbeStatus) -> None:
        if time.monotonic() - self._published[0] >= _PUBLISH_SECONDS:
            metrics = [
                *self._checker_metrics(),
                *self._guard_metrics(),
                *self._cache_metrics(),
                *self._own_metrics(status),
                *self._peer_metrics(),
            ]
            self._published = time.monotonic(), status.lag_seconds, metrics

    def collect(self) -> list[Metric]:
        """Called on the HTTP threads. A main loop that is stuck publishes nothing, which counts as lag too."""
        published_at, lag, metrics = self._published
        overdue = max(time.monotonic() - published_at - 2 * _PUBLISH_SECONDS, 0)
        return [*metrics, _gauge("lag_seconds", "Age of the oldest event not yet checked", lag + overdue)]

    def _checker_metrics(self) -> Iterator[Metric]:
        reporter = self._reporter
        ages = {labels: time.monotonic() - found_at for labels, found_at in reporter.last_found_at.items()}
        yield _counter("findings", "Findings, once for all ranks", reporter.finding_counts, "kind", "cause")
        yield _gauge("last_finding_age_seconds", "Time since the latest finding", ages, "kind", "cause")
        yield _counter("hazards", "Hazards, once for all ranks", reporter.hazard_counts, "kind")
        yield _counter("shared_prefix_hits", "Hits on another tenant's or salt's prefix", reporter.hit_counts, "kind")
        yield _counter("gaps", "Times that something went unrecorded", reporter.gap_count)
        yield _counter("requests", "Requests that have ended", self.coverage.requests, "verdict")
        yield _counter("read_positions", "Positions that ended requests read", self.coverage.positions, "result")
        yield _counter("fingerprints", "Slots fingerprinted, or skipped", self.coverage.fingerprints(), "result")

    def _guard_metrics(self) -> Iterator[Metric]:
        status = self._reporter.guard.status()
        findings = status.findings
        yield _gauge("guards", "Engines whose output waits for this collector", status.guards, "policy")
        yield _gauge("guard_missing", "1 once an engine has said that it cannot be guarded", status.is_missing)
        yield _counter("guard_stopped_requests", "Requests that a guard aborted", status.stopped_requests, "reason")
        yield _counter("guard_findings", "Findings under a guard, by what became of the output", findings, "output")
        yield _counter(
            "guard_delivered_requests", "Requests whose wrong output may have left", status.delivered_requests
        )
        yield _counter("guard_unchecked_tokens", "Tokens that left unchecked", status.unchecked_tokens, "reason")

    def _cache_metrics(self) -> Iterator[Metric]:
        pools = self.caches.pools.values()
        prompts = {pool.name: pool.hits.prompt_tokens for pool in pools}
        hits = {pool.name: pool.hits.hit_tokens for pool in pools}
        slots = {(pool.name, state): number for pool in pools for state, number in pool.slots.items()}
        yield _counter("prompt_tokens", "Tokens in the prompts of requests that got slots", prompts, "pool")
        yield _counter("hit_tokens", "Prompt tokens served from the prefix cache", hits, "pool")
        yield _gauge("slots", "Slots by what they hold; unscrubbed ones are free and hold KV", slots, "pool", "state")
        description = "Time from a slot's release to its next allocation"
        reuse = HistogramMetricFamily("kvforensics_slot_reuse_seconds", description, labels=["pool"])
        for pool in pools:
            pool.sort_waits()
            buckets = zip([*map(str, REUSE_BUCKETS), "+Inf"], pool.reused.cumsum().tolist(), strict=True)
            reuse.add_metric([_valid_utf8(pool.name)], list(buckets), pool.seconds_to_reuse)
        yield reuse

    def _own_metrics(self, status: ProbeStatus) -> Iterator[Metric]:
        storage = self._pipeline.storage()
        dropped = self._alerts.dropped_counts()
        yield _gauge("recording", "1 while recording, 0 on standby", status.recording)
        yield _gauge("engines", "Engine processes or ranks being recorded", status.engines)
        yield _gauge("backlog_bytes", "Events handed over and not yet checked", status.backlog_bytes)
        yield _gauge("writing", "0 while events are checked but cannot be stored", storage.writing)
        yield _gauge("storage_bytes", "Size of the capture", storage.bytes)
        yield _gauge("segments", "Segments in the capture", storage.segments)
        yield _gauge("pinned_segments", "Segments kept for their findings", storage.pinned)
        yield _counter("rotations", "Segments begun after the first", storage.rotations)
        yield _counter("warnings", "Warnings, printed or not", self._alerts.warning_counts(), "kind")
        yield _counter("alerts_dropped", "Lines left out in a storm, or by a slow outlet", dropped, "by")

    def _peer_metrics(self) -> Iterator[Metric]:
        senders = list(self._client.senders.by_address.values()) if self._client else []
        mismatches = dict.fromkeys(self._server.key_mismatches if self._server else (), True)
        mismatches |= {str(sender.address): sender.problem == KEY_MISMATCH for sender in senders}
        silent = {str(sender.address): sender.problem == SILENT for sender in senders}
        connected = {
            "sender": sum(sender.connected for sender in senders),
            "receiver": self._server.connected_count if self._server else 0,
        }
        receipts = self._client.receipt_counts if self._client else {}
        yield _gauge("peers_connected", "Collectors connected to this one", connected, "role")
        yield _gauge("peer_silent", "1 while a --peer does not answer", silent, "peer")
        yield _gauge("peer_key_mismatch", "1 while a peer has another key", mismatches, "peer")
        yield _counter("receipts", "Transfers received, by whether the sender's record came", receipts, "sender")
