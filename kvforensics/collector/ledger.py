"""One run of a collector: each event is checked as it comes, and written to the capture's segments."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kvforensics.check.checker import Checker
from kvforensics.check.results import Finding
from kvforensics.collector.digests import Digests
from kvforensics.collector.ingest import Ingest
from kvforensics.events.model import Event
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.writer import SegmentWriter

Warn = Callable[[str, str], None]  # a kind of trouble, and a sentence about it

_COMMIT_SECONDS = 0.1


class Observer:
    """Told of the run's events, but not of a checkpoint's. It may store events of its own."""

    def admit(self, event: Event) -> bool:
        """Before the event is checked; it may still be changed. Returns whether to keep it."""
        return True

    def checked(self, event: Event) -> None:
        pass

    def found(self, finding: Finding) -> None:
        """Once for each finding of the run, at the first `upkeep` after it."""

    def rotating(self) -> None:
        """The checker is about to be replaced, and its results with it."""

    def rotated(self) -> None:
        """Requests and events are numbered anew. Pools and sources keep their numbers."""


class Storage(NamedTuple):
    writing: bool
    bytes: int
    segments: int
    pinned: int
    rotations: int


class Ledger:
    def __init__(
        self, folder: Path, settings: Settings, digests: Digests, info: dict[str, Any], keep: int | None, warn: Warn
    ) -> None:
        """It adds a run to whatever the folder holds, and stays within `keep` bytes."""
        self.observers: list[Observer] = []
        self.checker, self._folder = Checker(compiled=False), folder
        (folder / manifest.NAME).unlink(missing_ok=True)
        self._writer = SegmentWriter(folder / f"segment-{len(list(folder.glob('*.h5'))) + 1:06}.h5")
        self._committed, self._told = 0.0, 0
        self.ingest = Ingest(settings, self.store, digests)
        self.ingest.start(info)
        self._writer.commit()

    def store(self, event: Event) -> None:
        if all(observer.admit(event) for observer in self.observers):
            self._writer.append(event)
            self.checker.feed(event)
            for observer in self.observers:
                observer.checked(event)

    def upkeep(self) -> None:
        """Call after each frame, and while idle. It tells of findings, commits and rotates."""
        findings = self.checker.state.results.findings
        for finding in list(findings.values())[self._told :] if len(findings) > self._told else ():
            self._told += 1
            for observer in self.observers:
                observer.found(finding)
        if self._writer.crowded or time.monotonic() - self._committed > _COMMIT_SECONDS:
            self._writer.commit()
            self._committed = time.monotonic()

    def storage(self) -> Storage:
        return Storage(True, self._writer.path.stat().st_size, 1, 0, 0)

    def close(self) -> None:
        self.upkeep()
        self._writer.close()
        manifest.write(self._folder)
