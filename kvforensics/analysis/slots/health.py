"""How full a pool runs, how often its cache hits, and how much KV lies in it that no request holds."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.slot_change_log import ALLOCATED, COPIED, HOLDER_SET
from kvforensics.analysis.slots.census import Census, take_census
from kvforensics.check.health import HELD, UNOBSERVED, UNSCRUBBED, PrefixHits
from kvforensics.events.runs import Array

_MAX_ROWS = 2000


@dataclass
class HealthFigures:
    """A row of `Capture.health`. What the capture does not show is None, never 0."""

    pool: str
    slots: int
    peak_held: int | None = None
    peak_occupancy: float | None = None
    prompt_tokens: int | None = None
    hit_tokens: int | None = None
    hit_ratio: float | None = None
    reused_slots: int | None = None
    min_seconds_to_reuse: float | None = None
    median_seconds_to_reuse: float | None = None
    max_seconds_to_reuse: float | None = None
    peak_unscrubbed: int | None = None
    final_unscrubbed: int | None = None
    peak_unobserved: int | None = None


class PoolHealthHistory:
    def __init__(self, stream: CheckedStream, pool: int) -> None:
        self.name = stream.pool_names[pool]
        self.size: int = stream.results.pools[pool].info["slots"]
        self.has_claims = stream.results.pools[pool].has_claims
        self._stream = stream
        self._pool = pool

    @cached_property
    def census(self) -> Census:
        return take_census(self._stream.change_log(self._pool))

    @cached_property
    def _token_totals(self) -> Array:
        """Prompt tokens and hit tokens so far, after each change. A request is counted at its first claim."""
        log = self._stream.change_log(self._pool)
        results = self._stream.results
        tokens = np.zeros((len(log.changes), 2), np.int64)
        if not len(tokens) or results.pools[self._pool].info.get("recurrent"):
            return tokens
        firsts = np.append(0, log.changes["end"][:-1])
        sizes = np.add.reduceat(log.stops - log.starts, firsts, dtype=np.int64)
        ops = log.ops[firsts]
        is_claim = (ops >= ALLOCATED) & (log.values[firsts] > 0)
        requests = log.changes["request"]
        writes = np.flatnonzero(ops <= COPIED)
        first_writes = writes[np.unique(requests[writes], return_index=True)[1]]
        changes = np.union1d(np.flatnonzero(is_claim), first_writes)
        changes = changes[requests[changes] > 0]
        hits = PrefixHits()
        first_claims: dict[int, int] = {}  # by request
        columns = (changes, requests[changes], ops[changes], sizes[changes])
        for change, number, op, size in zip(*(column.tolist() for column in columns), strict=True):
            request = results.requests[number]
            if op <= COPIED:
                hits.write(number)
            elif not (request.in_gap or request.carried):  # a gap or a checkpoint may hide its hits
                first = first_claims.setdefault(number, change)
                tokens[first, 0] = request.prompt_length
                tokens[first, 1] += hits.claim(number, request.prompt_length, size if op == HOLDER_SET else 0)
        return tokens.cumsum(axis=0)

    def figures(self) -> HealthFigures:
        figures = HealthFigures(self.name, self.size)
        if not self.has_claims or not len(self.census.counts):
            return figures
        counts, waits, reused = self.census
        peaks = counts.max(axis=0)
        figures.peak_held = _unless_hidden(peaks[HELD], peaks[UNOBSERVED])
        if figures.peak_held is not None:
            figures.peak_occupancy = figures.peak_held / self.size
        figures.reused_slots = _unless_hidden(reused.sum(), peaks[UNOBSERVED])
        figures.peak_unscrubbed = _unless_hidden(peaks[UNSCRUBBED], peaks[UNOBSERVED])
        figures.final_unscrubbed = _unless_hidden(counts[-1, UNSCRUBBED], counts[-1, UNOBSERVED])
        figures.peak_unobserved = int(peaks[UNOBSERVED])
        prompt_tokens, hit_tokens = self._token_totals[-1].tolist()
        if prompt_tokens:
            figures.prompt_tokens = prompt_tokens
            figures.hit_tokens = hit_tokens
            figures.hit_ratio = hit_tokens / prompt_tokens
        timed = ~np.isnan(waits)
        if timed.any():
            waits = waits[timed]
            reused_so_far = reused[timed].cumsum()
            figures.min_seconds_to_reuse = float(waits[0])
            figures.median_seconds_to_reuse = float(waits[np.searchsorted(reused_so_far, reused_so_far[-1] / 2)])
            figures.max_seconds_to_reuse = float(waits[-1])
        return figures

    def over_time(self) -> pd.DataFrame:
        """A row for each event that changed a count."""
        changes = self._stream.change_log(self._pool).changes
        counts = np.zeros((0, 3), np.int32)
        tokens = np.zeros((0, 2), np.int64)
        rows = np.zeros(0, np.intp)
        if self.has_claims and len(changes):
            counts = self.census.counts
            tokens = self._token_totals
            rows = np.flatnonzero(np.append(changes["seq"][1:] != changes["seq"][:-1], True))
            rows = rows[np.diff(np.hstack([counts, tokens])[rows], axis=0, prepend=-1).any(axis=1)]
        if len(rows) > _MAX_ROWS:
            rows = _thin_out(rows, counts)
        moments = ({"event": seq, "time": time} for seq, time in changes[rows][["seq", "time"]].tolist())
        prompt_tokens, hit_tokens = tokens[rows].T
        return frame(moments, "event time").assign(
            held=counts[rows, HELD],
            unscrubbed=counts[rows, UNSCRUBBED],
            unobserved=counts[rows, UNOBSERVED],
            hit_ratio=pd.array(hit_tokens / np.where(prompt_tokens, prompt_tokens, np.nan), "Float64"),
        )


def _unless_hidden(count: int, unobserved_slots: int) -> int | None:
    """A count of 0 proves nothing if some slots were not observed."""
    return None if unobserved_slots and not count else int(count)


def _thin_out(rows: Array, counts: Array) -> Array:
    """Keep five rows of each stretch: where each count peaks, where the fewest slots are held, and the last."""
    kept = []
    for stretch in np.array_split(rows, _MAX_ROWS // 5):
        kept += [*stretch[counts[stretch].argmax(axis=0)], stretch[counts[stretch, HELD].argmin()], stretch[-1]]
    return np.unique(kept)


_cache: WeakKeyDictionary[Analysis, dict[str, PoolHealthHistory]] = WeakKeyDictionary()


def pool_health(analysis: Analysis) -> dict[str, PoolHealthHistory]:
    """By the pool's name. The result is cached, so that a table and a picture share one census."""
    if analysis not in _cache:
        _cache[analysis] = {
            name: PoolHealthHistory(stream, pool)
            for stream in analysis.recorded_streams
            for pool, name in stream.pool_names.items()
        }
    return _cache[analysis]


def health_table(analysis: Analysis) -> pd.DataFrame:
    dtypes = {field.name: "Float64" if field.type == float | None else "Int64" for field in fields(HealthFigures)[1:]}
    rows = [asdict(pool.figures()) for pool in pool_health(analysis).values()]
    return pd.DataFrame(rows, columns=["pool", *dtypes]).astype(dtypes).set_index("pool")
