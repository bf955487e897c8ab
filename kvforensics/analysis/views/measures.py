"""The rows of a comparison's table. The terminal, the report and the picture all show these."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

from kvforensics.analysis.comparison import circumstances
from kvforensics.analysis.comparison.results import ComparisonResult
from kvforensics.analysis.results import EngineRelease
from kvforensics.analysis.slots.health import HealthFigures

CAPTURE = "Capture"
HAZARDS = "Hazards"
COVERAGE = "Coverage"
REQUESTS = "Requests"
POOL = "Pool"
LATENCY = "Latency"
AFFECTED = "that read wrong KV"

_ABSENT = "-"
_TIMINGS = {"first_token": "to the first token", "per_token": "for each further token", "whole": "to the end"}


def count(value: float) -> str:
    return f"{value:,.0f}"


def share(value: float) -> str:
    return f"{value:.1%}"


def seconds(value: float) -> str:
    return f"{value:,.2f} s" if value >= 1 else f"{value * 1000:,.1f} ms"


def _names(names: list[str]) -> str:
    return ", ".join(names) or _ABSENT


def _engines(releases: list[EngineRelease]) -> str:
    return _names([f"{release.engine} {release.version or ''}".rstrip() for release in releases])


_POOL_MEASURES = {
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
    formatter: Callable[[Any], str] = count
    pool: str | None = None

    @property
    def heading(self) -> str:
        return self.topic if self.pool is None else f"{self.topic} {self.pool}"

    def formatted(self) -> tuple[str, str]:
        before, after = (_ABSENT if value is None else self.formatter(value) for value in self.values)
        return before, after


def _paired_pools(result: ComparisonResult) -> list[tuple[str, HealthFigures | None, HealthFigures | None]]:
    """By name, unless each side has only one: engines name their pools differently."""
    old = {pool.pool: pool for pool in result.before.pools}
    new = {pool.pool: pool for pool in result.after.pools}
    if len(old) == len(new) == 1:
        return [(" / ".join(old | new), result.before.pools[0], result.after.pools[0])]
    # Alternate between the sides, so that both are among the few that are shown.
    names = dict.fromkeys(name for pair in zip_longest(old, new) for name in pair if name is not None)
    return [(name, old.get(name), new.get(name)) for name in names]


def side_by_side(result: ComparisonResult) -> Iterator[Measure]:
    before = result.before
    after = result.after

    def both(field: str) -> tuple[Any, Any]:
        return attrgetter(field)(before), attrgetter(field)(after)

    yield Measure(CAPTURE, "engine", both("engines"), _engines)
    yield Measure(CAPTURE, "verdict", both("verdict"), str)
    yield Measure(CAPTURE, "findings", both("findings"))
    for kind in before.hazards | after.hazards:
        yield Measure(HAZARDS, kind, (before.hazards.get(kind, 0), after.hazards.get(kind, 0)))
    yield Measure(COVERAGE, "gaps", both("gaps"))
    yield Measure(COVERAGE, "requests with unverified reads", both("unverified"))
    yield Measure(COVERAGE, "witnesses", both("witnesses"), _names)
    yield Measure(REQUESTS, "in all", both("requests"))
    yield Measure(REQUESTS, AFFECTED, both("affected"))
    if before.contained or after.contained:
        yield Measure(REQUESTS, "of those, contained by the guard", both("contained"))
    for name, words in circumstances.WORDS.items():
        if before.reached[name] or after.reached[name]:
            yield Measure(REQUESTS, f"that {words}", (before.reached[name], after.reached[name]))
    for pool, old, new in _paired_pools(result):
        for field, (words, formatter) in _POOL_MEASURES.items():
            yield Measure(POOL, words, (getattr(old, field, None), getattr(new, field, None)), formatter, pool)
    yield Measure(LATENCY, "requests timed", both("latency.requests"))
    if before.latency.requests or after.latency.requests:
        for field, words in _TIMINGS.items():
            for quantile in ("p50", "p99"):
                yield Measure(LATENCY, f"{words}, {quantile}", both(f"latency.{field}.{quantile}"), seconds)
