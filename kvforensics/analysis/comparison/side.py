"""One side of a comparison: its requests as clients sent them, and its figures."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from kvforensics.analysis.comparison import circumstances
from kvforensics.analysis.comparison.results import CaptureFigures, Latency, Quantiles
from kvforensics.analysis.core import Analysis
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.results import Finding, Request
from kvforensics.analysis.scope.client_requests import client_requests
from kvforensics.analysis.scope.conditions import engine_sizes
from kvforensics.analysis.slots.health import HealthFigures, PoolHealthHistory, pool_health
from kvforensics.events.runs import Array


class ComparedCapture:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.findings = analysis.summary.findings
        self.faults = mechanisms.group_by_mechanism(self.findings)
        self.sizes = engine_sizes(analysis)
        self._groups = analysis.index.prompts
        self.rows = {request.number: row for row, group in enumerate(self._groups) for request in group}
        # A row for each request that a client sent. It is queried like a gateway's log.
        self.requests = client_requests(analysis, self.findings).astype(
            {"tenant": "string", "prompt_tokens": np.int64, "output_tokens": np.int64}
        )
        self.prefilled_at = np.full(len(self._groups), np.nan)
        self.gave_up_a_transfer = False
        self._add_circumstances()

    def _add_circumstances(self) -> None:
        """Add a boolean column to `requests` for each circumstance."""
        columns = {name: np.zeros(len(self._groups), np.bool_) for name in circumstances.WORDS}
        index = self.analysis.index
        for stream in self.analysis.streams:
            seen = circumstances.observe(stream)
            self.gave_up_a_transfer |= seen.gave_up_a_transfer
            rows = np.array([0, *(self.rows[index.canonical_of(stream, local)] for local in stream.results.requests)])
            for name, mask in seen.met.items():
                columns[name][rows[1:][mask[1:]]] = True
            np.fmin.at(self.prefilled_at, rows[list(seen.prefilled)], list(seen.prefilled.values()))
        columns[circumstances.REFUSED][:] = list(map(_rejected_on_one_side, self._groups))
        for name, column in columns.items():
            self.requests[name] = column

    def reader_rows(self, findings: list[Finding]) -> list[int]:
        return [self.rows[finding.reader_number] for finding in findings]

    def span(self, row: int) -> tuple[float | None, float | None]:
        """The request's arrival, and its end if all its sequences have ended."""
        group = self._groups[row]
        ends = [request.ended for request in group if request.ended]
        return group[0].arrived, max(ends) if len(ends) == len(group) else None

    def has_hazard(self, kind: str) -> bool:
        return any(hazard.kind == kind for hazard in self.analysis.summary.hazards)

    def figures(self) -> CaptureFigures:
        summary = self.analysis.summary
        affected = set(self.reader_rows(self.findings))
        delivered = set(self.reader_rows([finding for finding in self.findings if not finding.contained]))
        return CaptureFigures(
            verdict=summary.verdict,
            engines=self.analysis.releases,
            requests=len(self.requests),
            findings=len(self.findings),
            affected=len(affected),
            contained=len(affected - delivered),
            hazards=dict(Counter(hazard.kind for hazard in summary.hazards)),
            gaps=len(summary.coverage.gaps),
            unverified=len(summary.coverage.unverified),
            witnesses=summary.coverage.witnesses,
            reached={name: int(self.requests[name].sum()) for name in circumstances.WORDS},
            latency=self._latency(),
            pools=self._pools(),
        )

    def _pools(self) -> list[HealthFigures]:
        """The figures of each pool's first rank, since all ranks allocate the same slots."""
        first_ranks: dict[Hashable, PoolHealthHistory] = {}
        for name, history in pool_health(self.analysis).items():
            first_ranks.setdefault(self.analysis.index.pool_key(name), history)
        return [history.figures() for history in first_ranks.values()]

    def _latency(self) -> Latency:
        timings = []
        for row, output_tokens in enumerate(self.requests["output_tokens"]):
            arrived, ended = self.span(row)
            if arrived and ended and all(request.status == "finished" for request in self._groups[row]):
                prefilled = self.prefilled_at[row]
                per_token = (ended - prefilled) / output_tokens if output_tokens else np.nan
                timings.append((prefilled - arrived, per_token, ended - arrived))
        return Latency(len(timings), *map(_quantiles, np.array(timings).reshape(-1, 3).T))


def _quantiles(seconds: Array) -> Quantiles:
    seconds = seconds[seconds >= 0]  # the clocks of several hosts can put an effect before its cause
    if not len(seconds):
        return Quantiles(None, None)
    return Quantiles(*np.quantile(seconds, [0.5, 0.99], method="higher").tolist())


def _rejected_on_one_side(group: list[Request]) -> bool:
    servers = {tuple(request.pools) for request in group}
    rejecting = {tuple(request.pools) for request in group if request.status == "rejected"}
    return bool(rejecting and servers - rejecting)
