"""The figures that stand side by side. The terminal, the report and the picture all show these."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from kvforensics.analysis.comparison import circumstances
from kvforensics.events.model import Record

CAPTURE, HAZARDS, COVERAGE = "Capture", "Hazards", "Coverage"
REQUESTS, POOL, LATENCY = "Requests", "Pool", "Latency"
AFFECTED = "that read wrong KV"
ABSENT = "-"
_TIMINGS = {"first_token": "to the first token", "per_token": "for each further token", "whole": "to the end"}


def count(value: float) -> str:
    return f"{value:,.0f}"


def share(value: float) -> str:
    return f"{value:.1%}"


def seconds(value: float) -> str:
    return f"{value:,.2f} s" if value >= 1 else f"{value * 1000:,.1f} ms"


def _names(names: list[str]) -> str:
    return ", ".join(names) or ABSENT


def _engines(releases: list[Record]) -> str:
    return _names([" ".join(map(str, filter(None, each.values()))) for each in releases])


_OF_A_POOL = {
    "slots": ("slots", count),
    "peak_occupancy": ("peak occupancy", share),
    "hit_ratio": ("hit ratio", share),
    "reused_slots": ("slots reused", count),
    "median_seconds_to_reuse": ("release to reuse, median", seconds),
    "peak_unscrubbed": ("unscrubbed free slots, peak", count),
}


class Measure(NamedTuple):
    topic: str
    name: str
    values: tuple[Any, Any]  # BEFORE's and AFTER's; None where a capture does not show it
    unit: Callable[[Any], str] = count
    pool: str | None = None

    @property
    def heading(self) -> str:
        return self.topic if self.pool is None else f"{self.topic} {self.pool}"

    def worded(self) -> tuple[str, str]:
        before, after = (ABSENT if each is None else self.unit(each) for each in self.values)
        return before, after


def _paired(before: list[Record], after: list[Record]) -> list[tuple[str, Record, Record]]:
    """By name, unless each side has only one: engines name their pools differently."""
    old, new = ({each["pool"]: each for each in side} for side in (before, after))
    if len(old) == len(new) == 1:
        return [(" / ".join(old | new), before[0], after[0])]
    # Each side in turn, so that both are among the first few.
    names = dict.fromkeys(name for pair in zip_longest(old, new) for name in pair if name is not None)
    return [(name, old.get(name, {}), new.get(name, {})) for name in names]


def side_by_side(result: Record) -> Iterator[Measure]:
    def both(*path: str) -> tuple[Any, Any]:
        before, after = result["before"], result["after"]
        for key in path:
            before, after = before.get(key, 0), after.get(key, 0)
        return before, after

    yield Measure(CAPTURE, "engine", both("engines"), _engines)
    yield Measure(CAPTURE, "verdict", both("verdict"), str)
    yield Measure(CAPTURE, "findings", both("findings"))
    for kind in result["before"]["hazards"] | result["after"]["hazards"]:
        yield Measure(HAZARDS, kind, both("hazards", kind))
    yield Measure(COVERAGE, "gaps", both("gaps"))
    yield Measure(COVERAGE, "requests with unverified reads", both("unverified"))
    yield Measure(COVERAGE, "witnesses", both("witnesses"), _names)
    yield Measure(REQUESTS, "in all", both("requests"))
    yield Measure(REQUESTS, AFFECTED, both("affected"))
    for name, words in circumstances.WORDS.items():
        if any(counts := both("reached", name)):
            yield Measure(REQUESTS, f"that {words}", counts)
    for pool, old, new in _paired(*both("pools")):
        for key, (words, unit) in _OF_A_POOL.items():
            yield Measure(POOL, words, (old.get(key), new.get(key)), unit, pool)
    yield Measure(LATENCY, "requests timed", both("latency", "requests"))
    for key, words in _TIMINGS.items():
        for quantile in ("p50", "p99") if any(both("latency", "requests")) else ():
            yield Measure(LATENCY, f"{words}, {quantile}", both("latency", key, quantile), seconds)
