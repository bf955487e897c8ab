"""Reading a segment's committed events, a bounded block at a time."""

import contextlib
import itertools
import sys
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array
from kvforensics.store import chunks, repeats, validation
from kvforensics.store.blocks import EventBlock
from kvforensics.store.errors import DamagedFile, LimitExceeded, SegmentError, limits_lifted
from kvforensics.store.layout import DATASETS, HEAPS, ROW, SHORTER_FROM, unpacked_runs
from kvforensics.store.opening import BEST_COMPRESSION, hold, open_segment

NOT_CLOSED = "the capture was not closed: its collector was killed, ran out of disk, or is still recording"
LEAST_REACH = 1 << 22
_BLOCK_ROWS = 1 << 14
_BLOCK_ITEMS = 1 << 21
_ALL_BUT_BLOBS = [heap for heap in HEAPS if heap != "blob"]
WITHOUT_DIGESTS = [heap for heap in _ALL_BUT_BLOBS if heap != "digests"]


class Segment:
    """The events committed when it was opened. HDF5 has the file open only while it is being read."""

    def __init__(self, path: Path) -> None:
        self.path, self.held, self.limited = path, hold(path), not limits_lifted()
        self.location = path.absolute()  # a worker's own folder is another
        self._vetted: set[tuple[str, int]] = set()
        with self._file() as file:
            events, closed = file["committed"][:].tolist()
            self._shorter = int(file.attrs["version"]) >= SHORTER_FROM
            file["events"].refresh()
            rows, self.size = len(file["events"]), self._bytes()
        self.length: int = min(rows if closed else max(events, 0), rows, self.size * BEST_COMPRESSION // ROW.itemsize)
        self.unfinished = None if closed else NOT_CLOSED  # why its events stop although its sources did not
        self.damage: SegmentError | None = None
        self.until = 0.0  # the time up to which it was asked for, if that leaves some out
        if events != self.length or closed not in (0, 1):  # these two have no checksum
            more = "fewer" if self.length < events else "other"
            self.damage = DamagedFile(path, f"it has {more} events than were committed")
            self.unfinished = str(self.damage)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": None, "_vetted": set()}

    @property
    def closed(self) -> bool:
        return self.unfinished is None

    @property
    def segments(self) -> list["Segment"]:
        return [self]

    @property
    def reach(self) -> int:
        """The most slots or positions in one event. Each token in a capture has a digest of 8 bytes."""
        return max(LEAST_REACH, self.size) if self.limited else sys.maxsize

    def _bytes(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return self.location.stat().st_size
        return self.held.path.stat().st_size if self.held else 0

    @contextlib.contextmanager
    def _file(self) -> Iterator[h5py.File]:
        with open_segment(self.path, self.held, self.location) as file, self._blamed():
            yield file

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError):
            raise DamagedFile(self.path, "part of it cannot be read or fails its checksum") from None
        except validation.OutOfReach as error:
            raise LimitExceeded(self.path, str(error)) from None
        except ValueError as error:
            raise DamagedFile(self.path, str(error)) from None

    @cached_property
    def info(self) -> dict[str, Any]:
        """How it was recorded."""
        return self.event(1).info if self.length else {}

    def locate(self, seq: int) -> tuple["Segment", int]:
        return self, seq

    def home(self, seq: int) -> "Segment":
        return self

    def salvage(self, error: SegmentError) -> None:
        """Keep the events before the first that is unsound. There are always fewer afterwards."""
        sound = self._sound_events() if error.sound is None else error.sound
        self.length, self.damage = sound if sound < self.length else 0, error
        self.unfinished = f"{error}. " + (f"Its first {self.length:,} events were" if self.length else "None of it was")
        self.unfinished += " checked"

    def _sound_events(self) -> int:
        sound, step = 0, _BLOCK_ROWS
        with contextlib.suppress(SegmentError), self._file() as file:
            while step and sound < self.length:
                try:
                    with self._blamed():
                        for block in self._read(file, sound, min(sound + step, self.length), _ALL_BUT_BLOBS):
                            block.events()
                            sound = block.before + len(block.rows)
                except SegmentError:
                    step //= 2
        return sound

    def _blocks(self, file: h5py.File, skipped: int, last: int, heaps: Collection[str]) -> Iterator[EventBlock]:
        return itertools.chain.from_iterable(
            self._read(file, start, min(start + _BLOCK_ROWS, last), heaps)
            for start in range(skipped, last, _BLOCK_ROWS)
        )

    def blocks(self, skipped: int = 0, last: int | None = None) -> Generator[EventBlock, None, None]:
        # HDF5 reads and verifies the next block on another core while this one is used.
        with self._file() as file, ThreadPoolExecutor(1) as ahead:
            blocks = self._blocks(file, skipped, self.length if last is None else last, _ALL_BUT_BLOBS)
            coming = ahead.submit(next, blocks, None)
            while block := coming.result():
                coming = ahead.submit(next, blocks, None)
                yield block

    def events(self, skipped: int = 0, last: int | None = None) -> Generator[Event, None, None]:
        """Only a checkpoint may be skipped."""
        known = repeats.Repeats()
        with contextlib.closing(self.blocks(skipped, last)) as blocks, self._blamed():
            for block in blocks:
                shortened = self._shorter and np.isin(block.rows["kind"], list(repeats.KINDS)).any()
                yield from self._filled_in(block.events(), known) if shortened else block.events()

    def _filled_in(self, events: Iterator[Event], known: repeats.Repeats) -> Iterator[Event]:
        for event in events:
            if event.kind in repeats.KINDS:
                try:
                    known.fill_in(event)
                except ValueError as error:
                    raise DamagedFile(self.path, str(error), event.seq - 1) from None
            yield event

    def skim(
        self, kinds: Collection[int], first: int, last: int, heaps: Collection[str] = WITHOUT_DIGESTS
    ) -> Iterator[Event]:
        """The events of some kinds from `first` to `last`, with only some heaps. Nothing else is read.

        Fingerprints may lack their digests. A decode step whose slots were allocated before `first` is left out.
        """
        known, needed = repeats.Repeats(), [*kinds, *[Kind.GROW] * (Kind.DECODE in kinds)]
        with self._file() as file:
            for block in self._blocks(file, max(first, 1) - 1, min(last, self.length), heaps):
                for event in block.events(np.isin(block.rows["kind"], needed)):
                    if self._shorter and event.kind in (Kind.GROW, Kind.DECODE) and not known.fills_in(event):
                        continue
                    if event.kind in kinds:
                        yield event

    def event(self, seq: int) -> Event:
        """A FINGERPRINT or a DECODE may lack what repeats an earlier event."""
        with self._file() as file:
            return next(next(self._read(file, seq - 1, seq, HEAPS)).events())

    def rows(self, seqs: Array) -> Array:
        """The fixed-size part of some events, in the order given."""
        rows = np.empty(len(seqs), ROW)
        with self._file() if len(seqs) else contextlib.nullcontext() as file:
            blocks = (seqs - 1) // _BLOCK_ROWS
            for block in np.unique(blocks):
                its = seqs[here := blocks == block] - 1
                rows[here] = self._slice(file, "events", its.min(), its.max() + 1)[its - its.min()]
        return rows

    def _slice(self, file: Any, name: str, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, DATASETS[name])
        dataset = file[name]
        if stop > len(dataset):
            raise ValueError("an event points outside its data")
        chunks.vet(dataset, start, stop, self._bytes(), self._vetted)
        values: Array = dataset[start:stop]
        return values

    def _read(self, file: h5py.File, start: int, stop: int, wanted: Collection[str]) -> Iterator[EventBlock]:
        rows = self._slice(file, "events", max(start - 1, 0), stop)
        bounds = np.column_stack([rows[f"{heap}_end"] for heap in HEAPS])
        if start:
            rows = rows[1:]
        else:
            bounds = np.vstack([np.zeros_like(bounds[:1]), bounds])
        in_order = (bounds >= 0).all() and (np.diff(bounds, axis=0) >= 0).all()
        if not in_order or (not self._shorter and (bounds[:, 0] % 2).any()):
            raise ValueError("an event points outside its data")
        validation.check_rows(rows, bounds, self.reach)
        bounds[:, [heap not in wanted for heap in HEAPS]] = 0
        items, first = bounds.sum(axis=1), 0
        while first < len(rows):
            last = max(first + 1, int(np.searchsorted(items, items[first] + _BLOCK_ITEMS)) - 1)
            spans = zip(HEAPS, bounds[first].tolist(), bounds[last].tolist(), strict=True)
            parts, own = [self._slice(file, *span) for span in spans], bounds[first : last + 1] - bounds[first]
            if self._shorter:
                parts[0], own[:, 0] = unpacked_runs(parts[0]), own[:, 0] * 2
            validation.check_runs(rows[first:last], parts[0], own[:, 0], self.reach)
            if "numbers" in wanted:
                validation.check_numbers(rows[first:last], parts[1], own[:, 1], self.reach)
            # No digest is 0, and that is what a lost part of a file that was never sealed reads back as.
            if not parts[2].min(initial=1):
                raise ValueError("part of it is blank")
            yield EventBlock(rows[first:last], own, parts, start + first)
            first = last
