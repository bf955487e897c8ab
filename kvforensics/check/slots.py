"""Reading and writing a pool's per-slot columns at a list of runs."""

import numpy as np

from kvforensics.events.runs import Array, all_single, expand


class Slots:
    """One run becomes a slice. Several are expanded to indices, once, when they are first used."""

    __slots__ = ("_indices", "_slice", "count", "runs")

    def __init__(self, runs: Array) -> None:
        self.runs = runs
        self._indices: Array | None = None
        self._slice = slice(*runs[0].tolist()) if len(runs) == 1 else None
        if self._slice:
            self.count: int = self._slice.stop - self._slice.start
            return
        starts = runs[:, 0]
        lengths = runs[:, 1] - starts
        if all_single(lengths):
            self.count = len(runs)
            self._indices = starts.copy()
        else:
            self.count = int(np.add.reduce(lengths))

    @property
    def indices(self) -> Array:
        if self._indices is None:
            self._indices = expand(self.runs)
        return self._indices

    def take(self, column: Array) -> Array:
        return column[self._slice].copy() if self._slice else column[self.indices]

    def put(self, column: Array, values: Array | int) -> None:
        column[self._slice or self.indices] = values
