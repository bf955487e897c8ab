"""Whose KV could still have been in a pool while a suspect response ran.

Traffic does not bound this. A LIFO free list leaves its deep pages alone, a prefix cache keeps what is hit, and a
transfer may never fill the rest of a page. Only time's direction and a restart do.
"""

import numpy as np
import pandas as pd

from kvforensics.events.runs import Array
from kvforensics.gateway.values import seconds

RECENT, POSSIBLE, OUT_OF_REACH = "recent", "possible", "out of reach"
SKEW, LONGEST = 60, 24 * 3600


def _times(log: pd.DataFrame) -> tuple[Array, Array]:
    time, ended = (
        seconds(log[name]).to_numpy() if name in log else np.full(len(log), np.nan) for name in ("time", "ended")
    )
    return time, ended


def lifetimes(log: pd.DataFrame) -> tuple[Array, Array]:
    """The earliest that each request can have begun, and the latest that it can have ended."""
    time, ended = _times(log)
    # A lone time may be the start or the end. A spreadsheet may have rounded it.
    slack = np.where(np.isnan(time) | np.isnan(ended), LONGEST, 0) + SKEW + max(map(_rounding, (time, ended)))
    first, last = np.fmin(time, ended) - slack, np.fmax(time, ended) + slack
    return np.where(np.isnan(first), -np.inf, first), np.where(np.isnan(last), np.inf, last)


def _rounding(times: Array) -> int:
    known = times[~np.isnan(times)]
    # The steps are measured from the first, as midnight in the log's zone need not be midnight in UTC.
    if not len(known) or (known % 60).any():
        return 1
    return 24 * 3600 if not ((known - known[0]) % 3600).any() else 15 * 60


def in_reach(log: pd.DataFrame, suspect: Array, restarts: list[float]) -> Array:
    """For each row, whether another row that is suspect ran between its start and the next restart."""
    first, last = lifetimes(log)
    emptied = np.array([*sorted(restarts), np.inf])
    until = emptied[np.searchsorted(emptied, last)]
    begun = np.searchsorted(np.sort(first[suspect]), until, side="right")
    over = np.searchsorted(np.sort(last[suspect]), first)
    return np.asarray(begun - over - suspect > 0)


def recent(log: pd.DataFrame, suspect: Array, pool_size: int) -> Array:
    """For each row, whether less than the pools hold was served between it and the next suspect. It only ranks."""
    time, ended = _times(log)
    start, end = np.fmin(time, ended), np.fmax(time, ended)
    readers = np.flatnonzero(suspect & ~np.isnan(start))
    if not len(readers) or "prompt_tokens" not in log:
        return np.zeros(len(log), bool)
    tokens = log.filter(["prompt_tokens", "output_tokens"]).fillna(0).to_numpy(float).sum(axis=1)
    order = np.argsort(start)
    served = np.concatenate([[0], tokens[order].cumsum()])
    readers = np.append(readers[np.argsort(end[readers])], [-1, -1])
    place = np.searchsorted(end[readers[:-2]], start)
    reader = readers[place + (readers[place] == np.arange(len(log)))]
    before = served[np.searchsorted(start[order], start[reader])]
    return np.asarray((reader >= 0) & (before - served[np.searchsorted(start[order], end, side="right")] < pool_size))


def tenants(log: pd.DataFrame, reached: Array, near: Array) -> pd.DataFrame:
    """One row a tenant, those to look at first on top. Rows without a tenant count as one, which is NA."""
    rows = pd.DataFrame(
        {"tenant": log["tenant"], "requests": reached, "near": reached & near, "time": log["time"].where(reached)}
    )
    table = rows.groupby("tenant", dropna=False).agg(
        requests=("requests", "sum"), near=("near", "any"), first=("time", "min"), last=("time", "max")
    )
    rank = np.select([table.pop("near"), table["requests"] > 0], [0, 1], 2)
    table.insert(0, "estimate", np.array([RECENT, POSSIBLE, OUT_OF_REACH])[rank])
    return table.iloc[np.lexsort((-table["requests"], rank))].reset_index()
