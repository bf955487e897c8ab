"""Writing a segment so that a kill at any moment leaves all that was committed."""

import contextlib
import os
from pathlib import Path

import h5py
import numpy as np

from kvforensics.events.runs import Array
from kvforensics.store import sealing
from kvforensics.store.buffer import EventBuffer
from kvforensics.store.layout import DATASETS
from kvforensics.store.opening import SegmentFile

CHUNK_BYTES = 1 << 16
WRITE_ERRORS = (OSError, RuntimeError)


def _write(dataset: h5py.Dataset, start: int, values: Array, item_type: h5py.h5t.TypeID, grow: bool) -> None:
    """With h5py's low-level calls, since slicing a dataset costs more than the write itself when events are few."""
    if not len(values):
        return
    if grow:
        dataset.id.set_extent((start + len(values),))
    target = dataset.id.get_space()
    target.select_hyperslab((start,), values.shape)
    dataset.id.write(h5py.h5s.create_simple(values.shape), target, values, item_type)


class LiveFile:
    """A segment's file while it grows. HDF5's single-writer mode (SWMR) lets others read it meanwhile."""

    def __init__(self, path: Path, chunk_bytes: int = CHUNK_BYTES, hidden: bool = False) -> None:
        """A `hidden` file gets its name at its first commit."""
        self.path = path
        self.events = 0  # committed
        self._lengths = dict.fromkeys(DATASETS, 0)
        self._types = {name: h5py.h5t.py_create(dtype) for name, dtype in DATASETS.items()}
        if path.exists():
            raise FileExistsError(path)
        # A file killed before SWMR is on does not open, so it gets its name only afterwards.
        self.current_path = sealing.partial_path(path)
        with sealing.create_file(self.current_path) as self._file:
            self._datasets = {
                name: self._file.create_dataset(
                    name, (0,), dtype, maxshape=(None,), chunks=(chunk_bytes // dtype.itemsize,)
                )
                for name, dtype in DATASETS.items()
            }
            self._committed = self._file["committed"]
            self._file.swmr_mode = True
            self._file.flush()
            if not hidden:
                self._rename()

    def _rename(self) -> None:
        self.current_path.rename(self.path)
        self.current_path = self.path

    def append(self, additions: dict[str, Array]) -> None:
        """Readers see none of it before the next commit."""
        for name, values in additions.items():
            start = self._lengths[name]
            self._lengths[name] += len(values)
            _write(self._datasets[name], start, values.astype(DATASETS[name], copy=False), self._types[name], grow=True)

    def commit(self, additions: dict[str, Array], closed: bool = False) -> None:
        """Append, flush, and only then advance the count that readers trust."""
        self.append(additions)
        self._file.flush()
        self.events = self._lengths["events"]
        _write(self._committed, 0, np.array([self.events, closed], "<i8"), h5py.h5t.STD_I64LE, grow=False)
        self._file.flush()
        if self.current_path is not self.path:
            self._rename()
        if closed:
            self._file.close()

    def abandon(self) -> None:
        sealing.abandon(self._file)


class SegmentWriter(EventBuffer):
    """A capture of one segment, written in one go."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._file = LiveFile(path)

    def commit(self) -> None:
        if self.pending_bytes:
            self._file.commit(self.take())

    def close(self) -> None:
        self._file.commit(self.take(), closed=True)
        # With no room for a second copy, the first is still a whole capture.
        with contextlib.suppress(*WRITE_ERRORS):
            sealing.copy(SegmentFile(self.path), sealing.partial_path(self.path))
            os.replace(sealing.partial_path(self.path), self.path)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        sealing.partial_path(self.path).unlink(missing_ok=True)
        self._file.abandon()
