"""What one audit is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from kvforensics.audit.deployment import ServerAddresses
from kvforensics.audit.exploration import TrafficBudget


@dataclass(frozen=True)
class AuditOptions:
    output: Path
    addresses: ServerAddresses
    command: list[str]  # empty where the deployment is running already
    captures: list[Path]
    flags: list[list[str]]
    model: str | None
    seed: int
    bounds: TrafficBudget
    start_seconds: float
    shrink_seconds: float
    required: set[str]  # beside those that always are
    skipped: set[str]
