"""A real collector on one core, fed through the real ring from the other cores."""

import contextlib
import os
import resource
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import kvforensics
from benchmarks.frames import Frame
from kvforensics.check.checker import GOES_ON_ELSEWHERE
from kvforensics.collector.launch import CollectorProcess
from kvforensics.events.settings import Settings
from kvforensics.probe.transport.link import CollectorLink

# Enough that the collector never runs dry, and little enough that a frame's wait is the collector's doing.
_BACKLOG_BYTES = 1 << 19
_FRAME_HEADER_BYTES = 8


def _reaped_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def folder_bytes(folder: Path) -> int:
    size = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # rotated away
            size += path.stat().st_size
    return size


def reader_and_writer(finding: dict[str, Any]) -> tuple[str, str]:
    return finding["reader"]["request"], (finding["writer"] or {}).get("request")


def leaks_found(folder: Path) -> set[tuple[str, str]]:
    """The readers and writers that `analyze` names. It must know of no gap, but those between pinned segments."""
    summary = kvforensics.open(folder, trace=False).to_dict()
    if gaps := [gap for gap in summary["coverage"]["gaps"] if gap["why"] != GOES_ON_ELSEWHERE]:
        sys.exit(f"events were dropped: {gaps[0]}")
    return set(map(reader_and_writer, summary["findings"]))


class CollectorProcesses(NamedTuple):
    resident_bytes: int
    forks: set[int]  # their PIDs


class Feeder:
    def __init__(self, folder: Path, **options: Any) -> None:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})
        try:
            self._collector = CollectorProcess(folder, Settings(), {"origin": "benchmark"}, **options)
        finally:
            os.sched_setaffinity(0, cores)
        self._process = psutil.Process(self._collector._process.pid)
        self._link = CollectorLink(self._collector.settings, {"engine": "simulation"})
        self.tokens = 0
        self.longest_wait = 0.0
        self.planted: dict[tuple[str, str], float] = {}  # when each bad read was handed over
        self._written = 0
        self._waiting = deque[tuple[int, float]]()

    def feed(self, frame: Frame) -> None:
        self.drain(_BACKLOG_BYTES)
        if not self._link.ring.write(frame.data):
            sys.exit("a frame did not fit in the ring")
        now = time.time()
        self._written += _FRAME_HEADER_BYTES + len(frame.data)
        self._waiting.append((self._written, now))
        self.tokens += frame.tokens
        self.planted |= dict.fromkeys(frame.planted, now)

    def drain(self, backlog: int = 0) -> None:
        while True:
            left = self._link.ring.backlog
            while self._waiting and self._waiting[0][0] <= self._written - left:
                self.longest_wait = max(self.longest_wait, time.time() - self._waiting.popleft()[1])
            if left <= backlog:
                return
            self._link.listen()
            if not self._link.open:
                sys.exit("the collector stopped")
            time.sleep(0.002)

    def cpu_seconds(self) -> float:
        """So far. A child's time joins it when the child ends."""
        return sum(self._process.cpu_times()[:4])

    def processes(self) -> CollectorProcesses:
        """A fork counts only with the pages that it no longer shares with the collector."""
        size = self._process.memory_info().rss
        forks = set()
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if child.cmdline() == self._process.cmdline():
                    forks.add(child.pid)
                    size += child.memory_full_info().uss
                else:
                    size += child.memory_info().rss
        return CollectorProcesses(size, forks)

    def finish(self) -> float:
        """The CPU seconds of the collector's whole life, with its children's."""
        self.drain()
        self._link.close()
        before = _reaped_seconds()
        if not self._collector.finish():
            sys.exit("the collector failed")
        return _reaped_seconds() - before
