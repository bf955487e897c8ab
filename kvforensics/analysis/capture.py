"""`kvforensics.open`, and the `Capture` that it returns: the public face of an `Analysis`, as tables and text."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis, analyze
from kvforensics.analysis.loading.options import LoadOptions, Time
from kvforensics.analysis.requests import block_tables, context, explanation, lineage
from kvforensics.analysis.reveal.revealing import reveal
from kvforensics.analysis.slots import health, history, tensors
from kvforensics.analysis.tenants import exposure, notification
from kvforensics.analysis.views import display, frames, terminal
from kvforensics.analysis.views.explanation import Explanation
from kvforensics.analysis.views.revelation import Revelation
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array

PathLike = str | os.PathLike[str]


class Capture:
    """A checked capture. A request is named by its id or, where ids repeat, by its number in `requests`."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis  # typed, for the report, the plots and the commands; not a public interface
        self.paths = analysis.paths

    @property
    def verdict(self) -> str:
        """`leak`, `corrupt`, `inconclusive` or `clean`."""
        return self.analysis.summary.verdict

    def to_dict(self) -> dict[str, Any]:
        """What `analyze --json` prints."""
        return self.analysis.summary.to_dict()

    def __repr__(self) -> str:
        return terminal.summary_text(self.analysis.summary)

    def _repr_html_(self) -> str:
        return display.summary_html(self.analysis.summary)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Each request's own verdict, the positions it rests on, and whether others read its KV (`exposed`)."""
        return frames.requests(self.analysis.requests)

    @cached_property
    def findings(self) -> pd.DataFrame:
        return frames.findings(self.analysis.summary)

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """The requests that the guard stopped, and the output tokens that it let through unchecked."""
        return frames.outputs(self.analysis.summary)

    @cached_property
    def hazards(self) -> pd.DataFrame:
        return frames.hazards(self.analysis.summary)

    @cached_property
    def coverage(self) -> pd.DataFrame:
        """For each pool, the witnesses that watched it and what they skipped."""
        return frames.coverage(self.analysis.summary)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        return frames.gaps(self.analysis.summary)

    @cached_property
    def devices(self) -> pd.DataFrame:
        """Samples of the GPUs, each true from `time` to `until`. What NVML did not tell is missing, never 0."""
        return frames.gpu_samples(self.analysis.gpus)

    @cached_property
    def tensors(self) -> pd.DataFrame:
        """The slots whose raw KV is stored, and when it was taken."""
        return tensors.tensor_table(self.analysis)

    @cached_property
    def exposures(self) -> pd.DataFrame:
        """For each foreign read, each tenant that had sent some of the text."""
        return frames.exposures(exposure.exposures(self.analysis))

    @cached_property
    def tenants(self) -> pd.DataFrame:
        """Whom to notify: each tenant is exposed, possibly exposed, contained, ruled out or unobserved."""
        return frames.tenants(notification.tenant_statuses(self.analysis))

    @cached_property
    def health(self) -> pd.DataFrame:
        """For each pool: occupancy, hit ratio, time from release to reuse, and KV that no request holds."""
        return health.health_table(self.analysis)

    def explain(self, request: str | int) -> Explanation:
        """For one request, by the engine's id or the gateway's: what it read, and whether its own text was read."""
        return Explanation(explanation.explain(self.analysis, request))

    def reveal(self, finding: str, model: PathLike, case: PathLike) -> Revelation:
        """The text that a finding exposed. `model` is a folder or a hub name. The reveal is logged in `case`."""
        return Revelation.of(reveal(self.analysis, finding, model, case))

    def witness(self, finding: str) -> pd.DataFrame:
        """The events that prove a finding, such as `"F1"`."""
        return frames.witness(self.analysis.finding(finding))

    def lineage(self, request: str | int) -> pd.DataFrame:
        """Every run of slots that the request held, wrote or read, with who claimed it before and after."""
        return lineage.lineage(self.analysis, request)

    def context(self, request: str | int) -> pd.DataFrame:
        """Runs of the positions that the request read, with who wrote them and whether they were right."""
        return context.context(self.analysis, request)

    def slot_history(self, slot: int, pool: str | None = None) -> pd.DataFrame:
        """All events that touched one slot."""
        return history.slot_history(*self.analysis.pool(pool), slot)

    def block_table(self, request: str | int, step: int | None = None) -> pd.DataFrame:
        """The table that the kernel was given at the request's last step, or its last one up to `step`."""
        return block_tables.block_table(self.analysis, request, step)

    def kv(self, slots: Iterable[int], pool: str | None = None, step: int | None = None) -> Array:
        """The slots' raw KV as last stored, up to `step`. It is as sensitive as the prompt."""
        return tensors.kv(*self.analysis.pool(pool), np.fromiter(slots, np.int64), step)


def analysis_of(capture: Capture) -> Analysis:
    """For public functions, which users may well give a path in place of a capture."""
    if not isinstance(capture, Capture):
        raise BadInput(f"give a capture from kvforensics.open(...), not a {type(capture).__name__}")
    return capture.analysis


def open(
    *paths: PathLike,
    tenants: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    trace: bool = True,
    since: Time | None = None,
    until: Time | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> Capture:
    """Check captures, each a folder, a folder of those, or one .h5 file. `tenants` is a gateway's request log.

    Without `trace` it takes less time and memory, and the first picture reads the capture again. With `since` or
    `until`, only the segments of that time are read. Many nodes are checked in `jobs` processes (by default, one for
    each core), or on the Dask cluster whose `scheduler` has that address.
    """
    if not paths:
        raise BadInput("give at least one capture folder or .h5 file")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise BadInput("give each path as an argument of its own; for a list, write kvforensics.open(*paths)")
    options = LoadOptions(
        tenants=tenants,
        columns=dict(columns or {}),
        trace=trace,
        since=since,
        until=until,
        jobs=jobs,
        scheduler=scheduler,
        time_zone=time_zone,
        date_order=date_order,
    )
    return Capture(analyze([Path(path).expanduser() for path in paths], options))
