"""A stretch of a segment's events as arrays, and as `Event`s."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, Event
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store import validation
from kvforensics.store.layout import SCALARS


class EventBlock(NamedTuple):
    rows: Array
    bounds: Array  # for each heap, where in its part each row's share starts, and where the last one's ends
    parts: list[Array]  # of the heaps, with each run as a start and a stop
    before: int  # how many events come before it

    def events(self, chosen: Array | None = None) -> Iterator[Event]:
        indices = np.arange(len(self.rows)) if chosen is None else np.flatnonzero(chosen)
        runs, numbers, digests, blob, info = self.parts

        def pieces(column: int, heap: Any, empty: Any, width: int = 1) -> list[Any]:
            if not len(heap):
                return [empty] * len(indices)
            starts, stops = ((self.bounds[indices + shift, column] // width).tolist() for shift in (0, 1))
            return [heap[start:stop] if stop > start else empty for start, stop in zip(starts, stops, strict=True)]

        *scalars, sources = (self.rows[name][indices].tolist() for name in SCALARS)
        texts = zip(scalars[0], pieces(4, info.tobytes(), b""), strict=True)
        return map(
            Event,
            *scalars,
            pieces(0, runs.reshape(-1, 2), NO_RUNS, width=2),
            pieces(1, numbers, NO_NUMBERS),
            pieces(2, digests, NO_DIGESTS),
            pieces(3, blob.tobytes(), b""),
            [validation.info(kind, text) if text else {} for kind, text in texts],
            sources,
            (indices + self.before + 1).tolist(),
        )
