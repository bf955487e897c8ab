"""How captures are to be opened."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from kvforensics.errors import BadInput
from kvforensics.gateway.values import moment_or_ago
from kvforensics.store.spans import Span

Time = str | float | datetime


def window(since: Time | None, until: Time | None) -> Span:
    start = -math.inf if since is None else moment_or_ago(since)
    stop = math.inf if until is None else moment_or_ago(until)
    if start > stop:
        raise BadInput("--since is later than --until; swap them")
    return Span(start, stop)


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `kvforensics.open`."""

    tenants: str | os.PathLike[str] | None = None  # a gateway's log
    columns: Mapping[str, str] = field(default_factory=dict)
    trace: bool = True
    since: Time | None = None
    until: Time | None = None
    jobs: int | None = None
    scheduler: str | None = None
    # "keep" saves the results of a large capture. "recall" also uses saved results in place of a check.
    cache: Literal["keep", "recall"] | None = None
    time_zone: str | None = None  # of the log's times
    date_order: str | None = None
    log_needs_ids: bool = True  # False where the log also gives an estimate, as in a case or a report

    def __post_init__(self) -> None:
        if (self.columns or self.time_zone or self.date_order) and self.tenants is None:
            raise BadInput("columns, a time zone and a date order are a gateway's log's; give that too, with --tenants")
        if self.jobs is not None and (self.jobs < 1 or self.scheduler):
            raise BadInput("--jobs is a number of processes on this machine, from 1; give it or --scheduler, not both")

    @property
    def log(self) -> Path | None:
        return None if self.tenants is None else Path(self.tenants).expanduser()

    @property
    def flags(self) -> list[str]:
        """The command-line flags that give the same results."""
        return [*_flags(tenants=self.tenants), *self.log_flags, *self.window_flags]

    @property
    def log_flags(self) -> list[str]:
        """Those that say how the log is read."""
        columns = [f"--column={name}={header}" for name, header in self.columns.items()]
        return columns + _flags(time_zone=self.time_zone, date_order=self.date_order)

    @property
    def window_flags(self) -> list[str]:
        return _flags(since=self.since, until=self.until)


def _flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
