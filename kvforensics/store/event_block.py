"""Many events in the form in which a segment stores them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, Event
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store import validation
from kvforensics.store.layout import HEAPS, SCALARS

RUNS, NUMBERS, DIGESTS, BLOB, INFO = range(len(HEAPS))
MAX_ITEMS = 1 << 20  # in the heaps of a block, unless one event has more


class EventBlock(NamedTuple):
    """Consecutive events as arrays."""

    rows: Array
    bounds: Array  # one column for each heap: row i has the items from bounds[i] to bounds[i + 1]
    heaps: list[Array]  # in the order of HEAPS, with each run as a start and a stop
    before: int  # how many events come before this block

    def part(self, first: int, stop: int) -> "EventBlock":
        """The rows from `first` to `stop`. Nothing large is copied."""
        bounds = self.bounds[first : stop + 1]
        heaps = [heap[start:end] for heap, start, end in zip(self.heaps, bounds[0], bounds[-1], strict=True)]
        return EventBlock(self.rows[first:stop], bounds - bounds[0], heaps, self.before + first)

    def with_heap(self, index: int, heap: Array, bounds: Array) -> "EventBlock":
        block = self._replace(bounds=self.bounds.copy(), heaps=list(self.heaps))
        block.bounds[:, index] = bounds
        block.heaps[index] = heap
        return block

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
        kinds_and_infos = zip(scalars[0], split(INFO, info.tobytes(), b""), strict=True)
        return map(
            Event,
            *scalars,
            split(RUNS, runs.reshape(-1, 2), NO_RUNS, width=2),
            split(NUMBERS, numbers, NO_NUMBERS),
            split(DIGESTS, digests, NO_DIGESTS),
            split(BLOB, blob.tobytes(), b""),
            [validation.parse_info(kind, text) if text else {} for kind, text in kinds_and_infos],
            sources,
            (indices + self.before + 1).tolist(),
        )
