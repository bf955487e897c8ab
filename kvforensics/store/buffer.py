"""A segment's events on their way to its file."""

import json
import operator

import numpy as np

from kvforensics.events.model import Event
from kvforensics.events.runs import Array
from kvforensics.store import repeats
from kvforensics.store.layout import HEAPS, ROW, SCALARS, packed_runs

_CROWDED_BYTES = 1 << 24
_scalars = operator.attrgetter(*SCALARS)
_encode = json.JSONEncoder(separators=(",", ":")).encode


def raw_bytes(event: Event) -> int:
    """About what it takes in a live file."""
    arrays = event.runs.nbytes // 2 + event.numbers.nbytes + event.digests.nbytes
    return ROW.itemsize + arrays + len(event.blob) + (len(str(event.info)) if event.info else 0)


class Buffer:
    def __init__(self) -> None:
        self.events = 0
        self.bytes = self.pending_bytes = 0  # before any compression
        self._rows: list[tuple[float, ...]] = []
        self._parts: list[list[Array]] = [[] for _ in HEAPS]
        self._ends = [0] * len(HEAPS)
        self._repeats = repeats.Repeats()

    def append(self, event: Event) -> None:
        event.seq = self.events = self.events + 1
        event, size = self._repeats.shortened(event) if event.kind in repeats.KINDS else event, ROW.itemsize
        info = _encode(event.info).encode() if event.info else b""
        parts: tuple[Array | bytes, ...] = event.runs, event.numbers, event.digests, event.blob, info
        for heap, part in enumerate(parts):
            if len(part):
                flat = part.ravel() if isinstance(part, np.ndarray) else np.frombuffer(part, "u1")
                self._parts[heap].append(flat)
                self._ends[heap] += len(part)
                size += len(part) * flat.itemsize
        self._rows.append((*_scalars(event), *self._ends))
        self.bytes += size
        self.pending_bytes += size

    @property
    def crowded(self) -> bool:
        return self.pending_bytes > _CROWDED_BYTES

    def take(self) -> dict[str, Array]:
        """What to add to each dataset."""
        taken = {heap: np.concatenate(parts) for heap, parts in zip(HEAPS, self._parts, strict=True) if parts}
        if "runs" in taken:
            taken["runs"] = packed_runs(taken["runs"])
        taken["events"] = np.array(self._rows, ROW)
        self._rows, self._parts, self.pending_bytes = [], [[] for _ in HEAPS], 0
        return taken
