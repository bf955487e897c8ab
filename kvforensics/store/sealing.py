"""Sealing: copying a finished segment with checksums and compression.

A file that is being written has neither, as both would rewrite committed bytes.

`python -m kvforensics.store.sealing SEGMENT` makes such a copy and prints its digest, so a collector need not wait.
"""

import contextlib
import io
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from kvforensics.events.runs import Array
from kvforensics.store import chunk_filters, manifest
from kvforensics.store.layout import COMPACT_SINCE_VERSION, DATASETS, FORMAT, HEAPS, VERSION, packed_runs
from kvforensics.store.opening import SegmentFile

_MIN_CHUNK_BYTES = 1 << 12
_CHUNK_BYTES = 1 << 20
_CHUNKS_AT_ONCE = 16
_MIN_CHUNKS = 8  # damage costs a chunk and all after it, so a small file has small ones
_RANDOM_BYTES = ("digests", "blob")  # compression gains nothing on these
# Level 2 takes two thirds of the default time, for 3% more bytes.
_COMPRESSION = {"compression": "gzip", "compression_opts": 2, "shuffle": True}


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def abandon(file: h5py.File) -> None:
    """Close it without another write: after one has failed, closing would record a length that the file lacks."""
    with contextlib.suppress(OSError, RuntimeError, ValueError), open(os.devnull, "r+b") as nowhere:
        if file:
            os.dup2(nowhere.fileno(), file.id.get_vfd_handle(), inheritable=False)
            file.close()


def _write_header(file: h5py.File) -> None:
    file.attrs["format"] = np.bytes_(FORMAT)
    file.attrs["version"] = VERSION
    committed = file.create_dataset("committed", data=np.zeros(2, "<i8"))
    committed.flush()  # a write that fails only as the dataset is dropped crashes the process


@contextlib.contextmanager
def create_file(path: Path) -> Iterator[h5py.File]:
    """A new file, which is removed if the block fails and otherwise left open."""
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    with contextlib.ExitStack() as undo:
        undo.callback(path.unlink, missing_ok=True)
        # Without a chunk cache, a failed write is an exception now instead of a crash at exit.
        file = h5py.File(path, "w", libver="v110", rdcc_nbytes=0, locking=False)
        undo.callback(abandon, file)
        _write_header(file)
        yield file
        undo.pop_all()


def _create_dataset(file: h5py.File, name: str, length: int) -> h5py.Dataset:
    dtype = DATASETS[name]
    filters = {} if name in _RANDOM_BYTES else _COMPRESSION
    pieces = max(min(_MIN_CHUNKS, length * dtype.itemsize // _MIN_CHUNK_BYTES), 1)
    rows = max(1, min(math.ceil(length / pieces), _CHUNK_BYTES // dtype.itemsize))
    return file.create_dataset(name, (length,), dtype, maxshape=(None,), chunks=(rows,), fletcher32=True, **filters)


def in_memory(datasets: dict[str, Array]) -> bytes:
    """A whole, closed file. Its size is known before it is written, and HDF5 never meets a full disk."""
    with io.BytesIO() as memory:
        with h5py.File(memory, "w", libver="v110") as file:
            _write_header(file)
            for name, dtype in DATASETS.items():
                values = datasets.get(name, np.empty(0, dtype))
                rows = max(1, min(len(values), _CHUNK_BYTES // dtype.itemsize))
                # Shuffling would hide repeated digests from the compressor.
                filters = _COMPRESSION | {"shuffle": name not in _RANDOM_BYTES}
                file.create_dataset(name, data=values, maxshape=(None,), chunks=(rows,), fletcher32=True, **filters)
            file["committed"][:] = len(datasets["events"]), True
        return memory.getvalue()


def _count_passes(lengths: dict[str, int]) -> int:
    size = sum(length * DATASETS[name].itemsize for name, length in lengths.items())
    return min(size // _MIN_CHUNK_BYTES + 1, max(_MIN_CHUNKS, size // (_CHUNKS_AT_ONCE * _CHUNK_BYTES)))


def copy(source: SegmentFile, target: Path, events: int | None = None, last: Array | None = None) -> None:
    """Copy the committed events, or the first `events`. `last` is a row with no arrays to add, closing the copy."""
    with source.open() as live, create_file(target) as sealed:
        committed, closed = live["committed"][:].tolist()
        events = committed if events is None else events
        for dataset in DATASETS:
            live[dataset].refresh()
        is_old_layout = live.attrs["version"] < COMPACT_SINCE_VERSION

        def read(name: str, start: int, stop: int) -> Array:
            if is_old_layout and name == "runs":
                return packed_runs(live[name][2 * start : 2 * stop])
            values: Array = live[name][start:stop]
            if is_old_layout and name == "events":
                values["runs_end"] //= 2
            return values

        [final] = read("events", events - 1, events) if events else np.zeros(1, DATASETS["events"])
        lengths = {"events": events} | {heap: int(final[f"{heap}_end"]) for heap in HEAPS}
        sizes = lengths if last is None else lengths | {"events": events + 1}
        datasets = {name: _create_dataset(sealed, name, size) for name, size in sizes.items()}
        # Written in the order of the events, so that a copy which is cut off still has the first ones whole.
        copied = dict.fromkeys(lengths, 0)
        for stop in np.unique(np.linspace(0, events, _count_passes(lengths) + 1, dtype=np.int64))[1:].tolist():
            [row] = read("events", stop - 1, stop)
            for name, dataset in datasets.items():
                [chunk_rows] = dataset.chunks
                needed = stop if name == "events" else int(row[f"{name}_end"])
                while copied[name] < needed:
                    start = copied[name]
                    chunks = min(math.ceil((needed - start) / chunk_rows), _CHUNKS_AT_ONCE)
                    copied[name] = min(start + chunks * chunk_rows, lengths[name])
                    chunk_filters.write(dataset, start, read(name, start, copied[name]))
        if last is not None:
            for heap in HEAPS:
                last[f"{heap}_end"] = lengths[heap]
            sealed["events"][events:] = last
        sealed["committed"][:] = (events, closed) if last is None else (events + 1, True)
        sealed.flush()
        sealed.close()
        with target.open("rb") as file:
            os.fsync(file.fileno())


def write_sealed_copy(path: Path) -> str:
    """Leave the sealed copy at `partial_path(path)`, and return its SHA-256."""
    copy(SegmentFile(path), partial_path(path))
    return manifest.digest(partial_path(path))


if __name__ == "__main__":
    print(write_sealed_copy(Path(sys.argv[1])))
