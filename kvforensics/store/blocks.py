"""Consecutive events of a segment as arrays, and their conversion to `Event`s."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, Event
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store import validation
from kvforensics.store.layout import SCALARS


class EventBlock(NamedTuple):
    rows: Array
    bounds: Array  # one column for each heap: row i has the items from bounds[i] to bounds[i + 1]
    heaps: list[Array]  # in the order of HEAPS, with each run as a start and a stop
    before: int  # how many events come before this block

    def events(self, mask: Array | None = None) -> Iterator[Event]:
        indices = np.arange(len(self.rows)) if mask is None else np.flatnonzero(mask)
        runs, numbers, digests, blob, info = self.heaps

        def split(column: int, heap: Any, empty: Any, width: int = 1) -> list[Any]:
            if not len(heap):
                return [empty] * len(indices)
            starts = (self.bounds[indices, column] // width).tolist()
            stops = (self.bounds[indices + 1, column] // width).tolist()
            return [heap[start:stop] if stop > start else empty for start, stop in zip(starts, stops, strict=True)]

        *scalars, sources = (self.rows[name][indices].tolist() for name in SCALARS)
        kinds_and_infos = zip(scalars[0], split(4, info.tobytes(), b""), strict=True)
        return map(
            Event,
            *scalars,
            split(0, runs.reshape(-1, 2), NO_RUNS, width=2),
            split(1, numbers, NO_NUMBERS),
            split(2, digests, NO_DIGESTS),
            split(3, blob.tobytes(), b""),
            [validation.parse_info(kind, text) if text else {} for kind, text in kinds_and_infos],
            sources,
            (indices + self.before + 1).tolist(),
        )
