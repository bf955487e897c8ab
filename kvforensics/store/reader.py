"""Reading a segment's committed events, in blocks of bounded size."""

import contextlib
import ctypes
import importlib
import itertools
import os
import sys
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import GOES_ON, Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store import repeats, validation
from kvforensics.store.errors import LIMITS_VARIABLE, DamagedFile, LimitExceeded, SegmentError
from kvforensics.store.event_block import MAX_ITEMS, EventBlock
from kvforensics.store.layout import COMPACT_SINCE_VERSION, DATASETS, HEAPS, ROW, unpacked_runs
from kvforensics.store.opening import MAX_COMPRESSION_RATIO, SegmentFile, check_chunks

_ALWAYS_ALLOWED_EXTENT = 1 << 22
_BLOCK_ROWS = 1 << 14
_BLOCKS_AHEAD = 2
_BLOCKS_BETWEEN_TRIMS = 16
_COMPILED_FROM_BYTES = 32 << 20
_COMPILED_FROM_EVENTS = 20_000
_RAW_CHUNKS_FROM_BYTES = 1 << 29  # of a segment. Below that, loading Numba costs more than it saves
_WITHOUT_BLOBS = [heap for heap in HEAPS if heap != "blob"]
WITHOUT_DIGESTS = [heap for heap in _WITHOUT_BLOBS if heap != "digests"]
_Datasets = Mapping[str, h5py.Dataset]


def _has_numba() -> bool:
    """Numba refuses a numpy that is newer than it."""
    try:
        importlib.import_module("numba")
    except ImportError:
        return False
    return True


