"""The segment being written. If its file fails, it goes on numbering events, so that checking can continue."""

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
_MIN_CHUNK_ROWS = 1 << 12  # smaller arrays of event rows are merged


class OpenSegment(EventBuffer):
    def __init__(self, retention: SegmentRetention, expected_bytes: int, on_error: Callable[[str], None]) -> None:
        """The file is created by the first commit. `on_error` gets the reason why it cannot be written."""
        super().__init__()
        self.number = retention.next_number
        self.writing = True
        self.file_bytes = 0  # while the file is open
        self._retention = retention
        self._on_error = on_error
        self._chunk_bytes = min(CHUNK_BYTES, expected_bytes // 32)
        self._file: LiveFile | None = None
        self._row_chunks: list[Array] = []

    def event_rows(self) -> Array:
        """A row for each event committed so far, whether or not it could be written."""
        return np.concatenate(self._row_chunks)

    def event_rows_at(self, seqs: Array) -> Array:
        starts = np.cumsum([0, *map(len, self._row_chunks)])
        chunks = starts.searchsorted(seqs) - 1
        offsets = seqs - 1 - starts[chunks]
        rows = [self._row_chunks[chunk][offset] for chunk, offset in zip(chunks, offsets, strict=True)]
        return np.array(rows, EVENT_ROW)

    def commit(self, closed: bool = False) -> None:
        if not (self.pending_bytes or closed):
            return
        # HDF5 allocates whole chunks, and keeps an index of them.
        expected_bytes = self.bytes + self.bytes // 64 + len(DATASETS) * self._chunk_bytes + _METADATA_BYTES
        additions = self.take()
        self._row_chunks.append(additions["events"][list(EVENT_ROW.names or ())].astype(EVENT_ROW))
        if len(self._row_chunks) > 1 and len(self._row_chunks[-2]) < _MIN_CHUNK_ROWS:
            self._row_chunks[-2:] = [np.concatenate(self._row_chunks[-2:])]
        if not self.writing:
            return
        try:
            self._retention.make_room(expected_bytes)
            self._file = self._file or LiveFile(self._retention.path(self.number), self._chunk_bytes)
            self._file.commit(additions, closed)
            self.file_bytes = 0 if closed else self._file.path.stat().st_size
        except WRITE_ERRORS as error:
            self._stop_writing(error)
        else:
            if closed:
                self._retention.add(self.number, complete=True)

    def _stop_writing(self, error: Exception) -> None:
        self.writing = False
        self.file_bytes = 0
        if self._file:
            self._file.abandon()
            if not self._file.events:
                self._file.path.unlink(missing_ok=True)
            self._retention.add(self.number, complete=False)
        code = error.errno if isinstance(error, OSError) else None
        self._on_error(os.strerror(code) if code else "a write failed")
