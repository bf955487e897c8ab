"""What the checker has newly found: findings, hazards and gaps, each told once for all ranks of a server."""

import itertools
import shlex
import time
from collections import Counter
from collections.abc import Hashable

from kvforensics.check.results import CAUSES, KINDS, CheckResults, RawFinding
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live.part import Part
from kvforensics.collector.live.recent import Recent
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.events.model import Record
from kvforensics.events.runs import count

_RANKS_APART_SECONDS = 60.0
# Counted from 0, so that a rule on `increase` sees the first. Any other kind appears when it occurs.
HAZARDS = (
    *("dangling-pointer", "unfilled-page", "double-release", "double-allocation", "release-during-transfer"),
    *("short-transfer", "cross-tenant-hit", "cross-salt-hit", "nan-in-masked-tail", "pool-smaller-than-context"),
    *("discarded-read", "unseen-write", "kv-kept-across-weight-update", "request-id-in-use"),
    *("shared-gpu", "uncorrected-ecc"),
)


class AlertReporter(Part):
    def __init__(self, pipeline: EventPipeline, lines: AlertWriter, capture: str) -> None:
        self.findings = dict.fromkeys(itertools.product(KINDS, CAUSES), 0)
        self.last_found: dict[tuple[str, str], float] = {}
        self.hazards = Counter(dict.fromkeys(HAZARDS, 0))
        self.gaps = 0
        self._pipeline, self._lines = pipeline, lines
        self._next = shlex.join(["kvforensics", "analyze", capture])
        self._by_rank: Recent[Hashable, tuple[float, Counter[object]]] = Recent(1 << 14)
        self.after_rotation()

    @property
    def _results(self) -> CheckResults:
        return self._pipeline.checker.state.results

    def _is_new(self, what: Hashable, pool: int, *requests: int) -> bool:
        """An id may be used again, so it is new whenever one rank has had it more often than any other."""
        results = self._results
        if not pool and not requests[0]:
            return True
        number = results.pools[pool].source if pool else results.requests[requests[0]].source
        if "server" not in (source := results.sources.get(number, {})):
            return True
        place = sum(each.source == number for other, each in results.pools.items() if other <= pool)
        names = tuple(results.requests[each].info.get("name") if each else None for each in requests)
        key, now = (what, source["server"], place, names), time.monotonic()
        when, times = self._by_rank.get(key, (now, Counter()))
        if now - when > _RANKS_APART_SECONDS:
            times.clear()
        most = max(times.values(), default=0)
        times[source.get("rank")] += 1
        self._by_rank.put(key, (now, times))
        return times[source.get("rank")] > most

    def _who(self, request: int) -> Record | None:
        if not request:
            return None
        info = self._results.requests[request].info
        return {"request": info.get("client_id", info.get("name")), "tenant": info.get("tenant")}

    def found(self, finding: RawFinding) -> None:
        what = finding.kind, finding.cause
        if not self._is_new(what, finding.pool, finding.reader, finding.writer):
            return
        self.findings[what] += 1
        self.last_found[what] = time.monotonic()
        origin = finding.origin
        self._lines.finding(
            {
                "kind": finding.kind,
                "cause": finding.cause,
                "pool": self._results.pools[finding.pool].info["name"],
                "reader": self._who(finding.reader),
                "writer": self._who(finding.writer),
                "positions": finding.positions.tolist(),
                "token_count": count(finding.positions),
                "origin": {"reader": self._who(origin.reader), "writer": self._who(origin.writer)} if origin else None,
                "next": self._next,
            }
        )

    def poll(self) -> None:
        results = self._results
        for gap in results.gaps[self._gaps_told :]:
            self.gaps += 1
            self._lines.warn("gap", gap.why)
        for hazard in itertools.islice(reversed(results.hazards.values()), len(results.hazards) - self._hazards_told):
            self.hazards[hazard.kind] += self._is_new(hazard.kind, hazard.pool, hazard.request, hazard.other)
        self.after_rotation()

    def before_rotation(self) -> None:
        self.poll()

    def after_rotation(self) -> None:
        self._gaps_told, self._hazards_told = len(self._results.gaps), len(self._results.hazards)

    def close(self) -> None:
        self.poll()
