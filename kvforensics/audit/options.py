"""What one audit is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from kvforensics.audit.deployment import Addresses
from kvforensics.audit.exploring import Bounds


@dataclass(frozen=True)
class Options:
    output: Path
    addresses: Addresses
    command: list[str]  # empty where the deployment is running already
    captures: list[Path]
    flags: list[list[str]]
    model: str | None
    seed: int
    bounds: Bounds
    start_seconds: float
    shrink_seconds: float
    required: set[str]  # beside those that always are
    skipped: set[str]
