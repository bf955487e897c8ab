"""Reading a segment's committed events, a bounded block at a time."""

import itertools
import json
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kvforensics.events.model import NO_DIGESTS, NO_NUMBERS, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store import repeats
from kvforensics.store.folder import PINNED
from kvforensics.store.layout import HEAPS, SCALARS, SHORTER_FROM, unpacked_runs
from kvforensics.store.opening import Vanished, damaged, hold, open_segment

_BLOCK_ROWS = 1 << 14
_BLOCK_ITEMS = 1 << 21
_Block = tuple[Array, Array, list[Array], int]  # rows, their ends in the parts, the heaps' parts, events before
_ALL_BUT_BLOBS = [heap for heap in HEAPS if heap != "blob"]
_KINDS = [int(kind) for kind in Kind]


class Segment:
    """The events committed when it was opened. HDF5 has the file open only while it is being read."""

    def __init__(self, path: Path) -> None:
        self.path, self.held = path, hold(path)
        with self._file() as file:
            events, closed = file["committed"][:].tolist()
            self._shorter = int(file.attrs["version"]) >= SHORTER_FROM
            file["events"].refresh()
            if not 0 <= events <= len(file["events"]):
                raise damaged(path, "it has fewer events than were committed")
        self.length: int = events
        self.closed = bool(closed)

    @contextmanager
    def _file(self) -> Iterator[h5py.File]:
        with open_segment(self.path, self.held) as file:
            try:
                yield file
            except (OSError, RuntimeError, json.JSONDecodeError, UnicodeDecodeError):
                raise damaged(self.path, "part of it cannot be read or fails its checksum") from None

    @cached_property
    def info(self) -> dict[str, Any]:
        """How it was recorded."""
        return self.event(1).info if self.length else {}

    def events(self, skipped: int = 0, last: int | None = None) -> Generator[Event, None, None]:
        """Only a checkpoint may be skipped."""
        last, known = self.length if last is None else last, repeats.Repeats()
        # HDF5 reads and verifies the next block on another core while this one is used.
        with self._file() as file, ThreadPoolExecutor(1) as ahead:
            blocks = itertools.chain.from_iterable(
                self._read(file, start, min(start + _BLOCK_ROWS, last), _ALL_BUT_BLOBS)
                for start in range(skipped, last, _BLOCK_ROWS)
            )
            coming = ahead.submit(next, blocks, None)
            while block := coming.result():
                coming = ahead.submit(next, blocks, None)
                events = _assemble(*block)
                shortened = self._shorter and np.isin(block[0]["kind"], list(repeats.KINDS)).any()
                yield from self._filled_in(events, known) if shortened else events

    def _filled_in(self, events: Iterator[Event], known: repeats.Repeats) -> Iterator[Event]:
        for event in events:
            if event.kind in repeats.KINDS:
                try:
                    known.fill_in(event)
                except ValueError as error:
                    raise damaged(self.path, str(error)) from None
            yield event

    def event(self, seq: int) -> Event:
        """A FINGERPRINT or a DECODE may lack what repeats an earlier event."""
        with self._file() as file:
            return next(_assemble(*next(self._read(file, seq - 1, seq, HEAPS))))

    def outline(self, kinds: Collection[int]) -> list[Event]:
        """The events of some kinds, with their `info` and none of their arrays."""
        with self._file() as file:
            return [
                event
                for start in range(0, self.length, _BLOCK_ROWS)
                for block in self._read(file, start, min(start + _BLOCK_ROWS, self.length), ["info"])
                for event in _assemble(*block)
                if event.kind in kinds
            ]

    def rows(self, seqs: Array) -> Array:
        """The fixed-size part of some events, in the order given."""
        with self._file() as file:
            rows = np.empty(len(seqs), file["events"].dtype)
            blocks, offsets = np.divmod(seqs - 1, _BLOCK_ROWS)
            for block in np.unique(blocks):
                here = blocks == block
                rows[here] = file["events"][block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS][offsets[here]]
            return rows

    def _read(self, file: h5py.File, start: int, stop: int, wanted: Collection[str]) -> Iterator[_Block]:
        rows = file["events"][max(start - 1, 0) : stop]
        bounds = np.column_stack([rows[f"{heap}_end"] for heap in HEAPS])
        if start:
            rows = rows[1:]
        else:
            bounds = np.vstack([np.zeros_like(bounds[:1]), bounds])
        heaps = [file[heap] for heap in HEAPS]
        in_order = (np.diff(bounds, axis=0) >= 0).all() and (bounds >= 0).all()
        in_order &= self._shorter or not (bounds[:, 0] % 2).any()
        if not in_order or (bounds[-1] > [len(heap) for heap in heaps]).any():
            raise damaged(self.path, "an event points outside its data")
        if not np.isin(rows["kind"], _KINDS).all():
            raise damaged(self.path, "an event is of no known kind")
        bounds[:, [heap not in wanted for heap in HEAPS]] = 0
        items = bounds.sum(axis=1)
        first = 0
        while first < len(rows):
            last = max(first + 1, int(np.searchsorted(items, items[first] + _BLOCK_ITEMS)) - 1)
            parts = [heap[low:high] for heap, low, high in zip(heaps, bounds[first], bounds[last], strict=True)]
            ends = bounds[first + 1 : last + 1] - bounds[first]
            if self._shorter:
                parts[0], ends[:, 0] = unpacked_runs(parts[0]), ends[:, 0] * 2
            if (parts[0][::2] >= parts[0][1::2]).any():
                raise damaged(self.path, "a run of slots ends before it starts")
            # No digest is 0, and that is what a lost part of a file that was never sealed reads back as.
            if not parts[2].all():
                raise damaged(self.path, "part of it is blank")
            yield rows[first:last], ends, parts, start + first
            first = last


def segments_of(files: Iterable[Path]) -> list[Segment]:
    """A recorder may have removed the oldest since they were listed."""
    found = []
    for file in files:
        try:
            found.append(Segment(file))
        except Vanished:
            if not (file.parent / PINNED).exists():
                raise
    return found


def _info(text: bytes) -> Any:
    """A client can put half a surrogate pair in its id, which no table or file could hold."""
    info = json.loads(text)
    return json.loads(json.dumps(info, ensure_ascii=False).encode(errors="replace")) if b"\\ud" in text else info


def _assemble(rows: Array, ends: Array, parts: list[Array], seq: int) -> Iterator[Event]:
    runs, numbers, digests, blob, info = parts

    def pieces(column: int, heap: Any, empty: Any, width: int = 1) -> list[Any]:
        bounds = itertools.pairwise([0, *(ends[:, column] // width).tolist()])
        return [heap[start:stop] if stop > start else empty for start, stop in bounds]

    *scalars, sources = (rows[name].tolist() for name in SCALARS)
    return map(
        Event,
        *scalars,
        pieces(0, runs.reshape(-1, 2), NO_RUNS, width=2),
        pieces(1, numbers, NO_NUMBERS),
        pieces(2, digests, NO_DIGESTS),
        pieces(3, blob.tobytes(), b""),
        [_info(text) if text else {} for text in pieces(4, info.tobytes(), b"")],
        sources,
        itertools.count(seq + 1),
    )
