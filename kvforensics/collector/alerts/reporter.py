"""Reports and counts the checker's new findings, hazards and gaps, each once for all ranks of a server."""

import itertools
import shlex
import time
from collections import Counter
from collections.abc import Hashable

from cachetools import LRUCache, TTLCache

from kvforensics.check.causes import CAUSES
from kvforensics.check.described import describe_finding
from kvforensics.check.rank_key import rank_key
from kvforensics.check.results import KINDS, CheckResults, RawFinding, RawHazard
from kvforensics.collector.alerts.guard import GuardReporter
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver

_MAX_RANK_SKEW_SECONDS = 60.0
_MAX_PREFIXES = 1 << 14
_ALERT_FIELDS = ("kind", "cause", "pool", "reader", "writer", "positions", "token_count", "origin")
# These counters start at 0, so that a Prometheus rule on `increase` sees the first. Others appear when they occur.
HAZARDS = (
    *("dangling-pointer", "unfilled-page", "double-release", "double-allocation", "release-during-transfer"),
    *("short-transfer", "cross-tenant-hit", "cross-salt-hit", "nan-in-masked-tail", "pool-smaller-than-context"),
    *("discarded-read", "unseen-write", "kv-kept-across-weight-update", "request-id-in-use"),
    *("shared-gpu", "uncorrected-ecc"),
)


class AlertReporter(PipelineObserver):
    def __init__(self, pipeline: EventPipeline, alerts: AlertWriter, capture: str) -> None:
        self.finding_counts = dict.fromkeys(itertools.product(KINDS, CAUSES), 0)
        self.last_found_at: dict[tuple[str, str], float] = {}
        self.hazard_counts = Counter(dict.fromkeys(HAZARDS, 0))
        self.hit_counts = Counter({"cross-tenant-hit": 0, "cross-salt-hit": 0})
        self.gap_count = 0
        self.guard = GuardReporter(pipeline, alerts)
        self._prefixes: LRUCache[tuple[str, int], bool] = LRUCache(_MAX_PREFIXES)
        self._pipeline = pipeline
        self._alerts = alerts
        self._next_command = shlex.join(["kvforensics", "analyze", capture])
        self._counts_by_rank: TTLCache[Hashable, Counter[object]] = TTLCache(1 << 14, _MAX_RANK_SKEW_SECONDS)
        self._mark_all_seen()

    @property
    def _results(self) -> CheckResults:
        return self._pipeline.state.results

    def _is_new(self, what: Hashable, pool: int, *requests: int) -> bool:
        """False if another rank has reported it already. Ids can be reused, so each rank's repeats are counted."""
        results = self._results
        if not pool and not requests[0]:
            return True
        source = results.pools[pool].source if pool else results.requests[requests[0]].source
        key = rank_key(results, source, pool, *requests)
        if key is None:
            return True
        rank = results.sources[source].get("rank")
        counts = self._counts_by_rank.get((what, key), Counter())
        highest = max(counts.values(), default=0)
        counts[rank] += 1
        self._counts_by_rank[what, key] = counts
        return counts[rank] > highest

    def on_finding(self, finding: RawFinding) -> None:
        what = finding.kind, finding.cause
        if not self._is_new(what, finding.pool, finding.reader, finding.writer):
            return
        self.finding_counts[what] += 1
        self.last_found_at[what] = time.monotonic()
        fields = describe_finding(self._results, finding).to_dict()
        self.guard.report_finding(
            finding, {name: fields[name] for name in _ALERT_FIELDS} | {"next": self._next_command}
        )

    def poll(self) -> None:
        results = self._results
        for gap in results.gaps[self._gaps_seen :]:
            self.gap_count += 1
            self._alerts.warn("gap", gap.why)
        for hazard in itertools.islice(reversed(results.hazards.values()), len(results.hazards) - self._hazards_seen):
            if self._is_new(hazard.kind, hazard.pool, hazard.request, hazard.other):
                self._count(hazard)
        self._mark_all_seen()

    def _count(self, hazard: RawHazard) -> None:
        """A shared prefix is one hazard, however many requests hit it."""
        if hazard.prefix:
            self.hit_counts[hazard.kind] += 1
            if self._prefixes.get((hazard.kind, hazard.prefix)):
                return
            self._prefixes[hazard.kind, hazard.prefix] = True
        self.hazard_counts[hazard.kind] += 1

    def _mark_all_seen(self) -> None:
        self._gaps_seen = len(self._results.gaps)
        self._hazards_seen = len(self._results.hazards)

    def before_rotation(self) -> None:
        self.poll()

    def after_rotation(self) -> None:
        self._mark_all_seen()

    def close(self) -> None:
        self.poll()
