"""The segment being written. If its file fails, it goes on numbering events, so that checking can continue."""

import os
from collections.abc import Callable

import numpy as np

from kvforensics.check.past import EVENT_ROW
from kvforensics.collector.storage.retention import SegmentRetention
from kvforensics.events.model import Event
from kvforensics.events.runs import Array
from kvforensics.store.buffer import EventBuffer
from kvforensics.store.layout import DATASETS
from kvforensics.store.writer import CHUNK_BYTES, WRITE_ERRORS, LiveFile

_METADATA_BYTES = 1 << 15
_MIN_CHUNK_ROWS = 1 << 12  # smaller arrays of event rows are merged
_EVENT_ROW_FIELDS = list(EVENT_ROW.names or ())


class OpenSegment(EventBuffer):
    def __init__(self, retention: SegmentRetention, expected_bytes: int, on_error: Callable[[str], None]) -> None:
        """The file is created by the first write. `on_error` gets the reason why it cannot be written."""
        super().__init__()
        self.number = 0  # in the folder, from `begin` on
        self.writing = True
        self.file_bytes = 0  # while the file is open
        self._retention = retention
        self._on_error = on_error
        self._chunk_bytes = min(CHUNK_BYTES, expected_bytes // 32)
        self._file: LiveFile | None = None
        self._row_chunks: list[Array] = []
        self._set_aside: list[dict[str, Array]] = []

    def begin(self, header: list[Event]) -> None:
        """Become the folder's newest segment. `header` replaces the first events, which only kept its place."""
        self.number = self._retention.next_number
        self.set_aside()
        self.replace_first(header, self._set_aside)

    @property
    def has_set_aside(self) -> bool:
        return bool(self._set_aside)

    @property
    def is_committed(self) -> bool:
        return not (self.pending_bytes or self._set_aside)

    def event_rows(self) -> Array:
        """A row for each event committed or set aside so far, whether or not it could be written."""
        return np.concatenate(self._row_chunks)

    def event_rows_at(self, seqs: Array) -> Array:
        starts = np.cumsum([0, *map(len, self._row_chunks)])
        chunks = starts.searchsorted(seqs) - 1
        offsets = seqs - 1 - starts[chunks]
        rows = [self._row_chunks[chunk][offset] for chunk, offset in zip(chunks, offsets, strict=True)]
        return np.array(rows, EVENT_ROW)

    def set_aside(self) -> None:
        """Empty the buffer without writing yet."""
        additions = self.take()
        self._set_aside.append(additions)
        self._row_chunks.append(additions["events"][_EVENT_ROW_FIELDS].astype(EVENT_ROW))
        if len(self._row_chunks) > 1 and len(self._row_chunks[-2]) < _MIN_CHUNK_ROWS:
            self._row_chunks[-2:] = [np.concatenate(self._row_chunks[-2:])]

    def write_some(self) -> None:
        """Write one part of what was set aside. The last part is committed, so readers never see half a checkpoint."""
        if len(self._set_aside) == 1:
            self.commit()
        elif self._set_aside:
            self._write([self._set_aside.pop(0)], commit=False)

    def commit(self, closed: bool = False) -> None:
        if self.pending_bytes or closed:
            self.set_aside()
        parts = self._set_aside
        self._set_aside = []
        if parts:
            self._write(parts, commit=True, closed=closed)

    def _write(self, parts: list[dict[str, Array]], commit: bool, closed: bool = False) -> None:
        if not self.writing:
            return
        # HDF5 allocates whole chunks, and keeps an index of them.
        expected_bytes = self.bytes + self.bytes // 64 + len(DATASETS) * self._chunk_bytes + _METADATA_BYTES
        try:
            self._retention.make_room(expected_bytes)
            self._file = self._file or LiveFile(self._retention.path(self.number), self._chunk_bytes, hidden=not commit)
            for additions in parts[:-1] if commit else parts:
                self._file.append(additions)
            if commit:
                self._file.commit(parts[-1], closed)
            self.file_bytes = 0 if closed else self._file.current_path.stat().st_size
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
            if not self._file.events or self._file.current_path != self._file.path:
                self._file.current_path.unlink(missing_ok=True)
            self._retention.add(self.number, complete=False)
        code = error.errno if isinstance(error, OSError) else None
        self._on_error(os.strerror(code) if code else "a write failed")
