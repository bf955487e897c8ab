"""Events that wait to be written to a segment, in the form of its datasets."""

import json
import operator

import numpy as np

from kvforensics.events.model import Event
from kvforensics.events.runs import Array
from kvforensics.store import repeats
from kvforensics.store.layout import HEAPS, ROW, SCALARS, packed_runs

_FULL_BYTES = 1 << 22
_ITEM_BYTES = 8  # of a run, a number or a digest
_BLOB = list(HEAPS).index("blob")
_INFO = list(HEAPS).index("info")
_scalars = operator.attrgetter(*SCALARS)
_encode = json.JSONEncoder(separators=(",", ":")).encode


def raw_bytes(event: Event) -> int:
    """Roughly the event's size in an uncompressed file."""
    arrays = event.runs.nbytes // 2 + event.numbers.nbytes + event.digests.nbytes
    return ROW.itemsize + arrays + len(event.blob) + (len(str(event.info)) if event.info else 0)


class EventBuffer:
    def __init__(self) -> None:
        self.events = 0
        self.bytes = 0  # of all events so far, uncompressed
        self.pending_bytes = 0  # of those since the last `take`
        self._rows: list[tuple[float, ...]] = []
        self._heaps: list[list[Array]] = [[] for _ in HEAPS]
        self._heap_ends = [0] * len(HEAPS)
        self._codec = repeats.RepeatCodec()

    def append(self, event: Event) -> None:
        self.events += 1
        event.seq = self.events
        if event.kind in repeats.KINDS:
            event = self._codec.shorten(event)
        size = ROW.itemsize
        heaps = self._heaps
        ends = self._heap_ends
        for heap, array in enumerate((event.runs, event.numbers, event.digests)):
            if length := len(array):
                heaps[heap].append(array)
                ends[heap] += length
                size += length * _ITEM_BYTES
        if event.blob:
            size += self._append_bytes(_BLOB, event.blob)
        if event.info:
            size += self._append_bytes(_INFO, _encode(event.info).encode())
        self._rows.append((*_scalars(event), *ends))
        self.bytes += size
        self.pending_bytes += size

    def _append_bytes(self, heap: int, data: bytes) -> int:
        self._heaps[heap].append(np.frombuffer(data, "u1"))
        self._heap_ends[heap] += len(data)
        return len(data)

    def replace_first(self, events: list[Event], taken: list[dict[str, Array]]) -> None:
        """Replace the first events, which have no arrays, in all that `take` has returned. Nothing may be pending.

        Later events will repeat nothing from before this call, so a reader can skip to here.
        """
        header = EventBuffer()
        for event in events:
            header.append(event)
        additions = header.take()
        taken[0]["events"] = taken[0]["events"][len(events) :]
        for index, heap in enumerate(HEAPS):
            length = len(additions.get(heap, ()))
            self._heap_ends[index] += length
            for later in taken:
                later["events"][f"{heap}_end"] += length
        taken.insert(0, additions)
        self.bytes += header.bytes - len(events) * ROW.itemsize
        self._codec = repeats.RepeatCodec()

    @property
    def is_full(self) -> bool:
        """Whether enough is buffered that it should be written out now."""
        return self.pending_bytes > _FULL_BYTES

    def take(self) -> dict[str, Array]:
        """Empty the buffer, and return what to append to each dataset."""
        additions = {heap: np.concatenate(parts, None) for heap, parts in zip(HEAPS, self._heaps, strict=True) if parts}
        if "runs" in additions:
            additions["runs"] = packed_runs(additions["runs"])
        additions["events"] = np.array(self._rows, ROW)
        self._rows = []
        self._heaps = [[] for _ in HEAPS]
        self.pending_bytes = 0
        return additions
