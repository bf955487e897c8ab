"""When each of a log's requests can have run."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kvforensics.gateway.values import seconds

_DAY = 24 * 3600
_CLOCK_SKEW = 60


class Lifetimes(NamedTuple):
    """By row, in Unix time. They are infinite for a row with no time."""

    first: NDArray[np.float64]  # the earliest that it can have begun
    last: NDArray[np.float64]  # the latest that it can have ended

    def of(self, mask: NDArray[np.bool_]) -> "Lifetimes":
        return Lifetimes(self.first[mask], self.last[mask])


def logged_times(rows: pd.DataFrame) -> list[NDArray[np.float64]]:
    """The columns `time` and `ended` in Unix time, or NaN."""
    return [
        seconds(rows[name]).to_numpy() if name in rows else np.full(len(rows), np.nan) for name in ("time", "ended")
    ]


def lifetimes(rows: pd.DataFrame, time_may_be_end: bool) -> Lifetimes:
    time, ended = logged_times(rows)
    # A lone time may be the start or the end of a request, which is taken to last a day at most.
    slack = np.where(np.isnan(time) | np.isnan(ended), _DAY, 0) + _CLOCK_SKEW + max(_rounding(time), _rounding(ended))
    first = np.fmin(time, ended) - slack
    if time_may_be_end:
        first -= np.nan_to_num(ended - time)
    last = np.fmax(time, ended) + slack
    return Lifetimes(np.where(np.isnan(first), -np.inf, first), np.where(np.isnan(last), np.inf, last))


def _rounding(times: NDArray[np.float64]) -> int:
    """By how many seconds a spreadsheet may have rounded these times."""
    known = times[~np.isnan(times)]
    if not len(known) or (known % 60).any():
        return 1
    # Measured from the first time, as midnight in the log's zone need not be midnight in UTC.
    return 15 * 60 if ((known - known[0]) % 3600).any() else _DAY
