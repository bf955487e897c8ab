"""The segment being written. When its file fails it goes on counting events, so that checking need not stop."""

import os
from collections.abc import Callable

import numpy as np

from kvforensics.check.past import EVENT_ROW
from kvforensics.collector.storage.retention import SegmentRetention
from kvforensics.events.runs import Array
from kvforensics.store.buffer import EventBuffer
from kvforensics.store.layout import DATASETS
from kvforensics.store.writer import CHUNK_BYTES, WRITE_ERRORS, LiveFile

_METADATA_BYTES = 1 << 15


class OpenSegment(EventBuffer):
    def __init__(self, shelf: SegmentRetention, expected_bytes: int, failed: Callable[[str], None]) -> None:
        """Its file is made at the first commit. `failed` is told why it cannot be written."""
        super().__init__()
        self._shelf, self._failed, self.number = shelf, failed, shelf.next_number
        self._chunk_bytes = min(CHUNK_BYTES, expected_bytes // 32)
        self._file: LiveFile | None = None
        self._moments: list[Array] = []
        self.writing, self.on_disk = True, 0

    def moments(self) -> Array:
        """Of the events committed so far, written or not."""
        return np.concatenate(self._moments)

    def moments_of(self, seqs: Array) -> Array:
        starts = np.cumsum([0, *map(len, self._moments)])
        parts = starts.searchsorted(seqs) - 1
        places = seqs - 1 - starts[parts]
        return np.array([self._moments[part][place] for part, place in zip(parts, places, strict=True)], EVENT_ROW)

    def commit(self, closed: bool = False) -> None:
        if not (self.pending_bytes or closed):
            return
        # Chunks are given room whole, and HDF5 has an index of them.
        wanted = self.bytes + self.bytes // 64 + len(DATASETS) * self._chunk_bytes + _METADATA_BYTES
        additions = self.take()
        self._moments.append(additions["events"][list(EVENT_ROW.names or ())].astype(EVENT_ROW))
        if len(self._moments) > 1 and len(self._moments[-2]) < 1 << 12:
            self._moments[-2:] = [np.concatenate(self._moments[-2:])]
        if not self.writing:
            return
        try:
            self._shelf.make_room(wanted)
            self._file = self._file or LiveFile(self._shelf.path(self.number), self._chunk_bytes)
            self._file.commit(additions, closed)
            self.on_disk = 0 if closed else self._file.path.stat().st_size
        except WRITE_ERRORS as error:
            self._give_up(error)
        else:
            if closed:
                self._shelf.add(self.number, whole=True)

    def _give_up(self, error: Exception) -> None:
        self.writing, self.on_disk = False, 0
        if self._file:
            self._file.abandon()
            if not self._file.events:
                self._file.path.unlink(missing_ok=True)
            self._shelf.add(self.number, whole=False)
        code = error.errno if isinstance(error, OSError) else None
        self._failed(os.strerror(code) if code else "a write failed")
