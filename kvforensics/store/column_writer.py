"""A segment writer that takes many events at once as arrays, in between those that it is given one by one."""

from pathlib import Path

import numpy as np

from kvforensics.events.runs import Array, gather_items
from kvforensics.store.layout import DATASETS, HEAPS
from kvforensics.store.writer import SegmentWriter


class ColumnWriter(SegmentWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._inserted: list[dict[str, Array]] = []
        self._inserted_after: list[Array] = []
        self._appended_items = dict.fromkeys(HEAPS, 0)  # both as of the last `take`
        self._all_items = dict.fromkeys(HEAPS, 0)

    def insert(self, datasets: dict[str, Array], after: Array) -> None:
        """Add events that are of none of `repeats.KINDS`. `after` says how many appended events precede each.

        In place of the end of its part of each heap, a row has that part's size.
        """
        self._inserted.append(datasets)
        self._inserted_after.append(after)
        self.pending_bytes += sum(values.nbytes for values in datasets.values())

    def take(self) -> dict[str, Array]:
        appended = super().take()
        for heap in HEAPS:
            ends = appended["events"][f"{heap}_end"]
            ends[:] = np.diff(ends, prepend=self._appended_items[heap])
            self._appended_items[heap] += int(ends.sum())
        # An inserted event goes before the appended one that has as many before it.
        before_appended = np.arange(self.events - len(appended["events"]), self.events)
        order = np.argsort(np.concatenate([*self._inserted_after, before_appended]), kind="stable")
        parts = [*self._inserted, appended]
        self._inserted = []
        self._inserted_after = []

        def joined(name: str) -> Array:
            return np.concatenate([np.empty(0, DATASETS[name]), *(part[name] for part in parts if name in part)])

        rows = joined("events")
        additions = {heap: gather_items(joined(heap), rows[f"{heap}_end"], order) for heap in HEAPS}
        rows = rows.take(order)
        for heap in HEAPS:
            rows[f"{heap}_end"] = rows[f"{heap}_end"].cumsum() + self._all_items[heap]
            self._all_items[heap] += len(additions[heap])
        return additions | {"events": rows}
