"""How full a pool runs, how often its cache hits, and how much KV lies in it that no request holds."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.slot_change_log import ALLOCATED, CLAIMED, COPIED
from kvforensics.analysis.slots.census import HELD, UNKNOWN, UNSCRUBBED, Census, census
from kvforensics.analysis.views.frames import frame
from kvforensics.events.runs import Array

_MAX_ROWS = 2000
_COLUMNS = {
    "slots": "Int64",
    "peak_held": "Int64",
    "peak_occupancy": "Float64",
    "prompt_tokens": "Int64",
    "hit_tokens": "Int64",
    "hit_ratio": "Float64",
    "reused_slots": "Int64",
    "min_seconds_to_reuse": "Float64",
    "median_seconds_to_reuse": "Float64",
    "max_seconds_to_reuse": "Float64",
    "peak_unscrubbed": "Int64",
    "final_unscrubbed": "Int64",
    "peak_unobserved": "Int64",
}


class PoolHealthHistory:
    """Of one pool. Claims are those of requests, so what only a prefix cache keeps counts as unscrubbed."""

    def __init__(self, part: CheckedStream, pool: int) -> None:
        self._part, self._pool, self.name = part, pool, part.pool_names[pool]
        self.size: int = part.results.pools[pool].info["slots"]
        self.has_claims = part.results.pools[pool].has_claims

    @cached_property
    def census(self) -> Census:
        return census(self._part.trail(self._pool))

    @cached_property
    def _prompts(self) -> Array:
        """Running totals, by change, of prompt tokens and of those that were shared before the request first wrote."""
        trail, results = self._part.trail(self._pool), self._part.results
        totals = np.zeros((len(trail.changes), 2), np.int64)
        if not len(totals) or results.pools[self._pool].info.get("recurrent"):
            return totals
        firsts = np.append(0, trail.changes["end"][:-1])
        ops, requests, numbers = trail.ops[firsts], trail.changes["request"], np.arange(len(firsts))
        # A gap may hide a request's hit, and so does a checkpoint.
        unseen = (each.in_gap or each.carried for each in results.requests.values())
        prompts = np.array([0, *(each.prompt_length for each in results.requests.values())]) * ~np.array(
            [True, *unseen]
        )
        first_write = np.full(len(prompts), len(firsts))
        np.minimum.at(first_write, requests[ops <= COPIED], numbers[ops <= COPIED])
        claims = (ops >= ALLOCATED) & (trail.values[firsts] > 0)
        hits = claims & (ops == CLAIMED) & (numbers < first_write[requests])
        sizes = np.add.reduceat(trail.stops - trail.starts, firsts, dtype=np.int64)
        shared = np.bincount(requests[hits], sizes[hits], len(prompts)).astype(np.int64)
        claimants, first_claims = np.unique(requests[claims], return_index=True)
        totals[numbers[claims][first_claims]] = np.column_stack([prompts, np.minimum(shared, prompts)])[claimants]
        return totals.cumsum(axis=0)

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"pool": self.name, "slots": self.size}
        if not self.has_claims or not len(self.census.counts):
            return record
        counts, waits, reused = self.census
        peaks, (prompts, hits) = counts.max(axis=0), self._prompts[-1]

        def seen(number: int, unobserved: int) -> int | None:
            return None if unobserved and not number else int(number)

        record |= {
            "peak_held": (held := seen(peaks[HELD], peaks[UNKNOWN])),
            "peak_occupancy": None if held is None else held / self.size,
            "reused_slots": seen(reused.sum(), peaks[UNKNOWN]),
            "peak_unscrubbed": seen(peaks[UNSCRUBBED], peaks[UNKNOWN]),
            "final_unscrubbed": seen(counts[-1, UNSCRUBBED], counts[-1, UNKNOWN]),
            "peak_unobserved": peaks[UNKNOWN],
        }
        if prompts:
            record |= {"prompt_tokens": prompts, "hit_tokens": hits, "hit_ratio": hits / prompts}
        if (timed := ~np.isnan(waits)).any():
            waits, so_far = waits[timed], reused[timed].cumsum()
            figures = {"min": waits[0], "median": waits[np.searchsorted(so_far, so_far[-1] / 2)], "max": waits[-1]}
            record |= {f"{name}_seconds_to_reuse": seconds for name, seconds in figures.items()}
        return record

    def over_time(self) -> pd.DataFrame:
        """A row for each event that changed a count. Of many, it keeps each stretch's extremes, and the last."""
        changes = self._part.trail(self._pool).changes
        if self.has_claims and len(changes):
            counts, prompts = self.census.counts, self._prompts
            rows = np.flatnonzero(np.append(changes["seq"][1:] != changes["seq"][:-1], True))
            rows = rows[np.diff(np.hstack([counts, prompts])[rows], axis=0, prepend=-1).any(axis=1)]
            if len(rows) > _MAX_ROWS:
                stretches = np.array_split(rows, _MAX_ROWS // 5)
                kept = [
                    [*each[counts[each].argmax(axis=0)], each[counts[each, HELD].argmin()], each[-1]]
                    for each in stretches
                ]
                rows = np.unique(kept)
            changes, counts, prompts = changes[rows], counts[rows], prompts[rows]
        else:
            changes, counts, prompts = changes[:0], np.zeros((0, 3), np.int32), np.zeros((0, 2), np.int64)
        table = frame(({"event": seq, "time": time} for seq, time in changes[["seq", "time"]].tolist()), "event time")
        ratios = pd.array(prompts[:, 1] / np.where(prompts[:, 0], prompts[:, 0], np.nan), "Float64")
        columns = {"held": counts[:, HELD], "unscrubbed": counts[:, UNSCRUBBED], "unobserved": counts[:, UNKNOWN]}
        return table.assign(**columns, hit_ratio=ratios)


def table(pools: list[PoolHealthHistory]) -> pd.DataFrame:
    return (
        pd.DataFrame([each.record() for each in pools], columns=["pool", *_COLUMNS]).astype(_COLUMNS).set_index("pool")
    )
