"""What an analysis found. `Summary.to_dict()` is `analyze --json`; docs/reference.md describes its fields."""

from dataclasses import dataclass

from kvforensics.check.described import (
    EccError,
    Finding,
    Hazard,
    JsonFields,
    Moment,
    Party,
    Runs,
    SharedPrefix,
    WitnessEvent,
)

__all__ = [
    "CoverageSummary",
    "DeviceSummary",
    "EccError",
    "EngineRelease",
    "Finding",
    "Gap",
    "GpuSummary",
    "GuardSummary",
    "GuardedOutput",
    "Hazard",
    "JsonFields",
    "Moment",
    "Party",
    "PoolCoverage",
    "Request",
    "Runs",
    "SharedPrefix",
    "Summary",
    "Unsampled",
    "UnverifiedRequest",
    "WitnessEvent",
]

SCHEMA = 1
# Roles of witness events whose time is that of a fingerprint. The write itself came earlier.
NOTICED_ROLES = ("landed", "changed")


@dataclass
class Request(JsonFields):
    """One sequence on one server, over all of that server's ranks."""

    number: int
    request: str  # the id that the client saw
    sequence: str  # the engine's own id
    tenant: str | None
    verdict: str
    exposed: bool  # another request read its KV
    status: str
    arrived: float | None
    ended: float | None
    prompt_length: int
    length: int
    reads: int
    verified: Runs
    wrong: Runs
    unverified: Runs
    pools: list[str]
    response: int = 0  # the number of its response's first request
    sent_to: int | None = None  # the number of the request on another server that took over its KV


@dataclass(frozen=True)
class Gap(JsonFields):
    """Something that was not observed."""

    why: str
    pool: str | None
    slots: Runs
    when: Moment
    since: float | None
    until: float | None


@dataclass(frozen=True)
class UnverifiedRequest(JsonFields):
    request: str
    tenant: str | None
    positions: Runs


@dataclass(frozen=True)
class PoolCoverage(JsonFields):
    pool: str
    engine: str | None
    gpu: str | None
    slots: int
    page: int
    witnesses: list[str]
    fingerprints: int
    fingerprints_skipped: int
    tensors: int
    tensors_skipped: int
    observed: list[list[float]]  # spans of time
    node: str | None


@dataclass(frozen=True)
class CoverageSummary(JsonFields):
    requests: int
    gaps: list[Gap]
    reads: int
    unverified: list[UnverifiedRequest]
    cut_short: list[str]
    witnesses: list[str]
    pools: list[PoolCoverage]
    since: float | None
    until: float | None

    @property
    def is_complete(self) -> bool:
        """There were reads, all of them were verified, and nothing went unobserved."""
        return self.reads > 0 and not self.gaps and not self.unverified


@dataclass(frozen=True)
class GpuSummary(JsonFields):
    """What NVML did not tell is None, never 0."""

    uuid: str
    name: str | None
    driver: str | None
    mig: bool | None
    parent: str | None
    memory_total: int | None
    pools: list[str]
    samples: int
    peak_memory_used: int | None
    ecc_counter: str | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    new_ecc_corrected: int | None
    new_ecc_uncorrected: int | None
    other_processes: int | None
    other_pids: list[int]


@dataclass
class Unsampled(JsonFields):
    """A stretch of time without samples of a GPU."""

    uuid: str | None
    since: float
    until: float
    why: str


@dataclass(frozen=True)
class DeviceSummary(JsonFields):
    gpus: list[GpuSummary]
    unsampled: list[Unsampled]


@dataclass(frozen=True)
class GuardedOutput(JsonFields):
    """Output tokens of one request that the guard stopped, or let through unchecked."""

    request: str
    tenant: str | None
    number: int | None  # None if the request is not in the capture
    outcome: str
    reason: str
    tokens: list[int]  # [start, stop), counted from its first output token. Of a stop: those that were being held
    time: float | None
    too_late: bool  # of a stop: output from the step that caused it may have left already


@dataclass(frozen=True)
class GuardSummary(JsonFields):
    policies: list[str]
    stopped: list[GuardedOutput]
    unchecked: list[GuardedOutput]
    unguarded: list[str]  # why an engine had no guard, although one was asked for


@dataclass(frozen=True, kw_only=True)
class Summary(JsonFields):
    schema: int = SCHEMA
    verdict: str
    findings: list[Finding]
    hazards: list[Hazard]
    coverage: CoverageSummary
    devices: DeviceSummary
    guard: GuardSummary | None = None


@dataclass(frozen=True)
class EngineRelease(JsonFields):
    engine: str
    version: str | None
