"""Compares a gateway's log with a capture, by the request ids that both have: its clock, and its tenants' names."""

import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.scope import reach
from kvforensics.events.credentials import key_id_in
from kvforensics.events.request_ids import spellings
from kvforensics.gateway.log import shared_ids
from kvforensics.gateway.values import seconds

_ZONE_STEP = 15 * 60  # every zone's offset is a multiple of this
_MAX_ZONE_OFFSET = 14 * 3600
_TOLERANCE = 120  # a spreadsheet drops the seconds, and a gateway may queue a request
_MIN_IDS = 2  # one may have been used again, hours later


def response_names(analysis: Analysis) -> dict[int, list[str]]:
    """The ids under which a log may have each response."""
    index = analysis.index
    return {
        response: spellings(*(name for request in members for name in index.ids(request)))
        for response, members in index.responses.items()
    }


class Alignment:
    def __init__(self, log: pd.DataFrame, analysis: Analysis) -> None:
        self._log = log
        self._analysis = analysis
        self._arrivals = {
            name: analysis.index.responses[response][0].arrived
            for response, names in response_names(analysis).items()
            for name in names
        }
        self._ids = shared_ids(log, set(self._arrivals))

    def zone_offset(self) -> int:
        """By how many seconds the log's times are ahead, if most shared ids agree on a zone's offset. Else 0."""
        if "time" not in self._log:
            return 0
        arrived = self._ids.drop_duplicates(keep=False).map(self._arrivals).astype(float)
        ahead = (seconds(self._log["time"][arrived.index]) - arrived).dropna()
        if len(ahead) < _MIN_IDS:
            return 0
        offset = round(ahead.median() / _ZONE_STEP) * _ZONE_STEP
        agree = ((ahead - offset).abs() <= _TOLERANCE).mean() > 0.5
        return offset if agree and abs(offset) <= _MAX_ZONE_OFFSET else 0

    def rows_at_other_times(self) -> pd.Index:
        """Those that have an id of the capture, but cannot have run when that request did."""
        arrived = self._ids.map(self._arrivals).astype(float)
        first, last = (bound[arrived.index] for bound in reach.lifetimes(self._log))
        return arrived.index[(arrived < first) | (last < arrived)]

    def capture_names(self) -> dict[str, set[str]]:
        """The capture's tenants for each name in the log that stands for another."""
        rows = self._log.loc[self._ids.index.difference(self.rows_at_other_times())]
        if rows.empty:
            return {}
        joined = Attribution(rows).join(self._analysis.streams)
        captured = {request.tenant for request in self._analysis.requests}
        return {name: names | ({name} & captured) for name, names in joined.items() if names != {name}}


def as_in_capture(tenants: pd.Series, capture_names: dict[str, set[str]]) -> pd.Series:
    """For a trigger, which names the capture's tenants. A name that stands for several of them becomes empty."""
    only = {name: next(iter(names)) if len(names) == 1 else None for name, names in capture_names.items()}
    return tenants.mask(tenants.isin(only), tenants.map(only).astype(tenants.dtype))


def same_tenants(tenants: pd.Series, capture_names: dict[str, set[str]]) -> dict[str, str]:
    """The log's names that are just another name for one tenant of the capture. A credential's digest is no name."""
    claimed = pd.Series([name for names in capture_names.values() for name in names]).value_counts()
    logged = set(tenants.dropna().unique())
    return {
        logged_name: name
        for logged_name, (name, *others) in capture_names.items()
        if not others and claimed[name] == 1 and name not in logged and not key_id_in(name)
    }
