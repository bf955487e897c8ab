"""Whose KV could still have been in a pool while a suspect response ran.

No amount of traffic guarantees eviction: a LIFO free list leaves its deep pages alone, a prefix cache keeps what is
hit, and a transfer may never fill the rest of a page. Only a restart, or arriving later, puts a request out of reach.
"""

import numpy as np
import pandas as pd

from kvforensics.events.runs import Array
from kvforensics.gateway.lifetimes import Lifetimes, logged_times

RECENT = "recent"
POSSIBLE = "possible"
OUT_OF_REACH = "out of reach"


def in_reach(lifetimes: Lifetimes, suspect: Array, restarts: list[float]) -> Array:
    """For each row, whether another row that is suspect ran between its start and the next restart."""
    first, last = lifetimes
    restart_times = np.array([*sorted(restarts), np.inf])
    next_restart = restart_times[np.searchsorted(restart_times, last)]
    begun_by_restart = np.searchsorted(np.sort(first[suspect]), next_restart, side="right")
    ended_before_start = np.searchsorted(np.sort(last[suspect]), first)
    return np.asarray(begun_by_restart - ended_before_start - suspect.astype(int) > 0)


def recent(log: pd.DataFrame, suspect: Array, pool_size: int) -> Array:
    """For each row, whether fewer tokens than the pools hold were served between it and the next suspect row."""
    time, ended = logged_times(log)
    start = np.fmin(time, ended)
    end = np.fmax(time, ended)
    suspects = np.flatnonzero(suspect & ~np.isnan(start))
    if not pool_size or not len(suspects) or "prompt_tokens" not in log:
        return np.zeros(len(log), bool)

    suspects = suspects[np.argsort(end[suspects])]
    following = np.searchsorted(end[suspects], start)
    suspects = np.append(suspects, [-1, -1])  # for rows with no suspect after them
    following[suspects[following] == np.arange(len(log))] += 1  # a row does not follow itself
    next_suspect = suspects[following]

    tokens = log.filter(["prompt_tokens", "output_tokens"]).fillna(0).to_numpy(float).sum(axis=1)
    order = np.argsort(start)
    served = np.concatenate([[0], tokens[order].cumsum()])
    served_by_suspect = served[np.searchsorted(start[order], start[next_suspect])]
    served_by_end = served[np.searchsorted(start[order], end, side="right")]
    return np.asarray((next_suspect >= 0) & (served_by_suspect - served_by_end < pool_size))


def tenant_table(log: pd.DataFrame, reached: Array, is_recent: Array) -> pd.DataFrame:
    """One row for each tenant, the most urgent first. Rows without a tenant count as one tenant, NA."""
    rows = pd.DataFrame({"tenant": log["tenant"], "requests": reached, "recent": reached & is_recent})
    rows["time"] = log["time"].where(reached)
    table = rows.groupby("tenant", dropna=False).agg(
        requests=("requests", "sum"), recent=("recent", "any"), first=("time", "min"), last=("time", "max")
    )
    rank = np.select([table.pop("recent"), table["requests"] > 0], [0, 1], 2)
    table.insert(0, "estimate", np.array([RECENT, POSSIBLE, OUT_OF_REACH])[rank])
    return table.iloc[np.lexsort((-table["requests"], rank))].reset_index()
