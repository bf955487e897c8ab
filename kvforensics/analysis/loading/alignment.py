"""Which of a gateway's rows are which of a capture's requests, by the ids that both have and by their times."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from kvforensics.events.request_ids import spellings
from kvforensics.events.runs import Array
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.values import seconds

_ZONE_STEP = 15 * 60  # every zone's offset is a multiple of this
_MAX_ZONE_OFFSET = 14 * 3600
_TOLERANCE = 120  # a spreadsheet drops the seconds, and a gateway may queue a request
_MIN_IDS = 2  # one may have been used again, hours later


class Alignment:
    def __init__(self, log: GatewayLog, requests: Sequence[tuple[list[str], float | None]]) -> None:
        """`requests` has the ids and the arrival of each of the capture's."""
        arrivals = {name: arrived for ids, arrived in requests for name in spellings(*ids)}
        log = log.with_engine_ids(set(arrivals))
        shared = log.shared_ids(set(arrivals))
        self.shared_rows = shared.index
        self._rows_by_id: dict[str, list[int]] = defaultdict(list)
        for row, name in zip(shared.index.tolist(), shared.tolist(), strict=True):
            self._rows_by_id[name].append(row)

        used_once = shared.drop_duplicates(keep=False)
        ahead = _common_offset(log.rows, pd.Series([arrivals[name] for name in used_once], used_once.index, float))
        zone = round((ahead or 0) / _ZONE_STEP) * _ZONE_STEP
        self.zone_offset = zone if abs((ahead or 0) - zone) <= _TOLERANCE else 0
        self.is_moved = bool(self.zone_offset) and "time" in log.zoneless
        self.log = log.in_zone(self.zone_offset) if self.is_moved else log
        # By how much the log's clock may still be ahead: at least, and at most.
        if ahead is None:
            self._skew = (-_MAX_ZONE_OFFSET, _MAX_ZONE_OFFSET) if log.zoneless else (0.0, 0.0)
        else:
            left = ahead - self.zone_offset * self.is_moved
            self._skew = (left - _TOLERANCE, left + _TOLERANCE)

        with_id = [(rows, arrived) for ids, arrived in requests if (rows := self.rows_with_id(ids))]
        self.rows_at_other_times = len(shared) - len({row for each in with_id for row in self.on_time(*each)})
        # These have an id of the capture, but no clock's error explains their times.
        self.other_requests = set(shared.index) - {row for each in with_id for row in self.plausible(*each)}

    def rows_with_id(self, ids: Iterable[str]) -> list[int]:
        return [row for name in spellings(*ids) for row in self._rows_by_id.get(name, ())]

    def on_time(self, rows: Iterable[int], arrived: float | None, skew: tuple[float, float] = (0, 0)) -> list[int]:
        """Those that can have run when a request arrived, since ids get reused."""
        first, last = self.log.lifetimes
        least, most = skew
        return [row for row in rows if not arrived or (first[row] - most <= arrived <= last[row] - least)]

    def plausible(self, rows: Sequence[int], arrived: float | None) -> list[int]:
        """Those on time. Failing that, those that a wrong clock or an unknown zone explains."""
        return self.on_time(rows, arrived) or self.on_time(rows, arrived, self._skew)

    def running_at(self, arrivals: Iterable[float | None]) -> Array:
        """A mask of the rows that can have run at any of these times, with or without a wrong clock."""
        first, last = self.log.lifetimes
        times = np.sort([arrived or np.nan for arrived in arrivals])
        if np.isnan(times).any():
            return np.ones(len(first), bool)
        least, most = self._skew
        return np.asarray(times.searchsorted(first - max(most, 0)) < times.searchsorted(last - min(least, 0), "right"))


def _common_offset(rows: pd.DataFrame, arrived: pd.Series) -> float | None:
    """By how many seconds the log's times are ahead, if most of these rows agree on it and a zone could explain it."""
    if "time" not in rows:
        return None
    ahead = (seconds(rows["time"][arrived.index]) - arrived).dropna()
    if len(ahead) < _MIN_IDS:
        return None
    offset = float(ahead.median())
    agree = ((ahead - offset).abs() <= _TOLERANCE).mean() > 0.5
    return offset if agree and abs(offset) <= _MAX_ZONE_OFFSET + _TOLERANCE else None
