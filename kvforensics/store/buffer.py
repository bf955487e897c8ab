"""A segment's events on their way to its file."""

import json

import numpy as np

from kvforensics.events.model import NO_DIGESTS, Event
from kvforensics.events.runs import Array
from kvforensics.store import repeats
from kvforensics.store.layout import HEAPS, ROW

_CROWDED_BYTES = 1 << 24
_encode = json.JSONEncoder(separators=(",", ":")).encode


def raw_bytes(event: Event) -> int:
    """About what it takes in a live file."""
    arrays = event.runs.nbytes + event.numbers.nbytes + event.digests.nbytes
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
        digests, ref, size = event.digests, event.ref, ROW.itemsize
        if event.kind in repeats.KINDS and self._repeats.is_known(event):
            digests, ref = NO_DIGESTS, repeats.REPEATED
        info = _encode(event.info).encode() if event.info else b""
        parts: tuple[Array | bytes, ...] = event.runs, event.numbers, digests, event.blob, info
        for heap, part in enumerate(parts):
            if len(part):
                flat = part.ravel() if isinstance(part, np.ndarray) else np.frombuffer(part, "u1")
                self._parts[heap].append(flat)
                self._ends[heap] += len(flat)
                size += flat.nbytes
        scalars = event.kind, event.request, event.pool, event.at, event.stop, event.step, ref, event.time, event.source
        self._rows.append((*scalars, *self._ends))
        self.bytes += size
        self.pending_bytes += size
        event.seq = self.events = self.events + 1

    @property
    def crowded(self) -> bool:
        return self.pending_bytes > _CROWDED_BYTES

    def take(self) -> dict[str, Array]:
        """What to add to each dataset."""
        taken = {heap: np.concatenate(parts) for heap, parts in zip(HEAPS, self._parts, strict=True) if parts}
        taken["events"] = np.array(self._rows, ROW)
        self._rows, self._parts, self.pending_bytes = [], [[] for _ in HEAPS], 0
        return taken
