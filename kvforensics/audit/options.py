"""The options of one audit."""

from dataclasses import dataclass
from pathlib import Path

from kvforensics.audit.deployment import ServerAddresses


@dataclass(frozen=True)
class AuditOptions:
    output: Path
    addresses: ServerAddresses
    command: list[str]  # empty if the deployment is running already
    captures: list[Path]  # of a running deployment
    flags: list[list[str]]  # of a running deployment's servers
    model: str | None
    seed: int
    seconds: float
    max_requests: int
    start_seconds: float
    shrink_seconds: float
    restarts: int  # of an engine that stops during the traffic
    keep_going: bool  # after a wrong cache hit
    required: set[str]  # scenarios, in addition to those that are always required
    skipped: set[str]
