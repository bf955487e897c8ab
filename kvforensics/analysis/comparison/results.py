"""What a comparison finds. The field names are the keys of `compare --json`."""

from dataclasses import dataclass

from kvforensics.analysis.results import EngineRelease, Finding, Summary
from kvforensics.analysis.slots.health import HealthFigures

# The status of a fault.
FIXED = "fixed"
UNPROVEN = "unproven"
PERSISTS = "persists"
NEW = "new"

# The outcome of a comparison, which may also be FIXED.
NOT_FIXED = "not fixed"
REGRESSED = "regressed"
COVERAGE_LOST = "coverage lost"
INCONCLUSIVE = "inconclusive"
CLEAN = "clean"
FAILING = (NOT_FIXED, REGRESSED, COVERAGE_LOST)


@dataclass(frozen=True)
class Occasions:
    """Counts of the requests that met a fault's condition."""

    struck: int  # those in BEFORE that read wrong KV
    before: int
    after: int
    needed: int | None  # how many AFTER needs to prove a fix; None if no number will do


@dataclass(frozen=True)
class FaultResult:
    example: Finding  # gives the title, kind and cause
    before: list[str]  # ids of findings
    after: list[str]
    status: str
    why: str
    condition: str | None = None
    trigger: str | None = None
    occasions: Occasions | None = None
    evidence: str | None = None


@dataclass(frozen=True)
class Quantiles:
    p50: float | None
    p99: float | None


@dataclass(frozen=True)
class Latency:
    """In seconds, of the requests that finished."""

    requests: int
    first_token: Quantiles
    per_token: Quantiles
    whole: Quantiles


@dataclass(frozen=True)
class CaptureFigures:
    verdict: str
    engines: list[EngineRelease]
    requests: int
    findings: int
    affected: int
    contained: int  # of the affected requests
    hazards: dict[str, int]
    gaps: int
    unverified: int
    witnesses: list[str]
    reached: dict[str, int]  # the number of requests in each circumstance
    latency: Latency
    pools: list[HealthFigures]  # of one rank each


@dataclass(frozen=True)
class ComparisonResult:
    outcome: str
    faults: list[FaultResult]
    coverage_lost: list[str]
    before: CaptureFigures
    after: CaptureFigures
    after_summary: Summary  # to say what was not observed
    is_reversed: bool  # AFTER was recorded before BEFORE
