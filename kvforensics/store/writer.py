"""Writing a segment so that a kill at any moment leaves all that was committed."""

import contextlib
import os
from pathlib import Path

from kvforensics.events.runs import Array
from kvforensics.store import sealing
from kvforensics.store.buffer import EventBuffer
from kvforensics.store.layout import DATASETS
from kvforensics.store.opening import SegmentFile

CHUNK_BYTES = 1 << 16
WRITE_ERRORS = (OSError, RuntimeError)


class LiveFile:
    """A segment's file while it grows. HDF5's single-writer mode (SWMR) lets others read it meanwhile."""

    def __init__(self, path: Path, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.path = path
        self.events = 0
        if path.exists():
            raise FileExistsError(path)
        # A file killed before SWMR is on does not open, so it gets its name only afterwards.
        draft = sealing.partial_path(path)
        with sealing.create_file(draft) as self._file:
            self._datasets = {
                name: self._file.create_dataset(
                    name, (0,), dtype, maxshape=(None,), chunks=(chunk_bytes // dtype.itemsize,)
                )
                for name, dtype in DATASETS.items()
            }
            self._committed = self._file["committed"]
            self._file.swmr_mode = True
            self._file.flush()
            draft.rename(path)

    def commit(self, additions: dict[str, Array], closed: bool = False) -> None:
        """Append, flush, and only then advance the count that readers trust."""
        for name, values in additions.items():
            dataset = self._datasets[name]
            start = len(dataset)
            dataset.resize((start + len(values),))
            dataset[start:] = values
        self.events += len(additions["events"])
        self._file.flush()
        self._committed[:] = self.events, closed
        self._file.flush()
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
