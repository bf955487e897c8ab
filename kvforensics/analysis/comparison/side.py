"""One side of a comparison: its requests as a client sent them, and the figures that are shown beside the other's."""

from collections import Counter

import numpy as np
import pandas as pd

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.comparison import circumstances
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.findings.summary import releases
from kvforensics.analysis.scope import client_requests, trigger
from kvforensics.analysis.views import wording
from kvforensics.events.model import Record

_HEALTH = ("hit_ratio", "peak_occupancy", "reused_slots", "median_seconds_to_reuse", "peak_unscrubbed")
_TIMINGS = ("first_token", "per_token", "whole")


class Side:
    def __init__(self, capture: Capture) -> None:
        self.capture, self.summary = capture, capture._summary
        self.faults = mechanisms.grouped(self.summary["findings"])
        self.sizes = trigger.sizes(capture)
        self._groups = capture._responses.prompts
        self._rows = {each["number"]: row for row, group in enumerate(self._groups) for each in group}
        # A row for each request that a client sent, and a column for each circumstance.
        self.requests = client_requests.cases(capture).astype({"prompt_tokens": np.int64, "output_tokens": np.int64})
        self.requests.attrs["sources"] = {}  # so that it can be queried as a gateway's log is
        self.prefilled = np.full(len(self._groups), np.nan)
        self._observe()

    def _observe(self) -> None:
        met = {name: np.zeros(len(self._groups), np.bool_) for name in circumstances.WORDS}
        for part in self.capture._parts:
            seen, lead = circumstances.observe(part), self.capture._ranks.canonical
            rows = np.array([0, *(self._rows[lead(number + part.offset)] for number in part.results.requests)])
            for name, column in seen.met.items():
                met[name][rows[1:][column[1:]]] = True
            np.fmin.at(self.prefilled, rows[list(seen.prefilled)], list(seen.prefilled.values()))
        met[circumstances.REFUSED][:] = list(map(_refused, self._groups))
        for name, column in met.items():
            self.requests[name] = column

    def row(self, number: int) -> int:
        return self._rows[number]

    def span(self, row: int) -> tuple[float | None, float | None]:
        """Its arrival, and its end if it has one."""
        group = self._groups[row]
        ends = [each["ended"] for each in group]
        return group[0]["arrived"], max(ends) if all(ends) else None

    def shows(self, hazard: str) -> bool:
        return any(each["kind"] == hazard for each in self.summary["hazards"])

    @property
    def fully_observed(self) -> bool:
        return not wording.why_not_clean(self.summary)

    def record(self) -> Record:
        summary, coverage = self.summary, self.summary["coverage"]
        return {
            "verdict": summary["verdict"],
            "engines": releases(self.capture._parts),
            "requests": len(self.requests),
            "findings": len(summary["findings"]),
            "affected": len({self.row(each["reader_number"]) for each in summary["findings"]}),
            "hazards": dict(Counter(each["kind"] for each in summary["hazards"])),
            "gaps": len(coverage["gaps"]),
            "unverified": len(coverage["unverified"]),
            "witnesses": coverage["witnesses"],
            "reached": {name: int(self.requests[name].sum()) for name in circumstances.WORDS},
            "latency": self._latency(),
            "pools": self._pools(),
        }

    def _pools(self) -> list[Record]:
        """One rank stands for all, as they allocate alike."""
        health = self.capture._health
        firsts = {self.capture._ranks.pool_key(name): name for name in reversed(health)}
        records = (each.record() for name, each in health.items() if name in firsts.values())
        return [{key: _plain(each.get(key)) for key in ("pool", "slots", *_HEALTH)} for each in records]

    def _latency(self) -> Record:
        """Of the requests that finished, by the engine's clock."""
        timings = []
        for row, (group, outputs) in enumerate(zip(self._groups, self.requests["output_tokens"], strict=True)):
            arrived, ended = self.span(row)
            if arrived and ended and all(each["status"] == "finished" for each in group):
                prefilled = self.prefilled[row]
                timings.append(
                    (prefilled - arrived, (ended - prefilled) / outputs if outputs else np.nan, ended - arrived)
                )
        table = pd.DataFrame(timings, columns=_TIMINGS, dtype=float)
        # Clocks of several hosts can put an effect before its cause.
        quantiles = table.where(table >= 0).quantile([0.5, 0.99], interpolation="higher")
        figures = {name: dict(zip(("p50", "p99"), map(_plain, quantiles[name]), strict=True)) for name in _TIMINGS}
        return {"requests": len(timings), **figures}


def _refused(group: list[Record]) -> bool:
    rejecting = {tuple(each["pools"]) for each in group if each["status"] == "rejected"}
    return bool(rejecting and {tuple(each["pools"]) for each in group} - rejecting)


def _plain(value: object) -> object:
    """As JSON has it."""
    if isinstance(value, float) and np.isnan(value):
        return None
    return value.item() if isinstance(value, np.generic) else value
