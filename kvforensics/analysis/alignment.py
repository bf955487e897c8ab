"""Lines a gateway's log up with a capture, by the request ids that both have: its clock, its rows and its tenants."""

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.loading.tenant_names import TenantNames
from kvforensics.events.request_ids import spellings
from kvforensics.events.runs import Array
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.values import seconds

_ZONE_STEP = 15 * 60  # every zone's offset is a multiple of this
_MAX_ZONE_OFFSET = 14 * 3600
_TOLERANCE = 120  # a spreadsheet drops the seconds, and a gateway may queue a request
_MIN_IDS = 2  # one may have been used again, hours later


class Alignment:
    def __init__(self, log: GatewayLog, analysis: Analysis) -> None:
        self._analysis = analysis
        self._responses = analysis.index.responses
        self._names = {  # the ids under which a log may have each response
            response: spellings(*(name for request in members for name in analysis.index.ids(request)))
            for response, members in self._responses.items()
        }
        arrivals = {name: self._responses[each][0].arrived for each, names in self._names.items() for name in names}
        self._ids = log.shared_ids(set(arrivals))
        self._arrived = pd.Series([arrivals[name] for name in self._ids], self._ids.index, float)
        self._rows_by_id: dict[str, list[int]] = {}
        for row, name in zip(self._ids.index, self._ids, strict=True):
            self._rows_by_id.setdefault(name, []).append(row)
        self.shared_rows = self._ids.index
        offset = self._find_zone_offset(log.rows)
        self.zone_offset = offset or 0
        self.is_zone_open = offset is None and bool(log.zoneless)  # neither the log nor the ids tell it
        self.is_moved = bool(self.zone_offset) and "time" in log.zoneless
        self.log = log.in_zone(self.zone_offset) if self.is_moved else log

    def _find_zone_offset(self, rows: pd.DataFrame) -> int | None:
        """By how many seconds the log's times are ahead, if most shared ids agree on a zone's offset."""
        if "time" not in rows:
            return None
        arrived = self._arrived[~self._ids.duplicated(keep=False)]
        ahead = (seconds(rows["time"][arrived.index]) - arrived).dropna()
        if len(ahead) < _MIN_IDS:
            return None
        offset = round(ahead.median() / _ZONE_STEP) * _ZONE_STEP
        agree = ((ahead - offset).abs() <= _TOLERANCE).mean() > 0.5
        return offset if agree and abs(offset) <= _MAX_ZONE_OFFSET else None

    def rows_with_id(self, response: int) -> Array:
        return np.array([row for name in self._names[response] for row in self._rows_by_id.get(name, ())], np.int64)

    def rows_of(self, response: int) -> Array:
        """Those with its id that can have run when it arrived, since ids get reused."""
        rows = self.rows_with_id(response)
        first, last = self.log.lifetimes
        arrived = self._responses[response][0].arrived
        return rows[(first[rows] <= arrived) & (arrived <= last[rows])] if arrived else rows

    def rows_at_other_times(self) -> pd.Index:
        """Those that have an id of the capture, but cannot have run when that request did."""
        first, last = (bound[self._arrived.index] for bound in self.log.lifetimes)
        return self._arrived.index[(self._arrived < first) | (last < self._arrived)]

    def tenant_names(self) -> TenantNames:
        rows = self.log.rows.loc[self._ids.index.difference(self.rows_at_other_times())]
        pairs = Attribution(self.log.with_rows(rows)).name_pairs(self._analysis.streams) if len(rows) else ()
        captured = {request.tenant for request in self._analysis.requests if request.tenant is not None}
        return TenantNames(pairs, captured, set(self.log.rows["tenant"].dropna().unique()))
