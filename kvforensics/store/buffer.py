"""A segment's events on their way to its file."""

import json
import operator

import numpy as np

from kvforensics.events.model import Event
from kvforensics.events.runs import Array
from kvforensics.store import repeats
from kvforensics.store.layout import HEAPS, ROW, SCALARS, packed_runs

_CROWDED_BYTES = 1 << 24
_ITEM_BYTES = 8  # of a run, a number and a digest alike
_BLOB, _INFO = map(list(HEAPS).index, ("blob", "info"))
_scalars = operator.attrgetter(*SCALARS)
_encode = json.JSONEncoder(separators=(",", ":")).encode


def raw_bytes(event: Event) -> int:
    """About what it takes in a live file."""
    arrays = event.runs.nbytes // 2 + event.numbers.nbytes + event.digests.nbytes
    return ROW.itemsize + arrays + len(event.blob) + (len(str(event.info)) if event.info else 0)


class EventBuffer:
    def __init__(self) -> None:
        self.events = 0
        self.bytes = self.pending_bytes = 0  # before any compression
        self._rows: list[tuple[float, ...]] = []
        self._parts: list[list[Array]] = [[] for _ in HEAPS]
        self._ends = [0] * len(HEAPS)
        self._repeats = repeats.Repeats()

    def append(self, event: Event) -> None:
        event.seq = self.events = self.events + 1
        if event.kind in repeats.KINDS:
            event = self._repeats.shortened(event)
        size, parts, ends = ROW.itemsize, self._parts, self._ends
        for heap, array in enumerate((event.runs, event.numbers, event.digests)):
            if length := len(array):
                parts[heap].append(array)
                ends[heap] += length
                size += length * _ITEM_BYTES
        if event.blob or event.info:
            for heap, data in ((_BLOB, event.blob), (_INFO, _encode(event.info).encode() if event.info else b"")):
                if data:
                    parts[heap].append(np.frombuffer(data, "u1"))
                    ends[heap] += len(data)
                    size += len(data)
        self._rows.append((*_scalars(event), *ends))
        self.bytes += size
        self.pending_bytes += size

    @property
    def is_full(self) -> bool:
        return self.pending_bytes > _CROWDED_BYTES

    def take(self) -> dict[str, Array]:
        """What to add to each dataset."""
        taken = {heap: np.concatenate(parts, None) for heap, parts in zip(HEAPS, self._parts, strict=True) if parts}
        if "runs" in taken:
            taken["runs"] = packed_runs(taken["runs"])
        taken["events"] = np.array(self._rows, ROW)
        self._rows, self._parts, self.pending_bytes = [], [[] for _ in HEAPS], 0
        return taken