def _trim_heap() -> None:
    """Blocks of varying size leave holes in glibc's heap, which would stay resident."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _prefetched(blocks: Iterator[EventBlock]) -> Generator[EventBlock, None, None]:
    """The next blocks are read and verified on another core while this one is used."""
    prefetcher = ThreadPoolExecutor(1)
    try:
        coming = deque(prefetcher.submit(next, blocks, None) for _ in range(_BLOCKS_AHEAD))
        for number in itertools.count(1):
            if not (block := coming.popleft().result()):
                return
            coming.append(prefetcher.submit(next, blocks, None))
            if not number % _BLOCKS_BETWEEN_TRIMS:
                prefetcher.submit(_trim_heap)
            yield block
    finally:
        prefetcher.shutdown(cancel_futures=True)


class Segment:
    """The events that were committed when it was opened. HDF5 has the file open only during a read."""

    def __init__(self, path: Path, file: SegmentFile | None = None) -> None:
        self.path = path
        self.file = file or SegmentFile(path, hold=True)
        self.limited = os.environ.get(LIMITS_VARIABLE) != "off"  # whether the limits against crafted files apply
        self._checked_chunks: set[tuple[str, int]] = set()
        with self._open() as hdf5:
            committed, closed = hdf5["committed"][:].tolist()
            self._is_compact = int(hdf5.attrs["version"]) >= COMPACT_SINCE_VERSION
            hdf5["events"].refresh()
            rows = len(hdf5["events"])
            self.size = self.file.size()
        claimed = rows if closed else max(committed, 0)
        self.length: int = min(claimed, rows, self.size * MAX_COMPRESSION_RATIO // ROW.itemsize)
        # Why the events end although the engines went on, if they do.
        self.unfinished: str | None = None if closed else GapReason.NOT_CLOSED.message()
        self.damage: SegmentError | None = None
        self.until = 0.0  # the end of the window, if that cuts it short
        if committed != self.length or closed not in (0, 1):  # no checksum covers the `committed` dataset
            how_many = "fewer" if self.length < committed else "other"
            self.damage = DamagedFile(path, f"it has {how_many} events than were committed")
            self.unfinished = str(self.damage)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked_chunks": set()}

    @property
    def closed(self) -> bool:
        return self.unfinished is None

    @property
    def segments(self) -> list["Segment"]:
        return [self]

    @property
    def max_extent(self) -> int:
        """The most slots or positions that one event may have. Each real token adds 8 bytes to the file."""
        return max(_ALWAYS_ALLOWED_EXTENT, self.size) if self.limited else sys.maxsize

    @cached_property
    def info(self) -> dict[str, Any]:
        """The `info` of its CAPTURE event: how it was recorded."""
        return self.event(1).info if self.length else {}

    @contextlib.contextmanager
    def _open(self) -> Iterator[h5py.File]:
        with self.file.open() as file, self._as_segment_errors():
            yield file

    @contextlib.contextmanager
    def _as_segment_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError):
            raise DamagedFile(self.path, "part of it cannot be read or fails its checksum") from None
        except validation.ExtentTooLarge as error:
            raise LimitExceeded(self.path, str(error)) from None
        except ValueError as error:
            raise DamagedFile(self.path, str(error)) from None

    def locate(self, seq: int) -> tuple["Segment", int]:
        """The segment that has this event, and the event's number there."""
        return self, seq

    def node_stream(self, seq: int) -> "Segment":
        """The events of the node that recorded event `seq`. Only a `JoinedStream` has more than one node."""
        return self

    def salvage(self, error: SegmentError) -> None:
        """Keep only the events before the first bad one. It always gets shorter, so that retries end."""
        valid = self._count_valid_events() if error.valid_events is None else error.valid_events
        self.length = valid if valid < self.length else 0
        self.damage = error
        if self.length:
            self.unfinished = f"{error}. Its first {self.length:,} events were checked"
        else:
            self.unfinished = f"{error}. None of it was checked"

    def _count_valid_events(self) -> int:
        valid = 0
        step = _BLOCK_ROWS
        with contextlib.suppress(SegmentError), self._open() as file:
            while step and valid < self.length:
                try:
                    with self._as_segment_errors():
                        for block in self._read(file, valid, min(valid + step, self.length), _WITHOUT_BLOBS):
                            block.events()
                            valid = block.before + len(block.rows)
                except SegmentError:
                    step //= 2
        return valid

    def _blocks(self, file: h5py.File, skipped: int, last: int, heaps: Collection[str]) -> Iterator[EventBlock]:
        # While a dataset is open, HDF5 keeps the chunk that two blocks share.
        datasets = {name: file[name] for name in DATASETS}
        for start in range(skipped, last, _BLOCK_ROWS):
            yield from self._read(datasets, start, min(start + _BLOCK_ROWS, last), heaps)

    def events(self, skipped: int = 0, last: int | None = None) -> Generator[Event, None, None]:
        """Only a checkpoint may be skipped, as later events can refer to any other."""
        last = self.length if last is None else last
        is_long = last - skipped >= _COMPILED_FROM_EVENTS or self.size >= _COMPILED_FROM_BYTES
        with self._open() as file:
            blocks = self._blocks(file, skipped, last, _WITHOUT_BLOBS)
            restores_each = self._is_compact and not (is_long and _has_numba())
            codec = repeats.RepeatCodec()
            with contextlib.closing(_prefetched(blocks if restores_each else self._restored_blocks(blocks))) as blocks:
                for block in blocks:
                    yield from self._restored(block.events(), codec) if restores_each else block.events()

    def blocks(self, skipped: int = 0, last: int | None = None) -> Generator[EventBlock, None, None]:
        """What `events` gives, as arrays. It needs Numba."""
        with self._open() as file:
            blocks = self._blocks(file, skipped, self.length if last is None else last, _WITHOUT_BLOBS)
            yield from _prefetched(self._restored_blocks(blocks))

    def _restored_blocks(self, blocks: Iterator[EventBlock]) -> Iterator[EventBlock]:
        if not self._is_compact:
            yield from blocks
            return
        from kvforensics.store.block_repeats import BadRepeat, BlockRepeatCodec

        codec = BlockRepeatCodec()
        try:
            for block in blocks:
                yield from codec.restored(block)
        except BadRepeat as error:
            raise DamagedFile(self.path, str(error), error.valid_events) from None

    def _restored(self, events: Iterator[Event], codec: repeats.RepeatCodec) -> Iterator[Event]:
        for event in events:
            if event.kind in repeats.KINDS:
                try:
                    codec.restore(event)
                except ValueError as error:
                    raise DamagedFile(self.path, str(error), event.seq - 1) from None
            yield event

    def skim(
        self, kinds: Collection[int], first: int, last: int, heaps: Collection[str] = WITHOUT_DIGESTS
    ) -> Iterator[Event]:
        """The events of some kinds from `first` to `last`, with only some heaps. Nothing else is read.

        Fingerprints may lack their digests. A decode step whose slots were allocated before `first` is left out.
        """
        codec = repeats.RepeatCodec()
        needed = [*kinds, Kind.GROW] if Kind.DECODE in kinds else list(kinds)
        with self._open() as file:
            for block in self._blocks(file, max(first, 1) - 1, min(last, self.length), heaps):
                for event in block.events(np.isin(block.rows["kind"], needed)):
                    if self._is_compact and event.kind in (Kind.GROW, Kind.DECODE):
                        try:
                            codec.restore(event)
                        except ValueError:
                            continue
                    if event.kind in kinds:
                        yield event

    def event(self, seq: int) -> Event:
        """A FINGERPRINT or a DECODE may lack the part that repeats an earlier event."""
        with self._open() as file:
            block = next(self._read(file, seq - 1, seq, HEAPS))
            return next(block.events())

    def last_event(self) -> Event:
        return self.event(self.length)

    def is_continued(self) -> bool:
        """Whether its collector went on to write another segment of the same run."""
        last = self.last_event()
        return last.kind == Kind.BOUNDARY and last.ref == GOES_ON

    def rows(self, seqs: Array) -> Array:
        """The fixed-size part of some events, in the order given."""
        rows = np.empty(len(seqs), ROW)
        if not len(seqs):
            return rows
        blocks = (seqs - 1) // _BLOCK_ROWS
        with self._open() as file:
            for block in np.unique(blocks):
                in_block = blocks == block
                indices = seqs[in_block] - 1
                rows[in_block] = self._slice(file, "events", indices.min(), indices.max() + 1)[indices - indices.min()]
        return rows

    def _slice(self, file: _Datasets, name: str, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, DATASETS[name])
        dataset = file[name]
        if stop > len(dataset):
            raise ValueError("an event points outside its data")
        check_chunks(dataset, start, stop, self.file.size(), self._checked_chunks)
        has_only_checksums = dataset.fletcher32 and not (dataset.compression or dataset.shuffle)
        if name == "digests" and self.size >= _RAW_CHUNKS_FROM_BYTES and has_only_checksums and _has_numba():
            from kvforensics.store import raw_chunks

            return raw_chunks.read(dataset, start, stop)
        values: Array = dataset[start:stop]
        return values

    def _read(self, file: _Datasets, start: int, stop: int, wanted: Collection[str]) -> Iterator[EventBlock]:
        """Validated rows from `start` to `stop`, in blocks of at most about MAX_ITEMS heap items."""
        rows = self._slice(file, "events", max(start - 1, 0), stop)
        bounds = np.column_stack([rows[f"{heap}_end"] for heap in HEAPS])
        if start:
            rows = rows[1:]
        else:
            bounds = np.vstack([np.zeros_like(bounds[:1]), bounds])
        in_order = (bounds >= 0).all() and (np.diff(bounds, axis=0) >= 0).all()
        if not in_order or (not self._is_compact and (bounds[:, 0] % 2).any()):
            raise ValueError("an event points outside its data")
        validation.check_rows(rows, bounds, self.max_extent)
        bounds[:, [heap not in wanted for heap in HEAPS]] = 0
        items = bounds.sum(axis=1)
        first = 0
        while first < len(rows):
            last = max(first + 1, int(np.searchsorted(items, items[first] + MAX_ITEMS)) - 1)
            spans = zip(HEAPS, bounds[first].tolist(), bounds[last].tolist(), strict=True)
            runs, numbers, digests, blob, info = (self._slice(file, *span) for span in spans)
            block_bounds = bounds[first : last + 1] - bounds[first]
            if self._is_compact:
                runs = unpacked_runs(runs)
                block_bounds[:, 0] *= 2
            validation.check_runs(rows[first:last], runs, block_bounds[:, 0], self.max_extent)
            if "numbers" in wanted:
                validation.check_numbers(rows[first:last], numbers, block_bounds[:, 1], self.max_extent)
            # No digest is 0, and a lost part of a file that was never sealed reads back as zeros.
            if not digests.min(initial=1):
                raise ValueError("part of it is blank")
            yield EventBlock(rows[first:last], block_bounds, [runs, numbers, digests, blob, info], start + first)
            first = last
