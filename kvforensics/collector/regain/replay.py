"""Checks the last segments of a folder's earlier runs again, to learn what their pools held at the end."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from kvforensics.check import earlier_kv
from kvforensics.check.checker import COMPILED_FROM, Checker
from kvforensics.check.earlier_kv import EarlierKv
from kvforensics.collector.sources.labels import LateLabeler
from kvforensics.collector.storage.pins import segment_numbers
from kvforensics.errors import BadInput
from kvforensics.events.model import Kind, Record
from kvforensics.store.layout import SEGMENT_NAME
from kvforensics.store.reader import Segment

_MAX_RUNS = 4  # a run that was cut short may not have regained all that the one before it knew
# More than this would delay alerts, so a subprocess reads it.
_MAX_INLINE_EVENTS = 4000
_MAX_INLINE_BYTES = 1 << 22
_FIRST_REPORT_SECONDS = 0.5
_LABEL_KINDS = frozenset((Kind.REQUEST, Kind.LABEL))


class ReplayedPool(NamedTuple):
    """It replaces an earlier one with the same `age` and `pool`."""

    age: int  # 1 for the latest run
    pool: int
    kv: EarlierKv | None


def last_segments(folder: Path, header: Record) -> list[Segment]:
    """The last segment of each of the latest runs, newest first, as long as they had the key of this `header`'s run."""
    found: list[Segment] = []
    below = header["number"]
    for number in sorted(segment_numbers(os.listdir(folder)), reverse=True):
        if number >= below:
            continue
        with contextlib.suppress(BadInput):
            segment = Segment(folder / SEGMENT_NAME.format(number))
            if not segment.info:
                continue
            if segment.info.get("key") != header["key"] or len(found) == _MAX_RUNS:
                break
            found.append(segment)
            below = number + 1 - segment.info.get("segment", 1)
    return found


def _replay(segment: Segment, age: int, in_background: bool) -> Iterator[ReplayedPool]:
    """In the background it also reports after the checkpoint, and then at doubling intervals.

    A system prompt is mostly written early, so it is known long before a large segment has been read.
    """
    checker = Checker(compiled=False)
    state = checker.state
    labeler = LateLabeler()
    times = array("d")
    began = time.monotonic()
    report_at = began + _FIRST_REPORT_SECONDS
    checkpoint_end = 0

    def report(source: int | None = None) -> Iterator[ReplayedPool]:
        for number, pool in state.pools.items():
            if source in (None, pool.source):
                yield ReplayedPool(age, number, earlier_kv.take(state, pool, np.array(times)))

    with contextlib.closing(segment.events()) as events:
        for event in events:
            if event.kind == Kind.CLOSE:
                yield from report(event.source)
            elif event.kind == Kind.CHECKPOINT:
                checkpoint_end = event.stop
                report_at = began
            elif event.kind == Kind.BOUNDARY:  # the collector died in a rotation
                break
            checker.feed(event)
            times.append(event.time)
            if event.kind in _LABEL_KINDS:
                labeler.feed(event)
            if in_background and event.seq >= checkpoint_end and time.monotonic() >= report_at:
                yield from report()
                if event.seq - checkpoint_end >= COMPILED_FROM:  # only after a report, as it may take seconds
                    checker.load_kernels()
                report_at = time.monotonic() + max(time.monotonic() - began, _FIRST_REPORT_SECONDS)
    yield from report()


def _replay_all(paths: list[Path], in_background: bool) -> Iterator[ReplayedPool]:
    for age, path in enumerate(paths, 1):
        # A segment may be damaged, or evicted by now. Its KV then stays unknown.
        with contextlib.suppress(BadInput, LookupError, ValueError):
            yield from _replay(Segment(path), age, in_background)


class Replay:
    """Small segments are read at once, and large ones in the background."""

    def __init__(self, segments: list[Segment]) -> None:
        self._results: queue.SimpleQueue[ReplayedPool] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        paths = [segment.path for segment in segments]
        events = sum(segment.length for segment in segments)
        if events <= _MAX_INLINE_EVENTS and sum(segment.size for segment in segments) <= _MAX_INLINE_BYTES:
            for replayed in _replay_all(paths, in_background=False):
                self._results.put(replayed)
            return
        command = [sys.executable, "-P", "-m", "kvforensics.collector.regain", *map(str, paths)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        threading.Thread(target=self._receive, args=[self._process], name="replay", daemon=True).start()

    def _receive(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        with process, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._results.put(pickle.load(process.stdout))

    def new_results(self) -> Iterator[ReplayedPool]:
        while not self._results.empty():
            yield self._results.get()

    def close(self) -> None:
        if self._process:
            self._process.kill()


def write_pickles(paths: list[Path], output: IO[bytes]) -> None:
    for replayed in _replay_all(paths, in_background=True):
        pickle.dump(replayed, output, pickle.HIGHEST_PROTOCOL)
        output.flush()
