"""The public functions that take a `Capture`. Each asks a question of its `Analysis`, and adds a view to the answer."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path

import pandas as pd

from kvforensics.analysis.capture import Capture, PathLike, analysis_of
from kvforensics.analysis.capture import open as open_capture
from kvforensics.analysis.comparison import comparing
from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.redaction.exporting import export
from kvforensics.analysis.scope.estimate import ScopeQuery, estimate_scope, parse_restart
from kvforensics.analysis.scope.trigger import find_trigger
from kvforensics.analysis.views import comparison as comparison_view
from kvforensics.analysis.views.measures import side_by_side
from kvforensics.analysis.views.scope import Scope, Trigger
from kvforensics.events.model import Record
from kvforensics.gateway.reading import read_log
from kvforensics.store.folder import find_captures


def trigger(capture: Capture) -> Trigger:
    """`condition` is in words and `where` is for `scope`; both are None if nothing separates the requests."""
    return Trigger(find_trigger(analysis_of(capture)))


def scope(
    log: PathLike,
    capture: Capture | None = None,
    *,
    where: str | None = None,
    only: str | None = None,
    restarts: Iterable[str | datetime] = (),
    pool_size: int | None = None,
    columns: Mapping[str, str] | None = None,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> Scope:
    """The responses in `log` that meet `where`, or else the capture's trigger, and the tenants that they could read."""
    analysis = analysis_of(capture) if capture else None
    found = find_trigger(analysis) if analysis else None
    if isinstance(restarts, str):
        restarts = [restarts]
    restart_times = [parse_restart(str(restart), time_zone) for restart in restarts]
    query = ScopeQuery(found, where, "true" if only is None else only, restart_times, pool_size, time_zone)
    rows = read_log(log, columns, time_zone=time_zone, date_order=date_order)
    return Scope(**vars(estimate_scope(rows, analysis, query)))


def export_redacted(
    capture: Capture, folder: PathLike, findings: Iterable[str] | None = None, minimal: bool = True
) -> Path:
    """Write a redacted copy into a new folder, and return that folder.

    A minimal copy has only the requests that `findings` need: by default, the first of each kind and cause.
    """
    return export(analysis_of(capture), Path(folder), findings, minimal).folder


class Comparison:
    """Two captures side by side, and whether the first one's faults are fixed in the second."""

    def __init__(self, before: Capture, after: Capture) -> None:
        self.before = before
        self.after = after
        self.result = comparing.compare(before.analysis, after.analysis)

    @property
    def outcome(self) -> str:
        """`fixed`, `clean`, `inconclusive`, `coverage lost`, `not fixed` or `regressed`."""
        return self.result.outcome

    @cached_property
    def faults(self) -> pd.DataFrame:
        """Each is `fixed`, `unproven`, `persists` or `new`."""
        return frame(self.to_dict()["faults"], "status kind cause before after why condition trigger evidence")

    @cached_property
    def table(self) -> pd.DataFrame:
        """The figures side by side, as they are shown. `to_dict` has them as numbers."""
        rows = [(measure.heading, measure.name, *measure.formatted()) for measure in side_by_side(self.result)]
        return pd.DataFrame(rows, columns=["topic", "measure", "before", "after"]).set_index(["topic", "measure"])

    def to_dict(self) -> Record:
        """What `compare --json` prints."""
        return comparison_view.to_dict(self.result)

    def __repr__(self) -> str:
        return comparison_view.to_text(self.result)

    def _repr_html_(self) -> str:
        return comparison_view.to_html(self.result)


def compare(before: Capture | PathLike, after: Capture | PathLike) -> Comparison:
    """Each is a `Capture`, a capture's path, or a folder that holds one for each server."""
    # Both paths are checked before the slow work begins.
    sides = [side if isinstance(side, Capture) else find_captures(Path(side).expanduser()) for side in (before, after)]
    return Comparison(*(side if isinstance(side, Capture) else open_capture(*side) for side in sides))
